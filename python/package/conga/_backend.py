"""Registers the backend, and makes its groups."""

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from . import _completer, _jobs
from ._group import Group


def register() -> None:
    dist.Backend.register_backend("conga", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: _DistributedBackendOptions, _backend_options: object) -> Group:
    rank, size, store, timeout = options.group_rank, options.group_size, options.store, options.timeout
    world = dist.group.WORLD
    if isinstance(world, Group):
        return world.among(options.global_ranks_in_group, options.group_id, store, timeout)
    # The default group, or a group under another backend's, is a job of its own.
    job = _jobs.join(store, rank, size, timeout.total_seconds())
    _completer.start()
    return Group(job.world(), rank, size, store, timeout, job)
