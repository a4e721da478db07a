"""Events that a peer has decided. They and their decisions are stored and enter the windows, and nothing else runs.

The order of the structs' fields is part of the protocol.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from gateway.core.attempts import Attempts
from gateway.core.frame import Frame
from gateway.core.ids import Ids
from gateway.core.log import Effects
from gateway.core.schedule import Schedule
from gateway.core.site import Site
from gateway.core.steps.alarm import Alarm, Hearing
from gateway.core.steps.current import KeepCurrent
from gateway.core.steps.machines import Group, Pattern
from gateway.core.steps.select import Select
from gateway.core.steps.step import Step
from gateway.core.steps.store import RefreshCurrent, Store
from gateway.core.tables import PEER_COLUMN, stream_columns
from gateway.core.usersql import UserSql
from gateway.values import quoted

# In `rejects`, what stands for the stream when a peer's event does not fit.
FROM_A_PEER = "_peer"
_STORED_AS = {"int": int, "bool": int, "time": int, "float": float, "text": str, "floats": bytes}


class Table(msgspec.Struct, array_like=True):
    """Each row begins with the `_seq` that it had where it was decided."""

    names: list[str]
    rows: list[Any]


class Copies(msgspec.Struct, array_like=True):
    stream: str
    events: Table
    pipelines: dict[str, Table]

    def decisions(self, place: int) -> dict[str, Table]:
        seq = self.events.rows[place][0]
        return {name: Table(t.names, [row for row in t.rows if row[0] == seq]) for name, t in self.pipelines.items()}


class Arrival(NamedTuple):
    # It is this gateway's own name for events that it decided before its database was lost.
    peer: str
    copies: Copies
    # The events to take, by their places, each with its id if it has one.
    ids: dict[int, str | None]


class Following:
    def __init__(self, site: Site, sql: UserSql, steps: Sequence[Step], ids: Mapping[str, Ids]) -> None:
        self._sql, self._db, self._site, self._ids = sql, sql.db, site, ids
        self.streams = [name for name, stream in site.streams.items() if stream.config.replicate]
        self.identified = {name for name in self.streams if name in ids}
        self._pipelines = {name: each for name, each in site.pipelines.items() if each.is_replicated}
        self._tables = {name: name for name in self.streams} | {n: p.log.table for n, p in self._pipelines.items()}
        columns = {name: list(stream_columns(site.streams[name])) for name in self.streams}
        columns |= {name: list(each.log_columns) for name, each in self._pipelines.items()}
        # Without the peer's name, which the receiver adds.
        self._names = {name: [each for each in own if each != PEER_COLUMN] for name, own in columns.items()}
        self._types = {
            name: {field: {_STORED_AS[kind], type(None)} for field, kind in site.streams[name].columns.items()}
            for name in self.streams
        }
        # The streams whose events in hand have values of other types than ours.
        self._mistyped: set[str] = set()
        self._schedule = Schedule(list(self._steps(steps)))

    def copies(self, db: sqlite3.Connection, first: int, last: int) -> list[Copies]:
        """Of the events between these two `_seq`."""
        found = []
        for stream in self.streams:
            if (events := self._read(db, stream, first, last)).rows:
                seqs, pipelines = {row[0] for row in events.rows}, {}
                for pipeline in self._site.downstream(stream):
                    table = self._read(db, pipeline.name, first, last)
                    if rows := [row for row in table.rows if row[0] in seqs]:
                        pipelines[pipeline.name] = Table(table.names, rows)
                found.append(Copies(stream, events, pipelines))
        return found

    def take(self, attempts: Attempts, records: Sequence[Sequence[Arrival]], first_seq: int, effects: Effects) -> int:
        """Numbers the events from `first_seq`, and gives how many they were."""
        rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        ids: dict[str, dict[int, str]] = defaultdict(dict)
        seq, unlike = first_seq, set()
        for arrivals in records:
            theirs = sorted(each.copies.events.rows[place][0] for each in arrivals for place in each.ids)
            ours, seq = dict(zip(theirs, range(seq, seq + len(theirs)), strict=True)), seq + len(theirs)
            for peer, copies, chosen in arrivals:
                seqs = {each: ours[each] for each in (copies.events.rows[place][0] for place in chosen)}
                for name, table in [(copies.stream, copies.events), *copies.pipelines.items()]:
                    if name == copies.stream or name in self._pipelines:
                        rows[name] += self._fitted(name, table, seqs, peer)
                ids[copies.stream] |= {ours[copies.events.rows[at][0]]: id for at, id in chosen.items() if id}
                if copies.events.names != self._names[copies.stream]:
                    unlike.add(copies.stream)
        frames = {
            name: Frame.of_rows([*self._names[name], PEER_COLUMN], sorted(own, key=itemgetter(0)))
            for name, own in rows.items()
        }
        self._mistyped = {stream for stream in ids if not self._has_our_types(stream, frames[stream])}
        unlike |= self._mistyped
        for stream in ids.keys() & self._ids.keys():
            self._ids[stream].adopt(frames[stream], ids[stream], is_comparable=stream not in unlike)
        own = Effects(effects.now)
        attempts.run(self._schedule.run, {_copies(name): f for name, f in frames.items()}, first_seq, seq, own)
        for stream in frames.keys() & self.streams:
            effects.counts[stream, "from_peers"] += len(frames[stream])
            for row in (row for row in rows[stream] if row[0] in own.rejects):
                shown = msgspec.json.encode(dict(zip(frames[stream].columns, row, strict=True)))
                effects.set_aside[row[0]] = (FROM_A_PEER, f"stream `{stream}`: {own.rejects[row[0]]}", shown)
        for name in self._pipelines:
            effects.counts[name, "late"] += own.counts[name, "late"]
        return seq - first_seq

    def _steps(self, steps: Sequence[Step]) -> Iterator[Step]:
        for name, table in self._tables.items():
            own = [step for step in steps if step.owner == name]
            windowed = [step for step in own if isinstance(step, Select | Group | Pattern)]
            if pipeline := self._pipelines.get(name):
                query = pipeline.query
                alarms = [step for step in own if isinstance(step, Alarm) and step.plan.conditions is None]
                if query.windows or query.groups or pipeline.pattern or alarms:
                    yield from windowed
                for alarm in (each for each in alarms if {*each.plan.config.key} <= {*query.columns}):
                    yield Hearing(alarm, windowed[-1].gives)
                if query.keeps_current_rows:
                    columns = [each for each in pipeline.current_columns if each in query.columns]
                    columns += ["_seq", "_time", "_key"]
                    if pipeline.is_watched:
                        yield KeepCurrent(self._sql, name, windowed[0].gives, None, columns)
                    else:
                        yield RefreshCurrent(self._db, name, windowed[0].gives, columns)
            names = [*self._names[name], PEER_COLUMN]
            yield _StoreCopies(self._db, name, table, names, partial(self._as_stored, name))

    def _has_our_types(self, stream: str, frame: Frame) -> bool:
        return all(types.issuperset(map(type, frame.values(name))) for name, types in self._types[stream].items())

    def _as_stored(self, name: str, frame: Frame) -> Frame:
        """SQLite converts what it can without loss. Windows must get the values that a replay would."""
        if name not in self._mistyped:
            return frame
        seqs = frame.values("_seq")
        stored = self._read(self._db, name, seqs[0], seqs[-1])
        return frame.plus(Frame.of_rows(stored.names, stored.rows).columns)

    def _read(self, db: sqlite3.Connection, name: str, first: int, last: int) -> Table:
        names = self._names[name]
        query = f"SELECT {', '.join(map(quoted, names))} FROM {quoted(self._tables[name])} WHERE _seq BETWEEN ? AND ?"
        return Table(names, db.execute(query, (first, last)).fetchall())

    def _fitted(self, name: str, table: Table, seqs: Mapping[int, int], peer: str | None) -> list[tuple[Any, ...]]:
        """The peer's configuration may differ: what it lacks is NULL, and what we lack is left out."""
        if table.names == self._names[name]:
            return [(seqs[row[0]], *row[1:], peer) for row in table.rows if row[0] in seqs]
        theirs = {each.lower(): place for place, each in enumerate(table.names)}
        places = [theirs.get(each.lower()) for each in self._names[name][1:]]
        return [
            (seqs[row[0]], *(None if at is None else row[at] for at in places), peer)
            for row in table.rows
            if row[0] in seqs
        ]


class _StoreCopies(Store):
    def __init__(
        self, db: sqlite3.Connection, owner: str, table: str, names: list[str], as_stored: Callable[[Frame], Frame]
    ) -> None:
        super().__init__(db, owner, table, _copies(owner), {name: name for name in names})
        self._as_stored = as_stored

    def run(self, frame: Frame, effects: Effects) -> Frame:
        try:
            return self._as_stored(super().run(frame, effects))
        except sqlite3.IntegrityError as error:
            raise TypeError(str(error)) from None  # the peer has declared a field otherwise


def _copies(name: str) -> str:
    return f"{name}.copies"
