"""Times Conga's GPU kernels and allreduce beside PyTorch's `add_` and Gloo, on one GPU.

Usage: python benches/gpu.py target/release/conga

Both sides of the allreduce rewrite the input before each call, and wait for the result, inside the
timed region. A figure is the median of seven rounds, each the slowest rank's mean.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

LARGE = 256 << 20
SIZES = (4 << 10, LARGE)
ROUNDS = 7


def conga(*arguments: str) -> list[list[str]]:
    output = subprocess.run([sys.argv[1], "bench", *arguments], stdout=subprocess.PIPE, text=True, check=True)
    return [line.split() for line in output.stdout.splitlines()]


def torch_add(dtype: torch.dtype) -> float:
    a, b = (torch.randn(LARGE // dtype.itemsize, dtype=dtype, device="cuda") for _ in range(2))
    rounds = []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(10):
            a.add_(b)
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) * 100)
    return float(statistics.median(rounds))


def gloo_round(data: torch.Tensor, source: torch.Tensor, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(data.copy_(source))
        torch.cuda.synchronize()
    mean = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return float(mean)


def gloo_rank(rank: int, ranks: int, store: str, results: "SimpleQueue[float]") -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    for size in SIZES:
        source, data = (torch.rand(size // 4, device="cuda") for _ in range(2))
        gloo_round(data, source, 2)
        calls = max(int(0.02 / gloo_round(data, source, 3)), 2)
        seconds = statistics.median(gloo_round(data, source, calls) for _ in range(ROUNDS))
        if rank == 0:
            results.put(seconds * 1e6)
    dist.destroy_process_group()


def compare_allreduce(ranks: int) -> None:
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(gloo_rank, args=(ranks, f"{folder}/store", results), nprocs=ranks)
    for size in SIZES:
        row = conga("allreduce", "--device", "cuda", "-n", str(ranks), "-b", str(size), "-e", str(size))[-1]
        ours, gloo = float(row[3]), results.get()
        print(f"allreduce {size:>9} B, {ranks} ranks: conga {ours:.0f} us, Gloo {gloo:.0f} us, {gloo / ours:.1f} times")


def compare_kernels() -> None:
    rows = {row[1]: row for row in conga("kernels") if row[0] == "sum" and row[2] == "2"}
    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        _, _, _, _, ours, _, share = rows[name]
        print(f"a += b, 256 MiB of {name}: conga {ours} us, {share}% of a copy's rate; add_ {torch_add(dtype):.1f} us")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for count in (2, 4):
        compare_allreduce(count)
    # Last, so that this process has no context on the GPU while the ranks take turns on it.
    compare_kernels()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
