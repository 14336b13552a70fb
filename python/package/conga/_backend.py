"""Registers the backend, and makes its groups."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from . import _completer, _group, _jobs, _order, _patches
from ._group import Group


def register() -> None:
    # Unlike `is_available`, counting starts no CUDA, which a forked child could then not use.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    dist.Backend.register_backend("conga", _create, extended_api=True, devices=devices)
    _patches.install()
    _order.watch_callbacks()


def _create(options: _DistributedBackendOptions, _backend_options: object) -> Group:
    rank, size, store, timeout = options.group_rank, options.group_size, options.store, options.timeout
    ranks, world = options.global_ranks_in_group, _group.default()
    if ranks and world is not None:
        return world.among(ranks, options.group_id, store, timeout)
    # The default group, or a group under another backend's, is a job of its own.
    job = _jobs.join(store, rank, size, timeout.total_seconds())
    _completer.start()
    return Group(job.world(), rank, size, store, timeout, job, is_default=not ranks)
