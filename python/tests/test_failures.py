"""Mismatches, deaths, timeouts, Ctrl-C and exits."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import FORKED, PATIENCE, SPAWNED, Ranks, assert_same_bits, run, skips_destroy, until, values
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel


def fails(pattern):
    return pytest.raises(dist.DistBackendError, match=pattern)


def mismatches(rank, size):
    odd = rank == 1

    def ones(length=4, **options):
        return torch.ones(length, **options)

    def blocks():
        return [ones() for _ in range(size)]

    cases = [
        (r"allreduce #1 on group .*rank 1 passed 5 × f32", lambda g: dist.all_reduce(ones(4 + odd), group=g)),
        ("rank 1 passed 4 × i32", lambda g: dist.all_reduce(ones(dtype=torch.int32 if odd else None), group=g)),
        ("rank 1 asked for max", lambda g: dist.all_reduce(ones(), ReduceOp.MAX if odd else ReduceOp.SUM, g)),
        ("rank 1 called barrier", lambda g: dist.barrier(g) if odd else dist.all_reduce(ones(), group=g)),
        ("rank 1 named root 1", lambda g: dist.broadcast(ones(), int(odd), g)),
        ("rank 1 passed 5 × f32", lambda g: dist.broadcast(ones(4 + odd), 0, g)),
        ("rank 1 passed 5 × f32", lambda g: dist.reduce(ones(4 + odd), 0, group=g)),
        ("the output holds 13 elements", lambda g: dist.all_gather_single(ones(12 + odd), ones(), g)),
        (
            "rank 1 called gather",
            lambda g: dist.gather(ones(), None, 0, g) if odd else dist.all_to_all(blocks(), blocks(), g),
        ),
        (
            "sends 4 elements to rank 1, which expects",
            lambda g: dist.all_to_all_single(ones(12), ones(12), [4 + odd, 4 - odd, 4], [4, 4, 4], g),
        ),
        ("rank 1 shape .5. with 1 sparse", lambda g: dist.all_reduce(ones(4 + odd).to_sparse(), group=g)),
    ]
    for pattern, call in cases:
        group = dist.new_group()
        with fails(pattern):
            call(group)

    if rank == 2:
        dist.gather(ones(), None, 0)
    else:
        with fails('gather on group "world": rank 1 sends 5 × f32 to rank 0, which expects 4 × f32'):
            dist.gather(ones(4 + odd), None if odd else blocks(), 0)

    work = dist.all_reduce(ones(4 + odd), async_op=True)
    with pytest.raises(RuntimeError, match="rank 1 passed 5 × f32"):
        work.get_future().wait()
    assert work.is_completed() and work.get_future_result().wait() != 0

    if odd:
        dist.send(ones(5), 0)
    elif rank == 0:
        with fails("rank 1 sent 5 × f32 with tag 0, but the receive has room for 4 × f32"):
            dist.recv(ones(), 1)
        assert dist.recv(ones(5)) == 1


def test_a_mismatch_names_the_ranks():
    run(3, mismatches)


def bad_arguments(rank, size):
    ones = torch.ones(4)
    cases = {
        "no ReduceOp.BAND of torch.float32": lambda: dist.all_reduce(ones, ReduceOp.BAND),
        "no ReduceOp.SUM of torch.int16": lambda: dist.all_reduce(ones.short()),
        "no ReduceOp.AVG of torch.bool": lambda: dist.all_reduce(ones.bool(), ReduceOp.AVG),
        "no ReduceOp.MAX of sparse": lambda: dist.all_reduce(ones.to_sparse(), ReduceOp.MAX),
        "holds 3 tensors for 2 ranks": lambda: dist.all_gather([ones] * 3, ones),
        "one tensor for each rank, not 2": lambda: dist.group.WORLD.allreduce([ones, ones]),
        "not torch.float32 and torch.int32": lambda: dist.all_gather_single(torch.ones(8).int(), ones),
        "no rank 2 in a group of 2": lambda: dist.broadcast(ones, group_src=2),
        r"\[1, 2\] do not share its 4 rows": lambda: dist.all_to_all_single(ones, ones, [2, 2], [1, 2]),
        "3 rows do not divide among 2": lambda: dist.all_to_all_single(ones[:3], ones[:3]),
        "a tag is from 0": lambda: dist.send(ones, 1 - rank, tag=-1),
    }
    for pattern, call in cases.items():
        with pytest.raises(ValueError, match=pattern):
            call()
    dist.all_reduce(ones)
    assert ones.tolist() == [2] * 4


def test_a_bad_argument_is_named_and_leaves_the_group_working():
    run(2, bad_arguments)


def one_dies(rank, size, victim):
    survivors = dist.new_group([other for other in range(size) if other != victim])
    model = DistributedDataParallel(torch.nn.Linear(3, 3))
    loss = model(torch.ones(3)).sum()
    if rank == victim:
        for _ in range(size - 1):
            dist.recv(torch.empty(1))
        os.kill(os.getpid(), signal.SIGKILL)
    dist.send(torch.ones(1), victim)
    with pytest.raises(RuntimeError, match=f'allreduce #.* on group "world": rank {victim} died'):
        loss.backward()
    with fails(f"rank {victim} died"):
        dist.recv(torch.ones(1), victim)
    dist.all_reduce(count := torch.ones(1), group=survivors)
    assert count == size - 1


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_fails_ddp_with_the_rank_and_spares_other_groups(victim):
    run(3, one_dies, victim, codes=[-signal.SIGKILL * (rank == victim) for rank in range(3)])


def timeouts(rank, size):
    short, other = dist.new_group(), dist.new_group()
    short.set_timeout(timedelta(seconds=1))
    early = dist.irecv(late := torch.zeros(1), 2, short, tag=5) if rank == 0 else None
    dist.barrier()
    if rank != 2:
        with fails("allreduce #1 .* its deadline of 1s passed, and ranks? (. and )?2 had not entered it"):
            dist.all_reduce(torch.ones(1), group=short)
        with fails("the receive from rank 2 with tag 7 did not finish within 1 s"):
            dist.recv(torch.ones(1), 2, short, tag=7)
        with fails("deadline of 500ms passed, and ranks? (. and )?2 had not"):
            dist.barrier(other, timeout=timedelta(seconds=0.5))
    dist.barrier()
    if rank == 2:
        dist.send(torch.ones(1), 0, short, tag=5)
    elif rank == 0:
        assert early.wait(timedelta(seconds=PATIENCE)) and late == 1
        with fails('making group "3" with rank 2 did not finish within 200ms'):
            dist.new_group([0, 2], timedelta(seconds=0.2))
    dist.barrier()


def test_a_timeout_names_the_absent_rank():
    run(3, timeouts)


def monitored(rank, size):
    group = dist.new_group()
    dist.monitored_barrier(group)
    if rank == 0:
        with fails("ranks 1 and 2 had not entered it"):
            dist.monitored_barrier(group, timedelta(seconds=0.5), wait_all_ranks=True)
    dist.barrier()


def test_monitored_barrier():
    run(3, monitored)


def never_joins(rank, size, url):
    if rank == 0:
        with pytest.raises(dist.DistStoreError, match="no word within 0.3 s from rank 1, 2"):
            dist.init_process_group("conga", url, timedelta(seconds=0.3), 3, rank)


def test_init_names_the_ranks_that_never_came():
    run(1, never_joins, backend=None)


def interrupted(rank, size, wait):
    side = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(3, 3))
    loss = model(torch.ones(3)).sum()
    waits = {
        "call": lambda: dist.all_reduce(torch.ones(9)),
        "future": lambda: dist.all_reduce(torch.ones(9), async_op=True).get_future().wait(),
        "backward": loss.backward,
        "recv": lambda: dist.recv(torch.ones(9), 1),
        "new_group": dist.new_group,
    }
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            try:
                interrupt_once_blocked()
                waits[wait]()
            except RuntimeError:
                # A wait in C++ ends with the cancellation, and Python raises the interrupt at its next step.
                until(lambda: False)
    dist.barrier(side)
    if rank == 1 and wait in ("call", "future", "backward"):
        with pytest.raises(RuntimeError, match="rank 0 cancelled call"):
            waits[wait]()
    dist.barrier(side)


def interrupt_once_blocked():
    main = threading.main_thread().ident

    def place():
        frame = sys._current_frames()[main]
        return frame.f_code, frame.f_lasti

    def watch():
        before = None
        while before != (before := place()) or before[0].co_filename == threading.__file__:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch).start()


@pytest.mark.parametrize("wait", ["call", "future", "backward", "recv", "new_group"])
def test_ctrl_c_interrupts_a_wait(wait):
    run(2, interrupted, wait)


def handles_the_signal(rank, size):
    heard = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: heard.set())
    side, tensor = dist.new_group(), torch.ones(1)
    if rank == 0:
        future = dist.all_reduce(tensor, async_op=True).get_future()
        os.kill(os.getpid(), signal.SIGINT)
        assert heard.wait(PATIENCE)
        dist.barrier(side, async_op=True).get_future().wait()
        future.wait()
    else:
        dist.barrier(side)
        dist.all_reduce(tensor)
    assert tensor == 2


def test_a_scripts_own_handler_cancels_nothing():
    run(2, handles_the_signal)


@skips_destroy
def exits(rank, size, how, gone):
    if rank == 1:
        assert gone.wait(PATIENCE)
        with fails("rank 0 (left|died)"):
            dist.all_reduce(torch.ones(1_000_000))
        return
    dist.irecv(torch.ones(1), 1)
    dist.isend(torch.ones(1_000_000), 1)
    dist.all_reduce(torch.ones(1_000_000), async_op=True).get_future()
    if how == "raise":
        raise ValueError("the script's own error")
    if how == "destroy":
        dist.destroy_process_group()


@pytest.mark.parametrize("how", ["return", "raise", "destroy"])
def test_exit_waits_neither_for_unfinished_calls_nor_for_a_busy_rank(how):
    gone = SPAWNED.Event()
    with Ranks(2, exits, how, gone, context=SPAWNED) as ranks:
        assert ranks.exit_code(0) == (how == "raise")
        gone.set()
        assert ranks.exit_code(1) == 0


def outlived(rank, size, gone):
    rest, tensor = dist.new_group([1, 2]), values(9, torch.float32, rank)
    if rank == 1:
        # Longer than a rank waits when it leaves.
        time.sleep(3)
    dist.broadcast(tensor, 0)
    assert_same_bits(tensor, values(9, torch.float32, 0))
    if rank == 0:
        dist.send(values(9_000), 2)
        return
    assert gone.wait(PATIENCE)
    if rank == 2:
        dist.recv(last := torch.empty(9_000), 0)
        assert_same_bits(last, values(9_000))
    dist.all_reduce(count := torch.ones(1), group=rest)
    assert count == 2


def test_a_rank_that_has_finished_takes_nothing_from_slower_ones():
    gone = FORKED.Event()
    with Ranks(3, outlived, gone) as ranks:
        assert ranks.exit_code(0) == 0
        gone.set()
        assert [ranks.exit_code(1), ranks.exit_code(2)] == [0, 0]


def aborted(rank, size):
    group = dist.new_group()
    if rank == 0:
        dist.distributed_c10d._abort_process_group(group)
    else:
        with fails("rank 0 cancelled"):
            dist.barrier(group)
    dist.barrier()


def test_abort_fails_the_other_ranks_calls():
    run(3, aborted)
