"""Amends the places where torch knows only the backends that it was built with."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ._group import Group, backend_of

_torchs_name = dist.ProcessGroup.name
_torchs_logging_data = DistributedDataParallel._get_ddp_logging_data
_torchs_shrunk_group = distributed_c10d._create_shrunk_process_group


def amend() -> None:
    dist.ProcessGroup.name = _name  # type: ignore[method-assign,assignment]
    DistributedDataParallel._get_ddp_logging_data = _logging_data  # type: ignore[method-assign]
    distributed_c10d._create_shrunk_process_group = _shrunk_group  # type: ignore[assignment]


def _name(group: dist.ProcessGroup) -> str:
    """torch calls the group "custom", whatever its backend says."""
    name = _torchs_name(group)
    return "conga" if name == "custom" and backend_of(group) is not None else name


def _logging_data(model: DistributedDataParallel) -> dict[str, object]:
    logged: dict[str, object] = _torchs_logging_data(model)  # type: ignore[no-untyped-call]
    if logged.get("backend_name") == "custom":
        logged["backend_name"] = model.process_group.name()
    return logged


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
