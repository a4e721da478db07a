"""Reading committed rows, on the event loop. A thread would take the interpreter's lock for each row."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gateway.errors import GatewayError
from gateway.live.shapes import Key, Shape, in_sql
from gateway.sql.functions import Faults, add_functions
from gateway.store.database import reader_uri
from gateway.values import Columns, for_json, quoted, readable

_LARGEST_VALUE = 16 * 2**20
_FILTER_SECONDS, _STEPS_BETWEEN_CHECKS = 0.1, 200


class Reader:
    def __init__(self, database: Path) -> None:
        self.db = sqlite3.connect(reader_uri(database), uri=True, isolation_level=None)
        self.db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LARGEST_VALUE)
        self.db.text_factory = lambda text: text.decode(errors="backslashreplace")
        self._faults = Faults()
        add_functions(self.db, self._faults)

    @contextmanager
    def reading(self, has_filter: bool = False) -> Iterator[sqlite3.Connection]:
        """One snapshot. It counts the thread's own time, which a busy machine does not swell."""
        if has_filter:
            deadline = time.thread_time() + _FILTER_SECONDS
            self.db.set_progress_handler(lambda: time.thread_time() > deadline, _STEPS_BETWEEN_CHECKS)
        try:
            self.db.execute("BEGIN")
            yield self.db
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
                raise GatewayError("`where` takes too long\n  Compute it in a pipeline.") from None
            raise GatewayError(f"its rows cannot be read: {self._faults.explain(error)}") from None
        finally:
            self.db.set_progress_handler(None, 0)
            self.db.rollback()


def selecting(shape: Shape, columns: Columns, *expressions: str) -> str:
    return f"SELECT {', '.join([*map(in_sql, columns), *expressions])} FROM {quoted(shape.name)}"


def is_key(shape: Shape) -> str:
    return " AND ".join(f"{in_sql(key)} IS ?" for key in shape.keys) or "1"


def keys_after(db: sqlite3.Connection, shape: Shape, after: Key | None, count: int) -> list[Key]:
    names = ", ".join(map(in_sql, shape.keys))
    later = "" if after is None else f"WHERE ({names}) > ({', '.join('?' * len(after))})"
    query = f"SELECT {names} FROM {quoted(shape.name)} {later} ORDER BY {names} LIMIT ?"
    return db.execute(query, (*(after or ()), count)).fetchall()


def as_objects(columns: Columns, rows: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
    """As JSON shows them."""
    if not rows or not columns:
        return [{} for _ in rows]
    shown = [
        readable(values) if kind == "any" else for_json(kind, values)
        for kind, values in zip(columns.values(), zip(*rows, strict=True), strict=True)
    ]
    return [dict(zip(columns, row, strict=True)) for row in zip(*shown, strict=True)]
