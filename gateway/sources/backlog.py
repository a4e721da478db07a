"""Events that wait for a commit, from a device that cannot be told to hold on."""

import logging
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from gateway.core.log import Event, Instant
from gateway.times import SECOND

log = logging.getLogger(__name__)

WAITING_BYTES = 16 * 2**20
_EVENT_OVERHEAD = 150
_EVENTS_PER_BATCH = 4_096
# After a longer wait, the batch's time no longer passes for that of arrival.
_SHORT_WAIT = SECOND // 10


class Backlog:
    def __init__(self, source: str, wake: Callable[[], None]) -> None:
        self._source, self._wake = source, wake
        self._waiting: deque[tuple[int, list[Event]]] = deque()
        self._size = 0

    def keep(self, events: list[Event]) -> bool:
        """False if they are dropped."""
        if self._size >= WAITING_BYTES:
            log.warning("source %s: too many readings wait for a commit, and new ones are dropped", self._source)
            return False
        self._waiting.append((time.monotonic_ns() // 1_000, events))
        self._size += _size_of(events)
        self._wake()
        return True

    def collect(self, events: list[Event], now: Instant) -> None:
        if not now.has_room:
            return
        enough, monotonic = len(events) + _EVENTS_PER_BATCH, time.monotonic_ns() // 1_000
        while self._waiting and len(events) < enough:
            kept_at, kept = self._waiting.popleft()
            self._size -= _size_of(kept)
            if (waited := monotonic - kept_at) > _SHORT_WAIT:
                kept = [(replace(origin, received=now.wall - waited), payload) for origin, payload in kept]
            events += kept
        if self._waiting:
            self._wake()

    def drop_all_but(self, streams: set[str]) -> int:
        """Gives how many that was."""
        before = sum(len(events) for _, events in self._waiting)
        self._waiting = deque((at, [each for each in kept if each[0].stream in streams]) for at, kept in self._waiting)
        self._size = sum(_size_of(events) for _, events in self._waiting)
        return before - sum(len(events) for _, events in self._waiting)


def _size_of(events: list[Event]) -> int:
    return sum(len(payload) for _, payload in events) + _EVENT_OVERHEAD * len(events)
