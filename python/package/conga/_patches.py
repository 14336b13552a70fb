"""Patches the places where torch knows only the backends that it was built with."""

from types import SimpleNamespace
from typing import cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, Store
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ._group import Group, backend_of

_torchs_name = dist.ProcessGroup.name
_torchs_logging_data = DistributedDataParallel._get_ddp_logging_data
_torchs_shrunk_group = distributed_c10d._create_shrunk_process_group
_torchs_finalize = distributed_c10d._finalize_shrunk_group


def install() -> None:
    dist.ProcessGroup.name = _name  # type: ignore[method-assign,assignment]
    DistributedDataParallel._get_ddp_logging_data = _logging_data  # type: ignore[method-assign]
    distributed_c10d._create_shrunk_process_group = _shrunk_group  # type: ignore[assignment]
    distributed_c10d._finalize_shrunk_group = _finalize  # type: ignore[assignment]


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
    if not isinstance(backend, Group):
        return _torchs_shrunk_group(backend, ranks, metadata, is_default)
    # A clone would connect to the store again, and wait for a server that may have died with its rank.
    store = cast(Store, SimpleNamespace(clone=lambda: metadata["store"]))
    group = _torchs_shrunk_group(backend, ranks, {**metadata, "store": store}, is_default)
    # torch takes any shrunk backend for Gloo or NCCL, on one device. DDP would cast it to their class, and crash.
    for device in dist.Backend.backend_capability["conga"]:
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return group


def _finalize(
    old: "distributed_c10d._ShrinkGroupInfo", excluded: set[int], backend: Backend, flags: int
) -> dist.ProcessGroup:
    """torch takes the excluded ranks of the group for global ones, and so would map ranks to the wrong members."""
    members = dist.get_process_group_ranks(old["process_group"])
    kept = [rank for place, rank in enumerate(members) if place not in excluded]
    group = _torchs_finalize(old, excluded, backend, flags)
    if isinstance(backend, Group):
        ranks = range(len(kept)) if old["is_default_group"] else kept
        distributed_c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group
