"""Reading with times as pipelines have them, and rows as JSON shows them. Users' SQL goes through `queries.py`."""

import sqlite3
import time
from collections.abc import AsyncIterator, Iterable, Sequence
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
from gateway.sql.kinds import Catalog, Kinds
from gateway.sql.sandbox import explain_refusal
from gateway.sql.syntax import Statement, fold_intervals
from gateway.sql.waveforms import settle_waveforms
from gateway.store.database import reader_uri
from gateway.times import SECOND
from gateway.values import Kind, for_json, readable

_ROWS_PER_FETCH = 64
_STEPS_BETWEEN_CHECKS = 50_000

Rows = list[tuple[Any, ...]]


@dataclass
class Result:
    columns: list[str]
    kinds: list[Kind]
    # A few rows at a time, as JSON shows them.
    batches: AsyncIterator[Rows]


@asynccontextmanager
async def query(path: Path, sql: str, limits: Limits) -> AsyncIterator[Result]:
    """Only for the gateway's own statements on its built-in tables."""
    deadline = time.monotonic() + limits.query_time / SECOND
    try:
        async with aiosqlite.connect(reader_uri(path), uri=True, isolation_level=None) as db:
            await db.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_CHECKS)
            text, outputs = with_times(sql, BUILT_IN)
            try:
                cursor = await db.execute(text)
                columns, kinds = described([column[0] for column in cursor.description], outputs)
                yield Result(columns, kinds, _batches(cursor, kinds, limits))
            finally:
                # Cancelling the await would leave the statement running.
                deadline = 0
    except sqlite3.Error as error:
        raise explain(getattr(error, "sqlite_errorcode", 0), str(error), sql, BUILT_IN, limits) from None


async def _batches(cursor: aiosqlite.Cursor, kinds: Sequence[Kind], limits: Limits) -> AsyncIterator[Rows]:
    count = 0
    while rows := list(await cursor.fetchmany(_ROWS_PER_FETCH)):
        yield shown(rows, kinds, count := count + len(rows), limits)


def catalog_of(entries: Iterable[tuple[str, str]]) -> Catalog:
    """All the tables that users may read."""
    return BUILT_IN | {name: msgspec.json.decode(entry, type=Entry).columns for name, entry in entries}


def with_times(sql: str, catalog: Catalog) -> tuple[str, list[tuple[str, Kind]]]:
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


def described(names: list[str], outputs: list[tuple[str, Kind]]) -> tuple[list[str], list[Kind]]:
    """From SQLite's names for the columns, and what `with_times` made of them."""
    if len(outputs) != len(names):
        return names, ["any"] * len(names)
    return [written or name for (written, _), name in zip(outputs, names, strict=True)], [kind for _, kind in outputs]


def shown(rows: Sequence[Sequence[Any]], kinds: Sequence[Kind], count_so_far: int, limits: Limits) -> Rows:
    if count_so_far > limits.query_rows:
        raise GatewayError(f"the result has more than limits.query_rows, {limits.query_rows:,}, rows\n  Add LIMIT.")
    columns = [readable(for_json(kind, column)) for kind, column in zip(kinds, zip(*rows, strict=True), strict=True)]
    return list(zip(*columns, strict=True))


def too_long(limits: Limits) -> GatewayError:
    return GatewayError(f"the query ran for more than limits.query_time, {limits.query_time / SECOND:g} s")


def explain(code: int, message: str, sql: str, catalog: Catalog, limits: Limits) -> GatewayError:
    code &= 0xFF
    if code == sqlite3.SQLITE_INTERRUPT:
        return too_long(limits)
    if code in (sqlite3.SQLITE_AUTH, sqlite3.SQLITE_READONLY) or "authoriz" in message or "VACUUM" in message:
        return ConfigError("only reading is allowed", "Tables are changed by procedures, when events arrive.")
    if code == sqlite3.SQLITE_ERROR:
        return explain_refusal(message, sql, catalog)
    return GatewayError(f"the query failed: {message}")
