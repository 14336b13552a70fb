"""Agrees, through torch's store, where rank 0 listens and what the job's key is."""

import itertools
import json
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from ._native import KeyExchange

_MEETING = "conga/meeting"
# Below the kernel's ephemeral ports, so that no other socket is given the port before rank 0 binds it.
_PORTS = range(20_000, 29_000)
# A store that stays open for this long is one that the script means to keep.
_CLOSING_SECONDS = 1.0
# A rank that has waited this long for others says so.
_NOTICE_SECONDS = 8.0


class Rendezvous:
    """torchrun's store outlives its workers, so it may hold any part of an earlier meeting. Rank 0 therefore names each
    meeting afresh, and the others answer whichever name they see until they get an invitation sealed for them."""

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._entries: list[str] = []

    def meet(self) -> tuple[str, str | None]:
        """Returns the root, and the key unless the user has given the ranks one."""
        if self._size == 1:
            return "", None
        return self._invite() if self._rank == 0 else self._answer()

    def _invite(self) -> tuple[str, str | None]:
        store, meeting = self._store, secrets.token_hex(16)
        entries = {rank: f"conga/{meeting}/{rank}" for rank in range(1, self._size)}
        self._entries = [_MEETING, *entries.values()]
        store.set(_MEETING, meeting)
        self._wait(
            lambda: store.check(list(entries.values())), lambda: [r for r in entries if not store.check([entries[r]])]
        )
        answers = [json.loads(store.get(entry)) for entry in entries.values()]
        places = [(host, address) for host, address, _ in answers]
        root = os.environ.get("CONGA_ROOT", "").strip() or _choose_root(places, _address_towards(store))
        given = any(os.environ.get(name, "").strip() for name in ("CONGA_KEY", "CONGA_KEY_FILE"))
        key = None if given else secrets.token_hex(32)
        for *_, public in answers:
            exchange = KeyExchange()
            sealed = exchange.seal(bytes.fromhex(public), json.dumps([root, key]).encode())
            self._entries.append(f"conga/invitation/{public}")
            store.set(self._entries[-1], f"{exchange.public.hex()} {sealed.hex()}")
        return root, key

    def _answer(self) -> tuple[str, str | None]:
        store, exchange, answered = self._store, KeyExchange(), set[bytes]()
        answer = json.dumps([_host(), _address_towards(store), exchange.public.hex()])
        invitation = f"conga/invitation/{exchange.public.hex()}"

        def is_invited() -> bool:
            # Unlike `get`, this does not wait if the entry is absent.
            if (meeting := store.compare_set(_MEETING, "none", "none")) != b"none" and meeting not in answered:
                answered.add(meeting)
                store.set(f"conga/{meeting.decode()}/{self._rank}", answer)
            return store.check([invitation])

        self._wait(is_invited, lambda: [0])
        root, key = json.loads(exchange.open(*map(bytes.fromhex, store.get(invitation).decode().split())))
        return root, key

    def clear(self) -> None:
        for entry in self._entries:
            self._store.delete_key(entry)

    def _wait(self, is_done: Callable[[], bool], find_absent: Callable[[], list[int]]) -> None:
        # The store's own wait ignores Ctrl-C, and cannot say who is missing.
        start, next_report = time.monotonic(), min(_NOTICE_SECONDS, self._timeout)
        while not is_done():
            waited = time.monotonic() - start
            if waited > next_report and (absent := find_absent()):
                who = f"rank {', '.join(map(str, absent))}" + (", which waits for all the others" * (self._rank > 0))
                if waited > self._timeout:
                    raise dist.DistStoreError(f"init_process_group: no word within {self._timeout:g} s from {who}")
                logging.getLogger("conga").warning("conga: rank %d is waiting for %s", self._rank, who)
                next_report = self._timeout
            time.sleep(min(0.001 + waited / 10, 0.1))


@contextmanager
def waiting_for_store_to_close(store: Store) -> Iterator[None]:
    """Ends once rank 0 has closed the store that it serves. A rank that began its next job sooner would join the
    old store, and the new one would wait for it in vain."""
    served, connection = _tcp_store(store), None
    if served and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        with suppress(OSError):
            connection = socket.create_connection((served.host, served.port), _CLOSING_SECONDS)
    yield
    if connection:
        with connection, suppress(OSError):
            connection.recv(1)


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
    # A malformed CONGA_PORTS is ignored here, since starting the rank reports it.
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
