"""What torch offers for any backend beneath its dispatcher."""

import json
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import run, until
from torch._C._distributed_c10d import WorkResult, _dump_fr_trace_json
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile


def profiled(rank, size):
    with profile(record_shapes=True) as recorded:
        dist.all_reduce(torch.ones(3, 5))
        dist.broadcast(torch.ones(7), 1, async_op=True).wait()
        received = dist.irecv(torch.ones(2), (rank - 1) % size)
        dist.send(torch.ones(2), (rank + 1) % size)
        received.wait()
    events = {each.name: each.input_shapes for each in recorded.events() if each.name.startswith("conga:")}
    assert events == {"conga:all_reduce": [[3, 5]], "conga:broadcast": [[7]], "conga:recv": [[2]], "conga:send": [[2]]}
    assert all(each.is_async for each in recorded.events() if each.name in events)


def flight_recorder(rank, size):
    def states():
        trace = json.loads(_dump_fr_trace_json(backend="conga"))
        return [(entry["profiling_name"], entry["state"]) for entry in trace["entries"]]

    side = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(2))
    if rank == 0:
        work = dist.all_reduce(torch.ones(2), async_op=True)
        assert states() == [("conga:all_reduce", "completed"), ("conga:all_reduce", "scheduled")]
    dist.barrier(side)
    if rank > 0:
        work = dist.all_reduce(torch.ones(2), async_op=True)
    assert work.get_future_result().wait() == WorkResult.SUCCESS.value
    until(lambda: states() == [("conga:all_reduce", "completed")] * 2)


def operators_and_methods(rank, size):
    world, tensor = dist.group.WORLD, torch.tensor([rank + 1.0])
    torch.ops.c10d.allreduce_([tensor], world.boxed(), dist.ReduceOp(dist.ReduceOp.MAX).boxed(), None)[1].wait()
    world.allreduce(tensor, dist.ReduceOp.SUM).wait()
    assert tensor == size * size
    world.broadcast(tensor := torch.tensor([rank]), root=1).wait()
    world.barrier(timeout=timedelta(seconds=60)).wait()
    assert tensor == 1


def tensors_with_no_memory(rank, size):
    # Nothing is sent, so one rank can do it alone.
    if rank == 0:
        dist.all_reduce(torch.ones(2, device="meta"))
        with FakeTensorMode():
            dist.all_reduce(torch.ones(2))
    dist.all_reduce(count := torch.ones(1))
    assert count == size


def wait_tensor_waits_for_an_eager_call(rank, size):
    time.sleep(0.3 * rank)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(tensor := torch.tensor([rank + 1.0]), async_op=True)
        assert functional.wait_tensor(tensor) == sum(range(1, size + 1))


def ddp_keeps_a_call_that_python_has_let_go(rank, size):
    model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.full((1, 2), rank + 1.0)).sum().backward()
    # In a rank's last step, it and the higher ranks take part.
    assert model.module.weight.grad.tolist() == [[(rank + 1 + size) / 2] * 2]


def named(rank, size):
    logged = DistributedDataParallel(torch.nn.Linear(2, 1))._get_ddp_logging_data()
    assert dist.group.WORLD.name() == logged["backend_name"] == "conga"


def a_timeout_of_zero_is_a_timeout(rank, size):
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="deadline"):
            group.monitored_barrier(timedelta(0))
    dist.barrier()


@pytest.mark.parametrize(
    "body",
    [
        *[profiled, flight_recorder, operators_and_methods, tensors_with_no_memory],
        *[wait_tensor_waits_for_an_eager_call, ddp_keeps_a_call_that_python_has_let_go],
        *[named, a_timeout_of_zero_is_a_timeout],
    ],
)
def test_dispatcher(body):
    run(3, body)


def mixed(rank, size, names):
    for group in dist.group.WORLD, dist.new_group():
        assert [group._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")] == names
        dist.all_reduce(count := torch.ones(1), group=group)
        assert count == size


@pytest.mark.parametrize("names", [["conga", "gloo"], ["gloo", "conga"]])
def test_conga_is_either_half_of_a_backend_string(names):
    run(2, mixed, names, backend="cpu:{},cuda:{}".format(*names))


def devices(rank, size):
    assert (torch.device("cuda") in dist.group.WORLD._device_types) == torch.cuda.is_available()


def test_cuda_is_claimed_only_where_there_is_a_gpu():
    run(1, devices)
