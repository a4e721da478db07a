"""Deleting what has outlived its `keep` and been drained, a little with each commit.

Age is the gateway's running time, not the wall clock, so a clock that jumps deletes nothing early.
"""

import sqlite3
from collections.abc import Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

from gateway.core.log import Effects
from gateway.core.meta import pruned_mark, read_meta, write_meta
from gateway.times import SECOND
from gateway.values import INT_MAX, quoted

# Beyond twice the batch's events, a pass deletes up to this many rows of a table; fewer if they prove large.
_ROWS_PER_IDLE_PASS, _ROWS_PER_BUSY_PASS, _ROWS_AT_FIRST = 2_000, 32, 4
_PAGES_PER_PASS = 256
REJECT_OVERHEAD = 200


class Retention:
    def __init__(self, db: sqlite3.Connection, keeps: Mapping[str, int], change_logs: Collection[str]) -> None:
        self._db, self._keeps, self._change_logs = db, keeps, change_logs
        self._mark_every = min(60 * SECOND, min(keeps.values(), default=0) // 100)
        # For each table that has rows to lose, the last `_seq` among them.
        self.expired: dict[str, int] = {}
        self._rows_per_pass: dict[str, int] = {}
        self._allowance = _ROWS_PER_IDLE_PASS

    @property
    def tables(self) -> list[str]:
        return [*self._keeps, *self._change_logs]

    def tick(self, age: int, last_seq: int, drained: Mapping[str, int]) -> None:
        """Note how far the log has come at this age, and work out what has expired and is upstream."""
        newest = "SELECT age, seq FROM _marks ORDER BY age DESC LIMIT 1"
        marked_age, marked_seq = self._db.execute(newest).fetchone() or (0, 0)
        if last_seq > marked_seq and age > marked_age + self._mark_every:
            self._db.execute("INSERT INTO _marks VALUES (?, ?)", (age, last_seq))
            longest = max(self._keeps.values(), default=0)
            self._db.execute(
                "DELETE FROM _marks WHERE age < (SELECT max(age) FROM _marks WHERE age <= ?)", (age - longest,)
            )
        mark = "SELECT seq FROM _marks WHERE age <= ? ORDER BY age DESC LIMIT 1"
        horizons = {t: (self._db.execute(mark, (age - keep,)).fetchone() or (0,))[0] for t, keep in self._keeps.items()}
        for table in self.tables:
            horizon = min(horizons.get(table, INT_MAX), drained.get(table, INT_MAX))
            if self._db.execute(f"SELECT 1 FROM {quoted(table)} WHERE _seq <= ? LIMIT 1", (horizon,)).fetchone():
                self.expired[table] = horizon
                self.note_pruned(table)

    def note_pruned(self, table: str) -> None:
        if not read_meta(self._db, pruned_mark(table)):
            write_meta(self._db, pruned_mark(table), 1)

    def prune(self, events: int, needed_after: Mapping[str, int]) -> bool:
        """Delete faster than events arrive, but nothing that a window still needs. Says whether more is due."""
        # A pass with no events may lie between two that have some, so passes grow only as the quiet lasts.
        self._allowance = _ROWS_PER_BUSY_PASS if events else min(2 * self._allowance, _ROWS_PER_IDLE_PASS)
        for table, horizon in list(self.expired.items()):
            allowed = min(horizon, needed_after.get(table, horizon))
            most = self._rows_per_pass.get(table, _ROWS_AT_FIRST)
            quota = 2 * events + min(most, self._allowance)
            oldest = f"SELECT _seq FROM {quoted(table)} WHERE _seq <= ? ORDER BY _seq LIMIT ?"
            deletion = f"DELETE FROM {quoted(table)} WHERE _seq <= (SELECT max(_seq) FROM ({oldest}))"
            free_pages = self._free_pages()
            deleted = self._db.execute(deletion, (allowed, quota)).rowcount
            if deleted:
                fitting = deleted * _PAGES_PER_PASS // max(1, self._free_pages() - free_pages)
                self._rows_per_pass[table] = max(1, min(fitting, 4 * most, _ROWS_PER_IDLE_PASS))
            if deleted < quota and allowed == horizon:
                del self.expired[table]
        return bool(self.expired)

    def _free_pages(self) -> int:
        return int(self._db.execute("PRAGMA freelist_count").fetchone()[0])


class Rejects:
    """The `rejects` table. When it is full, the oldest rows make way, and are counted."""

    _SIZE = f"length(payload) + coalesce(length(topic), 0) + {REJECT_OVERHEAD}"

    def __init__(self, db: sqlite3.Connection, size_limit: int, payload_limit: int) -> None:
        self._db, self._size_limit, self._payload_limit = db, size_limit, payload_limit
        self._size = self._committed_size = int(db.execute(f"SELECT total({self._SIZE}) FROM rejects").fetchone()[0])
        # The `_seq` of those that the batch in hand retries.
        self.leaving: Sequence[int] = ()

    def record(self, effects: Effects) -> None:
        rows: list[tuple[Any, ...]] = [
            (seq, effects.now.wall, pipeline, None, *rest) for seq, (pipeline, *rest) in effects.set_aside.items()
        ]
        for seq, reason in effects.rejects.items():
            origin, payload = effects.alone(seq)
            rows.append((seq, origin.arrival(effects.now), origin.stream, origin.topic, reason, payload))
        self._insert(rows, effects)

    def refuse_held(self, effects: Effects, refusals: Mapping[int, tuple[str, int]]) -> None:
        """Reject events that the engine left alone. Each `_seq` has its reason and its arrival time."""
        rows = []
        for seq, (reason, arrived) in refusals.items():
            origin, payload = effects.events[seq - effects.first_seq]
            rows.append((seq, arrived, origin.stream, origin.topic, reason, payload))
            effects.held.remove(seq)
            effects.rejects[seq] = reason
        self._insert(rows, effects)

    def delete_leaving(self) -> None:
        """Doing so twice does no harm."""
        for seq in self.leaving:
            for (size,) in self._db.execute(f"DELETE FROM rejects WHERE _seq = ? RETURNING {self._SIZE}", (seq,)):
                self._size -= size

    def _insert(self, rows: list[tuple[Any, ...]], effects: Effects) -> None:
        # First, so that one which fails again pushes no other out.
        self.delete_leaving()
        for seq, time, name, topic, reason, payload in sorted(rows, key=itemgetter(0)):
            self.add(seq, time, name, topic, reason, payload)
            effects.counts[name, "rejects"] += 1
        oldest = f"DELETE FROM rejects WHERE _seq = (SELECT min(_seq) FROM rejects) RETURNING stream, {self._SIZE}"
        while self._size > self._size_limit and (deleted := self._db.execute(oldest).fetchall()):
            self._size -= deleted[0][1]
            effects.counts[deleted[0][0], "rejects_dropped"] += 1

    def add(self, seq: int, time: int, name: str, topic: str | None, reason: str, payload: bytes) -> None:
        payload = payload[: self._payload_limit]
        self._db.execute("INSERT INTO rejects VALUES (?, ?, ?, ?, ?, ?)", (seq, time, name, topic, reason, payload))
        self._size += len(payload) + len(topic or "") + REJECT_OVERHEAD

    def committed(self) -> None:
        self._committed_size, self.leaving = self._size, ()

    def rolled_back(self) -> None:
        self._size = self._committed_size
