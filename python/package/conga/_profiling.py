"""The profiler's event for a call, which lasts until the call has ended."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C._autograd import _record_function_with_args_enter
from torch.futures import Future


class Event:
    def __init__(self, title: str, inputs: Sequence[Tensor]) -> None:
        record = _record_function_with_args_enter(f"conga:{title}", *inputs)
        self._ended: Future[None] = Future()
        self._lock = threading.Lock()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._ended)

    def end(self) -> None:
        with self._lock:
            if not self._ended.done():
                # The profiler takes an event for asynchronous, and so for nobody's parent, if another thread ends it.
                other = threading.Thread(target=self._ended.set_result, args=(None,))
                other.start()
                other.join()
