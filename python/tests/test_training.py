"""torch's own clients of a process group."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from random import Random

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from ranks import PATIENCE, assert_same_bits, run, values
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

PYTHON = Path(__file__).parents[1]


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, timeout=2 * PATIENCE)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("size", [2, 3])
def test_the_digits_example_matches_one_process_under_torchrun(size):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"]
    lines = re.findall(
        r"(\w+): the loss fell from (\S+) to (\S+), within (\S+)", output_of(*launcher, PYTHON / "examples/digits.py")
    )
    assert [name for name, *_ in lines] == ["DDP", "FSDP2"]
    assert all(float(last) < float(first) / 5 and float(gap) < 1e-4 for _, first, last, gap in lines)


def test_the_benchmark_runs_under_mp_spawn():
    output = output_of(PYTHON / "benches/beside_gloo.py", "--rounds=1", "--only=4 KiB")
    assert re.findall(r"(?m)^all_reduce \d+ KiB", output) == ["all_reduce 4 KiB", "all_reduce 64 KiB"]


def test_torch_finds_the_backend_without_the_import():
    script = "import torch.distributed as d; d.init_process_group('conga', store=d.HashStore(), rank=0, world_size=1)"
    assert output_of("-c", f"{script}; print(d.group.WORLD.name())") == "conga\n"


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.unused = nn.Embedding(50, 16, sparse=sparse), nn.Linear(2, 2)
        self.rest = nn.Sequential(nn.Linear(16, 33), nn.BatchNorm1d(33), nn.Tanh(), nn.Linear(33, 1))

    def forward(self, words):
        return self.rest(self.words(words)).square().mean()


def trained(model, rank, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(values(8, torch.int64, rank, step) % 50).backward()
        optimizer.step()
    return model


def ddp_variants(rank, size):
    def states(group):
        options = {"process_group": group, "find_unused_parameters": True}
        yield trained(DistributedDataParallel(Model(sparse=True), **options), rank).state_dict()
        viewing = DistributedDataParallel(Model(), bucket_cap_mb=1e-4, gradient_as_bucket_view=True, **options)
        viewing.register_comm_hook(group, default_hooks.allreduce_hook)
        yield trained(viewing, rank).state_dict()
        compiled = DistributedDataParallel(Model(), **options)
        trained(torch.compile(compiled, backend="aot_eager"), rank)
        yield compiled.state_dict()
        compressing = DistributedDataParallel(Model(), **options)
        # On one group of Gloo's, the hook's calls would race with that of the search for unused parameters.
        apart = dist.new_group(backend=dist.get_backend(group))
        compressing.register_comm_hook(PowerSGDState(apart, start_powerSGD_iter=2), powerSGD_hook)
        yield trained(compressing, rank).state_dict()
        uneven = DistributedDataParallel(Model(), **options)
        with uneven.join():
            trained(uneven, rank, steps=2 + rank)
        yield uneven.state_dict()

    torch.testing.assert_close(list(states(dist.group.WORLD)), list(states(dist.new_group(backend="gloo"))))


def test_ddp_with_sparse_gradients_hooks_compilation_and_uneven_inputs_matches_gloo():
    run(3, ddp_variants)


def power_sgd(rank, size):
    def gradients(is_serial):
        torch.manual_seed(0)
        # Equal layers, so that calls which crossed would still match in size.
        layers = nn.Sequential(*(nn.Linear(200, 200) for _ in range(5)))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.1, find_unused_parameters=True)

        def hook(state, bucket):
            future = powerSGD_hook(state, bucket)
            if is_serial:
                future.wait()
            return future

        model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), hook)
        for step in range(20):
            model.zero_grad()
            model(values((4, 200), torch.float32, rank, step)).square().mean().backward()
            yield torch.cat([each.grad.flatten() for each in model.parameters()])

    found = torch.stack(list(gradients(False)))
    assert_same_bits(found, torch.stack(list(gradients(True))))
    dist.broadcast(first := found.clone(), 0)
    assert_same_bits(found, first)


def test_power_sgd_with_several_buckets_gives_the_gradients_of_one_bucket_at_a_time():
    run(3, power_sgd)


def callbacks_among_calls(rank, size):
    def begin(number):
        # Whether a call has ended when its callback is attached differs from rank to rank.
        time.sleep(0.02 * random.randrange(2))
        return dist.all_reduce(tensors[number], async_op=True)

    random = Random(rank)
    for _ in range(10):
        tensors = [torch.tensor([10**number]) for number in range(7)]
        first, second, third = begin(0).get_future(), begin(1).get_future(), begin(2)
        time.sleep(0.02 * random.randrange(2))
        pending = [first.then(lambda _, third=third: (third.wait(), begin(3).wait())), begin(4)]
        pending += [second.then(lambda _: begin(5).wait()), begin(6)]
        for each in pending:
            each.wait()
        assert [each.item() for each in tensors] == [size * 10**number for number in range(7)]


def test_a_callbacks_calls_take_the_place_at_which_it_was_attached():
    run(3, callbacks_among_calls)


def compiled_calls(rank, size):
    @torch.compile(backend="aot_eager")
    def step(tensor):
        dist.all_reduce(tensor := tensor * 2)
        # These break the graph, and run as plain Python beneath the compiled function.
        dist.barrier()
        dist.broadcast(tensor := tensor + rank, 1, async_op=True).wait()
        return tensor + 1

    assert step(torch.tensor([1, rank])).tolist() == [2 * size + 2, 2 * sum(range(size)) + 2]


def test_calls_inside_a_compiled_function():
    run(3, compiled_calls)


def meshes(rank, size, folder):
    mesh, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")), values((7, 10))
    tensor = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert_same_bits(tensor.redistribute(mesh, [Replicate(), Shard(0)]).full_tensor(), whole)
    torch.testing.assert_close((tensor @ tensor.t()).full_tensor(), whole @ whole.t())

    dist.all_reduce(twice := functional.all_reduce(torch.tensor([rank]), "sum", dist.group.WORLD))
    assert twice.tolist() == [size * sum(range(size))]

    hybrid, copied = fully_shard(Model(), mesh=mesh), DistributedDataParallel(Model(), find_unused_parameters=True)
    restored = fully_shard(Model(), mesh=mesh).state_dict()
    checkpoint.async_save(trained(hybrid, rank).state_dict(), checkpoint_id=folder).result()
    checkpoint.load(restored, checkpoint_id=folder)
    for name, parameter in trained(copied, rank).module.named_parameters():
        torch.testing.assert_close(restored[name].full_tensor(), parameter.detach())


def test_device_meshes_dtensor_hybrid_sharding_and_checkpoints(tmp_path):
    run(4, meshes, os.fspath(tmp_path))
