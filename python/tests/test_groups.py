"""Finding the peers, making groups, and destroying them."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import conga
import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, SPAWNED, run, until


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor([value]), group=group)
    return tensor.item()


def holdings():
    threads = []
    for task in Path("/proc/self/task").iterdir():
        try:
            threads.append((task / "comm").read_text())
        except OSError:
            continue
    return sum(name.startswith("conga") and "futures" not in name for name in threads), len(os.listdir("/proc/self/fd"))


def subgroups(rank, size):
    dist.all_to_all_single(torch.empty(size), torch.ones(size))
    before = holdings()
    for ranks in [[0, 2], [1], [3, 1, 2], [0, 1, 2, 3, 4]]:
        group = dist.new_group(ranks)
        if rank in ranks:
            assert (dist.get_backend(group), dist.get_process_group_ranks(group)) == ("conga", sorted(ranks))
            assert total(10**rank, group) == sum(10**member for member in ranks)
            dist.broadcast(tensor := torch.tensor([rank]), max(ranks), group)
            assert tensor == max(ranks)
            dist.destroy_process_group(group)
    if rank in (4, 1):
        pair = dist.new_group([1, 4], use_local_synchronization=True)
        if rank == 4:
            dist.send(torch.tensor([44]), 1, pair)
        else:
            assert dist.recv(tensor := torch.tensor([0]), group=pair) == 4 and tensor == 44
        dist.destroy_process_group(pair)
        with pytest.raises(dist.DistBackendError, match="has been destroyed"):
            pair.barrier()
    assert holdings()[0] == before[0] > 0
    # Two ranks that dial each other at once hold a second link for a moment.
    until(lambda: holdings()[1] <= before[1])
    assert total(1) == size


def test_subgroups_share_the_ranks_threads_and_connections():
    run(5, subgroups)


def unsorted(rank, size):
    group = dist.new_group([2, 0, 1], sort_ranks=False)
    dist.all_gather_single(order := torch.empty(3), torch.tensor([float(rank)]), group)
    assert order.tolist() == [2, 0, 1]


def test_a_group_keeps_the_order_of_its_ranks():
    run(3, unsorted)


def split(rank, size):
    halves = dist.split_group(split_ranks=[[0, 3], [1, 2]])
    if rank == 4:
        assert halves in (None, dist.GroupMember.NON_GROUP_MEMBER)
    else:
        assert total(10**rank, halves) == (1001 if rank in (0, 3) else 110)


def test_split_group():
    run(5, split)


def under_gloo(rank, size):
    group = dist.new_group([0, 2], backend="conga")
    if rank != 1:
        assert group.name() == "conga" and total(10**rank, group) == 101
    assert total(1) == size


def test_a_conga_group_in_a_gloo_job():
    run(3, under_gloo, backend="gloo")


def again_and_again(rank, size, url):
    store, idle = dist.FileStore(url.removeprefix("file://"), size), None
    for turn in range(5):
        # The same store each time, and another rank 0.
        dist.init_process_group("conga", store=store, rank=(rank + turn) % size, world_size=size)
        assert total(rank + turn) == total(rank + turn, dist.new_group()) == sum(range(size)) + size * turn
        dist.destroy_process_group()
        until(lambda: holdings()[0] == 0)
        idle = idle or holdings()
        until(lambda idle=idle: holdings() <= idle)


def test_destroy_and_init_again_leave_nothing_behind():
    run(3, again_and_again, backend=None)


def on_one_port(rank, size, _, port):
    for turn in range(15):
        dist.init_process_group("conga", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
        assert total(turn, dist.new_group()) == size * turn
        dist.destroy_process_group()


def test_init_again_at_once_where_rank_0_serves_the_store():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run(3, on_one_port, port, backend=None)


def own_key(rank, size, url, keys):
    os.environ["CONGA_KEY"], os.environ["CONGA_START_TIMEOUT"] = keys[rank], "3s"
    if keys[0] != keys[1]:
        with pytest.raises(dist.DistBackendError, match=["no word .* from rank 1", "holds a different key"][rank]):
            dist.init_process_group("conga", url, world_size=size, rank=rank)
        return
    store = dist.FileStore(url.removeprefix("file://"), size)
    dist.init_process_group("conga", store=store, world_size=size, rank=rank)
    assert total(1) == size
    written = Path(store.path).read_text("latin-1")
    assert "invitation" in written and keys[0] not in written


@pytest.mark.parametrize("other", ["a" * 20, "b" * 20])
def test_a_key_of_ones_own_is_used_and_stays_out_of_the_store(other):
    run(2, own_key, ["a" * 20, other], backend=None)


def made_key(rank, size, url):
    keys = []
    with pytest.MonkeyPatch.context() as patch:
        join = conga._native.Job
        patch.setattr(conga._native, "Job", lambda *arguments: keys.append(arguments[-1]) or join(*arguments))
        dist.init_process_group("conga", url, world_size=size, rank=rank)
    # The file keeps every value that was ever set.
    written = Path(url.removeprefix("file://")).read_bytes()
    assert len(keys[0]) == 64 and b"invitation" in written
    assert not any(form in written for form in (keys[0].encode(), keys[0].encode().hex().encode()))
    assert total(1) == size


def test_the_key_that_rank_0_makes_is_never_in_the_store():
    run(3, made_key, backend=None)


def after_an_unfinished_meeting(rank, size, url):
    store, steps = dist.FileStore(url.removeprefix("file://"), -1), range(size)
    # Each rank in turn tries alone, and leaves its part behind.
    for step in steps:
        if step == rank:
            with pytest.raises(dist.DistStoreError):
                dist.init_process_group("conga", None, timedelta(seconds=0.1), size, rank, store)
            store.set(f"tried{step}", "")
        store.wait([f"tried{step}"])
    dist.distributed_c10d._world.group_count = 0
    time.sleep(0.2 * (rank == 0))
    dist.init_process_group("conga", store=store, world_size=size, rank=rank)
    assert total(1) == size


def test_what_an_earlier_attempt_left_in_the_store_misleads_nobody():
    run(3, after_an_unfinished_meeting, backend=None)


def within_ports(rank, size, url):
    os.environ["CONGA_PORTS"] = "19100-19199"
    dist.init_process_group("conga", url, world_size=size, rank=rank)
    assert total(1) == size
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            own.add(os.readlink(descriptor))
    sockets = [line.split() for name in ("udp", "udp6") for line in Path(f"/proc/net/{name}").read_text().splitlines()]
    bound = [fields[1].split(":") for fields in sockets if f"socket:[{fields[9]}]" in own]
    assert bound and all(ip == "0100007F" and 19100 <= int(port, 16) < 19200 for ip, port in bound)
    dist.barrier()


def test_a_job_on_one_host_listens_on_loopback_and_within_conga_ports():
    run(2, within_ports, backend=None)


def forks(rank, size):
    group = dist.new_group()
    if (child := os.fork()) == 0:
        with pytest.raises(dist.DistBackendError, match="belongs to the process that forked this one"):
            dist.barrier(group)
        dist.destroy_process_group()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert total(1, group) == total(1) == size


def test_a_forked_child_leaves_its_parents_job_alone():
    run(2, forks, context=SPAWNED)


SCRIPT = """
import torch, torch.distributed as dist, conga
dist.init_process_group("conga")
dist.all_reduce(tensor := torch.full((300_000,), dist.get_rank() + 1))
print(tensor.unique().tolist())
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="making network namespaces needs root")
def test_ranks_on_two_hosts_find_each_other_with_no_setting():
    hosts, processes = [f"conga-py-{os.getpid()}-{index}" for index in range(2)], []

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    try:
        for host in hosts:
            ip(f"netns add {host}")
        ip(f"link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}")
        for index, host in enumerate(hosts):
            for command in [f"address add 10.77.0.{index + 1}/24 dev wire", "link set wire up", "link set lo up"]:
                ip(f"-n {host} {command}")
        # As where a host's own name resolves to loopback, rank 0 does not know the address that others use.
        for rank, (host, master) in enumerate([(0, "127.0.0.1"), (0, "127.0.0.1"), (1, "10.77.0.1")]):
            variables = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": master, "MASTER_PORT": "29500"}
            command = ["ip", "netns", "exec", hosts[host], sys.executable, "-c", SCRIPT]
            processes.append(subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True))
        assert [(each.communicate(timeout=PATIENCE)[0], each.returncode) for each in processes] == [("[6]\n", 0)] * 3
    finally:
        for process in processes:
            process.kill()
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host])
