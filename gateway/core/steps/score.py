"""A pipeline's `model`."""

import time
import zlib
from collections.abc import Sequence
from typing import Any

from gateway.core.frame import Column, Frame
from gateway.core.log import Effects
from gateway.core.steps.step import Step
from gateway.core.usersql import UserSql
from gateway.errors import EventError, ModelHung
from gateway.scoring.slot import Comparison, Slot, Trial, Version
from gateway.sql.procedure import RowSql

VERSION_COLUMN = "_model_version"
# Sums of larger answers could overflow, and then could not be saved.
_LARGEST_COMPARED = 1e250


class _Answers:
    """One version's, for a frame. A row on which it fails has NULLs, and its error."""

    def __init__(self, slot: Slot, version: Version | None, frame: Frame) -> None:
        self.label, self.errors, self.has_hung = version and version.label, dict[int, str](), False
        self._slot, self._version = slot, version
        began = time.thread_time()
        try:
            outputs = self._score(frame)
        except EventError as error:
            # Many rows may take long together, and none of them alone.
            self.has_hung = isinstance(error, ModelHung) and len(frame) == 1
            rows = [self._score_one(frame.take([at]), at, str(error)) for at in range(len(frame))]
            outputs = {name: [row[name] for row in rows] for name in slot.outputs}
        self.seconds = time.thread_time() - began
        # Not `plus`, whose frames share what they have converted, by name.
        self.frame = Frame(frame.columns | outputs)
        self.rows = list(self.frame.rows(list(slot.outputs)))
        self.is_answered = [row.count(None) < len(row) for row in self.rows]

    def falls_short(self, other: "_Answers") -> list[bool]:
        """For each row, whether it failed, or left an output NULL that the other filled."""
        return [
            at in self.errors
            or (None in own and any(a is None and b is not None for a, b in zip(own, its, strict=True)))
            for at, (own, its) in enumerate(zip(self.rows, other.rows, strict=True))
        ]

    def _score(self, frame: Frame) -> dict[str, Column]:
        if self._version is None:
            return {name: [None] * len(frame) for name in self._slot.outputs}
        outputs = self._version.model.score(frame)[0]
        return {name: outputs[name] for name in self._slot.outputs}

    def _score_one(self, row: Frame, at: int, error_of_all: str) -> dict[str, Any]:
        try:
            if self.has_hung:
                raise ModelHung(next(reversed(self.errors.values()), error_of_all))
            row = row.plus(self._score(row))
            return {name: row.values(name)[0] for name in self._slot.outputs}
        except EventError as error:
            self.has_hung |= isinstance(error, ModelHung)
            self.errors[at] = str(error)
            return dict.fromkeys(self._slot.outputs)


class Score(Step):
    def __init__(
        self, sql: UserSql, pipeline: str, takes: str, slot: Slot, alarms: RowSql | None, key: Sequence[str]
    ) -> None:
        """In a trial, `alarms` tells which rows would raise one, and a canary takes all rows of a `key` or none."""
        super().__init__(pipeline, "model", [takes])
        self._sql, self._slot, self._alarms, self._key = sql, slot, alarms, list(key) or ["_seq"]

    def run(self, frame: Frame, effects: Effects) -> Frame:
        slot = self._slot
        if slot.trial and not slot.trial.is_stopped:
            frame, unscored = self._try_both(slot.trial, frame, effects)
        elif version := slot.trial.old if slot.trial else slot.live:
            outputs, unscored = version.model.score(frame)
            frame = frame.plus(
                {name: outputs[name] for name in slot.outputs} | {VERSION_COLUMN: [version.label] * len(frame)}
            )
        else:
            unscored = len(frame)
            frame = frame.plus({name: [None] * unscored for name in [*slot.outputs, VERSION_COLUMN]})
        if unscored:
            effects.counts[self.owner, "unscored"] += unscored
        if slot.is_watched:
            effects.scored.append((slot.name, frame))
        return frame

    def _try_both(self, trial: Trial, frame: Frame, effects: Effects) -> tuple[Frame, int]:
        """The old version answers wherever the new one should and cannot, so a bad update costs no event."""
        trial.note[0] = 1
        new = _Answers(self._slot, trial.new, frame)
        trial.note[0] = 0
        old = _Answers(self._slot, trial.old, frame)
        trial.is_stopped = trial.has_hung = new.has_hung
        trial.last_error = next(reversed(new.errors.values()), trial.last_error)
        is_short, turns = new.falls_short(old), self._turns(frame, trial.share)
        chosen = [new if is_its_turn and not is_short[at] else old for at, is_its_turn in enumerate(turns)]
        for at in (at for at in old.errors if chosen[at] is old):
            raise EventError(old.errors[at])
        effects.comparisons.append((trial, self._compared(trial, new, old, is_short)))
        if chosen.count(chosen[0]) == len(chosen):
            frame = chosen[0].frame
        else:
            outputs = self._slot.outputs
            frame = frame.plus(
                {name: [each.frame.values(name)[at] for at, each in enumerate(chosen)] for name in outputs}
            )
        unscored = sum(not each.is_answered[at] for at, each in enumerate(chosen))
        return frame.plus({VERSION_COLUMN: [each.label for each in chosen]}), unscored

    def _turns(self, frame: Frame, share: float) -> list[bool]:
        if share in (0, 1):
            return [share == 1] * len(frame)
        # CRC-32 alone would put keys that differ in their last digit in a pattern.
        return [zlib.crc32(repr(key).encode()) * 2654435761 % 2**32 < share * 2**32 for key in frame.rows(self._key)]

    def _compared(self, trial: Trial, new: _Answers, old: _Answers, is_short: list[bool]) -> Comparison:
        rows, pairs = len(new.frame), list(zip(new.is_answered, old.is_answered, strict=True))
        errors = sum(each and at not in old.errors for at, each in enumerate(is_short))
        is_slow = new.seconds * 1e6 > trial.latency_limit * rows
        found = Comparison(rows, errors, 1, is_slow, new.seconds, old.seconds)
        both = [at for at, pair in enumerate(pairs) if all(pair)]
        if self._alarms and both:
            own, other = (self._would_alarm(self._alarms, each.frame.take(both)) for each in (new, old))
            found.judged, found.new_alarms, found.old_alarms = len(both), sum(own), sum(other)
            found.both_alarms = sum(map(min, own, other))
        if name := next((name for name, kind in self._slot.outputs.items() if kind != "text"), None):
            for one, another in zip(new.frame.values(name), old.frame.values(name), strict=True):
                if one is not None and another is not None and abs(one) + abs(another) < _LARGEST_COMPARED:
                    found.compared, found.difference = found.compared + 1, found.difference + abs(one - another)
                    found.new_total, found.old_total = found.new_total + one, found.old_total + another
        return found

    def _would_alarm(self, alarms: RowSql, frame: Frame) -> list[bool]:
        try:
            with self._sql as db:
                return [any(db.execute(alarms.text, row).fetchone()) for row in frame.rows(alarms.inputs)]
        except EventError:  # a comparison must reject nothing
            return [False] * len(frame)
