"""The first stage of a pipeline that follows a table, or current rows."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.queues import net_changes
from gateway.core.steps.step import Step
from gateway.core.usersql import UserSql
from gateway.core.watching import CAUSE, WatchPlan
from gateway.sql.changes import FROM_PEER
from gateway.values import quoted

CHANGES_PER_SLICE = 2_000


@dataclass
class Backlog:
    """Some changes that no event of this gateway's made. Among the columns are `_cause` and `_from_peer`."""

    columns: Mapping[str, Sequence[object]]
    # The reason and the bytes, for those that have failed already.
    faults: list[tuple[str, bytes]] = field(default_factory=list)


class Watch(Step):
    """It runs after all that write its source, and takes what their events have left in its queue."""

    def __init__(self, sql: UserSql, plan: WatchPlan, stage: str, writers: Sequence[str], gives: str = "") -> None:
        self.backlog_frame = f"{plan.queue}.backlog"
        super().__init__(plan.pipeline, stage, [*writers, self.backlog_frame], gives)
        self._sql, self._db, self.plan, self._queue = sql, sql.db, plan, quoted(plan.queue)

    @property
    def has_changes(self) -> bool:
        return self._db.execute(f"SELECT 1 FROM {self._queue} LIMIT 1").fetchone() is not None

    def pull(self, frames: Mapping[str, Frame], effects: Effects) -> Frame | None:
        if self.backlog_frame in frames:
            return self.run(frames[self.backlog_frame], effects)
        if self._sql.is_catching_up or frames.keys().isdisjoint(self.takes) or not self.has_changes:
            return None
        frame = self._take_queue()
        self._empty()
        return frame

    @abstractmethod
    def backlog(self, wall: int) -> Iterator[Backlog]:
        """Empties the queue. Each row of a backlog is to be an entry of the log, and comes back to `run`."""

    @abstractmethod
    def as_json(self, frame: Frame, place: int) -> bytes:
        """A row of the backlog in hand, for `rejects`."""

    @abstractmethod
    def _take_queue(self) -> Frame: ...

    def _slices(self) -> Iterator[tuple[int, int]]:
        last = self._db.execute(f"SELECT max(_seq) FROM {self._queue}").fetchone()[0] or 0
        return ((first, first + CHANGES_PER_SLICE - 1) for first in range(1, last + 1, CHANGES_PER_SLICE))

    def _empty(self) -> None:
        self._db.execute(f"DELETE FROM {self._queue}")

    def _queued_as_json(self, number: int) -> bytes:
        shown = {}
        for name in self.plan.types if self.plan.is_roll_up else self.plan.carried:
            # Text may not be UTF-8.
            test = f"typeof({quoted(name)}) = 'text'"
            query = f"SELECT {test}, iif({test}, CAST({quoted(name)} AS BLOB), {quoted(name)})"
            is_text, value = self._db.execute(f"{query} FROM {self._queue} WHERE _seq = ?", (number,)).fetchone()
            shown[name] = value.decode(errors="replace") if is_text else value
        return msgspec.json.encode(shown)


class ReadChanges(Watch):
    """Moves changes to the log in which the pipeline's `sql` reads them."""

    def __init__(self, sql: UserSql, plan: WatchPlan, writers: Sequence[str], netted_by: Sequence[str]) -> None:
        """`netted_by` is the table's key, if its triggers may take a write back."""
        super().__init__(sql, plan, "changes", writers, gives=plan.log)
        self._netted_by = netted_by
        into, carried = f"INSERT INTO {quoted(plan.log)}", f"{', '.join(map(quoted, plan.carried))} FROM {self._queue}"
        self._copy_all = f"{into} SELECT {CAUSE}, _seq, _time, {carried}"
        self._copy_one = f"{into} SELECT ?, _seq, ?, {carried} WHERE _seq = ?"

    def backlog(self, wall: int) -> Iterator[Backlog]:
        self._net()
        names = ["queued", CAUSE, FROM_PEER, "_time"]
        query = f"SELECT _seq, {CAUSE}, {FROM_PEER}, coalesce(_time, ?) FROM {self._queue} WHERE _seq BETWEEN ? AND ?"
        for first, last in self._slices():
            rows = self._db.execute(f"{query} ORDER BY _seq", (wall, first, last)).fetchall()
            yield Backlog(dict(zip(names, zip(*rows, strict=True), strict=True)))
        self._empty()

    def run(self, frame: Frame, effects: Effects) -> Frame:
        self._db.executemany(self._copy_one, frame.rows(["_seq", "_time", "queued"]))
        return Frame({"_seq": frame.values("_seq")})

    def as_json(self, frame: Frame, place: int) -> bytes:
        return self._queued_as_json(frame.values("queued")[place])

    def _take_queue(self) -> Frame:
        self._net()
        self._db.execute(self._copy_all)
        return Frame.of_rows(["_seq"], self._db.execute(f"SELECT {CAUSE} FROM {self._queue} ORDER BY _seq").fetchall())

    def _net(self) -> None:
        if self._netted_by:
            net_changes(self._db, self.plan, self._netted_by)
