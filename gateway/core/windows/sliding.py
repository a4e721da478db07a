"""Frames of any length and order: ROWS, RANGE and unbounded, with events late by any amount.

A key's rows are saved in chunks that are only ever added, so a snapshot costs what is new, not what the
frame holds. Memory has one sorted stretch of them, around the key's latest event. An event that falls
outside the stretch has the one around itself read in: a late event, or a wild clock, costs time but
destroys nothing.
"""

import math
import sqlite3
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from typing import Any

import msgspec

from gateway.aggregates.catalog import FUNCTIONS
from gateway.aggregates.sums import Row
from gateway.core.frame import Column, Frame
from gateway.core.windows.cursor import Cursor, FramePlan, Summaries
from gateway.core.windows.state import (
    ROW_BITS,
    Window,
    WindowLimits,
    encode_key,
    key_length,
    places_in_log,
    without_infinities,
)
from gateway.errors import VALUE_FAULTS, EventError
from gateway.sql.over import Call, Grouping

# Rows kept in memory behind the frames, so that an event that is a little late needs no reading.
SPARE_ROWS = 8
ROWS_PER_CHUNK = 256
CHUNKS_READ_AHEAD = 32

_OF_NUMBERS = FUNCTIONS.keys() - {"count", "count_distinct", "min", "max", "first_value", "last_value"}
_NUMBER_TYPES = {int, float, bool, type(None)}
_ROWS = msgspec.msgpack.Decoder(list[tuple[Any, ...]])
_OF_KEY = "FROM _window_rows WHERE window = ? AND key = ?"


class _Head(msgspec.Struct, array_like=True):
    """A key's snapshot, apart from its chunks. Summaries are by frame."""

    # The (order, seq) of the first row that was in memory, if rows before it were not.
    floor: tuple[Any, ...] | None
    below_floor: list[Summaries]
    deleted: list[Summaries]


_HEAD = msgspec.msgpack.Decoder(_Head)


class _Stretch:
    """All of a key's rows from `floor` (None: its first) until their order reaches `ceiling`."""

    __slots__ = ("ceiling", "cursors", "floor", "rows", "shaped_by")

    def __init__(self, rows: list[Row], floor: Row | None, ceiling: float | None, cursors: list[Cursor]) -> None:
        self.rows, self.floor, self.ceiling, self.cursors = rows, floor, ceiling, cursors
        # The place of the row that set the floor. If that row is undone, the floor may be too high.
        self.shaped_by = 0

    def holds(self, row: Row) -> bool:
        return (self.floor is None or row >= self.floor) and (self.ceiling is None or row[0] < self.ceiling)


