"""The route for users' queries."""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

import msgspec
from aiohttp import HttpVersion11, web

from gateway.api.connections import Connection
from gateway.batch.formats import delimited_rows
from gateway.config.settings import Settings
from gateway.daemon.runner import Unavailable
from gateway.errors import ConfigError, GatewayError
from gateway.store.queries import Busy, Parameter, Queries
from gateway.store.reader import Result
from gateway.times import SECOND

JSON_LINES, CSV = "application/x-ndjson", "text/csv"
# An error within so much CSV can still be answered as one.
_CSV_HELD_BACK = 256 * 2**10


class Query(msgspec.Struct, forbid_unknown_fields=True):
    sql: str
    parameters: list[Parameter] | dict[str, Parameter] = []


@dataclass
class SqlRoutes:
    settings: Callable[[], Settings]
    queries: Queries = field(default_factory=Queries)

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_post("/v1/sql", self._answer)

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        with cast(Connection, request.protocol).only_while_awaited():
            return await self._run(request)

    async def _run(self, request: web.Request) -> web.StreamResponse:
        try:
            query = msgspec.json.decode(await request.read(), type=Query)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f'the body must be {{"sql": "SELECT …"}}: {error}') from None
        settings, is_csv = self.settings(), CSV in request.headers.get("Accept", "").lower()
        response = web.StreamResponse(headers={"Content-Type": f"{CSV}; charset=utf-8" if is_csv else JSON_LINES})
        try:
            async with (
                self.queries.run(settings.database, query.sql, settings.limits, query.parameters) as result,
                # A client that stops reading would hold its snapshot, and the write-ahead log would grow.
                asyncio.timeout(settings.limits.query_time / SECOND + 1),
            ):
                await (_send_csv if is_csv else _send_lines)(request, response, result)
        except Busy as error:
            raise Unavailable(str(error)) from None
        except (TimeoutError, ConnectionError):
            _break_off(request)
        return response


async def _send_lines(request: web.Request, response: web.StreamResponse, result: Result) -> None:
    """An object with the columns, a list for each row, and an object that ends it."""
    lines, rows = msgspec.json.Encoder().encode_lines, 0
    await response.prepare(request)
    await response.write(lines([{"columns": result.columns, "types": result.kinds}]))
    try:
        async for batch in result.batches:
            rows += len(batch)
            await response.write(lines(batch))
    except GatewayError as error:
        await response.write(lines([{"error": str(error)}]))
    else:
        await response.write(lines([{"rows": rows}]))


async def _send_csv(request: web.Request, response: web.StreamResponse, result: Result) -> None:
    unsent = bytearray(delimited_rows(",", [result.columns]))
    try:
        async for batch in result.batches:
            unsent += delimited_rows(",", batch)
            if len(unsent) > _CSV_HELD_BACK:
                await response.prepare(request)
                await response.write(bytes(unsent))
                unsent.clear()
    except GatewayError as error:
        if not response.prepared:
            raise
        # CSV has no end mark. The line is for whoever keeps the file of a failed transfer.
        await response.write(delimited_rows(",", [[f"ERROR, this file is incomplete: {' '.join(str(error).split())}"]]))
        _break_off(request)
    else:
        await response.prepare(request)
        await response.write(bytes(unsent))


def _break_off(request: web.Request) -> None:
    if not (transport := request.transport):
        return
    # Without chunks, as some proxies ask, only a reset tells it from the end.
    if request.version < HttpVersion11:
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()
