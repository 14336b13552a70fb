"""Going on after a death, in place or by torchrun's restarts."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import conga
import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, run, until
from test_groups import total
from test_training import PYTHON, output_of
from torch.distributed.distributed_c10d import SHRINK_ABORT


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_the_example_loses_rank_0_and_another_and_no_step():
    lines = output_of(PYTHON / "examples/survive.py", "--ranks=4", "--kill", "0", "2").splitlines()
    assert lines[:2] == ["step 15: going on with 3 ranks", "step 30: going on with 2 ranks"]
    assert lines[2].startswith("checked")


def die_if(is_victim):
    if is_victim:
        os.kill(os.getpid(), signal.SIGKILL)


def outlive_the_store(rank, size, _, port):
    dist.init_process_group("conga", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    for victim in 2, 0:
        assert conga.agree(True) == (True, [])
        die_if(rank == victim)
        with pytest.raises(dist.DistBackendError):
            total(1)
        assert conga.agree(False) == (False, [victim])
        dist.shrink_group([victim], shrink_flags=SHRINK_ABORT)
        assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(dist.get_world_size()))
    assert (dist.get_rank(), total(10**rank), total(rank, dist.new_group())) == ([1, 3, 4].index(rank), 11010, 8)
    # What needs the store fails, and does not wait for it.
    with pytest.raises(RuntimeError):
        dist.new_group(backend="gloo")


def test_survivors_shrink_when_rank_0_takes_the_store_with_it():
    run(5, outlive_the_store, free_port(), backend=None, codes=[-signal.SIGKILL, 0, -signal.SIGKILL, 0, 0])


def die_before_shrinking(rank, size):
    conga.agree(True)
    die_if(rank == 3)
    for lost in [3], [1]:
        with pytest.raises(dist.DistBackendError):
            total(1)
        assert conga.agree(False) == (False, lost)
        die_if(rank == 1)
        dist.shrink_group(lost, shrink_flags=SHRINK_ABORT)
    assert total(10**rank) == 101


def test_a_death_between_agreeing_and_shrinking_fails_the_next_call():
    run(4, die_before_shrinking, codes=[0, -signal.SIGKILL, 0, -signal.SIGKILL])


def shrink_a_subgroup(rank, size):
    group = dist.new_group([1, 2, 3])
    if rank > 1:
        group = dist.shrink_group([0], group)
        dist.broadcast(tensor := torch.tensor([rank]), src=2, group=group)
        assert (dist.get_process_group_ranks(group), tensor.item()) == ([2, 3], 2)
    dist.barrier()


def test_a_shrunk_subgroup_keeps_its_members_global_ranks():
    run(4, shrink_a_subgroup)


def leave_one_out(rank, size):
    group = dist.new_group()
    if rank != 1:
        assert total(10**rank, dist.shrink_group([1], group)) == 101
    assert total(1) == size


def test_a_group_shrinks_with_no_word_from_a_living_rank():
    run(3, leave_one_out)


WORKER = """
import os, sys, time, torch, torch.distributed as dist, conga
dist.init_process_group("conga")
dist.all_reduce(count := torch.ones(1))
print(f"ranks={count.item():.0f} pid={os.getpid()}", flush=True)
while count:
    dist.all_reduce(count := torch.tensor([float(not os.path.exists(sys.argv[1]))]), dist.ReduceOp.MIN)
    time.sleep(0.05)
"""


@pytest.mark.parametrize("grows", [False, True])
def test_torchrun_restarts_whichever_node_fails(grows, tmp_path, monkeypatch):
    # With the store that agents share by default, a node that comes late never gets as far as its workers.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", str(int(grows)))
    (script := tmp_path / "worker.py").write_text(WORKER)
    meeting = f"--rdzv-endpoint=127.0.0.1:{free_port()} --rdzv-backend=c10d --rdzv-conf=last_call_timeout=1"
    flags = f"--nnodes=2:3 --max-restarts=9 --monitor-interval=0.2 --local-addr=127.0.0.1 {meeting}".split()
    agents, logs = [], []

    with ExitStack() as cleanup:

        def add_node():
            logs.append(tmp_path / f"node{len(logs)}")
            command = [sys.executable, "-m", "torch.distributed.run", *flags, script, tmp_path / "done"]
            agents.append(subprocess.Popen(command, stdout=cleanup.enter_context(logs[-1].open("w"))))
            cleanup.callback(agents[-1].terminate)

        def workers(size, earlier=()):
            """Each node's, once all are new and have added up to `size`."""

            def latest():
                return [(re.findall(rf"ranks={size} pid=(\d+)\n", Path(log).read_text()) or [""])[-1] for log in logs]

            until(lambda: all(pid and pid not in earlier for pid in latest()))
            return latest()

        add_node(), add_node()
        pids = workers(2)
        for node in range(2):
            os.kill(int(pids[node]), signal.SIGKILL)
            pids = workers(2, pids)
        if grows:
            # The newcomer has counted no restarts, and the others have.
            add_node()
            workers(3)
        (tmp_path / "done").touch()
        assert [agent.wait(PATIENCE) for agent in agents] == [0] * len(agents)
