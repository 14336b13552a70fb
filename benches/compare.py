"""Times `conga bench suite` beside Open MPI, MPICH and Gloo, and prints the table of docs/performance.md.

In each round every peer runs and then Conga, all on this host. Run nothing else meanwhile.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

BENCHES = Path(__file__).resolve().parent
KIB, MIB = 1 << 10, 1 << 20
MESSAGE_SIZES = (8, 4 * KIB, 64 * KIB, MIB)
COPIES = ("broadcast", "allgather", "reduce_scatter", "alltoall")
CALLER_ROWS = {"pingpong": (8,), "sendrecv": (8, 4 * KIB, MIB), "allreduce": MESSAGE_SIZES}
NETWORK_ROWS = {"pingpong": (8,), "sendrecv": (8, MIB), "allreduce": (8, 64 * KIB, MIB, 16 * MIB, 64 * MIB)}
# Conga has two ways to do what these tests of the peers do.
PEER_TESTS = {"sendrecv": "pingpong", "sendstream": "stream", "alltoallv": "alltoall"}
# Runs a command in a network namespace of its own, where there is only loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'PATH=$PATH:/sbin ip link set lo up && exec "$@"', "sh"]

# Microseconds, by test and bytes.
Times = dict[tuple[str, int], float]


class Setup(NamedTuple):
    lanes: str
    peers: tuple[str, ...]
    rows: dict[str, tuple[int, ...]]
    ranks: int = 2
    buffers: str = "heap"
    caller: str = "rank"


SETUPS = {
    "shm": Setup(
        "shm",
        ("openmpi", "mpich"),
        {
            "pingpong": MESSAGE_SIZES,
            "stream": MESSAGE_SIZES,
            "sendrecv": MESSAGE_SIZES,
            "sendstream": MESSAGE_SIZES,
            "barrier": (0,),
            "allreduce": (*MESSAGE_SIZES, 16 * MIB, 64 * MIB),
            **dict.fromkeys(COPIES, (4 * KIB, MIB, 16 * MIB)),
            "alltoallv": (4 * KIB, MIB),
            "put": MESSAGE_SIZES,
        },
    ),
    "tokio": Setup("shm", ("openmpi", "mpich"), CALLER_ROWS, caller="tokio"),
    "thread": Setup("shm", ("openmpi", "mpich"), CALLER_ROWS, caller="thread"),
    "shared": Setup(
        "shm",
        ("openmpi", "mpich"),
        {"allreduce": (64 * KIB, MIB, 16 * MIB, 64 * MIB), **dict.fromkeys(COPIES, (16 * MIB,))},
        buffers="shared",
    ),
    "crowded": Setup("shm", ("openmpi",), {"barrier": (0,), "allreduce": (8, MIB, 16 * MIB)}, ranks=8),
    "quic": Setup(
        "quic", ("openmpi", "gloo"), {"pingpong": (8,), "stream": (8,), "barrier": (0,), "allreduce": (8, 16 * MIB)}
    ),
    "tls": Setup("quic,tls", ("openmpi", "gloo"), NETWORK_ROWS),
    "tcp": Setup("quic,tcp", ("openmpi", "gloo"), {**NETWORK_ROWS, "stream": (8,)}),
    "fabric": Setup(
        "quic,fabric", ("mpich",), {"sendrecv": (8, 64 * KIB, MIB), "allreduce": (8, MIB, 16 * MIB), "put": (8, MIB)}
    ),
}
# Both use libfabric's tcp provider, and MPICH no shared memory.
FABRIC_VARIABLES = {
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "CONGA_COSTS": "fabric=first",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "MPIR_CVAR_NOLOCAL": "1",
}


def note(text: str) -> None:
    print(text, file=sys.stderr)


def succeeds(command: list[str]) -> bool:
    return shutil.which(command[0]) is not None and subprocess.run(command, capture_output=True).returncode == 0


def run(command: list[str], **variables: str) -> str:
    try:
        done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}exit code {done.returncode} from: {shlex.join(command)}")
    return done.stdout


def find_mpi(peer: str, prefix: Path | None, folder: str) -> list[str] | None:
    """Builds mpi_suite.c, and returns the launcher and the program."""
    if prefix is None:
        # Both have an mpiexec, so each is known by a program that the other lacks.
        mark = shutil.which("ompi_info" if peer == "openmpi" else "mpichversion")
        if mark is None:
            return None
        prefix = Path(mark).parent.parent
    # Debian installs both in one prefix, with suffixes.
    suffix = f".{peer}" if (prefix / f"bin/mpiexec.{peer}").exists() else ""
    program, compiler = f"{folder}/{peer}", os.environ.get("CC", "cc")
    build = [f"{prefix}/bin/mpicc{suffix}", "-O2", str(BENCHES / "mpi_suite.c"), "-o", program]
    # conda's wrappers default to a compiler that is not installed with them, and its MPICH records no library path.
    run([*build, f"-Wl,-rpath,{prefix.resolve()}/lib"], OMPI_CC=compiler, MPICH_CC=compiler)
    return [f"{prefix}/bin/mpiexec{suffix}", program]


def find_gloo(python: str | None) -> list[str] | None:
    """Returns a Python that has torch, and the program."""
    for candidate in [python] if python else [sys.executable, "python3"]:
        if succeeds([candidate, "-c", "import torch.distributed as dist; assert dist.is_gloo_available()"]):
            return [candidate, str(BENCHES / "gloo_suite.py")]
    if python:
        sys.exit(f"{python} is not a Python with torch and Gloo")
    return None


def find_floors(setup: Setup, mpich: Path | None, folder: str) -> list[str] | None:
    """Builds the bare loops for the setup's lane, if there are any, and returns their command."""
    lane = "shared" if setup.buffers == "shared" else setup.lanes.split(",")[-1]
    if (setup.ranks, setup.caller) != (2, "rank"):
        return None
    if lane == "fabric":
        library = [f"-L{mpich}/lib", f"-Wl,-rpath,{mpich.resolve()}/lib"] if mpich else []
        program = f"{folder}/floors"
        run([os.environ.get("CC", "cc"), "-O3", str(BENCHES / "fabric_floors.c"), "-o", program, *library, "-lfabric"])
        return [program]
    bench = ["cargo", "bench", "--manifest-path", str(BENCHES.parent / "crates/transport/Cargo.toml")]
    run([*bench, "--bench", "floors", "--no-run"])
    return [*bench, "--bench", "floors", "--offline", "--", lane]


