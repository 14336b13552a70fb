"""The calls of a process group, under the names that torch uses."""

# Of the overloads in torch's stubs, these are the ones that torch.distributed calls.
# mypy: disable-error-code="override,assignment"

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from . import _native, _sparse, _steps
from ._compiler import never_compiled
from ._staging import Staging, readable
from ._steps import BARRIER, Step
from ._work import Epilogue, Transfer, Work

# torch's option classes share no base, and its stubs lack some of their fields.
Options = Any

_NO_TIME = timedelta(0)
_SUM, _ROOT_0, _PLAIN = c10d.AllreduceOptions(), c10d.BroadcastOptions(), c10d.BarrierOptions()


def _only(tensors: Sequence[Tensor] | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"conga takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


@never_compiled
class Collectives(dist.ProcessGroup):
    """A call that some ranks could finish alone ends in a barrier. So each rank learns of a mismatch in the call that
    has it, and a rank that exits takes nothing with it that a slow one still needs."""

    def __init__(self, native: _native.Group, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._native, self._rank, self._size, self._timeout = native, rank, size, timeout.total_seconds()
        # Calls that may end after later ones, and that a barrier therefore waits for.
        self._trailing: set[Work] = set()

    def _seconds(self, opts: Options) -> float:
        timeout: timedelta = opts.timeout
        return timeout.total_seconds() if timeout > _NO_TIME else self._timeout

    def _run(self, steps: list[Step], results: list[Tensor], staging: Staging, opts: Options) -> Work:
        call = self._native.run(steps, self._seconds(opts))
        return self._trail(call, results, staging.write_back, opts) if staging else Work(call, results)

    def _trail(self, call: _native.Call, results: list[Tensor], epilogue: Callable[[], None], opts: Options) -> Work:
        work, trailing = Work(call, results, Epilogue(epilogue)), self._trailing
        if opts.asyncOp:
            trailing.add(work)
            work.get_future().add_done_callback(lambda _: trailing.discard(work))
        return work

    def _exchange(
        self,
        collective: int,
        root: int,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor | None],
        opts: Options,
    ) -> Work:
        staging, results = Staging(), [each for each in outputs if each is not None]
        first, *others = [each for each in inputs if each is not None] + results
        kind = _steps.data_type(first, others)
        intos = [None if each is None else staging.writable(each) for each in outputs]
        sources = [None if each is None else readable(each, intos) for each in inputs]
        call = self._native.exchange(collective, kind, root, sources, intos, self._seconds(opts))
        return self._trail(call, results, staging.write_back, opts)

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return rank

    def _one_each(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if len(tensors) != self._size:
            raise ValueError(f"the list holds {len(tensors)} tensors for {self._size} ranks")
        return list(tensors)

    def _at(self, rank: int, tensor: Tensor) -> list[Tensor | None]:
        return [tensor if other == rank else None for other in range(self._size)]

    def barrier(self, opts: Options = _PLAIN) -> Work:
        call, earlier = self._native.run([BARRIER], self._seconds(opts)), self._trailing.copy()

        def wait_for_earlier() -> None:
            for work in earlier:
                work.wait()

        return Work(call, [], Epilogue(wait_for_earlier) if earlier else None)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Any barrier that times out names all the ranks that are absent."""
        opts = c10d.BarrierOptions()
        opts.timeout = timeout or _NO_TIME
        self.barrier(opts).wait()

    def broadcast(self, tensors: list[Tensor], opts: Options = _ROOT_0) -> Work:
        tensor, root, staging = _only(tensors), self._member(opts.rootRank), Staging()
        buffer = readable(tensor) if root == self._rank else staging.writable(tensor)
        step = _steps.BROADCAST, _steps.data_type(tensor), 0, root, None, buffer, None
        return self._run([step, BARRIER], [tensor], staging, opts)

    def allreduce(self, tensors: list[Tensor], opts: Options = _SUM) -> Work:
        tensor, staging = _only(tensors), Staging()
        if tensor.is_sparse:
            call, add_up = _sparse.all_reduce(
                lambda steps: self._native.run(steps, self._seconds(opts)),
                tensor,
                opts.reduceOp,
                self._rank,
                self._size,
            )
            return self._trail(call, [tensor], add_up, opts)
        return self._run([_steps.reduce(staging, _steps.ALL_REDUCE, tensor, opts.reduceOp)], [tensor], staging, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options = _SUM) -> Work:
        staging, op = Staging(), opts.reduceOp
        steps = [_steps.reduce(staging, _steps.ALL_REDUCE, tensor, op) for tensor in tensors]
        return self._run(steps, list(tensors), staging, opts)

    def reduce(self, tensors: list[Tensor], opts: Options) -> Work:
        tensor, root, staging = _only(tensors), self._member(opts.rootRank), Staging()
        if root == self._rank:
            step = _steps.reduce(staging, _steps.REDUCE, tensor, opts.reduceOp, root)
        else:
            step = _steps.contribute(tensor, opts.reduceOp, root, [])
        return self._run([step, BARRIER], [tensor], staging, opts)

    def allgather(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Options = _PLAIN) -> Work:
        input, outputs, staging = _only(inputs), self._one_each(output_lists[0]), Staging()
        return self._run(_steps.all_gather_list(staging, outputs, input, self._rank), outputs, staging, opts)

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Options = _PLAIN
    ) -> Work:
        if len(output_lists) != self._size or any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ValueError(f"the outputs must be {self._size} lists, one for each rank, of {len(inputs)} tensors")
        steps, staging = [], Staging()
        for input, *outputs in zip(inputs, *output_lists, strict=True):
            steps += _steps.all_gather_list(staging, outputs, input, self._rank)
        return self._run(steps, [output for outputs in output_lists for output in outputs], staging, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = _PLAIN) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = _PLAIN) -> Work:
        staging, pairs = Staging(), zip(outputs, inputs, strict=True)
        steps = [_steps.gather(staging, _steps.ALL_GATHER, *pair, self._rank, self._size, 0) for pair in pairs]
        return self._run(steps, list(outputs), staging, opts)

    def gather(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Options = _ROOT_0) -> Work:
        root = self._member(opts.rootRank)
        outputs = self._one_each(output_lists[0]) if root == self._rank else [None] * self._size
        return self._exchange(_steps.GATHER, root, self._at(root, _only(inputs)), outputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Options = _ROOT_0) -> Work:
        root, staging = self._member(opts.rootRank), Staging()
        into = output if root == self._rank else input.new_empty(0)
        step = _steps.gather(staging, _steps.GATHER, into, input, self._rank, self._size, root)
        return self._run([step, BARRIER], [output], staging, opts)

    def scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Options = _ROOT_0) -> Work:
        root = self._member(opts.rootRank)
        inputs = self._one_each(input_lists[0]) if root == self._rank else [None] * self._size
        return self._exchange(_steps.SCATTER, root, inputs, self._at(root, _only(outputs)), opts)

    def reduce_scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Options = _SUM) -> Work:
        output, staging, op = _only(outputs), Staging(), opts.reduceOp
        into = staging.writable(output)
        steps = [
            _steps.contribute(input, op, root, [into], into if root == self._rank else None)
            for root, input in enumerate(self._one_each(input_lists[0]))
        ]
        return self._run(steps, [output], staging, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = _SUM) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = _SUM
    ) -> Work:
        staging, op, pairs = Staging(), opts.reduceOp, zip(outputs, inputs, strict=True)
        steps = [_steps.reduce_scatter(staging, *pair, op, self._rank, self._size) for pair in pairs]
        return self._run(steps, list(outputs), staging, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = _PLAIN) -> Work:
        return self._exchange(_steps.ALL_TO_ALL, 0, self._one_each(inputs), self._one_each(outputs), opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Options = _PLAIN
    ) -> Work:
        staging = Staging()
        step = _steps.all_to_all(staging, output, input, output_rows, input_rows, self._size)
        return self._run([step], [output], staging, opts)

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        tensor = _only(tensors)
        call = self._native.send(readable(tensor), _steps.data_type(tensor), self._member(to), _checked(tag))
        return Transfer(call, tensor, None, self._timeout, lambda: f"the send to {self._named(to)} with tag {tag}")

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Work:
        tensor, staging = _only(tensors), Staging()
        # A shorter send leaves the rest as it was.
        into, member = staging.writable(tensor, read=True), None if source is None else self._member(source)
        call = self._native.recv(into, _steps.data_type(tensor), member, _checked(tag))
        epilogue = Epilogue(staging.write_back) if staging else None
        return Transfer(
            call, tensor, epilogue, self._timeout, lambda: f"the receive from {self._named(source)} with tag {tag}"
        )

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _named(self, rank: int | None) -> str:
        return "any rank" if rank is None else f"rank {self._native.id_of(rank)}"

    # Older names, which scripts and torch's C++ still use.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    recvAnysource = recv_anysource
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced


def _checked(tag: int) -> int:
    if not 0 <= tag < 1 << 31:
        raise ValueError(f"a tag is from 0 to 2**31 - 1, not {tag}")
    return tag
