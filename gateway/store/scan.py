"""Looking for rows near one place in a log that has no index but `_seq`, for a limited time.

Each statement covers a short span of numbers, so no snapshot is held for long, and the write-ahead log can be reused.
"""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.store.database import explained, reader_uri
from gateway.values import INT_MAX, quoted

MOST_BYTES = 8 * 2**20
# Spans are sized to take about this long, since a row may be a few numbers in memory or a waveform on an SD card.
_SECONDS_PER_SPAN = 0.02
_FIRST_SPAN, _LONGEST_SPAN = 1_000, 50_000


@contextmanager
def scanning(database: Path) -> Iterator[sqlite3.Connection]:
    with explained(database), closing(sqlite3.connect(reader_uri(database), uri=True, isolation_level=None)) as db:
        db.text_factory = lambda raw: raw.decode(errors="backslashreplace")
        yield db


@dataclass
class Scan:
    db: sqlite3.Connection
    table: str
    # As SQL.
    columns: Sequence[str]
    # For some columns, the values that each may have.
    wanted: Mapping[str, Sequence[Any]]
    seconds: float
    # Until a search is cut short, by time or by size.
    is_complete: bool = True

    def back_from(self, seq: int, count: int) -> list[tuple[Any, ...]]:
        """Newest first, beginning with the rows of `seq`."""
        return self._search(seq, 0, count)

    def of_event(self, seq: int, count: int) -> list[tuple[Any, ...]]:
        return self._search(seq, seq, count)

    def after(self, seq: int, count: int) -> list[tuple[Any, ...]]:
        return self._search(seq + 1, INT_MAX, count) if seq < INT_MAX else []

    def _search(self, seq: int, last: int, count: int) -> list[tuple[Any, ...]]:
        table, (sign, direction) = quoted(self.table), (1, "ASC") if last > max(seq, 0) else (-1, "DESC")
        nearest = f"SELECT _seq FROM {table} WHERE _seq BETWEEN ? AND ? ORDER BY _seq {direction} LIMIT 1"
        # The plus keeps SQLite to `_seq`, even where a join has had an index made.
        tests = [
            f" AND ({' OR '.join([f'+{quoted(name)} IS ?'] * len(values))})" for name, values in self.wanted.items()
        ]
        query = f"SELECT {', '.join(self.columns)} FROM {table} WHERE _seq BETWEEN ? AND ?{''.join(tests)}"
        query += f" ORDER BY _seq {direction} LIMIT ?"
        values = [value for each in self.wanted.values() for value in each]
        rows: list[tuple[Any, ...]] = []
        deadline, span, size = time.monotonic() + self.seconds, _FIRST_SPAN, 0
        while len(rows) < count and (found := self.db.execute(nearest, (seq, last)[::sign]).fetchall()):
            if (began := time.monotonic()) > deadline:
                self.is_complete = False
                break
            ends = found[0][0], found[0][0] + sign * min(span, abs(last - found[0][0]))
            with closing(self.db.execute(query, (*sorted(ends), *values, count - len(rows)))) as cursor:
                for row in cursor:
                    rows.append(row)
                    if (size := size + sum(len(each) for each in row if type(each) in (str, bytes))) > MOST_BYTES:
                        self.is_complete = False
                        return rows
            is_quick = time.monotonic() - began < _SECONDS_PER_SPAN
            seq, span = ends[1] + sign, min(2 * span, _LONGEST_SPAN) if is_quick else max(span // 2, _FIRST_SPAN)
        return rows
