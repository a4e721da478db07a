"""A pipeline's `sql`, when it answers each row at once: expressions, joins and OVER windows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple

import msgspec

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.steps.rows import Rows
from gateway.core.steps.step import Step
from gateway.core.usersql import UserSql
from gateway.core.windows.registry import Windows
from gateway.core.windows.ring import RingWindow
from gateway.core.windows.sliding import SlidingWindow
from gateway.sql.over import Call
from gateway.sql.query import Query


class Select(Step):
    def __init__(self, sql: UserSql, pipeline: str, query: Query) -> None:
        super().__init__(pipeline, "sql", query.frames)
        self.reads = query.access.reads
        self._db, self._query, self._rows = sql.db, query, Rows(sql, query)
        self._windows: list[RingWindow | SlidingWindow] = []

    def open(self, windows: Windows) -> None:
        query = self._query
        for grouping, wanted in query.windows.items():
            family = [query.rows_read, astuple(grouping)]
            stored = [msgspec.convert(each, list[Call]) for each in windows.stored(self.owner, family)]
            for calls in self._shared_out(wanted, stored):
                frames = [call.bounds for call in calls]
                reaches = [
                    math.inf if f.start is None else f.start * (grouping.order_is_time and not f.by_rows)
                    for f in frames
                ]
                number, limits = windows.register(self.owner, family, list(calls), max(reaches))
                kind = RingWindow if grouping.short_frame else SlidingWindow
                self._windows.append(kind(self._db, number, grouping, calls, limits))
                windows.recover(self._windows[-1], self._rows.replay, query.sources.values())

    def _shared_out(self, wanted: dict[Call, str], stored: list[list[Call]]) -> Iterator[dict[Call, str]]:
        """Calls stay in the stored window that has their history, and only new ones get a new window."""
        left, available = dict(wanted), {*self._query.computed, *self._query.source_columns}
        for calls in stored:
            if left.keys() & calls and all(name in available for call in calls for name in call.inputs):
                yield {call: left.pop(call, "_unused") for call in calls}
        if left:
            yield dict(sorted(left.items(), key=lambda pair: repr(pair[0])))

    def pull(self, frames: Mapping[str, Frame], effects: Effects) -> Frame | None:
        frame = self._rows.arrived(frames)
        return None if frame is None else self.run(frame, effects)

    def run(self, frame: Frame, effects: Effects) -> Frame:
        for window in self._windows:
            self._rows.note(window, frame)
            frame = frame.plus(window.advance(frame))
        return self._rows.finished(frame)[0]
