"""Contiguous stand-ins for tensors whose memory Conga cannot use directly."""

from collections.abc import Iterable

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory is its elements, in order and aligned."""
    return (
        tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        and (address := tensor.data_ptr()) % tensor.itemsize == 0
        # A wrapper, such as a functional collective's result, has no address.
        and (address != 0 or type(tensor) is Tensor or tensor.nbytes == 0)
    )


def _blank(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        raise ValueError(f"conga takes {tensor.layout} tensors only in all_reduce, and only as sparse_coo")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _copy(tensor: Tensor) -> Tensor:
    return _blank(tensor).copy_(tensor.detach())


def readable(tensor: Tensor, outputs: Iterable[Tensor | None] = ()) -> Tensor:
    """The tensor, or a copy if it is not plain or the call overwrites it through one of `outputs`."""
    if not is_plain(tensor):
        return _copy(tensor)
    start = tensor.data_ptr()
    end = start + tensor.nbytes
    for output in outputs:
        if output is not None and max(start, other := output.data_ptr()) < min(end, other + output.nbytes):
            return _copy(tensor)
    return tensor


def is_block(part: Tensor, whole: Tensor, index: int, blocks: int) -> bool:
    """Whether `part` is a view of that block of `whole`, so that a call can work in place."""
    return (
        is_plain(part)
        and is_plain(whole)
        and part.nbytes * blocks == whole.nbytes > 0
        and part.data_ptr() == whole.data_ptr() + index * part.nbytes
    )


class Staging(list[tuple[Tensor, Tensor]]):
    """One call's outputs that have stand-ins, each with its stand-in."""

    __slots__ = ()

    def writable(self, tensor: Tensor, *, read: bool = False) -> Tensor:
        if is_plain(tensor):
            return tensor
        stand_in = _copy(tensor) if read else _blank(tensor)
        self.append((tensor, stand_in))
        return stand_in

    def write_back(self) -> None:
        for tensor, stand_in in self:
            overwrite(tensor, stand_in)
        self.clear()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    # This mode may write parameters, and tensors that were made under it on another thread.
    with torch.inference_mode():
        tensor.copy_(values)
    if tensor.is_cuda:
        # A finished call's results are ready on every stream.
        torch.cuda.current_stream(tensor.device).synchronize()
