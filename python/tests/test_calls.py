"""What Gloo cannot be asked, against arithmetic."""

import gc
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import assert_same_bits, run, until, values
from torch.distributed import ReduceOp
from torch.profiler import profile

F64 = torch.float64


def uneven_lists(rank, size):
    lengths = [70_001, 0, 5][:size]
    outputs = [torch.empty(length) for length in lengths]
    dist.all_gather(outputs, values(lengths[rank], torch.float32, rank))
    for source, output in enumerate(outputs):
        assert_same_bits(output, values(lengths[source], torch.float32, source))

    def block(source, destination):
        return values(lengths[(source + 2 * destination) % size], torch.int64, source, destination)

    outputs = [torch.zeros_like(block(source, rank)) for source in range(size)]
    dist.all_to_all(outputs, [block(rank, destination) for destination in range(size)])
    for source, output in enumerate(outputs):
        assert_same_bits(output, block(source, rank))

    output = torch.empty(lengths[rank], dtype=F64)
    dist.reduce_scatter(output, [values(lengths[other], F64, rank, other) for other in range(size)], ReduceOp.AVG)
    torch.testing.assert_close(output, sum(values(lengths[rank], F64, source, rank) for source in range(size)) / size)


def overlapping(rank, size):
    for length, dtype, viewers in [(7, F64, range(size)), (200_003, torch.bfloat16, [1]), (9, torch.bfloat16, [0])]:
        parts = [values(length, dtype, source) for source in range(size)]
        whole = torch.zeros(size * length, dtype=dtype)
        own = whole.chunk(size)[rank].copy_(parts[rank])
        dist.all_gather_single(whole, own if rank in viewers else own.clone())
        assert_same_bits(whole, torch.cat(parts))

        outputs = list(whole.zero_().chunk(size))
        own.copy_(parts[rank])
        dist.all_gather(outputs, own if rank in viewers else own.clone())
        assert_same_bits(whole, torch.cat(parts))

        wholes = [values(size * length, dtype, source) for source in range(size)]
        total = sum(each.double() for each in wholes).to(dtype).chunk(size)[rank]
        for block in [rank, 0]:
            whole = wholes[rank].clone()
            output = whole.chunk(size)[block] if rank in viewers else torch.empty_like(total)
            dist.reduce_scatter_single(output, whole)
            torch.testing.assert_close(output, total)

        whole = wholes[rank].clone()
        dist.all_to_all_single(whole, whole)
        assert_same_bits(whole, torch.cat([each.chunk(size)[rank] for each in wholes]))


def odd_tensors(rank, size):
    total = sum(range(size))
    dist.all_reduce(scalar := torch.tensor(rank))
    assert scalar == total

    everyone = [values((4, 6), F64, source) for source in range(size)]
    parameter = torch.nn.Parameter(everyone[rank].clone())
    dist.all_reduce(parameter[:, ::2])
    torch.testing.assert_close(parameter.detach()[:, ::2], sum(everyone)[:, ::2])
    assert_same_bits(parameter.detach()[:, 1::2], everyone[rank][:, 1::2])

    with torch.inference_mode():
        inferred = everyone[rank].clone().t()
    dist.all_reduce(inferred, async_op=True).get_future().wait()
    torch.testing.assert_close(inferred, sum(everyone).t())

    numbers = [values(size, torch.complex64, source) for source in range(size)]
    dist.reduce_scatter_single(output := torch.empty(1, dtype=torch.complex64), numbers[rank].conj())
    torch.testing.assert_close(output[0], sum(numbers)[rank].conj())

    dist.all_gather_single(repeated := torch.empty(size * 5), torch.tensor([float(rank)]).expand(5))
    assert repeated.tolist() == [source for source in range(size) for _ in range(5)]


