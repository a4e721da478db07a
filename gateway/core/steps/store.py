"""Appending rows to a stream's or a pipeline's table."""

import sqlite3
from collections.abc import Sequence
from itertools import compress
from typing import Any

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.steps.step import Step
from gateway.core.tables import PEER_COLUMN
from gateway.values import quoted

_MOST_ROWS_PER_STATEMENT = 64
_MOST_PARAMETERS = 2_000
_EXACT_UP_TO = 16


class Inserter:
    """Inserts many rows a statement, which costs about half of what executemany does."""

    def __init__(self, db: sqlite3.Connection, table: str, names: Sequence[str]) -> None:
        self._db, self._width = db, len(names)
        self._most = max(1, min(_MOST_ROWS_PER_STATEMENT, _MOST_PARAMETERS // len(names)))
        self._head = f"INSERT INTO {quoted(table)} ({', '.join(map(quoted, names))}) VALUES "
        self._statements: dict[int, str] = {}

    def insert(self, columns: Sequence[Sequence[Any]]) -> None:
        width, left = self._width, len(columns[0])
        flat: list[Any] = [None] * (left * width)
        for place, column in enumerate(columns):
            flat[place::width] = column
        at = 0
        while left:
            # Few distinct sizes, so that every statement stays compiled.
            rows = self._most if left >= self._most else min(left, _EXACT_UP_TO)
            if rows not in self._statements:
                self._statements[rows] = self._head + ",".join([f"({','.join('?' * width)})"] * rows)
            self._db.execute(self._statements[rows], flat[at : at + rows * width])
            at, left = at + rows * width, left - rows


class Store(Step):
    def __init__(self, db: sqlite3.Connection, owner: str, table: str, takes: str, columns: dict[str, str]) -> None:
        """`columns` gives, for each column of the table, the column of the frame that fills it."""
        super().__init__(owner, "store", [takes], gives=owner)
        self.writes = {table}
        self._columns, self._inserter = columns, Inserter(db, table, list(columns))

    def run(self, frame: Frame, effects: Effects) -> Frame:
        if "_n" in self._columns:
            frame = frame.plus({"_n": frame.numbers_in_event()})
        if PEER_COLUMN in self._columns and PEER_COLUMN not in frame.columns:
            frame = frame.plus({PEER_COLUMN: [None] * len(frame)})
        self._inserter.insert([frame.values(name) for name in self._columns.values()])
        effects.counts[self.owner, "rows"] += len(frame)
        return frame


class StoreCurrent(Step):
    """Keeps one row for each key. `_key` is NULL in the rows that a later one of the batch replaces."""

    def __init__(self, db: sqlite3.Connection, table: str, takes: str, columns: list[str]) -> None:
        super().__init__(table, "store current", [takes])
        self.adds_to = {table}
        self._db, self._columns = db, columns
        marks = ", ".join("?" * len(columns))
        self._statement = f"INSERT OR REPLACE INTO {quoted(table)} ({', '.join(map(quoted, columns))}) VALUES ({marks})"

    def run(self, frame: Frame, effects: Effects) -> Frame:
        self._db.executemany(self._statement, compress(frame.rows(self._columns), frame.values("_key")))
        return frame


class RefreshCurrent(StoreCurrent):
    """For peers' events. The columns of the stages that they do not run stay as they were."""

    def __init__(self, db: sqlite3.Connection, table: str, takes: str, columns: list[str]) -> None:
        super().__init__(db, table, takes, columns)
        updates = ", ".join(f"{name} = excluded.{name}" for name in map(quoted, columns))
        self._statement = f"{self._statement.replace(' OR REPLACE', '', 1)} ON CONFLICT DO UPDATE SET {updates}"
