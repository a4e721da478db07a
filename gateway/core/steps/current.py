"""Current rows that are written event by event, deletions included, so that others can follow their changes.

Their `sql` gives a row even for a key that has lost its own. Only the others go through the later stages.
"""

from collections.abc import Mapping, Sequence

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.steps.step import Step
from gateway.core.usersql import UserSql
from gateway.values import quoted

HAS_ROW = "_has_row"


class Remaining(Step):
    def __init__(self, sql: UserSql, pipeline: str, takes: str, is_roll_up: bool) -> None:
        super().__init__(pipeline, "having", [takes])
        self._sql, self._is_roll_up = sql, is_roll_up

    def run(self, frame: Frame, effects: Effects) -> Frame:
        frame = frame.take([at for at, has_row in enumerate(frame.values(HAS_ROW)) if has_row])
        if not (self._is_roll_up and self._sql.is_catching_up and len(frame)):
            return frame
        # The change stands, so the group's row must too, even if a later stage fails on it.
        effects.deferred.append((self.owner, frame))
        return frame.take([]) if self.owner in effects.sets_aside else frame


class KeepCurrent(Step):
    """`made` is the frame of the `sql`, and `finished` that of the last stage. Peers' events have none."""

    def __init__(self, sql: UserSql, table: str, made: str, finished: str | None, columns: Sequence[str]) -> None:
        super().__init__(table, "store current", [made, *filter(None, [finished])])
        self.adds_to = {table}
        self._sql, self._finished, self._columns = sql, finished, columns
        names = list(map(quoted, columns))
        self._delete = f"DELETE FROM {quoted(table)} WHERE _key = ?"
        insertion = f"INSERT INTO {quoted(table)} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
        updates = ", ".join(f"{name} = excluded.{name}" for name in names if name != quoted("_key"))
        self._upsert = f"{insertion} ON CONFLICT DO UPDATE SET {updates}"

    def pull(self, frames: Mapping[str, Frame], effects: Effects) -> Frame | None:
        if (made := frames.get(self.takes[0])) is None:
            return None
        finished = frames.get(self._finished or "")
        lacking = {name: [None] * len(made) for name in self._columns if name not in made.columns}
        rows = made.plus(lacking)
        whole = (
            dict(zip(finished.rows(["_seq", "_key"]), finished.rows(self._columns), strict=True)) if finished else {}
        )
        entries = list(zip(rows.rows(["_seq", "_key"]), rows.values(HAS_ROW), rows.rows(self._columns), strict=True))
        last = {entry: at for at, (entry, _, _) in enumerate(entries)}
        sql = self._sql
        sql.is_merging = self._finished is None
        try:
            for at, (entry, has_row, row) in sql.each(made, enumerate(entries)):
                if last[entry] == at:
                    sql.db.execute(*((self._upsert, whole.get(entry, row)) if has_row else (self._delete, entry[1:])))
        finally:
            sql.is_merging = False
            sql.leave_event()
        return finished

    def run(self, frame: Frame, effects: Effects) -> Frame:
        raise AssertionError("it takes two frames")
