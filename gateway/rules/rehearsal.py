"""Running the engine's own alarm step over stored rows, on a scratch database. It prints what was raised.

Holds and silences run out in the gateway's running time, which is not stored. The rows' times of arrival stand in.
"""

import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gateway.config import dataflow
from gateway.core.frame import Frame
from gateway.core.log import Effects, Instant
from gateway.core.steps.alarm import Alarm, AlarmPlan
from gateway.core.tables import PEER_COLUMN
from gateway.core.usersql import Overtime, UserSql
from gateway.errors import EventError, GatewayError
from gateway.sql.procedure import RowSql
from gateway.store.migrations import migrate
from gateway.store.scan import scanning
from gateway.times import format_time
from gateway.values import quoted

# The newest rows are tried first, and then as many as that shows to fit in the usual time.
FIRST_ROWS, MOST_ROWS = 20_000, 2_000_000
USUAL_SECONDS, MOST_SECONDS = 3, 8
ALARMS_SHOWN = 100
_ROWS_PER_READ = 2_000


class Order(msgspec.Struct):
    database: str
    table: str
    # For each column of the row, the table's. The first two are `_seq` and `_time`.
    columns: dict[str, str]
    # Those that know when each row arrived.
    streams: list[str]
    has_peers_rows: bool
    key: list[str]
    conditions: RowSql | None
    hold: int
    silent: int | None
    most_keys: int
    follows_state: bool
    last_seq: int
    # None while the timers stand still.
    now: int | None


class _Arrival(NamedTuple):
    # Timers begin their wait again where this changes.
    run: tuple[int, bool]
    wall: int
    is_from_peer: bool


class _Rehearsal(Alarm):
    def __init__(self, order: Order, scratch: sqlite3.Connection) -> None:
        config = dataflow.Alarm.model_construct(key=order.key, hold=order.hold, silent=order.silent)
        plan = AlarmPlan(
            "rule",
            config,
            order.conditions,
            None,
            order.most_keys,
            follows_state=order.follows_state,
            has_key_limit=True,
        )
        super().__init__(UserSql(scratch, time.monotonic, MOST_SECONDS), "", "", plan, [])
        self._wait = order.hold if order.silent is None else order.silent
        self._now, self._run = Instant(0, 0), (-1, False)
        # No timer runs out before this age.
        self._next_due = 0

    def take(self, frame: Frame, arrival: _Arrival) -> None:
        if arrival.run != self._run:
            self._run, self._now = arrival.run, Instant(arrival.wall, self._now.age)
            self.open(self._now.age)
        self.wait_until(arrival.wall)
        self._sql.wall = arrival.wall
        if not arrival.is_from_peer:
            self.run(frame, Effects(self._now))
        elif self.plan.conditions is None:
            self.hear_through_peer(frame, Effects(self._now))
        self.committed()

    def wait_until(self, wall: int) -> None:
        self._now = now = Instant(wall, self._now.age + max(0, wall - self._now.wall))
        if not self._wait or now.age < self._next_due:
            return
        for key in sorted(self.due(Effects(now)), key=self._due.__getitem__):
            then = Instant(now.wall - (now.age - self._due[key]), self._due[key])
            self.time_out(Frame({"_seq": [0], "key": [key]}), Effects(then))
        self.committed()
        self._next_due = min(self._due.values(), default=now.age + self._wait)


def rehearse(order: Order) -> dict[str, Any]:
    began = time.monotonic()
    with scanning(Path(order.database)) as db:
        report, has_finished = _over_last(db, order, FIRST_ROWS, began + MOST_SECONDS)
        rows = min(MOST_ROWS, int(FIRST_ROWS * USUAL_SECONDS / (time.monotonic() - began)))
        if has_finished and not report["complete"] and rows > FIRST_ROWS:
            longer, has_finished = _over_last(db, order, rows, began + MOST_SECONDS)
            return longer if has_finished else report
    return report


