"""The stages that answer later than their events: GROUP BY, and `pattern`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.meta import read_meta, write_meta
from gateway.core.steps.current import HAS_ROW
from gateway.core.steps.rows import Rows, replay_stored_inputs, store_inputs
from gateway.core.steps.step import TimedStep
from gateway.core.usersql import UserSql
from gateway.core.windows.calendar import Calendar
from gateway.core.windows.groups import FixedWindows, Running, Sessions, Tally, group_maker
from gateway.core.windows.machine import Machine, MachineWindow, Output, key_text
from gateway.core.windows.patterns import Matcher, Shape
from gateway.core.windows.registry import Replay, Windows
from gateway.core.windows.state import ROW_BITS, key_parts
from gateway.errors import EventError
from gateway.sql.procedure import RowSql
from gateway.sql.query import Query
from gateway.values import quoted

Results = Sequence[tuple[int, Hashable, Output]]


class _MachineStep(TimedStep):
    _window: MachineWindow
    _sql: UserSql

    def due(self, effects: Effects) -> Sequence[Hashable]:
        self._window.age = effects.now.age
        return self._window.due(math.inf if effects.is_end else effects.now.age) if effects.closes_windows else ()

    def time_out(self, due: Frame, effects: Effects) -> Frame:
        entries = due.rows(["_seq", "key"])
        return self._give(
            [(seq, key, self._window.time_out(seq, key, effects.is_end)) for seq, key in entries], effects
        )

    def postpone(self, by: int) -> None:
        self._window.postpone(by)

    def _recover(self, windows: Windows, replay: Replay, tables: Iterable[str], make: Callable[[Any], Machine]) -> None:
        """Replay under the lateness that the rows were answered with, and only then go over to `make`."""
        self._window.start_timers(windows.age_at_start)
        self._window.remake(make, windows.recover(self._window, replay, tables))

    def _feed(self, frame: Frame, effects: Effects) -> Frame:
        self._window.age = effects.now.age
        return self._give(self._window.feed(frame, effects.now.wall), effects)

    def _give(self, results: Results, effects: Effects) -> Frame:
        for _, key, output in results:
            for row, reason in output.late:
                late = (row[1] >> ROW_BITS, self.owner, row[0] if type(row[0]) is int else None, key_text(key), reason)
                self._sql.db.execute("INSERT OR IGNORE INTO _late VALUES (?, ?, ?, ?, ?)", late)
                effects.counts[self.owner, "late"] += 1
        return self._rows_of(results, effects)

    def _unless_set_aside(self, frame: Frame, effects: Effects) -> Frame:
        """Rows that fail further on would fail again for each later event of their key, and wedge it."""
        if len(frame):
            effects.deferred.append((self.owner, frame))
        return frame.take([]) if self.owner in effects.sets_aside else frame

    @abstractmethod
    def _rows_of(self, results: Results, effects: Effects) -> Frame: ...


class Group(_MachineStep):
    def __init__(self, sql: UserSql, pipeline: str, query: Query, lateness: int, idle: int, is_watched: bool) -> None:
        super().__init__(pipeline, "sql", query.frames)
        assert query.groups
        self._sql, self._query, self._groups, self._rows = sql, query, query.groups, Rows(sql, query)
        self.reads = query.access.reads
        self.adds_to = {pipeline} if query.keeps_current_rows else set()
        self._tally = Tally(query.groups)
        self._lateness, self._idle, self._is_watched = lateness, idle, is_watched
        self._names = ["_seq", *(f"_k{n}" for n in range(len(query.groups.keys))), "_time", "_end", *self._tally.names]

    def open(self, windows: Windows) -> None:
        groups = self._groups
        aggregates = sorted(map(astuple, groups.aggregates), key=repr)
        timing, tables = groups.timing, self._query.sources.values()
        family = [self._query.rows_read, groups.keys, groups.time, timing and astuple(timing)]
        number, limits = windows.register(self.owner, family, aggregates, Calendar(timing).span if timing else math.inf)
        if timing:
            windows.inherit(number, (Sessions if timing.kind == "session" else FixedWindows).only_what_closed)
        make = group_maker(groups, self._tally, windows.swap_lateness(number, self._lateness), self._idle)
        self._window = MachineWindow(
            self._sql.db, number, groups.keys, [groups.time, *self._tally.inputs], limits, make
        )
        self._recover(windows, self._rows.replay, tables, group_maker(groups, self._tally, self._lateness, self._idle))
        if not timing:
            self._window.on_forget = self._delete_current
            self._refresh_current(repr([family, aggregates, self._query.after, self._query.outputs]))

    def _delete_current(self, key: Hashable) -> None:
        self._sql.db.execute(f"DELETE FROM {quoted(self.owner)} WHERE _key = ?", (key_text(key),))

    def _refresh_current(self, definition: str) -> None:
        """After a change, give every key its row anew. Columns of later stages are NULL until its next event."""
        db, table, meta_key = self._sql.db, quoted(self.owner), f"current rows of {self.owner.lower()}"
        if read_meta(db, meta_key) == definition:
            return
        write_meta(db, meta_key, definition)
        db.execute(f"DELETE FROM {table}")
        names = [row[1] for row in db.execute(f"PRAGMA table_info({table})") if row[1] in self._query.outputs]
        names = list(dict.fromkeys([*names, "_seq", "_time"]))
        insert = f"INSERT INTO {table} ({', '.join(map(quoted, names))}, _key) VALUES ({'?, ' * len(names)}?)"
        for key, machine in self._window.machines():
            assert isinstance(machine, Running)
            with suppress(EventError):
                frame, _ = self._rows.finished(
                    Frame.of_rows(self._names, [(machine.seq, *key_parts(key), *machine.row())])
                )
                db.executemany(insert, [(*row, key_text(key)) for row in (frame.rows(names) if len(frame) else ())])

    def pull(self, frames: Mapping[str, Frame], effects: Effects) -> Frame | None:
        if self.time_outs in frames:
            return super().pull(frames, effects)
        frame = self._rows.arrived(frames)
        return None if frame is None else self.run(frame, effects)

    def run(self, frame: Frame, effects: Effects) -> Frame:
        self._rows.note(self._window, frame)
        return self._feed(frame, effects)

    def _rows_of(self, results: Results, effects: Effects) -> Frame:
        rows = [(seq, *key_parts(key), *row) for seq, key, output in results for row in output.rows]
        frame = Frame.of_rows(self._names, rows)
        if self._groups.timing:
            return self._rows.finished(self._unless_set_aside(frame, effects))[0]
        keys = [key_text(key) for _, key, _ in results]
        if self._is_watched:
            return self._with_lost_rows(frame).plus({"_key": keys})
        frame, kept = self._rows.finished(frame)
        # Only each key's last row is current. If HAVING dropped that one, the key has no row.
        last = {key: at for at, key in enumerate(keys)}
        kept = list(range(len(keys))) if kept is None else kept
        for at in set(last.values()).difference(kept):
            self._delete_current(results[at][1])
        return frame.plus({"_key": [keys[at] if last[keys[at]] == at else None for at in kept]})

    def _with_lost_rows(self, frame: Frame) -> Frame:
        """Those that HAVING drops stay, with no values, for KeepCurrent to delete in their turn."""
        finished, kept = self._rows.finished(frame)
        if kept is None:
            return finished.plus({HAS_ROW: [True] * len(frame)})
        places = {at: place for place, at in enumerate(kept)}
        columns = {
            name: [finished.values(name)[places[at]] if at in places else None for at in range(len(frame))]
            for name in self._query.outputs
        }
        has_rows = [at in places for at in range(len(frame))]
        return Frame(columns | {"_seq": frame.values("_seq"), "_time": frame.values("_time"), HAS_ROW: has_rows})


@dataclass(frozen=True)
class PatternPlan:
    keys: list[str]
    conditions: RowSql
    shape: Shape
    # The columns that the pipeline's sql gives, and the names of the steps that are reported.
    columns: list[str]
    named: list[str]


class Pattern(_MachineStep):
    def __init__(self, sql: UserSql, pipeline: str, takes: str, plan: PatternPlan, lateness: int) -> None:
        super().__init__(pipeline, "pattern", [takes])
        self._sql, self._plan, self._lateness = sql, plan, lateness
        by_step = [f"{step}_{column}" for step in plan.named for column in plan.columns]
        self._names = ["_seq", "pattern_start", "pattern_end", *plan.columns, *by_step]

    def open(self, windows: Windows) -> None:
        plan, db = self._plan, self._sql.db
        number, limits = windows.register(self.owner, astuple(plan), contents=None, reach=0)
        make = partial(Matcher, plan.shape, windows.swap_lateness(number, self._lateness))
        self._window = MachineWindow(db, number, plan.keys, ["_time", "_met", *plan.columns], limits, make)
        remake = partial(Matcher, plan.shape, self._lateness)
        self._recover(windows, lambda window, _: replay_stored_inputs(db, window), (), remake)

    def run(self, frame: Frame, effects: Effects) -> Frame:
        conditions = self._plan.conditions
        with self._sql as db:
            truths = [db.execute(conditions.text, row).fetchone() for row in frame.rows(conditions.inputs)]
        frame = frame.plus({"_met": [sum(1 << bit for bit, holds in enumerate(row) if holds) for row in truths]})
        store_inputs(self._sql.db, self._window, frame)
        return self._feed(frame, effects)

    def _rows_of(self, results: Results, effects: Effects) -> Frame:
        frame = Frame.of_rows(self._names, [(seq, *row) for seq, _, output in results for row in output.rows])
        return self._unless_set_aside(frame.plus({"_time": frame.values("pattern_end")}), effects)
