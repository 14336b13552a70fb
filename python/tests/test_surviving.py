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


def outlive_the_store(rank, size, _, port):
    dist.init_process_group("conga", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    assert conga.agree(True) == (True, [])
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError):
        total(1)
    assert conga.agree(False) == (False, [0])
    dist.shrink_group([0], shrink_flags=SHRINK_ABORT)
    assert (dist.get_rank(), total(10**rank), total(rank, dist.new_group())) == (rank - 1, 1110, 6)


def test_survivors_shrink_when_rank_0_takes_the_store_with_it():
    run(4, outlive_the_store, free_port(), backend=None, codes=[-signal.SIGKILL, 0, 0, 0])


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
