"""The work of `conga bench suite` on Gloo, which has no puts. compare.py runs it.

Usage: python benches/gloo_suite.py RANKS [TEST...]

Prints `test,bytes,microseconds`, and fails if a result is wrong.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

ROUNDS = 7
ROUND_SECONDS = 0.02
# Messages that a stream sends before it waits for the receiver.
BURST = 64
MESSAGE_SIZES = (8, 4 << 10, 64 << 10, 1 << 20)
COPY_SIZES = (4 << 10, 1 << 20, 16 << 20)


class Work(NamedTuple):
    call: Callable[[], object]
    result: torch.Tensor
    expected: torch.Tensor
    operations: int = 1


def given(rank: int, count: int) -> torch.Tensor:
    """Small whole numbers, whose sum is exact in any order."""
    return torch.arange(1 + rank, 252 + rank, dtype=torch.float32).repeat(count // 251 + 1)[:count]


def total(ranks: int, count: int) -> torch.Tensor:
    return given(0, count) * ranks + sum(range(ranks))


def pingpong(me: int, ranks: int, count: int) -> Work:
    data = given(me, count)
    steps = {0: (dist.send, dist.recv), 1: (dist.recv, dist.send)}.get(me, ())
    return Work(lambda: [step(data, 1 - me) for step in steps], data, given(0 if steps else me, count), 2)


def stream(me: int, ranks: int, count: int) -> Work:
    data, done, places = given(me, count), torch.zeros(1), torch.zeros(BURST, count)
    begin, buffers, end = (dist.isend, [data] * BURST, dist.recv) if me == 0 else (dist.irecv, list(places), dist.send)

    def call() -> None:
        if me <= 1:
            for request in [begin(buffer, 1 - me) for buffer in buffers]:
                request.wait()
            end(done, 1 - me)

    return Work(call, places, given(0, count).expand(BURST, count) if me == 1 else places, BURST)


def barrier(me: int, ranks: int, count: int) -> Work:
    return Work(dist.barrier, torch.empty(0), torch.empty(0))


def allreduce(me: int, ranks: int, count: int) -> Work:
    original, data = given(me, count), torch.zeros(count)
    return Work(lambda: dist.all_reduce(data.copy_(original)), data, total(ranks, count))


def broadcast(me: int, ranks: int, count: int) -> Work:
    original, data = given(0, count), torch.zeros(count)
    return Work(lambda: dist.broadcast(data if me else data.copy_(original), src=0), data, original)


def allgather(me: int, ranks: int, count: int) -> Work:
    block = count // ranks
    original, data, output = given(me, block), torch.zeros(block), torch.zeros(block * ranks)
    expected = torch.cat([given(rank, block) for rank in range(ranks)])
    return Work(lambda: dist.all_gather_into_tensor(output, data.copy_(original)), output, expected)


def reduce_scatter(me: int, ranks: int, count: int) -> Work:
    count -= count % ranks
    original, data, output = given(me, count), torch.zeros(count), torch.zeros(count // ranks)
    expected = total(ranks, count).chunk(ranks)[me]
    return Work(lambda: dist.reduce_scatter_tensor(output, data.copy_(original)), output, expected)


def alltoall(me: int, ranks: int, count: int) -> Work:
    count -= count % ranks
    original, data, output = given(me, count), torch.zeros(count), torch.zeros(count)
    expected = torch.cat([given(rank, count).chunk(ranks)[me] for rank in range(ranks)])
    return Work(lambda: dist.all_to_all_single(output, data.copy_(original)), output, expected)


TESTS = {
    pingpong: MESSAGE_SIZES,
    stream: MESSAGE_SIZES,
    barrier: (0,),
    allreduce: (*MESSAGE_SIZES, 16 << 20, 64 << 20),
    broadcast: COPY_SIZES,
    allgather: COPY_SIZES,
    reduce_scatter: COPY_SIZES,
    alltoall: COPY_SIZES,
}


def timed(work: Work, calls: int) -> float:
    """The slowest rank's seconds for each call."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        work.call()
    slowest = torch.tensor([time.perf_counter() - began], dtype=torch.float64)
    dist.all_reduce(slowest, op=dist.ReduceOp.MAX)
    return float(slowest) / calls


def microseconds(work: Work) -> float:
    timed(work, 2)
    calls = max(2, min(20_000, int(ROUND_SECONDS / timed(work, 3))))
    return 1e6 * statistics.median(timed(work, calls) for _ in range(ROUNDS)) / work.operations


def rank_main(me: int, ranks: int, folder: str, wanted: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", ranks), rank=me, world_size=ranks)
    for test, sizes in TESTS.items():
        for size in sizes if test.__name__ in wanted else ():
            work = test(me, ranks, size // 4)
            figure = microseconds(work)
            if not torch.equal(work.result, work.expected):
                raise RuntimeError(f"{test.__name__} of {size} bytes gave a wrong result")
            if me == 0:
                print(f"{test.__name__},{size},{figure:.3f}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    if len(sys.argv) < 2 or not sys.argv[1].isdigit() or int(sys.argv[1]) < 2:
        sys.exit(__doc__)
    ranks, wanted = int(sys.argv[1]), sys.argv[2:] or [test.__name__ for test in TESTS]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(rank_main, args=(ranks, folder, wanted), nprocs=ranks)


if __name__ == "__main__":
    main()
