"""Joins two new interfaces, `near` and `far`, by a wire that delays and loses packets: SECONDS LOSS."""

import collections
import fcntl
import os
import random
import select
import struct
import sys
import time

TUNSETIFF, BARE_IP_PACKETS = 0x400454CA, 0x1001


def interface(name: bytes) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", name, BARE_IP_PACKETS))
    return descriptor


delay, loss = map(float, sys.argv[1:])
near, far = interface(b"near"), interface(b"far")
travelling, chance, end = collections.deque(), random.Random(1), time.monotonic() + 300
print("ready", flush=True)
while (now := time.monotonic()) < end:
    while travelling and travelling[0][0] <= now:
        _, exit_, packet = travelling.popleft()
        try:
            os.write(exit_, packet)
        except OSError:  # That end is down.
            pass
    for entry in select.select([near, far], [], [], travelling[0][0] - now if travelling else 1)[0]:
        packet = os.read(entry, 65536)
        if chance.random() >= loss:
            travelling.append((time.monotonic() + delay, near + far - entry, packet))
