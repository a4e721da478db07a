"""Which steps take a batch as columns, and which must take it event by event."""

from collections import defaultdict
from collections.abc import Sequence

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.steps.step import Step, TimedStep
from gateway.core.stopwatch import Stopwatch
from gateway.core.usersql import Overtime
from gateway.errors import VALUE_FAULTS, EventError


class Schedule:
    """A step may run ahead over the whole batch unless another step could tell.

    Two steps can tell when one writes a table that the other uses. Those, and the steps between them,
    take turns event by event. The steps before and after still take columns.
    """

    def __init__(self, steps: Sequence[Step], event_by_event: bool = False, watch: Stopwatch | None = None) -> None:
        self._watch = watch
        self.shared: dict[Step, set[str]] = defaultdict(set)
        for writer in steps:
            for other in steps:
                if other is not writer and (tables := _met(writer, other)):
                    self.shared[writer] |= tables
                    self.shared[other] |= tables
        follows, leads = set[str](), set[str]()
        for step in steps:
            if event_by_event or step in self.shared or follows.intersection(step.takes):
                follows.add(step.gives)
        for step in reversed(steps):
            if event_by_event or step in self.shared or step.gives in leads:
                leads |= {step.gives, *step.takes}
        self._before = [step for step in steps if step.gives not in follows]
        self.in_turn = [
            s for s in steps if s.gives in follows and (event_by_event or s in self.shared or s.gives in leads)
        ]
        self._after = [step for step in steps if step.gives in follows and step not in self.in_turn]
        made = {step.gives for step in self.in_turn}
        self._handed_in = {name for step in self.in_turn for name in _inputs(step)} - made
        self._handed_on = {name for step in self._after for name in step.takes} & made

    def run(self, frames: dict[str, Frame], effects: Effects) -> None:
        _run(self._before, frames, effects, self._watch)
        if not self.in_turn:
            return
        events: dict[int, dict[str, Frame]] = defaultdict(dict)
        for name in self._handed_in & frames.keys():
            for seq, row in frames[name].by_event():
                events[seq][name] = row
        results: dict[str, list[Frame]] = defaultdict(list)
        for seq in sorted(events):
            _run(self.in_turn, event := events.pop(seq), effects, self._watch and self._watch.for_event(len(events)))
            for name in self._handed_on & event.keys():
                results[name].append(event[name])
        _run(self._after, frames | {name: Frame.joined(rows) for name, rows in results.items()}, effects, self._watch)


def _met(writer: Step, other: Step) -> set[str]:
    return ({*writer.writes} & {*other.reads, *other.writes}) | ({*writer.adds_to} & {*other.reads})


def _inputs(step: Step) -> list[str]:
    return [*step.takes, step.time_outs] if isinstance(step, TimedStep) else [*step.takes]


def _run(steps: Sequence[Step], frames: dict[str, Frame], effects: Effects, watch: Stopwatch | None) -> None:
    if watch:
        watch.start()
    for step in steps:
        try:
            frame = step.pull(frames, effects)
        except EventError as error:
            raise EventError(f"pipeline `{step.owner}`: {error}") from None
        except Overtime:
            raise Overtime(f"pipeline `{step.owner}`: its {step.stage}") from None
        except VALUE_FAULTS as error:
            raise EventError(f"pipeline `{step.owner}`: its {step.stage} cannot use a value: {error!r}") from None
        if watch:
            watch.lap(step, frame is not None or not frames.keys().isdisjoint(step.takes))
        if frame is not None and len(frame):
            frames[step.gives] = frame
