"""Gives the calls that futures' callbacks make the same order on every rank.

A callback runs when its call ends, or at once if that has ended already. Left alone, its calls would come before the
script's next call on one rank and after it on another, and calls of equal size would be taken for each other. So they
always take the place at which the callback was attached: the group's later calls are held back until it has run.
"""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import _completer, _native

Future = Any
Callback = Callable[[Future], object]
Attach = Callable[[Future, Callback], Future]

# For callbacks that make no calls.
plain_then: Attach = torch._C.Future.then
plain_add_done_callback: Attach = torch._C.Future.add_done_callback

_lock = threading.RLock()
_numbers = itertools.count()
# The groups' orders that have unfinished futures.
_watching: set["Order"] = set()


@dataclass
class _Place:
    """A place among a group's calls, kept for a callback. The callback's future may not belong to any call, so the
    place is released once all earlier futures have finished."""

    number: int
    is_taken: bool = True


class Order:
    def __init__(self) -> None:
        self._held_back: deque[_native.Call | _Place] = deque()
        # The calls with unfinished futures, oldest first, and what finishes each.
        self._watched: deque[tuple[int, _native.Call, Callable[[], None]]] = deque()

    def begin(self, make: Callable[[bool], _native.Call]) -> _native.Call:
        """`make` is told whether to start the call."""
        if not self._held_back or _completer.is_this_thread():
            return make(True)
        call = make(False)
        with _lock:
            self._held_back.append(call)
            self._start_next()
        return call

    def when_ended(self, call: _native.Call, complete: Callable[[], None]) -> None:
        """A short call may end before an earlier one, but its callbacks must not run first."""
        with _lock:
            self._watched.append((next(_numbers), call, complete))
            _watching.add(self)
        call.announce(_completer.completions(), self._complete_oldest)

    def _complete_oldest(self) -> None:
        while self._watched and self._watched[0][1].has_ended():
            self._watched[0][2]()
            with _lock:
                self._watched.popleft()
                if not self._watched:
                    _watching.discard(self)
                self._start_next()

    def _start_next(self) -> None:
        while self._held_back:
            first = self._held_back[0]
            if not isinstance(first, _Place):
                first.start()
            elif first.is_taken and self._watched and self._watched[0][0] < first.number:
                return
            self._held_back.popleft()


def _keeping_its_place(attach: Attach) -> Attach:
    def attach_in_order(future: Future, callback: Callback) -> Future:
        if not _watching or _completer.is_this_thread():
            return attach(future, callback)
        with _lock:
            place, orders = _Place(next(_numbers)), list(_watching)
            for order in orders:
                order._held_back.append(place)

        def release() -> None:
            with _lock:
                place.is_taken = False
                for order in orders:
                    order._start_next()

        def run(ended: Future) -> object:
            # Only the completing thread's calls pass those that are held back.
            if not _completer.is_this_thread():
                release()
            try:
                return callback(ended)
            finally:
                release()

        return attach(future, run)

    return attach_in_order


def watch_callbacks() -> None:
    """The future that a script holds is torch's own, so only its class can tell when a callback is attached."""
    torch._C.Future.then = _keeping_its_place(plain_then)  # type: ignore[method-assign,assignment]
    torch._C.Future.add_done_callback = _keeping_its_place(plain_add_done_callback)  # type: ignore[method-assign,assignment]


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _watching.clear()


os.register_at_fork(after_in_child=_forget)