class SlidingWindow(Window):
    def __init__(
        self, db: sqlite3.Connection, number: int, grouping: Grouping, calls: dict[Call, str], limits: WindowLimits
    ) -> None:
        self._inputs = list(dict.fromkeys(name for call in calls for name in call.inputs))
        super().__init__(db, number, grouping.partition, [grouping.order or "_seq", *self._inputs], limits)
        self.grouping = grouping
        places = {name: place for place, name in enumerate(self._inputs, 2)}
        self._plans = [
            FramePlan(bounds, [call for call in calls if call.bounds == bounds], places)
            for bounds in dict.fromkeys(call.bounds for call in calls)
        ]
        self._numbers = {name for call in calls if call.function in _OF_NUMBERS for name in call.inputs}
        self._names = [calls[call] for plan in self._plans for call in plan.calls]
        self._is_unbounded = any(plan.is_unbounded for plan in self._plans)
        ranked = sum(
            call.function in ("min", "max", "first_value", "last_value", "quantile", "increase") for call in calls
        )
        self._row_size = 130 + 40 * len(self._inputs) + 60 * ranked
        self._key_size = 600 + 200 * len(self._plans) + 120 * len(calls) + 600 * ranked
        self.resident: OrderedDict[Hashable, _Stretch] = OrderedDict()
        self._resident_rows = 0
        self._unsaved: dict[Hashable, list[Row]] = {}
        self._journal: list[tuple[Hashable, Row]] = []

    @property
    def memory(self) -> int:
        return len(self.resident) * self._key_size + self._resident_rows * self._row_size + self._keys_length

    def _size(self, key: Hashable) -> int:
        return self._key_size + len(self.resident[key].rows) * self._row_size + key_length(key)

    def advance(self, frame: Frame) -> dict[str, Column]:
        """Take in the rows, and answer each call for each of them."""
        keys = self._note(frame)
        answers: list[Any] = []
        resident, unsaved, journal = self.resident, self._unsaved, self._journal
        for key, row in zip(keys, self._rows(frame), strict=True):
            unsaved.setdefault(key, []).append(row)
            journal.append((key, row))
            stretch = resident.get(key)
            try:
                at = self._insert(stretch, row) if stretch else None
                if stretch is None or at is None or not self._follow(stretch, at):
                    stretch = self._load(key, row)
            except VALUE_FAULTS:
                self._evict(key)  # its accumulators may have taken half of the row
                raise
            rows = stretch.rows
            needed_from = len(rows)
            for cursor in stretch.cursors:
                for read in cursor.plan.readers:
                    answers.append(read(cursor, rows))
                edge = cursor.high if cursor.plan.is_unbounded else cursor.low
                if edge < needed_from:
                    needed_from = edge
            if needed_from > 2 * SPARE_ROWS and needed_from > len(rows) >> 2:
                self._trim(stretch, needed_from - SPARE_ROWS)
                stretch.shaped_by = row[1]
        return {name: answers[n :: len(self._names)] for n, name in enumerate(self._names)}

    def _absorb(self, frame: Frame) -> None:
        # Frames are followed, not just filled, so that the floor rises and old chunks can go.
        self.advance(frame)

    def _rows(self, frame: Frame) -> Iterator[Row]:
        order = frame.values(self.grouping.order or "_seq")
        if self.grouping.order not in (None, "_time"):
            if any(type(value) in (str, bytes) or value == math.inf for value in order):
                raise EventError("a window's ORDER BY value is neither a number nor a time")
            order = [-math.inf if value is None else value for value in order]
        for name in self._numbers:
            if not _NUMBER_TYPES.issuperset(map(type, frame.values(name))):
                raise EventError(f"`{name.removeprefix('=')}` is not a number")
        inputs = [without_infinities(frame.values(name)) for name in self._inputs]
        return zip(order, places_in_log(frame), *inputs, strict=True)

    def _insert(self, stretch: _Stretch, row: Row) -> int | None:
        """Put the row in its place, and give its index, unless it falls outside the stretch."""
        rows = stretch.rows
        if rows and row > rows[-1] and stretch.ceiling is None:
            at = len(rows)
            rows.append(row)
        elif stretch.holds(row):
            at = bisect_right(rows, row)
            rows.insert(at, row)
            for cursor in stretch.cursors:
                cursor.inserted(at, row)
        else:
            return None
        self._resident_rows += 1
        return at

    def _follow(self, stretch: _Stretch, at: int) -> bool:
        """Move each cursor to the frame of the row at this index. False if the stretch may lack some of its rows."""
        rows, is_last = stretch.rows, at == len(stretch.rows) - 1
        for cursor in stretch.cursors:
            if is_last and cursor.high and cursor.slide(rows):
                if cursor.low or stretch.floor is None:
                    continue
                return False
            low, high = cursor.plan.locate(rows, at)
            # Only a row that lies before the frame proves that none of the frame's own is missing.
            if (high if cursor.plan.is_unbounded else low) <= 0 and stretch.floor is not None:
                return False
            cursor.move(rows, max(0, low), high)
        return True

    def _trim(self, stretch: _Stretch, count: int) -> None:
        for cursor in stretch.cursors:
            cursor.drop_front(stretch.rows, count)
        del stretch.rows[:count]
        stretch.floor = stretch.rows[0][:2]
        self._resident_rows -= count

    def _load(self, key: Hashable, row: Row) -> _Stretch:
        """Read in the stretch around a row that is among the key's unsaved ones."""
        self._evict(key)
        head, where = self._head(key), (self.number, encode_key(key))
        candidates = self._with_summaries(key, where, head) if self._is_unbounded else self._widening(key, where, row)
        for stretch in candidates:
            if stretch.holds(row) and self._follow(stretch, bisect_left(stretch.rows, row)):
                self.resident[key], stretch.shaped_by = stretch, row[1]
                self._resident_rows += len(stretch.rows)
                self._keys_length += key_length(key)
                self.loads += head is not None
                return stretch
        raise AssertionError("the last candidate is all of the key's rows")

    def _with_summaries(self, key: Hashable, where: tuple[int, bytes], head: _Head | None) -> Iterator[_Stretch]:
        """An unbounded frame can start from the snapshot's floor, or else only from the very beginning."""
        unsaved = self._unsaved[key]
        if head and (floor := head.floor) and min(unsaved) >= floor:
            chunks = self.db.execute(f"SELECT rows {_OF_KEY} AND high >= ?", (*where, floor[0]))
            saved = [row for (chunk,) in chunks for row in _ROWS.decode(chunk)]
            yield self._stretch(sorted(row for row in saved + unsaved if row >= floor), floor, None, head.below_floor)
        saved = [row for (chunk,) in self.db.execute(f"SELECT rows {_OF_KEY}", where) for row in _ROWS.decode(chunk)]
        yield self._stretch(sorted(saved + unsaved), None, None, head.deleted if head else None)

    def _widening(self, key: Hashable, where: tuple[int, bytes], row: Row) -> Iterator[_Stretch]:
        """Stretches that reach further and further back, twice as many chunks each time."""
        ahead = f"SELECT low {_OF_KEY} AND high > ? AND low > ? ORDER BY low LIMIT 1 OFFSET {CHUNKS_READ_AHEAD}"
        ceiling = (self.db.execute(ahead, (*where, row[0], row[0])).fetchone() or (None,))[0]
        behind = f"SELECT high, rows {_OF_KEY} AND low < ? ORDER BY high DESC"
        rows, wanted = list(self._unsaved[key]), 1
        with closing(self.db.execute(behind, (*where, math.inf if ceiling is None else ceiling))) as chunks:
            following = chunks.fetchone()
            while True:
                for _ in range(wanted):
                    if following:
                        rows += _ROWS.decode(following[1])
                        following = chunks.fetchone()
                stretch = self._stretch([], (following[0], math.inf) if following else None, ceiling, None)
                rows.sort()
                stretch.rows = [each for each in rows if stretch.holds(each)]
                yield stretch
                wanted *= 2

    def _stretch(
        self, rows: list[Row], floor: Row | None, ceiling: float | None, earlier: list[Summaries] | None
    ) -> _Stretch:
        cursors = [Cursor(plan, earlier[n] if earlier else None) for n, plan in enumerate(self._plans)]
        return _Stretch(rows, floor, ceiling, cursors)

    def _fold(self, earlier: list[Summaries], rows: Sequence[Row]) -> list[Summaries]:
        return [plan.fold(summaries, rows) for plan, summaries in zip(self._plans, earlier, strict=True)]

    def _head(self, key: Hashable) -> _Head | None:
        snapshot = self._snapshot(key)
        return _HEAD.decode(snapshot[1]) if snapshot else None

    def _undo(self, seq: int) -> None:
        while self._journal and self._journal[-1][1][1] >= seq << ROW_BITS:
            key, row = self._journal.pop()
            self._unsaved[key].pop()
            if not self._unsaved[key]:
                del self._unsaved[key]
            if (stretch := self.resident.get(key)) and stretch.shaped_by < row[1]:
                at = bisect_left(stretch.rows, row)
                del stretch.rows[at]
                self._resident_rows -= 1
                for cursor in stretch.cursors:
                    cursor.deleted(at, row)
            else:
                self._evict(key)

    def _save(self, key: Hashable, stored: bytes, age: int) -> bytes:
        nothing: list[Summaries] = [None] * len(self._plans)
        head = self._head(key) or _Head(None, nothing, nothing)
        unsaved = sorted(self._unsaved.get(key, ()))
        for at in range(0, len(unsaved), ROWS_PER_CHUNK):
            chunk = unsaved[at : at + ROWS_PER_CHUNK]
            self.db.execute(
                "INSERT INTO _window_rows VALUES (?, ?, ?, ?, ?, ?, ?)",
                (self.number, stored, *chunk[-1][:2], chunk[0][0], age, msgspec.msgpack.encode(chunk)),
            )
        if stretch := self.resident.get(key):
            head.floor, head.below_floor = stretch.floor, [cursor.earlier for cursor in stretch.cursors]
        elif head.floor and unsaved and unsaved[0] < head.floor:
            head.floor = None  # the summaries lack a late row, and some cannot take it out of turn
        return self._delete_old_chunks(head, stored, age)

    def _tidy(self, key: Hashable, stored: bytes, age: int) -> bytes:
        head = self._head(key)
        assert head is not None
        return self._delete_old_chunks(head, stored, age)

    def _history_time(self) -> int:
        """How long rows behind the frames are kept for late events. In arrival order none is late."""
        if self.grouping.order is None:
            return 0
        ranges = [plan.bounds.start or plan.bounds.end for plan in self._plans if not plan.bounds.by_rows]
        return self.limits.keep + (int(max(ranges, default=0)) if self.grouping.order_is_time else 0)

    def _delete_old_chunks(self, head: _Head, stored: bytes, age: int) -> bytes:
        if head.floor:
            where = (self.number, stored, head.floor[0])
            old, oldest_kept = [], age - self._history_time()
            # Order mostly follows age, so the walk stops at the first chunk that is too young.
            for high, seq, saved_at in self.db.execute(
                f"SELECT high, seq, age {_OF_KEY} AND high < ? ORDER BY high", where
            ):
                if saved_at > oldest_kept:
                    break
                old.append((self.number, stored, high, seq))
            for chunk in old:
                query = f"DELETE {_OF_KEY} AND high = ? AND seq = ? RETURNING rows"
                ((rows,),) = self.db.execute(query, chunk).fetchall()
                head.deleted = self._fold(head.deleted, _ROWS.decode(rows) if self._is_unbounded else ())
        return msgspec.msgpack.encode(head)

    def _committed(self, saved: list[Hashable]) -> None:
        self._journal.clear()
        for key in saved:
            self._unsaved.pop(key, None)

    def _evict(self, key: Hashable) -> None:
        if stretch := self.resident.pop(key, None):
            self._resident_rows -= len(stretch.rows)
            self._keys_length -= key_length(key)
