"""A pipeline's `sql`, when it groups current rows. A change takes a row out of a group, and puts one in."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from gateway.aggregates.sums import Row
from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.queues import ask_for_rebuild
from gateway.core.steps.current import HAS_ROW
from gateway.core.steps.watch import CHANGES_PER_SLICE, Backlog, Watch
from gateway.core.usersql import Overtime, UserSql
from gateway.core.watching import CAUSE, SIGN, WatchPlan
from gateway.core.windows.machine import key_text
from gateway.core.windows.rollups import RolledGroups, register
from gateway.core.windows.state import without_infinities
from gateway.errors import VALUE_FAULTS, EventError
from gateway.sql.changes import FROM_PEER
from gateway.sql.query import Query
from gateway.values import quoted

# What made some changes: its number, its time, and whether it was a peer.
Cause = tuple[int, int, int]
_NO_KEY = key_text(())


class RollUp(Watch):
    """For each event it gives one row for each group that the event has changed, with HAS_ROW false if that is gone."""

    def __init__(self, sql: UserSql, plan: WatchPlan, query: Query, writers: Sequence[str], shapes: str) -> None:
        """`shapes` tells when the source's rows or its own must be read or written anew."""
        super().__init__(sql, plan, "sql", writers)
        assert query.groups
        self._query, self._keys, self._groups = query, query.groups.keys, query.groups
        self._definition = repr([plan.queue_definition, query.before, query.groups, query.after, query.outputs, shapes])
        self._names = [CAUSE, "_time", FROM_PEER, "_key", HAS_ROW, *query.outputs]
        # Where no event can be rejected for them, failures are listed here.
        self._faults: list[tuple[str, bytes]] | None = None

    def open(self) -> None:
        number, is_new = register(self._db, self.owner, self._definition)
        self._state = RolledGroups(self._db, number, self._groups)
        if is_new:
            ask_for_rebuild(self._db, self.plan.queue)

    def backlog(self, wall: int) -> Iterator[Backlog]:
        faults = self._faults = []
        is_new = self._db.execute(f"SELECT 1 FROM {self._queue} WHERE {SIGN} = 0").fetchone() is not None
        rows = self._rebuilt(wall) if is_new else self._rows(wall)
        while (some := list(islice(rows, CHANGES_PER_SLICE))) or faults:
            yield Backlog({name: [row[at] for row in some] for at, name in enumerate(self._names)}, list(faults))
            faults.clear()
        self._empty()

    def run(self, frame: Frame, effects: Effects) -> Frame:
        return frame

    def as_json(self, frame: Frame, place: int) -> bytes:
        return msgspec.json.encode({name: frame.values(name)[place] for name in self._query.outputs})

    def _take_queue(self) -> Frame:
        self._faults = None
        return Frame.of_rows(["_seq", *self._names[1:]], list(self._rows(self._sql.wall)))

    def _rebuilt(self, wall: int) -> Iterator[Row]:
        self._empty()
        self._state.clear()
        columns = "".join(f", {quoted(name)}" for name in self.plan.types)
        into = f"INSERT INTO {self._queue} ({CAUSE}, {FROM_PEER}, {SIGN}{columns})"
        self._db.execute(f"{into} SELECT 0, 0, 1{columns} FROM {quoted(self.plan.source)}")
        stale = {key for (key,) in self._db.execute(f"SELECT _key FROM {quoted(self.owner)}")}
        # With no GROUP BY, even no rows have a total.
        for row in self._rows(wall, touched=[] if self._keys else [_NO_KEY]):
            stale.discard(row[3])
            yield row
        yield from ((0, wall, 0, key, False, *[None] * len(self._query.outputs)) for key in sorted(stale))

    def _rows(self, wall: int, touched: Sequence[str] = ()) -> Iterator[Row]:
        state, keys = self._state, dict.fromkeys(touched)
        state.let_go()
        current: Cause = (0, wall, 0)
        for first, last in self._slices():
            for (number, time, from_peer, sign), key, row in self._changes(first, last):
                if number != current[0] or from_peer != current[2]:
                    yield from self._results(keys, current)
                    keys = {}
                current = (number, wall if time is None else time, from_peer)
                keys[text := key_text(key)] = None
                state.get(text, key).take(row, sign)
            state.save()
        yield from self._results(keys, current)
        state.save()

    def _changes(self, first: int, last: int) -> Iterator[tuple[Row, Row, Row]]:
        frame = Frame.of_rows(["_seq", *self._query.computed], self._computed(first, last))
        names = [*self._keys, *self._state.inputs]
        frame = frame.plus({name: without_infinities(frame.values(name)) for name in names})
        inputs = ((None, 1, *row) for row in frame.rows(self._state.inputs))
        return zip(frame.rows([CAUSE, "_time", FROM_PEER, SIGN]), frame.rows(self._keys), inputs, strict=True)

    def _computed(self, first: int, last: int) -> list[Row]:
        """A row for which the SQL fails is in no group. It fails again when it goes, and that is no fault."""
        try:
            with self._sql as db:
                return db.execute(self._query.before, {"_from": first, "_to": last}).fetchall()
        except (EventError, Overtime) as error:
            if first < last:
                return self._computed(first, (first + last) // 2) + self._computed((first + last) // 2 + 1, last)
            if self._db.execute(f"SELECT 1 FROM {self._queue} WHERE _seq = ? AND {SIGN} > 0", (first,)).fetchone():
                self._fail(error, self._queued_as_json(first))
            return []

    def _results(self, keys: dict[str, None], cause: Cause) -> Iterator[Row]:
        for count, text in enumerate(keys, 1):
            group, row = self._state.get(text), None
            try:
                if group.rows <= 0 and self._keys:
                    self._state.drop(text)
                else:
                    row = self._finished(self._state.read(group))
            except (EventError, Overtime, *VALUE_FAULTS) as error:
                self._fail(error, text.encode())
            shown = None if row is None else msgspec.msgpack.encode(row)
            if shown != group.shown:
                group.shown = shown
                yield *cause, text, row is not None, *(row or [None] * len(self._query.outputs))
            if count % CHANGES_PER_SLICE == 0:
                self._state.save()

    def _finished(self, results: dict[str, Any]) -> list[Any] | None:
        query = self._query
        if query.after:
            with self._sql as db:
                derived = db.execute(query.after, [results[name] for name in query.after_inputs]).fetchone()
            if derived is None:
                return None
            results.update(zip(query.derived, derived, strict=False))
        return [results[working] for working in query.outputs.values()]

    def _fail(self, error: Exception, shown: bytes) -> None:
        if self._faults is None:
            raise error
        reason = "it ran for more than limits.statement_time" if isinstance(error, Overtime) else str(error)
        self._faults.append((f"pipeline `{self.owner}`: {reason}", shown))
