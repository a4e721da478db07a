"""The records that this gateway has, its own and others', and how far each origin has been applied.

An origin is one run of one gateway. Since it is drawn at random, no restored or cloned disk can reuse a number.
It has *ended* once the next run on the same disk says so. That of a lost disk never does: a backup may have more of it.
"""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

import msgspec

from gateway.core.meta import read_meta, write_meta
from gateway.mesh.records import Cursors, Dot, Record, encode
from gateway.times import SECOND

RECORD_OVERHEAD = 50
# A clock that is further ahead than this is wrong, or ours is. Following it would spread the fault for good.
MOST_CLOCK_LEAD = 3_600 * SECOND
_RECORDS_PER_TRIM = 500
# The stages of an origin.
OPEN, ENDED, FOLDED_AWAY = 0, 1, 2
# The key of `_meta` for the last origin that wrote to this disk.
LAST_ORIGIN = "last origin"


@dataclass
class Origin:
    member: int
    number: int = 0
    clock: int = 0
    # What it had applied when it wrote that record.
    past: Cursors = field(default_factory=dict)


def read_records(db: sqlite3.Connection, origin: int, after: int, most_bytes: int) -> list[bytes] | None:
    """Up to the one that reaches `most_bytes`. None if the first has been trimmed."""
    records: list[bytes] = []
    has = db.execute("SELECT number FROM _mesh_origins WHERE origin = ?", (origin,)).fetchone()
    query = "SELECT number, record FROM _mesh_log WHERE origin = ? AND number > ? ORDER BY number"
    with closing(db.execute(query, (origin, after))) as cursor:
        for number, record in cursor:
            if number != after + len(records) + 1:
                break
            records.append(record)
            if (most_bytes := most_bytes - len(record)) <= 0:
                break
    return None if not records and has and has[0] > after else records


