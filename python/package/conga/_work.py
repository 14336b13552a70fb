"""Handles to calls that have been made."""

import threading
from collections.abc import Callable
from datetime import timedelta
from math import inf
from typing import cast

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult
from torch.futures import Future

from . import _completer, _native
from ._compiler import never_compiled
from ._order import Order, plain_then
from ._profiling import Event

# torch's flight recorder asks every call for a future of its result. Most have succeeded by then, and share this one.
_SUCCEEDED: Future[int] = Future()
_SUCCEEDED.set_result(WorkResult.SUCCESS.value)


class Epilogue:
    """What is left to do in Python once a call has succeeded. Whichever thread comes first does it."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action
        self._lock = threading.Lock()

    def run(self) -> None:
        with self._lock:
            if self._action is not None:
                self._action()
                self._action = None


@never_compiled
class Work(dist.Work):
    _future: Future[list[Tensor]] | None = None
    _event: Event | None = None

    def __init__(
        self, call: _native.Call, results: list[Tensor], epilogue: Epilogue | None, order: Order | None
    ) -> None:
        dist.Work.__init__(self)
        self._call, self._results, self._epilogue, self._order = call, results, epilogue, order

    def record(self, event: Event) -> None:
        self._event = event
        self._call.announce(_completer.completions(), event.end)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes, the call goes on. As in torch, zero stands for none."""
        if timeout or not self.is_on_stream():
            self.finish(timeout)
        else:
            self._call.hold_current_stream(self._results[0].get_device())
        return True

    def is_on_stream(self) -> bool:
        """Whether a wait is left to the GPU."""
        return bool(self._results) and self._results[0].is_cuda and self._epilogue is None

    def finish(self, timeout: timedelta | None = None) -> None:
        try:
            if not self._call.wait(timeout.total_seconds() if timeout else inf):
                raise dist.DistBackendError(f"the call did not finish within the {timeout} that wait() was given")
        finally:
            if self._event is not None and self._call.has_ended():
                self._event.end()
        if self._epilogue is not None:
            self._epilogue.run()

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        ended = self._call.has_ended()
        if ended and not self._call.has_failed():
            # This runs the epilogue, so that the results are in place.
            self.finish()
        return ended

    def result(self) -> list[Tensor]:
        self.finish()
        return self._results

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            ended: Future[None] = Future(devices=list({each.device for each in self._results if each.is_cuda}))
            # Only a callback's exception fails a future in a way that C++, and so DDP, can see.
            self._future = cast(Future[list[Tensor]], plain_then(ended, lambda _: self.result()))
            # A callback that waits for a call of its own, as PowerSGD's do, would be waiting for its own thread.
            if self._call.has_ended() or _completer.is_this_thread():
                ended.set_result(None)
            elif self._order is None:
                self._call.announce(_completer.completions(), lambda: ended.set_result(None))
            else:
                self._order.when_ended(self._call, lambda: ended.set_result(None))
        return self._future

    def get_future_result(self) -> Future[int]:
        call = self._call
        if call.has_ended() and not call.has_failed():
            return _SUCCEEDED
        outcome: Future[int] = Future()

        def complete() -> None:
            outcome.set_result((WorkResult.COMM_ERROR if call.has_failed() else WorkResult.SUCCESS).value)

        call.announce(_completer.completions(), complete)
        return outcome


@never_compiled
class Transfer(Work):
    """A send or a receive. As on Gloo, the group's timeout counts from the wait, so a receive can be posted early."""

    def __init__(
        self, call: _native.Call, tensor: Tensor, epilogue: Epilogue | None, timeout: float, name: Callable[[], str]
    ) -> None:
        super().__init__(call, [tensor], epilogue, None)
        self._timeout, self._name = timeout, name

    def is_on_stream(self) -> bool:
        return False

    def finish(self, timeout: timedelta | None = None) -> None:
        if not timeout and not self._call.settle(self._timeout):
            self._call.cancel()
            # It may have finished just in time.
            if self._call.has_failed():
                raise dist.DistBackendError(f"{self._name()} did not finish within {self._timeout:g} s")
        super().finish(timeout)

    def source_rank(self) -> int:
        source = self._call.source()
        if source is None:
            raise ValueError("only a receive that has finished has a source rank")
        return source
