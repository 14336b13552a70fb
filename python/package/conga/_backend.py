"""Registers the backend, and makes its groups."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _DistributedBackendOptions
from torch.distributed import distributed_c10d

from . import _completer, _group, _jobs
from ._group import Group

_torchs_name = dist.ProcessGroup.name
_torchs_shrunk_group = distributed_c10d._create_shrunk_process_group


def register() -> None:
    # Unlike `is_available`, counting starts no CUDA, which a forked child could then not use.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    dist.Backend.register_backend("conga", _create, extended_api=True, devices=devices)
    # torch calls any such group "custom", whatever its backend says.
    dist.ProcessGroup.name = _name  # type: ignore[method-assign,assignment]
    distributed_c10d._create_shrunk_process_group = _shrunk_group  # type: ignore[assignment]


def _name(group: dist.ProcessGroup) -> str:
    name = _torchs_name(group)
    return "conga" if name == "custom" and _group.backend_of(group) is not None else name


def _shrunk_group(
    backend: Backend, ranks: list[int], metadata: "distributed_c10d._GroupMetadata", is_default: bool
) -> dist.ProcessGroup:
    """torch takes any shrunk backend for Gloo or NCCL, on one device. DDP would cast it to their class, and crash."""
    group = _torchs_shrunk_group(backend, ranks, metadata, is_default)
    if isinstance(backend, Group):
        for device in dist.Backend.backend_capability["conga"]:
            group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return group


def _create(options: _DistributedBackendOptions, _backend_options: object) -> Group:
    rank, size, store, timeout = options.group_rank, options.group_size, options.store, options.timeout
    ranks, world = options.global_ranks_in_group, _group.default()
    if ranks and world is not None:
        return world.among(ranks, options.group_id, store, timeout)
    # The default group, or a group under another backend's, is a job of its own.
    job = _jobs.join(store, rank, size, timeout.total_seconds())
    _completer.start()
    return Group(job.world(), rank, size, store, timeout, job, is_default=not ranks)
