"""Keeps torch.compile out of this package.

It takes up any Python frame that starts beneath a compiled function, as these do when DDP's C++ calls a group.
`torch.compiler.disable` would import the whole compiler, and slow every call.
"""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Class = TypeVar("Class", bound=type)


def never_compiled(cls: Class) -> Class:
    """Covers the class's methods, and all that they call."""
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return cls
