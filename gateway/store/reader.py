"""Users' queries: read-only, limited in time and size, and on connections of their own."""

import sqlite3
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiosqlite
import msgspec

from gateway.config.settings import Limits
from gateway.core.schema import Entry
from gateway.core.tables import BUILT_IN
from gateway.errors import ConfigError, GatewayError
from gateway.sql.functions import Faults, add_functions
from gateway.sql.kinds import Catalog, Kinds
from gateway.sql.sandbox import explain_refusal
from gateway.sql.syntax import Statement, fold_intervals
from gateway.sql.waveforms import settle_waveforms
from gateway.store.database import reader_uri
from gateway.times import SECOND
from gateway.values import Kind, for_json, readable

LARGEST_VALUE = 4 * 2**20
LONGEST_QUERY = 64 * 2**10
_ROWS_PER_FETCH = 64
# Rows are made ready for JSON between decisions, and a waveform takes as long as thousands of values.
_WAVEFORM_ROWS_PER_FETCH = 2
_STEPS_BETWEEN_CHECKS = 50_000
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_HARMLESS_PRAGMAS = ("table_info", "table_xinfo", "table_list", "integrity_check", "quick_check")


@dataclass
class Result:
    columns: list[str]
    # A few rows at a time, as JSON shows them.
    batches: AsyncIterator[list[tuple[Any, ...]]]


class _ReadOnly(sqlite3.Connection):
    """mode=ro alone would still allow ATTACH and VACUUM INTO."""

    faults: Faults

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LARGEST_VALUE)
        self.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        add_functions(self, self.faults)
        self.create_function("now", 0, lambda: time.time_ns() // 1_000, deterministic=True)
        for table in ("json_each('[]')", "json_tree('[]')", "pragma_table_info('rejects')"):
            self.execute(f"SELECT * FROM {table}").fetchall()  # the first use counts as a write to the schema
        self.set_authorizer(_authorise)


def _authorise(action: int, first: str | None, *_: str | None) -> int:
    allowed = action in _READING or (action == sqlite3.SQLITE_PRAGMA and (first or "").lower() in _HARMLESS_PRAGMAS)
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


@asynccontextmanager
async def query(path: Path, sql: str, limits: Limits) -> AsyncIterator[Result]:
    if len(sql) > LONGEST_QUERY:
        raise ConfigError(f"the query has {len(sql):,} characters; the limit is {LONGEST_QUERY:,}")
    deadline = time.monotonic() + limits.query_time / SECOND
    catalog: Catalog = {}

    class Connection(_ReadOnly):
        faults = Faults()

    try:
        async with aiosqlite.connect(reader_uri(path), uri=True, factory=Connection, isolation_level=None) as db:
            await db.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_CHECKS)
            entries = await db.execute_fetchall("SELECT name, entry FROM _catalog")
            catalog = {name: msgspec.json.decode(entry, type=Entry).columns for name, entry in entries}
            catalog = {**BUILT_IN, **catalog}
            text, outputs = _with_times(sql, catalog)
            try:
                cursor = await db.execute(text)
                names = [column[0] for column in cursor.description or ()]
                if len(outputs) != len(names):
                    outputs = [("", "any")] * len(names)
                shown = [written or name for (written, _), name in zip(outputs, names, strict=True)]
                yield Result(shown, _batches(cursor, [kind for _, kind in outputs], limits))
            finally:
                # Cancelling the await would leave the statement running.
                deadline = 0
    except (sqlite3.Error, sqlite3.Warning) as error:
        raise _explain(error, sql, catalog, limits, Connection.faults) from None


def _with_times(sql: str, catalog: Catalog) -> tuple[str, list[tuple[str, Kind]]]:
    """The query as SQLite must see it; and each column's kind, with its name if the rewriting spoils that."""
    try:
        statement = Statement(sql)
    except ConfigError:
        return fold_intervals(sql), []  # SQLite is the judge of what is valid
    kinds = Kinds(statement, catalog)
    settle_waveforms(statement, kinds)
    kinds.rewrite_times()
    outputs = kinds.outputs(statement.tree)
    names = [""] * len(outputs)
    for place, item in enumerate(statement.tree.expressions if len(statement.tree.expressions) == len(outputs) else []):
        if "span" in item.meta and statement.text(item) != statement.written(item):
            names[place] = statement.written(item)
    return statement.text(), [(name, kind) for name, (_, kind) in zip(names, outputs, strict=True)]


async def _batches(
    cursor: aiosqlite.Cursor, kinds: Sequence[Kind], limits: Limits
) -> AsyncIterator[list[tuple[Any, ...]]]:
    count, at_once = 0, _WAVEFORM_ROWS_PER_FETCH if "floats" in kinds else _ROWS_PER_FETCH
    while rows := list(await cursor.fetchmany(at_once)):
        if (count := count + len(rows)) > limits.query_rows:
            raise GatewayError(f"the result has more than limits.query_rows, {limits.query_rows:,}, rows\n  Add LIMIT.")
        columns = [
            readable(for_json(kind, column)) for kind, column in zip(kinds, zip(*rows, strict=True), strict=True)
        ]
        yield list(zip(*columns, strict=True))


def _explain(error: Exception, sql: str, catalog: Catalog, limits: Limits, faults: Faults) -> GatewayError:
    if (cause := faults.explain(error)) != str(error):
        return ConfigError(cause)
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    if code == sqlite3.SQLITE_INTERRUPT:
        return GatewayError(f"the query ran for more than limits.query_time, {limits.query_time / SECOND:g} s")
    if code in (sqlite3.SQLITE_AUTH, sqlite3.SQLITE_READONLY) or "authoriz" in str(error):
        return ConfigError("only reading is allowed", "Tables are changed by procedures, when events arrive.")
    if code == sqlite3.SQLITE_ERROR:
        return explain_refusal(str(error), sql, catalog)
    return GatewayError(f"the query failed: {error}")
