"""Joins and leaves jobs, and leaves those that are still open when the interpreter exits."""

import atexit
import os
import warnings

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from . import _completer, _native, _steps
from ._rendezvous import Rendezvous

# How long leaving waits for the other ranks. No call finishes before every rank has entered it, so they need this
# rank only for as long as their last frames take.
_LEAVING_SECONDS = 2.0

_open: list[_native.Job] = []


def join(store: Store, rank: int, size: int, timeout: float) -> _native.Job:
    rendezvous = Rendezvous(store, rank, size, timeout)
    try:
        job = _native.Job(rank, size, *rendezvous.meet())
    finally:
        rendezvous.clear()
    _open.append(job)
    # No rank may begin another job until rank 0 has removed this one's entries from the store.
    job.world().run([_steps.BARRIER], timeout, True).wait(float("inf"))
    return job


def leave(job: _native.Job) -> None:
    """If other ranks are late, the rank's thread goes on serving them in the background."""
    if job in _open:
        _open.remove(job)
        try:
            job.leave(_LEAVING_SECONDS)
        except dist.DistBackendError as error:
            warnings.warn(f"conga: {error}", RuntimeWarning, stacklevel=2)


@atexit.register
def _leave_all() -> None:
    for job in list(_open):
        leave(job)
    _completer.stop()


os.register_at_fork(after_in_child=_open.clear)
