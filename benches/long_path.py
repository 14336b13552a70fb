"""Times a 32 MiB allreduce between two emulated hosts that are far apart, beside one TCP flow of iperf3.

The hosts are network namespaces, each with half of the CPUs. This program carries their packets, late. It needs
Linux 6.2, iproute2, iperf3 and the right to open /dev/net/tun.
"""

import argparse
import fcntl
import json
import os
import secrets
import select
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from statistics import median

ADDRESSES = ("192.0.2.1", "192.0.2.2")
LANES = ("quic,tls", "quic,tcp", "quic")
BYTES = 32 << 20
SECONDS_PER_RUN = 120
# From linux/if_tun.h. With offloads, a burst of up to 64 KiB is one packet here.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TUN_WITH_OFFLOAD_HEADERS, CHECKSUMS_AND_SEGMENTS = 0x5001, 0x67


def open_tunnel(name: str) -> int:
    tunnel = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITH_OFFLOAD_HEADERS))
    fcntl.ioctl(tunnel, TUNSETOFFLOAD, CHECKSUMS_AND_SEGMENTS)
    return tunnel


def carry(tunnels: list[int], delay: float) -> None:
    """Writes what either tunnel gives to the other, `delay` seconds later."""
    line: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(line[0][0] - time.monotonic(), 0) if line else None
        for tunnel in select.select(tunnels, [], [], wait)[0]:
            line.append((time.monotonic() + delay, sum(tunnels) - tunnel, os.read(tunnel, 1 << 17)))
        while line and line[0][0] <= time.monotonic():
            _, tunnel, packet = line.popleft()
            os.write(tunnel, packet)


class Host:
    def __init__(self, number: int) -> None:
        self.tunnel = open_tunnel(f"far{number}")
        # It keeps the namespace until this program ends, and with it the pipe.
        keep = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self.keeper = subprocess.Popen(keep, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.keeper.stdout is not None
        self.keeper.stdout.readline()
        cpus = sorted(os.sched_getaffinity(0))
        self.cpus = ",".join(map(str, cpus[number::2] or cpus))
        subprocess.run(["ip", "link", "set", f"far{number}", "netns", str(self.keeper.pid)], check=True)
        for step in (
            "link set lo up",
            f"address add {ADDRESSES[number]}/24 dev far{number}",
            f"link set far{number} txqueuelen 100000 up",
        ):
            output(self.start(["ip", *step.split()]))

    def start(self, command: list[str], **variables: str) -> subprocess.Popen[str]:
        inside = ["nsenter", "--net", f"--target={self.keeper.pid}", "taskset", "--cpu-list", self.cpus]
        bounded = ["timeout", str(SECONDS_PER_RUN), *inside, *command]
        return subprocess.Popen(bounded, env={**os.environ, **variables}, stdout=subprocess.PIPE, text=True)


def output(process: subprocess.Popen[str]) -> str:
    text = process.communicate()[0]
    if process.returncode != 0:
        sys.exit(f"{text}exit code {process.returncode} from {process.args!r}")
    return text


def one_flow(hosts: list[Host]) -> float:
    """Bytes per second, once slow start is over."""
    server = hosts[0].start(["iperf3", "--server", "--one-off", "--forceflush"])
    assert server.stdout is not None
    server.stdout.readline()
    client = hosts[1].start(["iperf3", "--client", ADDRESSES[0], "--time=3", "--omit=1", "--json"])
    report = json.loads(output(client))
    output(server)
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8


def allreduce(hosts: list[Host], conga: str, lanes: str) -> float:
    """The buffer's bytes per second, which is also what each rank sends."""
    job = {"CONGA_WORLD_SIZE": "2", "CONGA_ROOT": f"{ADDRESSES[0]}:29500", "CONGA_KEY": secrets.token_hex(32)}
    command = [conga, "bench", "allreduce", "-b", str(BYTES), "-e", str(BYTES)]
    ranks = [host.start(command, CONGA_RANK=str(rank), CONGA_LANES=lanes, **job) for rank, host in enumerate(hosts)]
    row = next(line.split() for line in "".join(map(output, ranks)).splitlines() if line.split()[:1] == [str(BYTES)])
    return BYTES / float(row[3]) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conga", help="a release build of the conga program")
    parser.add_argument("--round-trip", type=float, default=20, metavar="MILLISECONDS")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        os.environ["PATH"] += ":/sbin:/usr/sbin"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--isolated"])

    hosts = [Host(0), Host(1)]
    threading.Thread(target=carry, args=([host.tunnel for host in hosts], args.round_trip / 2000), daemon=True).start()
    rounds = [[one_flow(hosts), *(allreduce(hosts, args.conga, lanes) for lanes in LANES)] for _ in range(args.rounds)]
    print("| What | MB/s | Share of one TCP flow |\n|---|--:|--:|")
    for column, name in enumerate(["iperf3", *(f"`{lanes}`" for lanes in LANES)]):
        rate, share = median(each[column] for each in rounds), median(each[column] / each[0] for each in rounds)
        print(f"| {name} | {rate / 1e6:.0f} | {share:.0%} |")


if __name__ == "__main__":
    main()
