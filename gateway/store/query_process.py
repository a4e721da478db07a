"""Runs users' queries, one at a time. Only a process can be held to an amount of memory, and stopped at any moment.

Standard input is a socket. For each query, the daemon and this take turns:
    (uri, seconds, memory) -> ("catalog", rows)
    (sql, parameters, tables) -> ("columns", names), ("rows", rows)…, ("end",)
A ("failed", …) may take the place of any answer.
"""

import marshal
import resource
import signal
import socket
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from gateway.store.readonly import Forbidden, ReadOnly

HEAD = struct.Struct("<I")
LARGEST_ROW = 16 * 2**20
# Rows are made ready for JSON between decisions, so they come a few at a time.
_ROWS_PER_BATCH, _BYTES_PER_BATCH = 128, 32 * 2**10
_SECONDS_OF_GRACE = 5


def framed(*message: Any) -> bytes:
    content = marshal.dumps(message)
    return HEAD.pack(len(content)) + content


class _Server:
    def __init__(self, daemon: socket.socket) -> None:
        self._daemon, self._requests = daemon, daemon.makefile("rb")
        self._own_memory = _address_space()
        # Loading our functions takes longer than most queries, so it waits until one is used.
        self._faults: Any = None

    def serve(self) -> None:
        while True:
            uri, seconds, self._memory = self._receive()
            # In case the daemon is killed meanwhile.
            signal.setitimer(signal.ITIMER_REAL, seconds + _SECONDS_OF_GRACE)
            self._limit_memory()
            try:
                last = self._answer(uri)
            except MemoryError:
                last = ("failed", "memory", 0, "")
            except (sqlite3.Error, sqlite3.Warning) as error:
                cause = self._faults.explain(error) if self._faults else str(error)
                kind = "forbidden" if isinstance(error, Forbidden) else "sqlite" if cause == str(error) else "function"
                last = ("failed", kind, getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR), cause)
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._send(*last)

    def _answer(self, uri: str) -> tuple[Any, ...]:
        with closing(sqlite3.connect(uri, uri=True, factory=ReadOnly, isolation_level=None)) as db:
            self._send("catalog", db.execute("SELECT name, entry FROM _catalog").fetchall())
            with closing(self._start(db, self._receive())) as cursor:
                self._send("columns", [column[0] for column in cursor.description or ()])
                for batch in _batches(cursor):
                    self._send("rows", batch)
        return ("end",)

    def _start(self, db: ReadOnly, request: Any) -> sqlite3.Cursor:
        if not self._faults:
            try:
                return db.select(*request)
            except sqlite3.Error as error:
                if "function" not in str(error):
                    raise
        self._add_functions(db)
        return db.select(*request)

    def _add_functions(self, db: ReadOnly) -> None:
        before, (_, most) = _address_space(), resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        from gateway.sql.functions import Faults, add_functions

        self._own_memory += _address_space() - before
        self._limit_memory()
        self._faults = Faults()
        add_functions(db, self._faults)

    def _limit_memory(self) -> None:
        wanted, (_, most) = self._own_memory + self._memory, resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (wanted if most == resource.RLIM_INFINITY else min(wanted, most), most))

    def _receive(self) -> Any:
        if len(head := self._requests.read(HEAD.size)) < HEAD.size:
            raise EOFError
        return marshal.loads(self._requests.read(*HEAD.unpack(head)))

    def _send(self, *message: Any) -> None:
        self._daemon.sendall(framed(*message))


def _batches(cursor: sqlite3.Cursor) -> Iterator[list[tuple[Any, ...]]]:
    batch, size = [], 0
    for row in cursor:
        if (row_size := len(marshal.dumps(row))) > LARGEST_ROW:
            error = sqlite3.DataError(f"a row is over {LARGEST_ROW:,} bytes")
            error.sqlite_errorcode = sqlite3.SQLITE_TOOBIG
            raise error
        batch.append(row)
        if (size := size + row_size) >= _BYTES_PER_BATCH or len(batch) >= _ROWS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _address_space() -> int:
    with open("/proc/self/statm") as sizes:  # noqa: PTH123 - pathlib would slow the start
        return int(sizes.read().split()[0]) * resource.getpagesize()


if __name__ == "__main__":
    # If the box runs short, the kernel should end this rather than the daemon.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
        score.write("1000")
    with suppress(EOFError, ConnectionError):
        _Server(socket.socket(fileno=0)).serve()