def peer_command(peer: str, launcher: str, program: str, setup: Setup) -> list[str]:
    if peer == "gloo":
        return [launcher, program, str(setup.ranks)]
    if peer == "mpich":
        flags = "-hosts 127.0.0.1 -iface lo -bind-to core"
    else:
        transport = "sm" if setup.lanes == "shm" else "tcp --mca btl_tcp_if_include lo"
        flags = f"--allow-run-as-root --oversubscribe --mca pml ob1 --mca osc sm --mca btl self,{transport}"
    return [launcher, *flags.split(), "-n", str(setup.ranks), program]


def measure(command: list[str], setup: Setup, folder: str) -> Times:
    variables = FABRIC_VARIABLES if "fabric" in setup.lanes else {}
    output = run(command, CONGA_LANES=setup.lanes, TMPDIR=folder, **variables)
    lines = (line.split(",") for line in output.splitlines())
    return {(line[0], int(line[1])): float(line[2]) for line in lines if len(line) == 3 and line[1].isdigit()}


def size_text(size: int) -> str:
    units = ((MIB, "MiB"), (KIB, "KiB"), (1, "B"))
    return next((f"{size // unit} {name}" for unit, name in units if size >= unit), "")


def time_text(time: float) -> str:
    return f"{time:,.{2 if time < 9.995 else 1 if time < 99.95 else 0}f}"


class Row(NamedTuple):
    setup: str
    test: str
    size: int
    ours: float
    best: float
    ratio: float
    # The bare loop's time, its ratio to the peer's, and the ratio of Conga's to it.
    floor: tuple[float, float, float] | None

    def is_like_for_like(self) -> bool:
        """Not if only Conga has shared buffers, nor if it wins by putting many small messages in a packet."""
        setup = SETUPS[self.setup]
        return setup.buffers == "heap" and not (setup.lanes != "shm" and (self.test, self.size) == ("stream", 8))


def median_ratio(times: list[float], others: list[float]) -> float:
    return median(a / b for a, b in zip(times, others, strict=True))


def summarise(name: str, rounds: list[list[Times]]) -> Iterator[Row]:
    """A round has the peers' times, then Conga's, and last the floors, which may be empty."""
    for test, sizes in SETUPS[name].rows.items():
        for size in sizes:
            ours = [times[-2][test, size] for times in rounds]
            best = [min(peer[PEER_TESTS.get(test, test), size] for peer in times[:-2]) for times in rounds]
            bare = [times[-1][test, size] for times in rounds if (test, size) in times[-1]]
            floor = (median(bare), median_ratio(bare, best), median_ratio(ours, bare)) if bare else None
            yield Row(name, test, size, median(ours), median(best), median_ratio(ours, best), floor)


