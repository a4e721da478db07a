"""A wire that delays every frame, between two TAP devices. Not every kernel has netem."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress

from hil.programs import tethered

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
_FRAME_BYTES = 2_048


def open_tap(name: str) -> int:
    """In this thread's network namespace. It goes with its last descriptor."""
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return descriptor


def start_wire(ends: tuple[int, int], seconds: float) -> subprocess.Popen[bytes]:
    """It takes over the descriptors."""
    command = [sys.executable, "-m", __name__, *map(str, ends), str(seconds)]
    wire = subprocess.Popen(tethered(command), pass_fds=ends)
    for end in ends:
        os.close(end)
    return wire


def _carry(one: int, other: int, seconds: float) -> None:
    under_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        patience = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for end in select.select([one, other], [], [], patience)[0]:
            with suppress(BlockingIOError):
                while frame := os.read(end, _FRAME_BYTES):
                    under_way.append((time.monotonic() + seconds, other if end == one else one, frame))
        while under_way and under_way[0][0] <= time.monotonic():
            with suppress(OSError):  # that end is not up yet
                os.write(*under_way.popleft()[1:])


if __name__ == "__main__":
    _carry(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
