"""The time by which tokens expire. Setting the box's clock under a running gateway does not move it."""

import time
from collections.abc import Callable

import msgspec

from gateway.times import SECOND, parse_time

# A clock that shows less has not been set.
EARLIEST = parse_time("2025-01-01")
_NOTABLE_STEP = 60 * SECOND


class Reading(msgspec.Struct):
    """Two clocks at one moment, in microseconds."""

    age: int = 0
    wall: int = 0


def _system_clocks() -> Reading:
    return Reading(time.monotonic_ns() // 1_000, time.time_ns() // 1_000)


class Clock:
    """Only the wall clock can tell how long the gateway was down. Where it cannot either, that time is not counted."""

    def __init__(self, saved: Reading, read: Callable[[], Reading] = _system_clocks) -> None:
        self._read, now = read, read()
        downtime = max(0, now.wall - saved.wall) if saved.wall >= EARLIEST else 0
        self._offset = saved.age + downtime - now.age

    def now(self) -> Reading:
        now = self._read()
        return Reading(now.age + self._offset, now.wall)

    def was_set_since(self, earlier: Reading) -> bool:
        now = self.now()
        return abs((now.wall - earlier.wall) - (now.age - earlier.age)) > _NOTABLE_STEP
