"""A device's ticks, in milliseconds, as the gateway's monotonic time, in microseconds."""

from collections import deque
from typing import NamedTuple

from gateway.bridge.messages import HALF, MASK
from gateway.times import SECOND

_TICK = 1_000
# Beyond this, the device's clock is taken to have stopped or jumped.
_MAX_DRIFT = 0.02
# What is assumed until the samples say more: a ceramic resonator's.
_LIKELY_DRIFT = 0.005
# How much a known drift may wander, with temperature for instance.
_WANDER = 0.0001
_SAMPLES_KEPT = 64
_PERIOD_OF_A_SAMPLE = 4 * SECOND
# Readings lie in the past, so most of the tick's range is read that way: 46 days.
_TICKS_AHEAD = 2**28
_ERROR_OF_A_MEMORY = 10_000
_FURTHEST_DEADLINE_TICKS = HALF // 2


class Sample(NamedTuple):
    tick: int  # not wrapped
    time: int
    error: int


class DeviceClock:
    """Keeps the best exchange of every few seconds. All of them give the rate; a good, recent one gives the offset."""

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)
        self._period_began = 0
        self._latest = self.anchor = Sample(0, 0, 0)
        self._tick_length = float(_TICK)
        self._last_tick, self._last_time = 0, -(2**63)

    @property
    def drift_ppm(self) -> int:
        """Positive if the device runs fast."""
        return round((_TICK / self._tick_length - 1) * 1e6)

    def recall(self, tick: int, time: int) -> None:
        """What an earlier run of the gateway knew. It gives the drift over the outage, if new samples bear it out."""
        self._latest = self.anchor = Sample(tick, time, _ERROR_OF_A_MEMORY)
        self._samples.append(self._latest)
        self._period_began = time - _PERIOD_OF_A_SAMPLE

    def add(self, asked: int, tick: int, answered: int) -> None:
        """The device's clock read `tick` at some moment between the two times."""
        time, error, latest = (asked + answered) // 2, (answered - asked + _TICK) // 2, self._latest
        expected = latest.tick + (time - latest.time) // _TICK
        surprise = ((tick - expected + HALF) & MASK) - HALF
        sample = self._latest = Sample(expected + surprise, time, error)
        if abs(surprise) * _TICK > error + latest.error + _TICK + (time - latest.time) * _MAX_DRIFT:
            self._samples.clear()
        if not self._samples or time - self._period_began >= _PERIOD_OF_A_SAMPLE:
            self._samples.append(sample)
            self._period_began = time
        elif error < self._samples[-1].error:
            self._samples[-1] = sample
        doubt = self._fit_rate() + _WANDER
        self.anchor = min([sample, *self._samples], key=lambda each: each.error + abs(time - each.time) * doubt)

    def _fit_rate(self) -> float:
        """Weighted least squares, drawn towards no drift. Gives the uncertainty that is left."""
        tick, time, _ = self._latest
        points = [((s.tick - tick) * _TICK, s.time - time, s.error**-2) for s in self._samples]
        total = sum(weight for _, _, weight in points)
        mean = sum(x * weight for x, _, weight in points) / total
        spread: float = sum((x - mean) ** 2 * weight for x, _, weight in points) + _LIKELY_DRIFT**-2
        slope = sum((x - mean) * (y - x) * weight for x, y, weight in points) / spread
        self._tick_length = _TICK * (1 + max(-_MAX_DRIFT, min(_MAX_DRIFT, slope)))
        return float(spread**-0.5)

    def time_of(self, tick: int, now: int) -> int:
        """No estimate puts a reading after its arrival, or before the one that it followed."""
        anchor_tick, anchor_time, _ = self.anchor
        ticks = _TICKS_AHEAD - ((anchor_tick + _TICKS_AHEAD - tick) & MASK)
        time = anchor_time + int(ticks * self._tick_length)
        if time > now:
            time = now
        elif time < self._last_time and (tick - self._last_tick) & MASK < HALF:
            time = self._last_time
        self._last_tick, self._last_time = tick, time
        return time

    def tick_by(self, time: int) -> int:
        """A tick that the device is sure to have reached by then."""
        latest = self._latest
        ticks = int((time - latest.time - latest.error) * (1 - _MAX_DRIFT)) // _TICK
        return (latest.tick + min(ticks, _FURTHEST_DEADLINE_TICKS)) & MASK
