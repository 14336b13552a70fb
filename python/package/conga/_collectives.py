"""The calls of a process group's backend, under the names that torch's dispatcher uses."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from math import inf
from typing import Any

from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._C._distributed_c10d import Backend
from torch.distributed import DistBackendError

from . import _native, _sparse, _steps
from ._compiler import never_compiled
from ._order import Order, plain_add_done_callback
from ._profiling import Event
from ._staging import Staging, readable
from ._steps import BARRIER, Step
from ._work import Epilogue, Transfer, Work

# torch's option classes share no base, and its stubs lack some of their fields.
Options = Any

_NO_TIME = timedelta(0)


def _only(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"conga takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


@never_compiled
class Collectives(Backend):
    """A call that some ranks could finish alone ends in a barrier. So each rank learns of a mismatch in the call that
    has it, and a rank that exits takes nothing with it that a slow one still needs."""

    def __init__(self, native: _native.Group, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._native, self._rank, self._size, self._timeout = native, rank, size, timeout.total_seconds()
        self._order, self._calls = Order(), 0
        # Calls that may end after later ones, and that a barrier therefore waits for.
        self._trailing: set[Work] = set()

    def _seconds(self, opts: Options) -> float:
        """torch gives a negative timeout for none."""
        timeout: timedelta = opts.timeout
        return timeout.total_seconds() if timeout >= _NO_TIME else self._timeout

    def _begin(self, steps: list[Step], opts: Options) -> _native.Call:
        return self._order.begin(partial(self._native.run, steps, self._seconds(opts)))

    def _make(
        self,
        title: str,
        inputs: Sequence[Tensor],
        begin: Callable[[], _native.Call],
        results: list[Tensor],
        epilogue: Callable[[], None] | None,
        opts: Options,
    ) -> Work:
        """`title` and `inputs` are for the profiler."""
        event = Event(title, inputs) if _profiler_enabled() else None
        call, trailing = begin(), self._trailing
        work = Work(call, results, Epilogue(epilogue) if epilogue else None, self._order)
        self._calls += 1
        if event is not None:
            work.record(event)
        if not opts.asyncOp:
            # The caller is about to wait anyway. If it waits here, the flight recorder needs no thread to see the end.
            if not work.is_on_stream():
                call.settle(inf)
        elif epilogue is not None:
            trailing.add(work)
            plain_add_done_callback(
                work.get_future_result(), lambda _: trailing.discard(work) if work.is_completed() else None
            )
        return work

    def _run(
        self,
        title: str,
        inputs: Sequence[Tensor],
        steps: list[Step],
        results: list[Tensor],
        staging: Staging,
        opts: Options,
    ) -> Work:
        epilogue = staging.write_back if staging else None
        return self._make(title, inputs, partial(self._begin, steps, opts), results, epilogue, opts)

    def _exchange(
        self,
        title: str,
        collective: int,
        root: int,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor | None],
        opts: Options,
    ) -> Work:
        given, results = ([each for each in tensors if each is not None] for tensors in (inputs, outputs))
        staging, (first, *others) = Staging(), given + results
        kind = _steps.data_type(first, others)
        intos = [None if each is None else staging.writable(each) for each in outputs]
        sources = [None if each is None else readable(each, intos) for each in inputs]
        make = partial(self._native.exchange, (collective, kind, root), sources, intos, self._seconds(opts))
        return self._make(title, given, partial(self._order.begin, make), results, staging.write_back, opts)

    def finish_trailing(self) -> None:
        for work in self._trailing.copy():
            with suppress(DistBackendError):
                work.finish()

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

    def barrier(self, opts: Options) -> Work:
        earlier = self._trailing.copy()

        def wait_for_earlier() -> None:
            for work in earlier:
                work.finish()

        begin = partial(self._begin, [BARRIER], opts)
        return self._make("barrier", [], begin, [], wait_for_earlier if earlier else None, opts)

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool) -> None:
        """Any barrier that times out names all the ranks that are absent."""
        self.barrier(opts).wait()

    def broadcast(self, tensors: list[Tensor], opts: Options) -> Work:
        tensor, root, staging = _only(tensors), self._member(opts.rootRank), Staging()
        buffer = readable(tensor) if root == self._rank else staging.writable(tensor)
        step = _steps.BROADCAST, _steps.data_type(tensor), 0, root, None, buffer, None
        return self._run("broadcast", tensors, [step, BARRIER], [tensor], staging, opts)

    def allreduce(self, tensors: list[Tensor], opts: Options) -> Work:
        tensor, staging = _only(tensors), Staging()
        if tensor.is_sparse:
            call, add_up = _sparse.all_reduce(
                lambda steps: self._begin(steps, opts), tensor, opts.reduceOp, self._rank, self._size
            )
            return self._make("sparse_all_reduce", tensors, lambda: call, [tensor], add_up, opts)
        step = _steps.reduce(staging, _steps.ALL_REDUCE, tensor, opts.reduceOp)
        return self._run("all_reduce", tensors, [step], [tensor], staging, opts)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options) -> Work:
        staging, op = Staging(), opts.reduceOp
        steps = [_steps.reduce(staging, _steps.ALL_REDUCE, tensor, op) for tensor in tensors]
        return self._run("all_reduce", tensors, steps, list(tensors), staging, opts)

    def reduce(self, tensors: list[Tensor], opts: Options) -> Work:
        tensor, root, staging = _only(tensors), self._member(opts.rootRank), Staging()
        if root == self._rank:
            step = _steps.reduce(staging, _steps.REDUCE, tensor, opts.reduceOp, root)
        else:
            step = _steps.contribute(tensor, opts.reduceOp, root, [])
        return self._run("reduce", tensors, [step, BARRIER], [tensor], staging, opts)

    def allgather(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        input, outputs, staging = _only(inputs), self._one_each(output_lists[0]), Staging()
        return self._run(
            "all_gather", inputs, _steps.all_gather_list(staging, outputs, input, self._rank), outputs, staging, opts
        )

    def allgather_coalesced(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        if len(output_lists) != self._size or any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ValueError(f"the outputs must be {self._size} lists, one for each rank, of {len(inputs)} tensors")
        steps, staging = [], Staging()
        for input, *outputs in zip(inputs, *output_lists, strict=True):
            steps += _steps.all_gather_list(staging, outputs, input, self._rank)
        return self._run(
            "all_gather", inputs, steps, [output for outputs in output_lists for output in outputs], staging, opts
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options) -> Work:
        staging, pairs = Staging(), zip(outputs, inputs, strict=True)
        steps = [_steps.gather(staging, _steps.ALL_GATHER, *pair, self._rank, self._size, 0) for pair in pairs]
        return self._run("all_gather", inputs, steps, list(outputs), staging, opts)

    def gather(self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        root = self._member(opts.rootRank)
        outputs = self._one_each(output_lists[0]) if root == self._rank else [None] * self._size
        return self._exchange("gather", _steps.GATHER, root, self._at(root, _only(inputs)), outputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        root, staging = self._member(opts.rootRank), Staging()
        into = output if root == self._rank else input.new_empty(0)
        step = _steps.gather(staging, _steps.GATHER, into, input, self._rank, self._size, root)
        return self._run("gather", [input], [step, BARRIER], [output], staging, opts)

    def scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Options) -> Work:
        root = self._member(opts.rootRank)
        inputs = self._one_each(input_lists[0]) if root == self._rank else [None] * self._size
        return self._exchange("scatter", _steps.SCATTER, root, inputs, self._at(root, _only(outputs)), opts)

    def reduce_scatter(self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Options) -> Work:
        output, staging, op = _only(outputs), Staging(), opts.reduceOp
        into = staging.writable(output)
        steps = [
            _steps.contribute(input, op, root, [into], into if root == self._rank else None)
            for root, input in enumerate(self._one_each(input_lists[0]))
        ]
        return self._run("reduce_scatter", input_lists[0], steps, [output], staging, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options) -> Work:
        staging, op, pairs = Staging(), opts.reduceOp, zip(outputs, inputs, strict=True)
        steps = [_steps.reduce_scatter(staging, *pair, op, self._rank, self._size) for pair in pairs]
        return self._run("reduce_scatter", inputs, steps, list(outputs), staging, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options) -> Work:
        return self._exchange("all_to_all", _steps.ALL_TO_ALL, 0, self._one_each(inputs), self._one_each(outputs), opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Options
    ) -> Work:
        staging = Staging()
        step = _steps.all_to_all(staging, output, input, output_rows, input_rows, self._size)
        return self._run("all_to_all", [input], [step], [output], staging, opts)

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        tensor = _only(tensors)
        begin = partial(self._native.send, readable(tensor), _steps.data_type(tensor), self._member(to), _checked(tag))
        return self._transfer("send", tensor, begin, Staging(), lambda: f"the send to {self._named(to)} with tag {tag}")

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Work:
        tensor, staging = _only(tensors), Staging()
        # A shorter send leaves the rest as it was.
        into, member = staging.writable(tensor, read=True), None if source is None else self._member(source)
        begin = partial(self._native.recv, into, _steps.data_type(tensor), member, _checked(tag))
        title = "recvAnySource" if source is None else "recv"
        return self._transfer(
            title, tensor, begin, staging, lambda: f"the receive from {self._named(source)} with tag {tag}"
        )

    def _transfer(
        self, title: str, tensor: Tensor, begin: Callable[[], _native.Call], staging: Staging, name: Callable[[], str]
    ) -> Work:
        event = Event(title, [tensor]) if _profiler_enabled() else None
        work = Transfer(begin(), tensor, Epilogue(staging.write_back) if staging else None, self._timeout, name)
        if event is not None:
            work.record(event)
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _named(self, rank: int | None) -> str:
        return "any rank" if rank is None else f"rank {self._native.id_of(rank)}"


def _checked(tag: int) -> int:
    if not 0 <= tag < 1 << 31:
        raise ValueError(f"a tag is from 0 to 2**31 - 1, not {tag}")
    return tag
