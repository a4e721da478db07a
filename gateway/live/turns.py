"""Subscribers are served on the thread that decides, so they get only a share of its time."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_SHARE = 0.2
# After a quiet spell, this much work goes at once.
_BURST_SECONDS = 0.003
# For what a turn causes outside itself: waking, and writing to a socket.
_OVERHEAD_SECONDS = 0.000_03


class Turns:
    """First come, first served. Whoever waits gets a later state of each key, and loses nothing else."""

    def __init__(self) -> None:
        self._lock, self._free_at = asyncio.Lock(), 0.0

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self._lock:
            if (wait := self._free_at - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            began = time.monotonic()
            try:
                yield
            finally:
                now = time.monotonic()
                spent = now - began + _OVERHEAD_SECONDS
                self._free_at = max(self._free_at, began - _BURST_SECONDS / _SHARE) + spent / _SHARE