def _over_last(db: sqlite3.Connection, order: Order, count: int, deadline: float) -> tuple[dict[str, Any], bool]:
    """Also says whether it got to the newest row."""
    after, rows, times, has_finished = _seq_before(db, order, count), 0, list[int](), True
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as scratch:
        migrate(scratch)
        scratch.execute("BEGIN")
        alarm = _Rehearsal(order, scratch)
        runs = [seq for (seq,) in db.execute("SELECT after FROM _runs ORDER BY after")]
        for arrival, frame in _batches(db, order, after, runs):
            alarm.take(frame, arrival)
            rows, own = rows + len(frame), [each for each in frame.values("_time") if each is not None]
            times = [min(own + times), max(own + times)] if own else times
            if time.monotonic() > deadline:
                has_finished = False
                break
        if has_finished and rows and order.now is not None and frame.values("_seq")[-1] > max(runs, default=0):
            alarm.wait_until(order.now)
        raised, keys = scratch.execute("SELECT count(*), count(DISTINCT quote(key)) FROM alarms").fetchone()
        newest = f"SELECT key, raised_at, cleared_at FROM alarms ORDER BY rowid DESC LIMIT {ALARMS_SHOWN}"
        alarms = [
            {"key": key, "raised_at": format_time(at), "cleared_at": None if until is None else format_time(until)}
            for key, at, until in scratch.execute(newest)
        ]
    first, last = map(format_time, times) if times else (None, None)
    report = {"rows": rows, "from": first, "until": last, "complete": has_finished and not after}
    return report | {"count": raised, "keys": keys, "alarms": alarms}, has_finished


def _seq_before(db: sqlite3.Connection, order: Order, count: int) -> int:
    """Of the row before the last `count`, or 0. It takes short steps, so that no snapshot is held for long."""
    query = f"SELECT _seq FROM {quoted(order.table)} WHERE _seq <= ? ORDER BY _seq DESC LIMIT 1 OFFSET ?"
    seq = order.last_seq
    for left in range(count, 0, -FIRST_ROWS):
        if not (found := db.execute(query, (seq, min(left, FIRST_ROWS))).fetchall()):
            return 0
        seq = found[0][0]
    return seq


def _batches(db: sqlite3.Connection, order: Order, after: int, runs: list[int]) -> Iterator[tuple[_Arrival, Frame]]:
    is_timed, table, names = order.hold or order.silent is not None, quoted(order.table), list(order.columns)
    streams = [quoted(name) for name in order.streams] if is_timed else []
    arrived = "".join(f"(SELECT _arrived FROM {each} WHERE _seq = _row._seq), " for each in streams)
    peer = f"{PEER_COLUMN} NOT NULL" if order.has_peers_rows else "0"
    columns = [*map(quoted, order.columns.values()), f"coalesce({arrived}NULL, NULL)", peer]
    query = f"SELECT {', '.join(columns)} FROM {table} _row WHERE _seq > ? AND _seq <= ? ORDER BY _seq"
    step = f"SELECT _seq FROM {table} WHERE _seq > ? AND _seq <= ? ORDER BY _seq LIMIT 1 OFFSET {_ROWS_PER_READ}"
    last = _Arrival((0, False), 0, False)

    def arrival_of(row: Any) -> _Arrival:
        """A timer's rows, and those whose events are no longer kept, have only their own time."""
        nonlocal last
        (run, has_arrivals), wall = last.run, row[-2]
        while run < len(runs) and runs[run] < row[0]:
            run += 1
        if is_timed and wall is None:
            wall = last.wall if has_arrivals else row[1]
        return (last := _Arrival((run, has_arrivals or row[-2] is not None), wall or 0, row[-1]))

    while after < order.last_seq:
        ((until,),) = db.execute(step, (after, order.last_seq)).fetchall() or [(order.last_seq,)]
        rows, after = db.execute(query, (after, until)).fetchall(), until
        # Without timers or peers, no row needs to be looked at by itself.
        key = arrival_of if is_timed or order.has_peers_rows else lambda _: last
        for arrival, group in groupby(rows, key):
            yield arrival, Frame(dict(zip(names, zip(*group, strict=True), strict=False)))


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(msgspec.json.encode(rehearse(msgspec.json.decode(sys.argv[1], type=Order))))
    except (GatewayError, EventError, Overtime) as error:
        sys.exit(f"error: {str(error) or 'the rule took too long'}")
