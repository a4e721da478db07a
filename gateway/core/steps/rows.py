"""The parts of a pipeline's `sql` that SQLite computes, and the replay of its rows into windows."""

import sqlite3
from bisect import bisect_left
from collections.abc import Iterator, Mapping

import msgspec

from gateway.core.frame import Frame
from gateway.core.usersql import Overtime, UserSql
from gateway.core.windows.registry import ROWS_PER_REPLAY
from gateway.core.windows.state import MOST_ROWS_PER_EVENT, Window
from gateway.errors import VALUE_FAULTS, EventError
from gateway.sql.query import Query
from gateway.values import quoted


def store_inputs(db: sqlite3.Connection, window: Window, frame: Frame) -> None:
    """For inputs that came from a table, from chance or from another stage, and so cannot be made again."""
    inputs = msgspec.msgpack.encode([list(frame.values(name)) for name in window.columns])
    db.execute("INSERT INTO _window_inputs VALUES (?, ?, ?)", (window.number, frame.values("_seq")[-1], inputs))


def replay_stored_inputs(db: sqlite3.Connection, window: Window) -> Iterator[int]:
    query = "SELECT seq, inputs FROM _window_inputs WHERE window = ? AND seq > ? ORDER BY seq"
    for seq, inputs in db.execute(query, (window.number, window.covered)):
        window.replay(Frame(dict(zip(window.columns, msgspec.msgpack.decode(inputs), strict=True))))
        yield seq


def fetch_limited(cursor: sqlite3.Cursor, events: int) -> list[tuple[object, ...]]:
    """A join can multiply rows without end. With too many, the engine tries fewer events at a time."""
    rows = cursor.fetchmany(MOST_ROWS_PER_EVENT + events)
    cursor.close()
    if len(rows) >= MOST_ROWS_PER_EVENT + events:
        raise EventError(f"it gives more than {MOST_ROWS_PER_EVENT:,} rows")
    return rows


class Rows:
    def __init__(self, sql: UserSql, query: Query) -> None:
        self._sql, self._query, self._frames = sql, query, query.frames
        self._outputs = {"_seq": "_seq", "_time": "_time"} | query.outputs

    def arrived(self, frames: Mapping[str, Frame]) -> Frame | None:
        """The rows that pass WHERE, with all that is computed before the windows."""
        if not (present := [frames[name] for name in self._frames if name in frames]):
            return None
        if self._query.is_plain:
            frame = self._extend(present[0])
        else:
            seqs = [frame.values("_seq") for frame in present]
            frame = self._compute(min(each[0] for each in seqs), max(each[-1] for each in seqs))
        return frame if len(frame) else None

    def finished(self, frame: Frame) -> tuple[Frame, list[int] | None]:
        """The outputs; and if HAVING or QUALIFY dropped any rows, the places of those that are left."""
        query, kept = self._query, None
        if query.after and len(frame):
            with self._sql as db:
                rows = [db.execute(query.after, row).fetchone() for row in frame.rows(query.after_inputs)]
            if None in rows:
                kept = [at for at, row in enumerate(rows) if row]
                frame, rows = frame.take(kept), [row for row in rows if row]
            frame = frame.plus(Frame.of_rows([*query.derived, "_true"], rows).columns)
        return frame.renamed(self._outputs) if len(frame) else frame, kept

    def note(self, window: Window, frame: Frame) -> None:
        if not self._query.repeatable:
            store_inputs(self._sql.db, window, frame)

    def replay(self, window: Window, is_new: bool) -> Iterator[int]:
        """Feed a window the inputs that its snapshots lack, pausing with the `_seq` reached."""
        if not self._query.repeatable and not is_new:
            yield from replay_stored_inputs(self._sql.db, window)
            return
        last = window.covered
        while (following := self._end_of_slice(last)) is not None:
            self._replay_between(window, last + 1, last := following)
            yield last

    def _end_of_slice(self, after: int) -> int | None:
        query = f"SELECT max(_seq) FROM (SELECT _seq FROM {{}} WHERE _seq > ? ORDER BY _seq LIMIT {ROWS_PER_REPLAY})"
        tables = map(quoted, self._query.sources.values())
        return min(
            filter(None, (self._sql.db.execute(query.format(t), (after,)).fetchone()[0] for t in tables)), default=None
        )

    def _replay_between(self, window: Window, first: int, last: int) -> None:
        """Rows stored before this SQL was written may be ones that it would have rejected. It skips them."""
        try:
            frame = (
                self._extend(self._stored(window, first, last)) if self._query.is_plain else self._compute(first, last)
            )
            if len(frame):
                window.replay(frame)
                self.note(window, frame)
        except (EventError, Overtime, *VALUE_FAULTS):
            window.undo(first)
            if first < last:
                self._replay_between(window, first, (first + last) // 2)
                self._replay_between(window, (first + last) // 2 + 1, last)

    def _stored(self, window: Window, first: int, last: int) -> Frame:
        names = [name for name in window.columns if name not in self._query.computed]
        (table,) = self._query.sources.values()
        query = f"SELECT {', '.join(map(quoted, names))} FROM {quoted(table)} WHERE _seq BETWEEN ? AND ? ORDER BY _seq"
        return Frame.of_rows(names, self._sql.db.execute(query, (first, last)).fetchall())

    def _compute(self, first: int, last: int) -> Frame:
        with self._sql as db:
            rows = fetch_limited(db.execute(self._query.before, {"_from": first, "_to": last}), last - first + 1)
        return Frame.of_rows(["_seq", *self._query.computed], rows)

    def _extend(self, frame: Frame) -> Frame:
        if not self._query.before or not len(frame):
            return frame
        seqs = frame.values("_seq")
        computed = self._compute(seqs[0], seqs[-1])
        if len(computed) < len(seqs):
            frame = frame.take([bisect_left(seqs, seq) for seq in computed.values("_seq")])
        return frame.plus(computed.columns)
