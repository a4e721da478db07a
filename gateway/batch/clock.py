"""Cutting the input into transactions, and giving each the time at which a live gateway would have met it."""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gateway.core.log import Instant
from gateway.core.site import Site
from gateway.files.recordings import Record
from gateway.times import EARLIEST, SECOND, format_time

_MOST_ROWS = 2_048
_MOST_BYTES = 4 * 2**20
# A silence is noticed at most this share of its length too late.
_SILENCE_PRECISION = 20
_MOST_TICKS_PER_GAP = 100_000


class Chunk(NamedTuple):
    records: list[Record]
    now: Instant


class Clock:
    """The latest arrival so far; or the real time, for as long as no row has had a time."""

    def __init__(self, site: Site, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._timers = {pipeline.every for pipeline in site.pipelines.values() if pipeline.every}
        self._silences = {alarm.config.silent for alarm in site.alarms if alarm.config.silent is not None}
        self._longest_chunk = min(self._silences, default=math.inf) / _SILENCE_PRECISION
        self._began = time.monotonic()
        # The wall time at which the age is 0, once a row has had a time.
        self._origin: int | None = None
        self._latest = EARLIEST
        # The wall times at which a key may have been silent for too long.
        self._deadlines: list[int] = []

    @property
    def now(self) -> Instant:
        if self._origin is None:
            return Instant(time.time_ns() // 1_000, self._real_age())
        return Instant(self._latest, self._latest - self._origin)

    def chunks(self, records: Iterable[Record], has_times: bool) -> Iterator[Chunk]:
        """One with no records is a tick. With `has_times`, rows that come before the first time take no time."""
        self._began = math.inf if has_times else time.monotonic()
        held: list[Record] = []
        size, cut_at = 0, float(EARLIEST + 1)
        for record in records:
            arrival = record.arrival
            if arrival >= cut_at or len(held) == _MOST_ROWS or size > _MOST_BYTES or not held:
                if held:
                    yield self._chunk(held)
                    held, size = [], 0
                if arrival > EARLIEST:
                    yield from self._ticks_until(arrival)
                    cut_at = min(self._next_tick(), max(arrival, self._latest) + self._longest_chunk)
            if arrival > self._latest:
                self._latest = arrival
            held.append(record)
            size += len(record.payload)
        if held:
            yield self._chunk(held)

    def _real_age(self) -> int:
        return int(max(0.0, time.monotonic() - self._began) * SECOND)

    def _chunk(self, records: list[Record]) -> Chunk:
        for silence in self._silences if self._origin is not None else ():
            heapq.heappush(self._deadlines, self._latest + silence)
        return Chunk(records, self.now)

    def _ticks_until(self, arrival: int) -> Iterator[Chunk]:
        if self._origin is None:
            self._origin = self._latest = arrival
            yield self._chunk([])
        ticks = 0
        while (due := self._next_tick()) <= arrival:
            if (ticks := ticks + 1) > _MOST_TICKS_PER_GAP:
                self._warn(f"no row comes until {format_time(arrival)}; timers skip there from {format_time(int(due))}")
                due = arrival
            self._latest = max(self._latest, int(due))
            while self._deadlines and self._deadlines[0] <= due:
                heapq.heappop(self._deadlines)
            yield Chunk([], self.now)

    def _next_tick(self) -> float:
        wall, age, _ = self.now
        return min([wall + every - age % every for every in self._timers] + self._deadlines[:1], default=math.inf)
