"""Puts torch's collectives, dtypes and reductions in Conga's terms."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ._native import COLLECTIVES, DATA_TYPES, OPERATIONS
from ._staging import Staging, is_block, overwrite, readable

# The collective, type and operation; the root; the input, unless it works in place; the output; an alltoall's counts.
Step = tuple[int, int, int, int, Tensor | None, Tensor | None, tuple[list[int], list[int]] | None]

ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, GATHER, REDUCE, REDUCE_SCATTER, SCATTER = map(
    COLLECTIVES.index,
    ["allgather", "allreduce", "alltoall", "broadcast", "gather", "reduce", "reduce_scatter", "scatter"],
)
BARRIER: Step = (COLLECTIVES.index("barrier"), 0, 0, 0, None, None, None)

_INTEGERS = {
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint32: "u32",
    torch.uint64: "u64",
}
_FLOATS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
_COMPLEX = {torch.complex32: "f16", torch.complex64: "f32", torch.complex128: "f64"}
_TYPES = {dtype: DATA_TYPES.index(name) for dtype, name in (_INTEGERS | _FLOATS | _COMPLEX).items()}
_BYTE = DATA_TYPES.index("u8")

_LINEAR = {ReduceOp.SUM: "sum", ReduceOp.AVG: "average"}
_ARITHMETIC = _LINEAR | {ReduceOp.PRODUCT: "product", ReduceOp.MIN: "min", ReduceOp.MAX: "max"}
_BITWISE = {ReduceOp.BAND: "bitand", ReduceOp.BOR: "bitor", ReduceOp.BXOR: "bitxor"}
_LOGICAL = _BITWISE | {ReduceOp.SUM: "max", ReduceOp.PRODUCT: "min", ReduceOp.MIN: "min", ReduceOp.MAX: "max"}
_REDUCTIONS = {
    (dtype, op): (_TYPES.get(dtype, _BYTE), OPERATIONS.index(name))
    for dtypes, ops in [
        (list(_INTEGERS), _ARITHMETIC | _BITWISE),
        (list(_FLOATS), _ARITHMETIC),
        (list(_COMPLEX), _LINEAR),
        ([torch.bool], _LOGICAL),
    ]
    for dtype in dtypes
    for op, name in ops.items()
}


def data_type(tensor: Tensor, others: Sequence[Tensor] = ()) -> int:
    """Types that Conga does not know move as bytes."""
    dtype = tensor.dtype
    for other in others:
        if other.dtype is not dtype:
            raise ValueError(f"a call's tensors must have one dtype, not {dtype} and {other.dtype}")
    return _TYPES.get(dtype, _BYTE)


def _reduction(tensor: Tensor, op: ReduceOp) -> tuple[int, int, Tensor]:
    """The type, the operation, and what this rank contributes."""
    kind = op.op
    found = _REDUCTIONS.get((tensor.dtype, kind))
    if found is not None:
        return *found, tensor
    if kind == ReduceOp.PREMUL_SUM and tensor.dtype in _FLOATS:
        return *_REDUCTIONS[tensor.dtype, ReduceOp.SUM], (tensor.detach() * op.factor).to(tensor.dtype).view_as(tensor)
    raise ValueError(f"conga has no ReduceOp.{kind.name} of {tensor.dtype}")


def reduce(staging: Staging, collective: int, tensor: Tensor, op: ReduceOp, root: int = 0) -> Step:
    """An allreduce, or the root's part in a reduce."""
    kind, operation, own = _reduction(tensor, op)
    if own is not tensor:
        overwrite(tensor, own)
    return collective, kind, operation, root, None, staging.writable(tensor, read=True), None


def contribute(tensor: Tensor, op: ReduceOp, root: int, outputs: Sequence[Tensor], into: Tensor | None = None) -> Step:
    """A part in a reduce that leaves `tensor` as it is."""
    data_type(tensor, outputs)
    kind, operation, own = _reduction(tensor, op)
    return REDUCE, kind, operation, root, readable(own, outputs), into, None


def reduce_scatter(staging: Staging, output: Tensor, input: Tensor, op: ReduceOp, rank: int, size: int) -> Step:
    data_type(input, [output])
    kind, operation, own = _reduction(input, op)
    if is_block(output, own, rank, size):
        return REDUCE_SCATTER, kind, operation, 0, None, own, None
    into = staging.writable(output)
    return REDUCE_SCATTER, kind, operation, 0, readable(own, [into]), into, None


def gather(staging: Staging, collective: int, output: Tensor, input: Tensor, rank: int, size: int, root: int) -> Step:
    """An allgather or a gather, into one tensor."""
    kind = data_type(input, [output])
    if is_block(input, output, rank, size):
        return collective, kind, 0, root, None, output, None
    into = staging.writable(output)
    return collective, kind, 0, root, readable(input, [into]), into, None


def all_gather_list(staging: Staging, outputs: Sequence[Tensor], input: Tensor, rank: int) -> list[Step]:
    """A broadcast from each rank, straight into its tensor. They may differ in length."""
    kind, intos = data_type(input, outputs), [staging.writable(output) for output in outputs]
    own = None if is_block(input, intos[rank], 0, 1) else readable(input, intos)
    return [(BROADCAST, kind, 0, root, own if root == rank else None, into, None) for root, into in enumerate(intos)]


def all_to_all(
    staging: Staging, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], size: int
) -> Step:
    kind, into = data_type(input, [output]), staging.writable(output)
    counts = _counts("input", input, input_rows, size), _counts("output", output, output_rows, size)
    return ALL_TO_ALL, kind, 0, 0, readable(input, [into]), into, counts if input_rows or output_rows else None


def _counts(name: str, tensor: Tensor, splits: Sequence[int], size: int) -> list[int]:
    """How many of Conga's elements each rank's share of the rows holds."""
    rows = tensor.shape[0] if tensor.dim() else 1
    if not splits:
        if rows % size:
            raise ValueError(f"the {name}'s {rows} rows do not divide among {size} ranks")
        splits = [rows // size] * size
    elif len(splits) != size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(f"the {name}'s split sizes {list(splits)} do not share its {rows} rows among {size} ranks")
    numbers = 2 if tensor.dtype in _COMPLEX else 1 if tensor.dtype in _TYPES else tensor.itemsize
    row = tensor.numel() // max(rows, 1) * numbers
    return [split * row for split in splits]
