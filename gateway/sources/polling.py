"""What polled sources share: their rhythm, and readings that wait for a commit."""

import time
from collections import Counter
from collections.abc import Callable

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant
from gateway.sources.backlog import Backlog
from gateway.times import SECOND

FAILURES_BEFORE_ALARM = 3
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
        self._backlog = Backlog(name, wake)

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        self._backlog.collect(events, now)

    def write(self, engine: Engine, effects: Effects) -> None:
        pass

    def release(self, effects: Effects) -> None:
        pass

    def keep(self, events: list[Event]) -> None:
        if not self._backlog.keep(events):
            self.counts["readings_dropped"] += len(events)

    def drop_all_but(self, streams: set[str]) -> None:
        self.counts["readings_dropped"] += self._backlog.drop_all_but(streams)

    def set_health(self, key: str, trouble: str | None) -> None:
        if self.health.get(key, "") != trouble:
            self.health[key] = trouble
            self.wake()

    def tally(self) -> dict[str, int]:
        return {name: self.counts[name] for name in COUNTS}
