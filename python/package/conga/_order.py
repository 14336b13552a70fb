"""Gives the calls that futures' callbacks make the same place on every rank.

A callback runs when its call ends, or at once if that has ended already. Left alone, its calls would come before the
script's next call on one rank and after it on another, and calls of equal size would be taken for each other. So while
Python holds an unfinished future of a group, the group's later calls start only once its callbacks have run.
"""

import threading
from collections import deque
from collections.abc import Callable

from . import _completer, _native


class Order:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held_back: deque[_native.Call] = deque()
        # Calls whose callbacks have yet to run, whether they have started or not.
        self._watched: set[_native.Call] = set()

    def begin(self, make: Callable[[bool], _native.Call]) -> _native.Call:
        """`make` is told whether to start the call."""
        if not (self._watched or self._held_back) or _completer.is_this_thread():
            return make(True)
        call = make(False)
        with self._lock:
            self._held_back.append(call)
            self._start_next()
        return call

    def watch(self, call: _native.Call) -> None:
        with self._lock:
            self._watched.add(call)

    def release(self, call: _native.Call) -> None:
        with self._lock:
            self._watched.discard(call)
            self._start_next()

    def _start_next(self) -> None:
        while self._held_back and not any(call.has_started() for call in self._watched):
            self._held_back[0].start()
            self._held_back.popleft()
