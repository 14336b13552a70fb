"""Every operation gives what Gloo gives. Gloo always gets contiguous tensors, since it misreads some others."""

import itertools
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from ranks import assert_same_bits, run, values
from torch.distributed import ReduceOp

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ORDERED = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
REDUCTIONS = [
    *itertools.product(INTEGERS, [*ORDERED, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]),
    *itertools.product(FLOATS, [*ORDERED, ReduceOp.AVG]),
    *itertools.product([torch.complex64, torch.complex128], [ReduceOp.SUM, ReduceOp.AVG]),
]
# Gloo lacks some of these, and gets their bytes.
MOVED = [*INTEGERS, *FLOATS, torch.complex64, torch.int16, torch.uint32, torch.uint64, torch.float8_e4m3fn]


def gapped(tensor):
    return tensor.new_empty(*tensor.shape, 2)[..., 1].copy_(tensor)


def transposed(tensor):
    return tensor.new_empty(tensor.shape[::-1]).t().copy_(tensor)


def at_an_offset(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def misaligned(tensor):
    memory = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return memory.view(tensor.shape).copy_(tensor)


@dataclass
class Case:
    group: dist.ProcessGroup
    dtype: torch.dtype = torch.float32
    op: ReduceOp = ReduceOp.SUM
    rows: int = 11
    lay_out: object = torch.clone
    async_op: bool = False

    def __post_init__(self):
        self.rank, self.size = self.group.rank(), self.group.size()
        self.root, self._made = self.size - 1, itertools.count()

    def tensor(self, rows=None):
        """Outputs start with values too, so that one that is left unwritten shows."""
        shape = (self.rows if rows is None else rows, 3)
        return self.lay_out(values(shape, self.dtype, self.rank, next(self._made)))

    def tensors(self, count=None):
        return [self.tensor() for _ in range(self.size if count is None else count)]

    def __call__(self, collective, *arguments, **named):
        work = collective(*arguments, group=self.group, async_op=self.async_op, **named)
        assert (work is not None) == self.async_op
        if work is not None:
            work.wait()


def all_reduce(case):
    case(dist.all_reduce, tensor := case.tensor(), case.op)
    return [tensor]


def all_reduce_coalesced(case):
    case(dist.all_reduce_coalesced, tensors := [case.tensor(), case.tensor(1), case.tensor(case.rows + 2)], case.op)
    return tensors


def reduce(case):
    case(dist.reduce, tensor := case.tensor(), case.root, case.op)
    # Gloo leaves partial results on the other ranks.
    return [tensor] if case.rank == case.root else []


def reduce_scatter(case):
    case(dist.reduce_scatter, output := case.tensor(), case.tensors(), case.op)
    return [output]


def reduce_scatter_single(case):
    case(dist.reduce_scatter_single, output := case.tensor(), input := case.tensor(case.rows * case.size), case.op)
    return [output, input]


def broadcast(case):
    case(dist.broadcast, tensor := case.tensor(), case.root)
    return [tensor]


def all_gather(case):
    case(dist.all_gather, outputs := case.tensors(), input := case.tensor())
    return [*outputs, input]


def all_gather_single(case):
    case(dist.all_gather_single, output := case.tensor(case.rows * case.size), input := case.tensor())
    return [output, input]


def all_gather_coalesced(case):
    outputs = [[case.tensor(), case.tensor(2)] for _ in range(case.size)]
    case(dist.all_gather_coalesced, outputs, [case.tensor(), case.tensor(2)])
    return sum(outputs, [])


def gather(case):
    case(dist.gather, input := case.tensor(), outputs := case.tensors() if case.rank == case.root else [], case.root)
    return [*outputs, input]


def scatter(case):
    case(dist.scatter, output := case.tensor(), inputs := case.tensors() if case.rank == case.root else [], case.root)
    return [output, *inputs]


def all_to_all(case):
    outputs, inputs = case.tensors(), case.tensors()
    if case.group.name() == "conga":
        case(dist.all_to_all, outputs, inputs)
        return outputs
    # Some versions of Gloo have only the single form.
    case(dist.all_to_all_single, output := torch.cat(outputs), torch.cat(inputs))
    return output.tensor_split(case.size)


def all_to_all_single(case):
    case(dist.all_to_all_single, output := case.tensor(case.rows * case.size), case.tensor(case.rows * case.size))
    return [output]


def all_to_all_uneven(case):
    def rows(source, destination):
        return (2 * source + destination) % 4 * case.rows

    sent, received = ([rows(*(case.rank, other)[::way]) for other in range(case.size)] for way in (1, -1))
    case(dist.all_to_all_single, output := case.tensor(sum(received)), case.tensor(sum(sent)), received, sent)
    return [output]


def send_and_recv(case):
    following, previous = (case.rank + 1) % case.size, (case.rank - 1) % case.size
    first, second, *outgoing = case.tensors(4)
    sends = [dist.isend(tensor, following, case.group, tag) for tag, tensor in enumerate(outgoing)]
    assert dist.recv(second, previous, case.group, tag=1) == previous
    assert dist.recv(first, None, case.group, tag=0) == previous
    for send in sends:
        send.wait()
    return [first, second]


def batch_isend_irecv(case):
    others = [other for other in range(case.size) if other != case.rank]
    outgoing, incoming = case.tensors(), case.tensors()
    operations = [dist.P2POp(dist.irecv, incoming[other], other, case.group) for other in others]
    operations += [dist.P2POp(dist.isend, outgoing[other], other, case.group) for other in others]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return incoming


REDUCING = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_single]
MOVING = [
    *[broadcast, all_gather, all_gather_single, all_gather_coalesced, gather, scatter],
    *[all_to_all, all_to_all_single, all_to_all_uneven, send_and_recv, batch_isend_irecv],
]
VARIATIONS = [
    {"async_op": True},
    {"rows": 0},
    {"rows": 1},
    {"rows": 5_471},
    {"rows": 100_003, "async_op": True},
    *({"lay_out": lay_out} for lay_out in [gapped, transposed, at_an_offset, misaligned]),
    {"lay_out": gapped, "async_op": True, "rows": 30_011},
]