def more_reductions(rank, size):
    everyone = [values(33, F64, source) for source in range(size)]
    dist.all_reduce(scaled := everyone[rank].clone(), ReduceOp.PREMUL_SUM(0.25))
    torch.testing.assert_close(scaled, sum(everyone) / 4)
    dist.reduce_scatter_single(part := torch.empty(1, dtype=F64), everyone[rank][:size], ReduceOp.PREMUL_SUM(3.0))
    torch.testing.assert_close(part[0], 3 * sum(everyone)[rank])

    dist.reduce(kept := everyone[rank].clone(), 0)
    torch.testing.assert_close(kept, values(33, F64, rank) if rank else sum(everyone))

    dist.all_reduce(mean := torch.tensor([7 * rank, -7 * rank]), ReduceOp.AVG)
    assert mean.tolist() == [7 * (size - 1) // 2, -(7 * (size - 1) // 2)]
    dist.all_reduce(largest := torch.tensor([2**31 * (rank == 0), rank], dtype=torch.uint32), ReduceOp.MAX)
    assert largest.tolist() == [2**31, size - 1]


def nothing_is_copied(rank, size):
    whole, other, part = torch.ones(size * 1000), torch.ones(size * 1000), torch.ones(1000)
    parts, others = [torch.ones(1000) for _ in range(size)], [torch.ones(1000) for _ in range(size)]
    own = whole.chunk(size)[rank]
    with profile() as plain:
        dist.all_reduce(whole)
        dist.broadcast(whole, 0)
        dist.reduce(whole, 0)
        dist.all_gather(parts, part)
        dist.all_gather_single(whole, part)
        dist.all_gather_single(whole, own)
        dist.reduce_scatter(part, parts)
        dist.reduce_scatter_single(part, whole)
        dist.gather(part, parts if rank == 0 else None)
        dist.scatter(part, parts if rank == 0 else None)
        dist.all_to_all(others, parts)
        dist.all_to_all_single(other, whole)
        receive = dist.irecv(other, (rank - 1) % size)
        dist.isend(whole, (rank + 1) % size).wait()
        receive.wait()
    with profile() as strided:
        dist.all_reduce(whole[::2])
    assert [event.name for event in plain.events() if event.name.startswith("aten::")] == []
    assert "aten::copy_" in [event.name for event in strided.events()]


def many_outstanding(rank, size):
    def tensor(source, index):
        return values(1 + index**3, torch.int64, source, index)

    tensors = [tensor(rank, index) for index in range(50)]
    works = [dist.all_reduce(each, async_op=True) for each in tensors]
    for index, work in reversed(list(enumerate(works))):
        (result,) = work.get_future().then(lambda done: done.value()).wait() if index % 2 else work.result()
        assert result.data_ptr() == tensors[index].data_ptr() and work.is_completed()
        assert_same_bits(result, sum(tensor(source, index) for source in range(size)))


def barrier_finishes_earlier_calls(rank, size):
    strided, outputs = torch.full((40_000, 2), rank)[:, 0], [torch.empty(1_000_000) for _ in range(size)]
    dist.all_reduce(strided, async_op=True)
    dist.all_to_all(outputs, [values(1_000_000, torch.float32, rank, other) for other in range(size)], async_op=True)
    dist.barrier()
    copies = [strided.clone(), *map(torch.clone, outputs)]
    assert copies[0].eq(sum(range(size))).all()
    for source, output in enumerate(copies[1:]):
        assert_same_bits(output, values(1_000_000, torch.float32, source, rank))


def callbacks_may_wait_for_calls(rank, size):
    def add_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    tensor = torch.full((300_000,), float(rank + 1))
    result = dist.all_reduce(tensor, async_op=True).get_future().then(add_again).wait()
    assert result.eq(size * sum(range(1, size + 1))).all()


def threads_use_their_own_groups(rank, size):
    groups, sums = [dist.new_group() for _ in range(4)], {}

    def work(index):
        for turn in range(100):
            dist.all_reduce(tensor := torch.tensor([rank, index, turn]), group=groups[index])
            sums[index, turn] = tensor.tolist()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sums == {(i, turn): [sum(range(size)), size * i, size * turn] for i in range(4) for turn in range(100)}


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    "body",
    [
        *[uneven_lists, overlapping, odd_tensors, more_reductions, nothing_is_copied, many_outstanding],
        *[barrier_finishes_earlier_calls, callbacks_may_wait_for_calls, threads_use_their_own_groups],
    ],
)
def test_calls(body, size):
    run(size, body)


def unfinished(rank, size):
    signals = dist.new_group()
    if rank == 1:
        dist.barrier(signals)
        dist.all_reduce(total := torch.ones(500_000))
        assert_same_bits(total, values(500_000) + 1)
        dist.send(torch.tensor([1, 2]), 0)
        return
    tensor, room = values(500_000), torch.full((4, 2), 9)[:, 0]
    work, receive, kept = dist.all_reduce(tensor, async_op=True), dist.irecv(room, 1), weakref.ref(tensor)
    future = work.get_future()
    for each in work, receive:
        assert not each.is_completed()
        with pytest.raises(dist.DistBackendError, match=r"within the 0:00:00.020000 that wait\(\) was given"):
            each.wait(timedelta(milliseconds=20))
    assert not future.done()
    del tensor, work, future
    gc.collect()
    assert kept() is not None
    dist.barrier(signals)
    until(receive.is_completed)
    assert room.tolist() == [1, 2, 9, 9] and receive._source_rank() == 1
    until(lambda: receive.is_completed() and gc.collect() >= 0 and kept() is None)


def test_a_call_outlives_its_handle_and_a_short_wait_and_then_lets_its_tensor_go():
    run(2, unfinished)


def gather_into_one(rank, size):
    for root in range(size):
        whole = torch.empty(size * 7) if rank == root else None
        dist.gather_single(values(7, torch.float32, rank), whole, root)
        if rank == root:
            assert_same_bits(whole, torch.cat([values(7, torch.float32, source) for source in range(size)]))


def test_gather_single():
    run(3, gather_into_one)
