"""Conga as a torch.distributed backend: call `init_process_group("conga")`."""

import torch

# On an older torch, a call of a backend that is written in Python never counts as completed.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 16):
    raise ImportError(f"conga needs torch 2.16 or later, not {torch.__version__}")

from . import _backend
from ._group import Agreement, agree

__all__ = ["Agreement", "agree"]

_backend.register()
