"""What the engine asks of a stage."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence, Set

from gateway.core.frame import Frame
from gateway.core.log import Effects

# Any other step counts as part of the `sql`.
_MEASURED_STAGES = ("pattern", "model", "procedure", "alarm", "store", "publish")


class Step(ABC):
    """Takes the frames named in `takes`, and gives the one called `gives`.

    If a row is at fault it raises EventError, without saying which: the engine undoes the attempt and
    narrows it down.
    """

    # The tables that it uses, beyond the rows that it is handed. Steps that only add to one do not meet there.
    reads: Set[str] = frozenset()
    writes: Set[str] = frozenset()
    adds_to: Set[str] = frozenset()

    def __init__(self, owner: str, stage: str, takes: Sequence[str], gives: str = "") -> None:
        self.owner, self.stage, self.takes = owner, stage, takes
        self.gives = gives or f"{owner}.{stage}"
        self.measured_as = owner, next((each for each in _MEASURED_STAGES if stage.startswith(each)), "sql")

    def pull(self, frames: Mapping[str, Frame], effects: Effects) -> Frame | None:
        frame = frames.get(self.takes[0])
        return None if frame is None else self.run(frame, effects)

    @abstractmethod
    def run(self, frame: Frame, effects: Effects) -> Frame: ...


class TimedStep(Step):
    """Also acts when time passes. Each time-out is an entry of the log, with a `_seq` of its own."""

    @property
    def time_outs(self) -> str:
        """The name of the frame of its time-outs, which has `_seq` and `key`."""
        return f"{self.gives}.time-outs"

    def pull(self, frames: Mapping[str, Frame], effects: Effects) -> Frame | None:
        due = frames.get(self.time_outs)
        return super().pull(frames, effects) if due is None else self.time_out(due, effects)

    @abstractmethod
    def due(self, effects: Effects) -> Sequence[Hashable]:
        """The keys whose time is up."""

    @abstractmethod
    def time_out(self, due: Frame, effects: Effects) -> Frame | None: ...

    @abstractmethod
    def postpone(self, by: int) -> None:
        """Its stream was paused for this long."""
