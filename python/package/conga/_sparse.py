"""The allreduce of a sparse tensor, such as an embedding's gradient: every rank adds up all ranks' entries."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor
from torch.distributed import DistBackendError, ReduceOp

from . import _native, _steps
from ._staging import Staging, overwrite
from ._steps import Step


def all_reduce(
    run: Callable[[list[Step]], _native.Call], tensor: Tensor, op: ReduceOp, rank: int, size: int
) -> tuple[_native.Call, Callable[[], None]]:
    """Returns once the ranks have compared their sizes, with the call that moves the entries and its epilogue."""
    if op.op != ReduceOp.SUM:
        raise ValueError(f"conga has no ReduceOp.{op.op.name} of sparse tensors, only SUM")
    own, staging = tensor.detach().coalesce(), Staging()
    indices, values = own.indices(), own.values()
    header = torch.tensor([len(values), own.sparse_dim(), *own.shape])
    headers = header.new_empty(size, len(header))
    run([_steps.gather(staging, _steps.ALL_GATHER, headers, header, rank, size, 0)]).wait(inf)
    counts, forms = headers[:, 0].tolist(), headers[:, 1:].tolist()
    for other, form in enumerate(forms):
        if form != forms[0]:
            first, second = (f"shape {shape} with {sparse} sparse dimensions" for sparse, *shape in (forms[0], form))
            raise DistBackendError(f"sparse allreduce: the group's rank 0 passed {first}, but rank {other} {second}")

    all_indices = [indices.new_empty(own.sparse_dim(), count) for count in counts]
    all_values = values.new_empty(sum(counts), *values.shape[1:])
    steps = _steps.all_gather_list(staging, all_indices, indices, rank)
    steps += _steps.all_gather_list(staging, all_values.split_with_sizes(counts), values, rank)

    def add_up() -> None:
        total = torch.sparse_coo_tensor(torch.cat(all_indices, 1), all_values, own.shape, check_invariants=False)
        overwrite(tensor, total.coalesce())

    return run(steps), add_up
