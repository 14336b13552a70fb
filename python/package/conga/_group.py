"""A process group's life, and what torch asks about it. `Collectives` has its calls."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, NoReturn, cast
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed.distributed_c10d import _world

from . import _jobs, _native
from ._collectives import Collectives
from ._compiler import never_compiled
from ._rendezvous import outlasting


class _Closed:
    """Takes a native group's place, so that a call needs no check of its own."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __getattr__(self, name: str) -> NoReturn:
        raise dist.DistBackendError(f"this process group {self._why}")


@never_compiled
class Group(Collectives):
    supports_coalescing = supports_shrinking = supports_tensor_alloc = supports_time_estimate = False
    supports_splitting = True

    def __init__(
        self,
        native: _native.Group,
        rank: int,
        size: int,
        store: Store,
        timeout: timedelta,
        job: _native.Job | None = None,
    ) -> None:
        """With `job`, the rank leaves that job when this group is destroyed."""
        super().__init__(native, rank, size, timeout)
        self._store, self._job, self._name, self._description = store, job, "", ""
        _groups.add(self)

    def among(self, ranks: Sequence[int], name: str, store: Store, timeout: timedelta) -> "Group":
        """A group of some of this one's ranks, over the same connections. Only they call it."""
        native = self._native.subgroup(ranks, name, timeout.total_seconds())
        return Group(native, ranks.index(self._rank), len(ranks), store, timeout)

    def split_group(  # type: ignore[override]
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        *,
        group_name: str,
        group_desc: str | None = None,
        **_: object,
    ) -> "Group | None":
        if self._rank not in ranks:
            return None
        store = PrefixStore(f"{group_name}/", self._store)
        group = self.among(ranks, group_name, store, timeout or timedelta(seconds=self._timeout))
        group._name, group._description = group_name, group_desc or ""
        return group

    def shutdown(self) -> None:
        self._close("has been destroyed")
        # A script may keep the group, and the store must close all the same.
        store, job, self._store, self._job = self._store, self._job, HashStore(), None
        if job is not None:
            with outlasting(store) if self._rank > 0 and self is dist.group.WORLD else nullcontext():
                _jobs.leave(job)

    def abort(self) -> None:
        if not isinstance(self._native, _Closed):
            self._native.revoke()
        self.shutdown()

    def _close(self, why: str) -> None:
        self._native = cast(_native.Group, _Closed(why))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def get_group_store(self) -> Store:
        return self._store

    # torch's C++ looks these five up by name.

    def getBackendName(self) -> str:
        return "conga"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # torch expects a group to have a backend for each device. This one is its own.

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group that has devices, torch attaches a flight recorder, which needs a C++ backend.
        if self not in _world.pg_map:
            return []
        return [torch.device("cpu")] + [torch.device("cuda")] * torch.cuda.is_available()

    def _get_backend(self, device: torch.device) -> Any:  # noqa: ANN401
        return self

    get_backend = _get_backend

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Links open on first use."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have no part in making it."""


_groups: WeakSet[Group] = WeakSet()


def _disown() -> None:
    for group in _groups:
        group._close("belongs to the process that forked this one")
        group._job = None


os.register_at_fork(after_in_child=_disown)