def print_rows(first_column: str, rows: list[Row]) -> None:
    print(f"\n| {first_column} | Test | Size | Conga, µs | Peer, µs | Ratio |\n|---|---|--:|--:|--:|--:|")
    for row in rows:
        cells = row.setup, row.test, size_text(row.size), time_text(row.ours), time_text(row.best), f"{row.ratio:.2f}"
        print("|", " | ".join(cells), "|")


def report(rows: list[Row]) -> None:
    alike = [row for row in rows if row.is_like_for_like()]
    groups = {name: [row for row in alike if row.setup == name] for name in SETUPS} | {"All": alike}
    print("| Like for like | Rows | Geometric mean of the ratios |\n|---|--:|--:|")
    for name, group in groups.items():
        if group:
            print(f"| {name} | {len(group)} | {geometric_mean(row.ratio for row in group):.2f} |")
    print_rows("Setup", alike)
    if others := [row for row in rows if not row.is_like_for_like()]:
        print_rows("Not like for like", others)
    if floors := [(row, row.floor) for row in rows if row.floor]:
        print("\n| Setup | Test | Size | Floor, µs | Floor over peer | Conga over floor |\n|---|---|--:|--:|--:|--:|")
        for row, (time, over_peer, over_floor) in floors:
            cells = row.setup, row.test, size_text(row.size), time_text(time), f"{over_peer:.2f}", f"{over_floor:.2f}"
            print("|", " | ".join(cells), "|")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conga", help="the conga program, built with --release")
    parser.add_argument("setups", nargs="*", metavar="setup", help=f"of {', '.join(SETUPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="runs of each program; by default 5")
    parser.add_argument("--openmpi", type=Path, metavar="PREFIX", help="the folder with Open MPI's bin/mpicc")
    parser.add_argument("--mpich", type=Path, metavar="PREFIX", help="the folder with MPICH's bin/mpicc")
    parser.add_argument("--gloo", metavar="PYTHON", help="a Python that has torch")
    parser.add_argument(
        "--floors", action="store_true", help="also time bare loops; needs cargo and libfabric's headers"
    )
    options = parser.parse_intermixed_args()
    options.setups = options.setups or list(SETUPS)
    if unknown := [name for name in options.setups if name not in SETUPS]:
        parser.error(f"there is no setup {unknown[0]}, only {', '.join(SETUPS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if shutil.which(options.conga) is None:
        parser.error(f"{options.conga} is not a program")
    return options


def compare(options: argparse.Namespace, folder: str) -> None:
    peers = {}
    for peer in dict.fromkeys(peer for name in options.setups for peer in SETUPS[name].peers):
        if found := find_gloo(options.gloo) if peer == "gloo" else find_mpi(peer, getattr(options, peer), folder):
            peers[peer] = found
        else:
            note(f"skipped: {peer} is not on PATH, and --{peer} is not given")
    if not peers:
        sys.exit("there is no peer to compare with")
    isolated = ISOLATED if succeeds([*ISOLATED, "true"]) else []
    if not isolated:
        note("unshare cannot make a network namespace: data stays on loopback, but MPI may listen on other interfaces")

    rows: list[Row] = []
    for name in options.setups:
        setup = SETUPS[name]
        commands = [peer_command(peer, peers[peer][0], peers[peer][1], setup) for peer in setup.peers if peer in peers]
        if not commands:
            note(f"skipped: {name} needs {' or '.join(setup.peers)}")
            continue
        theirs = dict.fromkeys(PEER_TESTS.get(test, test) for test in setup.rows)
        suite = [options.conga, "bench", "suite", "--csv", "-n", str(setup.ranks), "--buffers", setup.buffers]
        commands = [[*command, *theirs] for command in commands] + [[*suite, "--caller", setup.caller, *setup.rows]]
        floors = find_floors(setup, options.mpich, folder) if options.floors else None
        rounds = [
            [measure(isolated + command, setup, folder) if command else {} for command in [*commands, floors]]
            for _ in range(options.rounds)
        ]
        rows += summarise(name, rounds)
        note(f"measured {name}")
    report(rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        compare(arguments(), temporary)
