"""What polled sources share: their rhythm, and readings that wait for a commit."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant
from gateway.times import SECOND

log = logging.getLogger(__name__)

FAILURES_BEFORE_ALARM = 3
WAITING_BYTES = 16 * 2**20
_EVENT_OVERHEAD = 150
_EVENTS_PER_BATCH = 4_096
COUNTS = ("polls", "failures", "skipped", "readings_dropped")


class Rhythm:
    """Polls fall on a fixed grid of monotonic time."""

    def __init__(self, period: int, counts: Counter[str]) -> None:
        self.seconds, self._counts = period / SECOND, counts
        self.due = time.monotonic()

    def advance(self, not_before: float) -> None:
        """Call it when a poll has ended. Periods that have begun meanwhile are skipped."""
        skipped = max(0, int((not_before - self.due) / self.seconds))
        self._counts["skipped"] += skipped
        self.due += (skipped + 1) * self.seconds


class PolledSource:
    """The `Port` half of a `Source`. Nothing is acknowledged to a polled device, so a commit means nothing to it."""

    def __init__(self, name: str, wake: Callable[[], None]) -> None:
        self.name, self.wake = name, wake
        self.counts: Counter[str] = Counter()
        self.health: dict[str, str | None] = {}
        self._waiting: deque[Event] = deque()
        self._waiting_bytes = 0

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), _EVENTS_PER_BATCH))]
        self._waiting_bytes -= sum(map(_size_of, taken))
        events += taken
        if self._waiting:
            self.wake()

    def write(self, engine: Engine, effects: Effects) -> None:
        pass

    def release(self, effects: Effects) -> None:
        pass

    def keep(self, events: list[Event]) -> None:
        if self._waiting_bytes >= WAITING_BYTES:
            self.counts["readings_dropped"] += len(events)
            log.warning("source %s: too many readings wait for a commit, and new ones are dropped", self.name)
            return
        self._waiting += events
        self._waiting_bytes += sum(map(_size_of, events))
        self.wake()

    def drop_all_but(self, streams: set[str]) -> None:
        kept = deque(event for event in self._waiting if event[0].stream in streams)
        self.counts["readings_dropped"] += len(self._waiting) - len(kept)
        self._waiting, self._waiting_bytes = kept, sum(map(_size_of, kept))

    def set_health(self, key: str, trouble: str | None) -> None:
        if self.health.get(key, "") != trouble:
            self.health[key] = trouble
            self.wake()

    def tally(self) -> dict[str, int]:
        return {name: self.counts[name] for name in COUNTS}


def _size_of(event: Event) -> int:
    return len(event[1]) + _EVENT_OVERHEAD
