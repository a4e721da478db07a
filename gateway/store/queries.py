"""Users' queries: read-only, and limited in number, time, memory and rows. Each runs in a `query_process`."""

import asyncio
import marshal
import socket
import sqlite3
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from gateway.config.settings import Limits
from gateway.errors import ConfigError, GatewayError
from gateway.sql.kinds import Catalog
from gateway.store import query_process
from gateway.store.database import reader_uri
from gateway.store.query_process import HEAD, framed
from gateway.store.reader import Result, catalog_of, described, explain, shown, too_long, with_times
from gateway.times import SECOND
from gateway.values import INT_MAX, INT_MIN

LONGEST_QUERY = 64 * 2**10
QUERIES_AT_ONCE, QUERIES_WAITING = 4, 32
_SECONDS_KEPT_READY = _SECONDS_TO_START = 30

Parameter = int | float | str | bool | None
Parameters = Sequence[Parameter] | Mapping[str, Parameter]


class Busy(GatewayError):
    """Too many queries are running."""


class _Process:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            command = [sys.executable, "-P", "-m", query_process.__name__]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, process_group=0)
        self.is_between_queries = True

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def ask(self, *message: Any) -> Any:
        self.is_between_queries = False
        await self._loop.sock_sendall(self._socket, framed(*message))
        return await self.receive()

    async def receive(self) -> Any:
        message = marshal.loads(await self._read(*HEAD.unpack(await self._read(HEAD.size))))
        self.is_between_queries = message[0] == "end" or (message[0] == "failed" and message[1] != "memory")
        return message

    def end(self) -> None:
        self._process.kill()
        self._socket.close()
        self._loop.run_in_executor(None, self._process.wait)

    async def _read(self, size: int) -> bytearray:
        content = bytearray()
        while len(content) < size:
            if not (piece := await self._loop.sock_recv(self._socket, min(size - len(content), 2**18))):
                raise ConnectionResetError
            content += piece
        return content


class _Run:
    """One query."""

    def __init__(self, process: _Process, sql: str, limits: Limits) -> None:
        self._process, self._sql, self._limits = process, sql, limits
        self._catalog: Catalog = {}
        self._now = asyncio.get_running_loop().time

    async def start(self, path: Path, parameters: Parameters) -> Result:
        seconds, self._deadline = self._limits.query_time / SECOND, self._now() + _SECONDS_TO_START
        self._catalog = catalog_of(await self._next(reader_uri(path), seconds, self._limits.query_memory))
        self._deadline = self._now() + seconds
        try:
            text, outputs = await asyncio.to_thread(with_times, self._sql, self._catalog)
        except RecursionError:
            raise ConfigError("an expression has too many terms in a row", "Group them with brackets.") from None
        columns, self._kinds = described(await self._next(text, parameters, list(self._catalog)), outputs)
        return Result(columns, self._kinds, self._batches())

    async def _batches(self) -> AsyncIterator[list[tuple[Any, ...]]]:
        count = 0
        while rows := await self._next():
            yield shown(rows, self._kinds, count := count + len(rows), self._limits)
            await asyncio.sleep(0)

    async def _next(self, *request: Any) -> Any:
        try:
            if self._now() > self._deadline:
                raise TimeoutError
            async with asyncio.timeout_at(self._deadline):
                what, *content = await (self._process.ask(*request) if request else self._process.receive())
        except TimeoutError:
            raise too_long(self._limits) from None
        except OSError:
            raise GatewayError("the query's process ended, perhaps because the box is short of memory") from None
        if what == "failed":
            raise self._failure(*content)
        return content[0] if content else None

    def _failure(self, kind: str, code: int, cause: str) -> GatewayError:
        if kind == "memory" or code == sqlite3.SQLITE_NOMEM:
            limit = f"limits.query_memory, {self._limits.query_memory / 2**20:,.0f} MiB"
            return GatewayError(f"the query needs more than {limit}\n  Sort or group fewer rows, or add LIMIT.")
        if kind == "forbidden":
            return ConfigError(f"a query cannot use {cause}", "Read streams, pipelines, tables, `rejects` or `alarms`.")
        if kind == "function":
            return ConfigError(cause)
        if "binding" in cause.lower():
            return ConfigError(f"the parameters do not fit: {cause}", "Give a list for `?`, or an object for `:name`.")
        return explain(code, cause, self._sql, self._catalog, self._limits)


class Queries:
    def __init__(self) -> None:
        self._turns, self._admitted = asyncio.Semaphore(QUERIES_AT_ONCE), 0
        self._ready: dict[_Process, asyncio.TimerHandle] = {}
        self.turned_away = 0

    @asynccontextmanager
    async def run(self, path: Path, sql: str, limits: Limits, parameters: Parameters = ()) -> AsyncIterator[Result]:
        _check(sql, parameters)
        async with self._turn(limits):
            process = self._take_process()
            try:
                yield await _Run(process, sql, limits).start(path, parameters)
            finally:
                if process.is_between_queries:
                    loop = asyncio.get_running_loop()
                    self._ready[process] = loop.call_later(_SECONDS_KEPT_READY, self._dismiss, process)
                else:
                    process.end()

    def close(self) -> None:
        for process in list(self._ready):
            self._dismiss(process)

    @asynccontextmanager
    async def _turn(self, limits: Limits) -> AsyncIterator[None]:
        self._admitted += 1
        try:
            try:
                if self._admitted > QUERIES_AT_ONCE + QUERIES_WAITING:
                    raise TimeoutError
                async with asyncio.timeout(limits.query_time / SECOND):
                    await self._turns.acquire()
            except TimeoutError:
                self.turned_away += 1
                raise Busy(f"{QUERIES_AT_ONCE} queries are running, and this one got no turn") from None
            try:
                yield
            finally:
                self._turns.release()
        finally:
            self._admitted -= 1

    def _take_process(self) -> _Process:
        while self._ready:
            process, dismissal = self._ready.popitem()
            dismissal.cancel()
            if process.is_alive:
                return process
            process.end()
        try:
            return _Process()
        except OSError as error:
            raise Busy(f"cannot start a process for the query: {error.strerror}") from None

    def _dismiss(self, process: _Process) -> None:
        self._ready.pop(process).cancel()
        process.end()


def _check(sql: str, parameters: Parameters) -> None:
    if len(sql) > LONGEST_QUERY:
        raise ConfigError(f"the query has {len(sql):,} characters; the limit is {LONGEST_QUERY:,}")
    if "\0" in sql or sql != sql.encode(errors="replace").decode():
        raise ConfigError("the query holds a NUL, or bytes that are not UTF-8")
    for value in parameters.values() if isinstance(parameters, Mapping) else parameters:
        if isinstance(value, int) and not INT_MIN <= value <= INT_MAX:
            raise ConfigError("a parameter is a whole number of more than 64 bits")
