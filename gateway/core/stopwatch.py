"""How long the steps take. No result depends on it."""

from collections import defaultdict
from collections.abc import Callable

from gateway.core.steps.step import Step

# Where steps run event by event, one event in so many is timed. It is prime, so that streams which take turns all show.
_EVENTS_PER_SAMPLE = 17


class Stopwatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._began = clock, 0.0
        self._spent: dict[Step, float] = defaultdict(float)
        # Events that were not timed; and how many runs the one in hand stands for.
        self._passed_over, self._weight = 0, 1

    def for_event(self, events_after: int) -> "Stopwatch | None":
        """Itself, if this event is to be timed for those before it too. The last of a batch always is."""
        if events_after % _EVENTS_PER_SAMPLE:
            self._passed_over += 1
            return None
        return self

    def start(self) -> None:
        self._weight, self._passed_over = 1 + self._passed_over, 0
        self._began = self._clock()

    def lap(self, step: Step, had_work: bool) -> None:
        now = self._clock()
        if had_work:
            self._spent[step] += (now - self._began) * self._weight
        self._began = now

    def take(self) -> dict[Step, float]:
        """The seconds of each step that has run since this was last asked, with attempts that were undone."""
        spent, self._spent = self._spent, defaultdict(float)
        return spent
