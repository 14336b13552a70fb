"""Times a 32 MiB allreduce between two emulated hosts, whole or in buckets, beside one TCP flow of iperf3.

The hosts are network namespaces, each with half of the CPUs. This program carries their packets, late, and can cap each
flow as a cloud does. It needs Linux 6.2, iproute2, iperf3 and the right to open /dev/net/tun.
"""

import argparse
import fcntl
import heapq
import itertools
import json
import math
import os
import secrets
import select
import struct
import subprocess
import sys
import threading
import time
from statistics import median

ADDRESSES = ("192.0.2.1", "192.0.2.2")
LANES = ("quic,tls", "quic,tcp", "quic")
BYTES = 32 << 20
SECONDS_PER_RUN = 120
# From linux/if_tun.h. With offloads, a burst of up to 64 KiB is one packet here.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TUN_WITH_OFFLOAD_HEADERS, CHECKSUMS_AND_SEGMENTS = 0x5001, 0x67
# They follow the offload header and that of IPv4.
PORTS = slice(30, 34)


def open_tunnel(name: str) -> int:
    tunnel = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITH_OFFLOAD_HEADERS))
    fcntl.ioctl(tunnel, TUNSETOFFLOAD, CHECKSUMS_AND_SEGMENTS)
    return tunnel


def carry(tunnels: list[int], delay: float, flow_rate: float) -> None:
    """Writes what either tunnel gives to the other `delay` seconds later, and at `flow_rate` bytes a second a flow."""
    line: list[tuple[float, int, int, bytes]] = []
    busy_until: dict[tuple[int, bytes], float] = {}
    numbers = itertools.count()
    while True:
        wait = max(line[0][0] - time.monotonic(), 0) if line else None
        for tunnel in select.select(tunnels, [], [], wait)[0]:
            packet = os.read(tunnel, 1 << 17)
            flow = tunnel, packet[PORTS]
            busy_until[flow] = max(time.monotonic(), busy_until.get(flow, 0)) + len(packet) / flow_rate
            heapq.heappush(line, (busy_until[flow] + delay, next(numbers), sum(tunnels) - tunnel, packet))
        while line and line[0][0] <= time.monotonic():
            *_, tunnel, packet = heapq.heappop(line)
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
            f"link set far{number} txqueuelen 30000 up",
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


def allreduce(hosts: list[Host], conga: str, lanes: str, bucket: str) -> float:
    """The buffer's bytes per second, which is also what each rank sends."""
    job = {"CONGA_WORLD_SIZE": "2", "CONGA_ROOT": f"{ADDRESSES[0]}:29500", "CONGA_KEY": secrets.token_hex(32)}
    command = [conga, "bench", "buckets", "--csv", f"--bytes={BYTES}", f"--bucket={bucket}"]
    ranks = [host.start(command, CONGA_RANK=str(rank), CONGA_LANES=lanes, **job) for rank, host in enumerate(hosts)]
    return BYTES / float("".join(map(output, ranks)).split(",")[2]) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conga", help="a release build of the conga program")
    parser.add_argument("--round-trip", type=float, default=20, metavar="MILLISECONDS", help="by default 20")
    parser.add_argument("--flow-cap", type=float, default=math.inf, metavar="MBIT_PER_S", help="by default none")
    parser.add_argument("--bucket", default=str(BYTES), metavar="SIZE", help="of each call; by default there is one")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="by default 3")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1 or args.round_trip < 0 or args.flow_cap <= 0:
        parser.error("--rounds and --flow-cap must be above 0, and --round-trip at least 0")
    if not args.isolated:
        os.environ["PATH"] += ":/sbin:/usr/sbin"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--isolated"])

    hosts = [Host(0), Host(1)]
    path = [host.tunnel for host in hosts], args.round_trip / 2000, args.flow_cap * 1e6 / 8
    threading.Thread(target=carry, args=path, daemon=True).start()
    rounds = [
        [one_flow(hosts), *(allreduce(hosts, args.conga, lanes, args.bucket) for lanes in LANES)]
        for _ in range(args.rounds)
    ]
    print("| What | MB/s | Share of one TCP flow |\n|---|--:|--:|")
    for column, name in enumerate(["iperf3", *(f"`{lanes}`" for lanes in LANES)]):
        rate, share = median(each[column] for each in rounds), median(each[column] / each[0] for each in rounds)
        print(f"| {name} | {rate / 1e6:.0f} | {share:.0%} |")


if __name__ == "__main__":
    main()
