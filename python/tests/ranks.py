"""Runs a function in real processes, one for each rank."""

import multiprocessing
import os
import sys
import tempfile
import time
from datetime import timedelta

import conga  # noqa: F401
import torch
import torch.distributed as dist

# Only a test that hangs gets this far.
PATIENCE = 120

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Forking from a server that has imported torch saves each process seconds.
FORKED = multiprocessing.get_context("forkserver")
FORKED.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest", "conga"])
# These exit as a script does, through the interpreter's finalisation.
SPAWNED = multiprocessing.get_context("spawn")


def _rank(body, arguments, rank, size, store, backend):
    torch.set_num_threads(1)
    if backend:
        dist.init_process_group(backend, store, timedelta(seconds=PATIENCE), size, rank)
        body(rank, size, *arguments)
    else:
        body(rank, size, store, *arguments)
    if dist.is_initialized() and not getattr(body, "skips_destroy", False):
        dist.destroy_process_group()


def skips_destroy(body):
    body.skips_destroy = True
    return body


class Ranks:
    """Calls `body(rank, size, *arguments)`. With no backend, the store's URL comes before the arguments."""

    def __init__(self, size, body, *arguments, backend="conga", context=FORKED):
        self._folder = tempfile.TemporaryDirectory()
        store = f"file://{self._folder.name}/store"
        self.processes = [
            context.Process(target=_rank, args=(body, arguments, rank, size, store, backend)) for rank in range(size)
        ]

    def __enter__(self):
        for process in self.processes:
            process.start()
        return self

    def exit_code(self, rank):
        self.processes[rank].join(PATIENCE)
        return self.processes[rank].exitcode

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def run(size, body, *arguments, codes=None, **options):
    with Ranks(size, body, *arguments, **options) as ranks:
        for rank, code in enumerate(codes or [0] * size):
            assert ranks.exit_code(rank) == code, f"rank {rank}'s exit code; its output is captured below"


def until(holds):
    end = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < end, "it never came to hold"
        time.sleep(0.005)


def values(shape, dtype=torch.float32, *seeds):
    """Random elements, which any rank can make again from the seeds."""
    generator = torch.Generator().manual_seed(hash(seeds) % sys.maxsize)
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if dtype == torch.bool:
        return torch.randint(2, shape, generator=generator).bool()
    if dtype.is_complex or dtype.is_floating_point:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return (torch.rand(shape, generator=generator, dtype=wide) * 3 - 1).to(dtype)
    return torch.randint(-(2**62), 2**62, shape, generator=generator).to(dtype)


def assert_same_bits(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    bits = [
        torch.empty(each.shape, dtype=each.dtype).copy_(each).flatten().view(torch.uint8) for each in (ours, theirs)
    ]
    assert torch.equal(*bits), f"{ours} is not {theirs}"