def as_bytes(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(torch.uint8)


def compare(rank, size, operation):
    warnings.simplefilter("ignore", FutureWarning)
    gloo, reduces = dist.new_group(backend="gloo"), operation in REDUCING
    types = [{"dtype": dtype, "op": op} for dtype, op in REDUCTIONS] if reduces else [{"dtype": each} for each in MOVED]
    for options in types + VARIATIONS:
        print(f"rank {rank}: {options}", flush=True)
        ours = operation(Case(dist.group.WORLD, **options))
        reference = options | {"lay_out": torch.clone if reduces else as_bytes, "async_op": False}
        if options.get("rows") == 0 and operation is not all_reduce_coalesced and operation is not all_gather_coalesced:
            assert all(each.shape == (0, 3) for each in ours)
            continue
        for one, other in zip(ours, operation(Case(gloo, **reference)), strict=True):
            if not reduces:
                assert_same_bits(as_bytes(one), other)
            elif one.dtype in INTEGERS:
                assert_same_bits(one, other)
            else:
                # Gloo rounds every partial result, and in another order.
                torch.testing.assert_close(one, other, rtol=0, atol=16 * torch.finfo(one.dtype).eps)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("operation", REDUCING + MOVING)
def test_an_operation_gives_what_gloo_gives(operation, size):
    run(size, compare, operation)


@pytest.mark.parametrize("operation", [all_reduce, reduce_scatter_single, all_gather, all_to_all, send_and_recv])
def test_over_the_encrypted_lanes_too(operation):
    run(3, compare_over_the_network, operation, backend=None)


def compare_over_the_network(rank, size, store, operation):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONGA_LANES", "quic,tls")
        dist.init_process_group("conga", store, world_size=size, rank=rank)
    compare(rank, size, operation)


def test_calls_on_one_tensor_keep_their_order_between_hosts():
    run(3, sum_over_and_over, backend=None)


def sum_over_and_over(rank, size, store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONGA_LANES", "quic,tls")
        dist.init_process_group("conga", store, world_size=size, rank=rank)
    tensor = torch.arange(50_001) + rank
    for work in [dist.all_reduce(tensor, async_op=True) for _ in range(6)]:
        work.wait()
    assert torch.equal(tensor, (size * torch.arange(50_001) + sum(range(size))) * size**5)


def objects(rank, size, group):
    mine = {"rank": rank, "text": "é" * (1 + 40_000 * rank)}
    everyone, gathered, scattered = [None] * size, [None] * size if rank == 1 else None, [None]
    listed, received = [mine, rank], [None, None]
    dist.all_gather_object(everyone, mine, group)
    dist.gather_object(mine, gathered, 1, group)
    dist.scatter_object_list(scattered, [("for", other, "x" * other) for other in range(size)], 0, group)
    dist.broadcast_object_list(listed, size - 1, group)
    if rank == 1:
        dist.send_object_list([mine, "more"], 0, group)
    elif rank == 0:
        assert dist.recv_object_list(received, 1, group) == 1
    return everyone, gathered, scattered, listed, received


def compare_objects(rank, size):
    assert objects(rank, size, None) == objects(rank, size, dist.new_group(backend="gloo"))


@pytest.mark.parametrize("size", [2, 3])
def test_objects(size):
    run(size, compare_objects)


def compare_sparse(rank, size):
    gloo = dist.new_group(backend="gloo")
    for sparse_dimensions, async_op in itertools.product([1, 2], [False, True]):
        # Rank 0 has no entries.
        dense = values((13, 5), torch.float64, rank) * (values((13, 1), torch.float64, rank, 1) < rank - 1)
        ours, theirs = dense.to_sparse(sparse_dimensions), dense.to_sparse(sparse_dimensions)
        Case(dist.group.WORLD, async_op=async_op)(dist.all_reduce, ours)
        dist.all_reduce(theirs, group=gloo)
        assert ours.is_sparse and ours._nnz() == theirs._nnz() > 0
        torch.testing.assert_close(ours.to_dense(), theirs.to_dense())


@pytest.mark.parametrize("size", [2, 3])
def test_sparse_all_reduce(size):
    run(size, compare_sparse)
