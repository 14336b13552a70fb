"""Agrees, through torch's store, where rank 0 listens and what the job's key is."""

import itertools
import json
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

# Below the kernel's ephemeral ports, so that no other socket is given the port before rank 0 binds it.
_PORTS = range(20_000, 29_000)
# A store that stays open for this long is one that the script means to keep.
_CLOSING_SECONDS = 1.0
# A rank that has waited this long for others says so.
_NOTICE_SECONDS = 8.0


class Rendezvous:
    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._timeout = store, rank, timeout
        # torchrun's store outlives a job that was killed half way through this.
        prefix = f"conga/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self._places = {other: f"{prefix}/place/{other}" for other in range(1, size)}
        self._invitation = f"{prefix}/invitation"

    def meet(self) -> tuple[str, str | None]:
        """Returns the root, and the key unless the user has given the ranks one."""
        if not self._places:
            return "", None
        if self._rank > 0:
            self._store.set(self._places[self._rank], json.dumps([_host(), _address_towards(self._store)]))
            self._wait_for({0: self._invitation})
            root, key = json.loads(self._store.get(self._invitation))
            return root, key
        self._wait_for(self._places)
        places = [json.loads(self._store.get(place)) for place in self._places.values()]
        root = os.environ.get("CONGA_ROOT", "").strip() or _choose_root(places, _address_towards(self._store))
        given = any(os.environ.get(name, "").strip() for name in ("CONGA_KEY", "CONGA_KEY_FILE"))
        key = None if given else secrets.token_hex(32)
        self._store.set(self._invitation, json.dumps([root, key]))
        return root, key

    def clear(self) -> None:
        """Takes the key out of the store, and leaves nothing for a later job to mistake for its own."""
        if self._rank == 0:
            for entry in [self._invitation, *self._places.values()]:
                self._store.delete_key(entry)

    def _wait_for(self, entries: Mapping[int, str]) -> None:
        # The store's own wait ignores Ctrl-C, and cannot say who is missing.
        start, next_word = time.monotonic(), min(_NOTICE_SECONDS, self._timeout)
        while entries and not self._store.check(list(entries.values())):
            waited = time.monotonic() - start
            if waited > next_word and (absent := [r for r, key in entries.items() if not self._store.check([key])]):
                who = f"rank {', '.join(map(str, absent))}" + (", which waits for all the others" * (self._rank > 0))
                if waited > self._timeout:
                    raise dist.DistStoreError(f"init_process_group: no word within {self._timeout:g} s from {who}")
                logging.getLogger("conga").warning("conga: rank %d is waiting for %s", self._rank, who)
                next_word = self._timeout
            time.sleep(min(0.001 + waited / 10, 0.1))


@contextmanager
def outlasting(store: Store) -> Iterator[None]:
    """Ends once rank 0 has closed the store that it serves. A rank that began its next job sooner would join the
    old store, and the new one would wait for it in vain."""
    served, witness = _tcp_store(store), None
    if served and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        with suppress(OSError):
            witness = socket.create_connection((served.host, served.port), _CLOSING_SECONDS)
    yield
    if witness:
        with witness, suppress(OSError):
            witness.recv(1)


def _tcp_store(store: Store) -> TCPStore | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, TCPStore) else None


def _host() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def _address_towards(store: Store) -> str | None:
    """This host's address as the store's host sees it."""
    served = _tcp_store(store)
    return _source_address(served.host if served else socket.gethostname())


def _source_address(destination: str) -> str | None:
    """Asks the routing table, and sends nothing. `None` if there is no route, or it is over loopback."""
    try:
        candidates = sorted(socket.getaddrinfo(destination, _PORTS.start, type=socket.SOCK_DGRAM))
    except OSError:
        return None
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                source: str = probe.getsockname()[0]
        except OSError:
            continue
        if not source.startswith(("127.", "fe80:")) and source != "::1":
            return source
    return None


def _choose_root(places: list[tuple[str, str | None]], own_address: str | None) -> str:
    own = _host()
    # Clones of one virtual machine differ only in their addresses.
    elsewhere = [address for host, address in places if host != own or address not in (None, own_address)]
    sources = (_source_address(address) for address in elsewhere if address)
    ip = next(filter(None, sources), None) if elsewhere else "127.0.0.1"
    if ip is None:
        raise dist.DistNetworkError("conga finds no route to the other hosts: set CONGA_ROOT to host:port on rank 0")
    family, anywhere = (socket.AF_INET6, "::") if ":" in ip else (socket.AF_INET, "0.0.0.0")
    port = _free_port(family, anywhere if elsewhere else ip)
    return f"[{ip}]:{port}" if family == socket.AF_INET6 else f"{ip}:{port}"


def _free_port(family: socket.AddressFamily, ip: str) -> int:
    # Starting the rank reports a setting that makes no sense.
    bounds = [int(bound) for bound in re.findall(r"\d+", os.environ.get("CONGA_PORTS", ""))]
    is_range = len(bounds) == 2 and 0 < bounds[0] <= bounds[1] < 1 << 16
    ports: range = range(bounds[0], bounds[1] + 1) if is_range else _PORTS
    first = secrets.randbelow(len(ports))
    for port in itertools.chain(ports[first:], ports[:first]):
        with socket.socket(family, socket.SOCK_DGRAM) as udp, socket.socket(family) as tcp, suppress(OSError):
            udp.bind((ip, port))
            tcp.bind((ip, port))
            return port
    raise dist.DistNetworkError(f"conga finds no free port from {ports[0]} to {ports[-1]}: set CONGA_PORTS")
