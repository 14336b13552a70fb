"""CUDA tensors. Ranks share a GPU if there are too few."""

import pytest
import torch
import torch.distributed as dist
from ranks import SPAWNED, assert_same_bits, run, values
from test_beside_gloo import MOVING, REDUCING, Case, gapped
from test_training import Model
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU, so the CUDA path did not run")


def take_a_gpu(rank):
    torch.cuda.set_device(rank % torch.cuda.device_count())


def like_the_host(rank, size):
    take_a_gpu(rank)
    for operation in REDUCING + MOVING:
        for dtype, rows, async_op in [(torch.int64, 0, False), (torch.float32, 11, False), (torch.int8, 700_001, True)]:
            options = {"group": dist.group.WORLD, "dtype": dtype, "rows": rows, "async_op": async_op}
            expected = operation(Case(**options))
            for lay_out in [torch.Tensor.cuda, lambda tensor: gapped(tensor.cuda())]:
                results = operation(Case(lay_out=lay_out, **options))
                assert all(result.is_cuda for result in results)
                torch.testing.assert_close([result.cpu() for result in results], list(expected))


def after_the_stream(rank, size):
    take_a_gpu(rank)
    source, tensor = values(100_003, torch.int64, rank).cuda(), torch.zeros(100_003, dtype=torch.int64).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A call that did not wait for this stream would read the zeros.
        torch.cuda._sleep(500_000_000)
        future = dist.all_reduce(tensor.copy_(source), async_op=True).get_future()
    doubled = future.then(lambda done: done.value()[0] * 2).wait()
    assert_same_bits(doubled.cpu(), 2 * sum(values(100_003, torch.int64, other) for other in range(size)))


def waiting_is_left_to_the_stream(rank, size):
    take_a_gpu(rank)
    side, tensor = dist.new_group(backend="gloo"), values(100_003, torch.int64, rank).cuda()
    # A first use loads kernels, which waits for every stream.
    dist.all_reduce(tensor * 2)
    torch.cuda.synchronize()
    # Rank 0's host must get past its call before the others make theirs.
    if rank > 0:
        dist.barrier(side)
    dist.all_reduce(tensor)
    doubled = tensor * 2
    if rank == 0:
        dist.barrier(side)
    assert_same_bits(doubled.cpu(), 2 * sum(values(100_003, torch.int64, other) for other in range(size)))


def ddp(rank, size):
    take_a_gpu(rank)
    gradients = []
    for device in ["cpu", "cuda"]:
        model = DistributedDataParallel(Model().to(device), find_unused_parameters=True)
        model((values(8, torch.int64, rank) % 50).to(device)).backward()
        gradients.append([each.grad.cpu() for each in model.parameters() if each.grad is not None])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("body", [like_the_host, after_the_stream, waiting_is_left_to_the_stream, ddp])
def test_on_a_gpu(body, size):
    run(size, body, context=SPAWNED)
