"""Times Conga beside Gloo on one host, through torch.distributed, turn about in the same processes.

With CONGA_LANES=quic,tls, Conga takes the way that it does between hosts.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import conga  # noqa: F401
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

KIB, MIB = 1 << 10, 1 << 20
ROUND_SECONDS = 0.25

# Sets a test up on a group. Returns what to time, and a check of its result.
Test = Callable[[dist.ProcessGroup], tuple[Callable[[], object], Callable[[], bool]]]


def collective(name: str, size: int) -> Test:
    """`size` is that of the larger tensor, in bytes of float32."""

    def set_up(group: dist.ProcessGroup) -> tuple[Callable[[], object], Callable[[], bool]]:
        ranks, rank = group.size(), group.rank()
        each = size // 4 // ranks
        # Sums of zeros stay finite however often they are repeated.
        whole, other, part = torch.zeros(each * ranks), torch.zeros(each * ranks), torch.zeros(each)
        base = torch.arange(each * ranks).remainder(1009).float()
        blocks = [base[rank * each : (rank + 1) * each] + source for source in range(ranks)]
        total = base * ranks + sum(range(ranks))
        call, result, expected = {
            "all_reduce": (lambda: dist.all_reduce(whole, group=group), whole, total),
            "broadcast": (lambda: dist.broadcast(whole, 0, group=group), whole, base),
            "all_gather": (
                lambda: dist.all_gather_single(other, part, group=group),
                other,
                torch.cat([base[:each] + source for source in range(ranks)]),
            ),
            "reduce_scatter": (lambda: dist.reduce_scatter_single(part, whole, group=group), part, sum(blocks)),
            "all_to_all": (lambda: dist.all_to_all_single(other, whole, group=group), other, torch.cat(blocks)),
        }[name]

        def check() -> bool:
            whole.copy_(base + rank)
            part.copy_(base[:each] + rank)
            call()
            return torch.equal(result, expected)

        return call, check

    return set_up


def ddp(width: int) -> Test:
    """A step of SGD on a perceptron with two hidden layers, and 32 samples on each rank."""

    def set_up(group: dist.ProcessGroup) -> tuple[Callable[[], object], Callable[[], bool]]:
        torch.manual_seed(group.rank())
        layers = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
        )
        model = DistributedDataParallel(layers, process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        samples, labels = torch.randn(32, 64), torch.randint(10, (32,))

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(samples), labels).backward()
            optimizer.step()

        def replicas_agree() -> bool:
            own = nn.utils.parameters_to_vector(model.parameters()).detach()
            first = own.clone()
            dist.broadcast(first, 0, group=group)
            return torch.equal(own, first)

        return step, replicas_agree

    return set_up


TESTS = {
    "all_reduce 4 KiB": collective("all_reduce", 4 * KIB),
    "all_reduce 64 KiB": collective("all_reduce", 64 * KIB),
    "all_reduce 1 MiB": collective("all_reduce", MIB),
    "all_reduce 64 MiB": collective("all_reduce", 64 * MIB),
    **{f"{name} 1 MiB": collective(name, MIB) for name in ["broadcast", "all_gather", "reduce_scatter", "all_to_all"]},
    "DDP step, 26 k parameters": ddp(128),
    "DDP step, 4.3 M parameters": ddp(2048),
}


def time_round(call: Callable[[], object], repeats: int) -> float:
    """The slowest rank's mean over calls that follow each other at once."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(rank: int, arguments: argparse.Namespace, store: str) -> None:
    # As torchrun does.
    torch.set_num_threads(1)
    dist.init_process_group("conga", f"file://{store}", rank=rank, world_size=arguments.ranks)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo"), dist.new_subgroups(1)[0]]
    if rank == 0:
        print(f"torch {torch.__version__}, {arguments.ranks} ranks, median of {arguments.rounds} rounds")
        print(f"{'':28}{'Conga, µs':>12}{'Gloo, µs':>12}{'ratio':>8}{'Conga, /s':>12}{'Gloo, /s':>12}{'alone, µs':>12}")
    for name, set_up in TESTS.items():
        if arguments.only not in name:
            continue
        # A group of one rank shows what torch and Python cost.
        calls, checks = zip(*map(set_up, groups if name == "all_reduce 4 KiB" else groups[:2]), strict=True)
        repeats = [3] * len(calls)
        for _ in range(2):
            repeats = [max(3, int(ROUND_SECONDS / time_round(*each))) for each in zip(calls, repeats, strict=True)]
        rounds = [[time_round(*each) for each in zip(calls, repeats, strict=True)] for _ in range(arguments.rounds)]
        if not all([check() for check in checks]):
            raise SystemExit(f"{name} gave a wrong result")
        ours, theirs, *alone = map(statistics.median, zip(*rounds, strict=True))
        if rank == 0:
            times = f"{ours * 1e6:12,.1f}{theirs * 1e6:12,.1f}"
            rates = f"{1 / ours:12,.1f}{1 / theirs:12,.1f}" + "".join(f"{each * 1e6:12,.1f}" for each in alone)
            print(f"{name:28}{times}{theirs / ours:8.1f}{rates}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="run the tests whose names hold this text")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(measure, (options, f"{folder}/store"), options.ranks)
