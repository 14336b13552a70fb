"""Conga as a torch.distributed backend: import it, and call `init_process_group("conga")`."""

from . import _backend

_backend.register()
