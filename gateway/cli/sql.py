"""`gateway sql`."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from gateway.cli.client import NotRunning, call
from gateway.cli.output import Table, print_json
from gateway.config.settings import Settings
from gateway.errors import GatewayError

_ROWS_THAT_SET_WIDTHS = 1_000


class _Printer:
    def __init__(self, columns: Sequence[str], as_json: bool) -> None:
        self._table = None if as_json else Table(columns)
        self._rows: list[Sequence[Any]] = []
        self._keys: list[str] = []
        for column in columns:
            self._keys.append(f"{column}:{len(self._keys) + 1}" if column in self._keys else column)

    def add(self, row: Sequence[Any]) -> None:
        if self._table is None:
            print_json(dict(zip(self._keys, row, strict=True)))
            return
        self._rows.append(row)
        if len(self._rows) == _ROWS_THAT_SET_WIDTHS:
            self.flush()

    def flush(self) -> None:
        if self._table:
            self._table.print(self._rows)
            self._rows = []


def run_sql(settings: Settings, query: str, as_json: bool) -> None:
    try:
        lines = call(settings, "/v1/sql", {"sql": query})
        printer = _Printer(next(lines)["columns"], as_json)
    except NotRunning:
        asyncio.run(_on_the_file(settings, query, as_json))
        return
    for line in lines:
        if isinstance(line, dict):
            printer.flush()
            return
        printer.add(line)
    raise GatewayError("the result was cut off: it was not read within limits.query_time, or the gateway stopped")


async def _on_the_file(settings: Settings, query: str, as_json: bool) -> None:
    from gateway.store.database import inspecting
    from gateway.store.queries import Queries

    with inspecting(settings.database) as db:
        if db is None:
            raise GatewayError(f"there is no database at {settings.database} yet\n  `gateway run` makes it.")
    with closing(Queries()) as queries:
        async with queries.run(settings.database, query, settings.limits) as result:
            printer = _Printer(result.columns, as_json)
            async for batch in result.batches:
                for row in batch:
                    printer.add(row)
            printer.flush()
