"""The thread that completes torch's futures, and so runs their callbacks."""

import os
import signal
import threading

from . import _native

# At exit it waits this long for a callback that is running.
_STOPPING_SECONDS = 2.0

_completions = _native.Completions()
_thread: threading.Thread | None = None


def start() -> None:
    global _thread
    if _thread is not None:
        return
    # A script with a handler of its own means to go on after the signal.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _completions.cancel_on_interrupt()
        # Hooking the signal made system calls restart, and Python needs them to fail.
        signal.siginterrupt(signal.SIGINT, True)
    _thread = threading.Thread(target=_serve, name="conga-futures", daemon=True)
    _thread.start()


def _serve() -> None:
    while complete := _completions.next():
        complete()
        # It holds the call's tensors.
        del complete


def completions() -> _native.Completions:
    return _completions


def is_this_thread() -> bool:
    return threading.current_thread() is _thread


def stop() -> None:
    _completions.close()
    if _thread is not None:
        _thread.join(_STOPPING_SECONDS)


def _forget() -> None:
    global _completions, _thread
    _completions, _thread = _native.Completions(), None


os.register_at_fork(after_in_child=_forget)
