"""The life of one process group's backend, and what torch asks about it. `Collectives` has its calls."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import NamedTuple, NoReturn, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, HashStore, Store
from torch.distributed.distributed_c10d import SHRINK_ABORT

from . import _jobs, _native
from ._collectives import Collectives
from ._compiler import never_compiled
from ._rendezvous import waiting_for_store_to_close


class _Closed:
    """Replaces a closed group's native half and raises on any use, so that calls need no check of their own."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __getattr__(self, name: str) -> NoReturn:
        raise dist.DistBackendError(f"this process group {self._why}")


class Agreement(NamedTuple):
    all: bool
    """Whether every survivor passed `True`."""
    lost: list[int]
    """The ranks of the group that are gone, as `shrink_group` takes them."""


@never_compiled
class Group(Collectives):
    supports_shrinking = supports_splitting = True

    def __init__(
        self,
        native: _native.Group,
        rank: int,
        size: int,
        store: Store,
        timeout: timedelta,
        job: _native.Job | None = None,
        is_default: bool = False,
    ) -> None:
        """With `job`, the rank leaves that job when this group is destroyed."""
        super().__init__(native, rank, size, timeout)
        self._store, self._job, self.is_default = store, job, is_default
        self._survivors: tuple[_native.Group, list[int]] | None = None
        _open.add(self)

    def among(self, ranks: Sequence[int], name: str, store: Store, timeout: timedelta) -> "Group":
        """A group of some of this one's ranks, over the same connections. Only they call it."""
        native = self._native.subgroup(ranks, name, timeout.total_seconds())
        return Group(native, ranks.index(self._rank), len(ranks), store, timeout)

    def split(self, store: Store, ranks: list[int], options: Backend.Options) -> "Group | None":
        return self.among(ranks, options.group_name, store, options._timeout) if self._rank in ranks else None

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Backend.Options | None = None
    ) -> "Group":
        """torch destroys this group afterwards, so the job passes to the new one."""
        kept = [rank for rank in range(self._size) if rank not in ranks_to_exclude]
        if not shrink_flags & SHRINK_ABORT:
            self.finish_trailing()
        timeout = (opts_override or self.options)._timeout
        if self._survivors is not None and self._survivors[1] == sorted(ranks_to_exclude):
            group = Group(self._survivors[0], kept.index(self._rank), len(kept), self._store, timeout)
        else:
            group = self.among(kept, "shrunk", self._store, timeout)
        group._job, group.is_default, self._job, self.is_default = self._job, self.is_default, None, False
        return group

    def agree(self, flag: bool) -> Agreement:
        if not flag:
            self._native.revoke()
        all_agree, is_any_lost = self._native.agree(flag, self._timeout)
        # Made here, where further deaths do no harm, so that `shrink` cannot fail on only some ranks.
        self._survivors = self._native.shrink(self._timeout) if is_any_lost else None
        return Agreement(all_agree, list(self._survivors[1]) if self._survivors else [])

    def shutdown(self) -> None:
        self._close("has been destroyed")
        _open.discard(self)
        # A script may keep the group, and the store must close all the same.
        store, job, self._store, self._job = self._store, self._job, HashStore(), None
        if job is not None:
            with waiting_for_store_to_close(store) if self._rank > 0 and self.is_default else nullcontext():
                _jobs.leave(job)

    def abort(self) -> None:
        if not isinstance(self._native, _Closed):
            self._native.revoke()
        self.shutdown()

    def _close(self, why: str) -> None:
        self._native, self._survivors = cast(_native.Group, _Closed(why)), None

    @property
    def options(self) -> Backend.Options:
        return Backend.Options("conga", timedelta(seconds=self._timeout))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def getBackendName(self) -> str:
        return "conga"

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """Links open on first use."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have no part in making it."""


_open: set[Group] = set()


def default() -> Group | None:
    """The backend of the default process group, if that is Conga."""
    return next((group for group in _open if group.is_default), None)


def backend_of(group: dist.ProcessGroup) -> Group | None:
    # With TORCH_DISTRIBUTED_DEBUG=DETAIL, torch wraps it.
    backends = (getattr(each, "wrapped_pg", each) for each in map(group._get_backend, group._device_types))
    return next((each for each in backends if isinstance(each, Group)), None)


def agree(flag: bool, group: dist.ProcessGroup | None = None) -> Agreement:
    """Gives every survivor of `group` the same answer, even after its calls have failed or while ranks die.

    Passing `False` first fails the group's collectives on every rank, so that none goes on waiting in one. It raises
    `DistBackendError` on a side that has no quorum.
    """
    backend = backend_of(group or dist.distributed_c10d._get_default_group())
    if backend is None:
        raise ValueError("conga.agree needs a group whose backend is conga")
    return backend.agree(flag)


def _close_after_fork() -> None:
    for group in _open:
        group._close("belongs to the process that forked this one")
        group._job = None


os.register_at_fork(after_in_child=_close_after_fork)
