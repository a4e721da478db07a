"""How long batches and their parts take: since the start, and in the last seconds."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from gateway.core.steps.step import Step
from gateway.metrics.histogram import SIZES, Histogram

RECENT_SECONDS, RECENT_BATCHES = 10, 1_000

Spent = Mapping[Step, float]
# When each batch ended, how many values it stands for, and the value.
_Recent = deque[tuple[float, int, float]]


class Timings:
    def __init__(self) -> None:
        self.latency, self.work, self.commit, self.sizes = Histogram(), Histogram(), Histogram(), Histogram(SIZES)
        # By stream or pipeline, and stage.
        self.stages: dict[tuple[str, str], Histogram] = defaultdict(Histogram)
        self._latencies: _Recent = deque(maxlen=RECENT_BATCHES)
        self._of_owners: dict[str, _Recent] = defaultdict(lambda: deque(maxlen=RECENT_BATCHES))

    def note_batch(self, now: float, events: int, oldest_wait: float, spent: Spent) -> None:
        """No event carries a time of its own, so each counts as having waited as long as the batch's first."""
        if events:
            self.latency.observe(oldest_wait, events)
            self.sizes.observe(events)
            self._latencies.append((now, events, oldest_wait))
        stages: dict[tuple[str, str], float] = {}
        owners: dict[str, float] = {}
        for step, seconds in spent.items():
            stages[step.measured_as] = stages.get(step.measured_as, 0) + seconds
            owners[step.owner] = owners.get(step.owner, 0) + seconds
        for stage, seconds in stages.items():
            self.stages[stage].observe(seconds)
        for owner, seconds in owners.items():
            self._of_owners[owner].append((now, 1, seconds))

    def recent_latency(self, now: float) -> dict[str, float | None]:
        return _percentiles(self._latencies, now)

    def of_pipeline(self, name: str, now: float) -> dict[str, Any]:
        own = {stage: each for (owner, stage), each in self.stages.items() if owner == name}
        return {
            "seconds": round(sum((each.total for each in own.values()), 0.0), 6),
            "stages": {stage: {"seconds": round(h.total, 6), "runs": sum(h.counts)} for stage, h in own.items()},
        } | _percentiles(self._of_owners[name], now)


def _percentiles(recent: _Recent, now: float) -> dict[str, float | None]:
    """None if nothing has happened lately."""
    found = sorted((value, weight) for ended, weight, value in recent if now - ended <= RECENT_SECONDS)
    ranks = list(accumulate(weight for _, weight in found))
    return {
        name: round(found[bisect_left(ranks, share * ranks[-1])][0] * 1_000, 3) if found else None
        for name, share in (("p50_ms", 0.5), ("p99_ms", 0.99))
    }