class Log:
    """`cursors`, `total`, `size` and `count` are as of the last commit."""

    def __init__(self, db: sqlite3.Connection, origin: int) -> None:
        self._db, self.origin = db, origin
        stored = db.execute("SELECT origin, member, number, clock, past, stage FROM _mesh_origins").fetchall()
        self._origins = {row[0]: Origin(row[1], row[2], row[3], msgspec.msgpack.decode(row[4])) for row in stored}
        self.cursors: Cursors = {origin: each.number for origin, each in self._origins.items()}
        self.total = sum(self.cursors.values())
        self.folded = {row[0] for row in stored if row[5] == FOLDED_AWAY}
        self._ended = {row[0] for row in stored if row[5] == ENDED}
        measure = f"SELECT origin, count(*), sum(length(record) + {RECORD_OVERHEAD}) FROM _mesh_log GROUP BY origin"
        held = db.execute(measure).fetchall()
        self.count: int = sum(row[1] for row in held)
        self.size: int = sum(row[2] for row in held)
        # Those that may still have something to trim, settle or fold.
        self.unfinished = (self._origins.keys() - self.folded) | {row[0] for row in held}
        self.unfinished.update(origin for (origin,) in db.execute("SELECT DISTINCT origin FROM _mesh_claims"))
        self._clock = max((each.clock for each in self._origins.values()), default=0)
        # Those that have moved since our last record.
        self._news = set(self._origins)
        self._begin()

    def _begin(self) -> None:
        self._moved: dict[int, Origin] = {}
        self._appended: list[tuple[int, int, bytes]] = []
        self.written: list[tuple[int, bytes]] = []
        self._new_news: set[int] = set()
        self._folding: list[int] = []
        self._ending: list[int] = []
        self._finishing: list[int] = []
        self._has_written, self._count_change, self._size_change, self._too_large = False, 0, 0, 0

    def number(self, origin: int) -> int:
        each = self._moved.get(origin)
        return each.number if each else self.cursors.get(origin, 0)

    def member_of(self, origin: int) -> int | None:
        each = self._moved.get(origin) or self._origins.get(origin)
        return each.member if each else None

    def seen_by(self, origin: int) -> Callable[[Dot], bool]:
        """Tells what it had seen when it wrote the last of its records that is applied here now."""
        past = dict(self._moved[origin].past)
        return lambda dot: origin == dot[0] or past.get(dot[0], 0) >= dot[1]

    def next_clock(self, wall: int) -> int:
        self._clock = self._clock + 1 if wall <= self._clock <= wall + MOST_CLOCK_LEAD else wall
        return self._clock

    def dependencies(self) -> Cursors:
        """For our next record."""
        news = self._new_news if self._has_written else self._news | self._new_news
        return {origin: self.number(origin) for origin in news}

    def predecessor(self) -> int:
        """The origin that our next record ends, if any."""
        return 0 if self.number(self.origin) else read_meta(self._db, LAST_ORIGIN) or 0

    def doubt_predecessor(self) -> None:
        if self.predecessor():
            write_meta(self._db, LAST_ORIGIN, 0)

    def append(self, origin: int, record: Record, data: bytes, wall: int) -> None:
        each = self._moving(origin, record.member)
        each.number += 1
        if record.clock <= wall + MOST_CLOCK_LEAD:
            each.clock, self._clock = record.clock, max(self._clock, record.clock)
        if record.ends:
            self.end(record.ends)
        if origin == self.origin:
            if each.number == 1:
                write_meta(self._db, LAST_ORIGIN, origin)
            self._has_written, self._new_news = True, set()
            self.written.append((each.number, data))
        else:
            each.past.update(pair for pair in record.after.items() if pair[0] not in self.folded)
            self._new_news.add(origin)
        if len(data) > self._db.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) - RECORD_OVERHEAD:
            self._too_large += 1  # as if it had been shed: those who lack it get a snapshot
            return
        self._appended.append((origin, each.number, data))
        self._count_change, self._size_change = self._count_change + 1, self._size_change + len(data) + RECORD_OVERHEAD

    def leap(self, origin: int, to: Origin) -> None:
        """A snapshot has brought the effects of the records up to there."""
        self._moved[origin] = to
        self._new_news.add(origin)

    def end(self, origin: int) -> None:
        if origin not in self.folded:
            self._ending.append(origin)

    def finish(self, origin: int) -> None:
        """All have all of it, and nothing of it is left to trim or settle."""
        self._finishing.append(origin)
        if origin in self._ended:
            self.fold(origin)

    def fold(self, origin: int) -> None:
        if origin not in self.folded:
            self.folded.add(origin)
            self._folding.append(origin)

    def trim(self, origin: int, up_to: int) -> bool:
        """Says whether more is due."""
        oldest = "SELECT rowid FROM _mesh_log WHERE origin = ? AND number <= ? ORDER BY number LIMIT ?"
        return len(self._delete(oldest, (origin, up_to, _RECORDS_PER_TRIM))) == _RECORDS_PER_TRIM

    def shed(self, limit: int, on_drop: Callable[[int, int], None]) -> int:
        """Drop the oldest records beyond the limit, needed or not. Gives how many, with those too large to store."""
        count = self._too_large
        while self.size + self._size_change > limit:
            if not (dropped := self._delete("SELECT rowid FROM _mesh_log ORDER BY rowid LIMIT 4", ())):
                break
            count += len(dropped)
            for origin, number in dropped:
                on_drop(origin, number)
        return count

    def save(self) -> None:
        if self._appended:
            self._db.executemany("INSERT INTO _mesh_log VALUES (?, ?, ?)", self._appended)
            self._appended = []
        if self._moved:
            self._db.executemany(
                "INSERT INTO _mesh_origins VALUES (?, ?, ?, ?, ?, 0) ON CONFLICT DO UPDATE"
                " SET number = excluded.number, clock = excluded.clock, past = excluded.past",
                [(o, each.member, each.number, each.clock, encode(each.past)) for o, each in self._moved.items()],
            )
        for stage, origins in ((ENDED, self._ending), (FOLDED_AWAY, self._folding)):
            for origin in origins:
                self._db.execute("UPDATE _mesh_origins SET stage = max(stage, ?) WHERE origin = ?", (stage, origin))

    def committed(self) -> Cursors:
        """Gives the cursors that have moved."""
        moved = {origin: each.number for origin, each in self._moved.items()}
        self.total += sum(number - self.cursors.get(origin, 0) for origin, number in moved.items())
        self.cursors |= moved
        self._origins |= self._moved
        self.unfinished.difference_update(self._finishing)
        self.unfinished.update(moved, self._ending)
        self._ended.update(self._ending)
        self._ended.difference_update(self._folding)
        self._news = self._new_news if self._has_written else self._news | self._new_news
        self.count, self.size = self.count + self._count_change, self.size + self._size_change
        self._begin()
        return moved

    def rolled_back(self) -> None:
        self.folded.difference_update(self._folding)
        self._begin()

    def _moving(self, origin: int, member: int) -> Origin:
        if origin not in self._moved:
            was = self._origins.get(origin) or Origin(member)
            self._moved[origin] = Origin(member, was.number, was.clock, dict(was.past))
        return self._moved[origin]

    def _delete(self, rowids: str, parameters: tuple[int, ...]) -> list[Dot]:
        deletion = f"DELETE FROM _mesh_log WHERE rowid IN ({rowids}) RETURNING origin, number, length(record)"
        deleted = self._db.execute(deletion, parameters).fetchall()
        self._count_change -= len(deleted)
        self._size_change -= sum(size + RECORD_OVERHEAD for _, _, size in deleted)
        return [(origin, number) for origin, number, _ in deleted]
