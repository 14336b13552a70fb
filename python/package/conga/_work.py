"""Handles to calls that have started."""

import threading
from collections.abc import Callable
from datetime import timedelta
from math import inf

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from . import _completer, _native
from ._compiler import never_compiled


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

    def __init__(self, call: _native.Call, results: list[Tensor], epilogue: Epilogue | None = None) -> None:
        dist.Work.__init__(self)
        self._call, self._results, self._epilogue = call, results, epilogue

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes, the call goes on. As in torch, zero stands for none."""
        if not self._call.wait(timeout.total_seconds() if timeout else inf):
            raise dist.DistBackendError(f"the call did not finish within the {timeout} that wait() was given")
        if self._epilogue is not None:
            self._epilogue.run()
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        ended = self._call.has_ended()
        if ended:
            # This runs the epilogue, so that the results are in place.
            self.exception()
        return ended

    def is_success(self) -> bool:
        return self._call.has_ended() and self.exception() is None

    def exception(self) -> dist.DistBackendError | None:
        try:
            if self._call.has_ended():
                self.wait()
        except dist.DistBackendError as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            ended: Future[None] = Future(devices=list({each.device for each in self._results if each.is_cuda}))
            # Only a callback's exception fails a future in a way that C++, and so DDP, can see.
            self._future = ended.then(lambda _: self.result())
            _completer.when_ended(self._call, lambda: ended.set_result(None))
        return self._future


@never_compiled
class Transfer(Work):
    """A send or a receive. As on Gloo, the group's timeout counts from the wait, so a receive can be posted early."""

    def __init__(
        self, call: _native.Call, tensor: Tensor, epilogue: Epilogue | None, timeout: float, name: Callable[[], str]
    ) -> None:
        super().__init__(call, [tensor], epilogue)
        self._timeout, self._name = timeout, name

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout and not self._call.wait(self._timeout):
            self._call.cancel()
            # It may have finished just in time.
            try:
                self._call.wait(inf)
            except dist.DistBackendError:
                raise dist.DistBackendError(f"{self._name()} did not finish within {self._timeout:g} s") from None
        return super().wait(timeout)

    def source_rank(self) -> int:
        source = self._call.source()
        if source is None:
            raise ValueError("only a receive that has finished has a source rank")
        return source

    _source_rank = source_rank
