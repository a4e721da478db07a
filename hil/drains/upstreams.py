"""Real upstreams, those on the network each behind a proxy, and how to read back what they hold."""

import json
import select
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import duckdb
from psycopg import sql

from hil.failure import require
from hil.mosquitto import Mosquitto
from hil.postgresql import PASSWORD, USER, PostgresqlServer
from hil.proxy import Proxy
from hil.s3 import S3Server
from hil.wire import Connection, publication

# Times are in microseconds, and waveforms are tuples.
Row = dict[str, Any]

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_TIMES = ("_time", "_arrived", "ts", "raised_at", "cleared_at", "acknowledged_at")


class Upstream(ExitStack):
    is_exactly_once = True
    # Of its drain.
    keys: dict[str, str]

    def rows(self, source: str) -> list[Row]:
        """With any repeats. Call it once all has been sent."""
        raise NotImplementedError

    def types(self, source: str) -> dict[str, str]:
        """Of the columns, if it has any."""
        return {}


class Remote(Upstream):
    proxy: Proxy
    # The reply that follows these bytes says that rows were taken.
    commit_marker = b"_row_id"


class Folder(Upstream):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root, self.keys = root, {"url": f"file://{root}"}

    def rows(self, source: str) -> list[Row]:
        times = ", ".join(f"epoch_us({name}) AS {name}" for name in _TIMES if name in self.types(source))
        rows = _plain(*self.query(f"SELECT * REPLACE ({times}) FROM {{}}", source))
        misplaced = [row for row in rows if row["event_date"] != (_EPOCH + row["_time"] * _MICROSECOND).date()]
        require(not misplaced, f"rows are in another day's partition, such as {misplaced[:1]}")
        return rows

    def types(self, source: str) -> dict[str, str]:
        return {row[0]: row[1] for row in self.query("DESCRIBE SELECT * FROM {}", source)[1]}

    def query(self, query: str, source: str) -> tuple[list[str], list[tuple[Any, ...]]]:
        """DuckDB's columns and rows, with the source's files in place of the braces."""
        files = self.root / source
        require(any(files.rglob("*.parquet")), f"there is no Parquet file of `{source}`")
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
            db.execute(query.format("read_parquet(?, hive_partitioning = true)"), [f"{files}/**/*.parquet"])
            return [column[0] for column in db.description], db.fetchall()


class Bucket(Remote):
    commit_marker = b"PAR1"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._server, self._copy = self.enter_context(S3Server(folder)), Folder(folder / "copy" / "lake")
        self._server.make_bucket("rig")
        self.proxy = self.enter_context(Proxy(self._server.port))
        self.keys = self._server.drain_keys("rig", "lake", self.proxy.port)

    def rows(self, source: str) -> list[Row]:
        return self._downloaded().rows(source)

    def types(self, source: str) -> dict[str, str]:
        return self._downloaded().types(source)

    def _downloaded(self) -> Folder:
        if not self._copy.root.exists():
            self._server.download("rig", self._copy.root.parent)
        return self._copy


class Database(Remote):
    commit_marker = b"DO NOTHING"

    def __init__(self) -> None:
        super().__init__()
        self._server = self.enter_context(PostgresqlServer())
        self.proxy = self.enter_context(Proxy(self._server.port))
        self.keys = {"url": f"postgresql://{USER}@127.0.0.1:{self.proxy.port}/postgres", "password": PASSWORD}

    def rows(self, source: str) -> list[Row]:
        with self._server.connect() as db:
            cursor = db.execute(sql.SQL("SELECT * FROM {}").format(sql.Identifier(source)))
            return _plain([column.name for column in cursor.description or ()], cursor)

    def types(self, source: str) -> dict[str, str]:
        query = "SELECT attname, atttypid::regtype::text FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0"
        with self._server.connect() as db:
            return {row[0]: row[1] for row in db.execute(query, [source])}


class Broker(Remote):
    """It queues all for a subscriber that comes back at the end."""

    is_exactly_once = False

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._server = self.enter_context(Mosquitto(folder, "max_inflight_messages 1000"))
        self.proxy = self.enter_context(Proxy(self._server.port))
        self.keys = {"url": f"mqtt://127.0.0.1:{self.proxy.port}", "topic": "{from}"}

    def subscribe(self, sources: Iterable[str]) -> None:
        for source in sources:
            Connection(self._server.port, source, source, is_persistent=True).close()

    def rows(self, source: str) -> list[Row]:
        payloads: list[bytes] = []
        with closing(Connection(self._server.port, source, source, is_persistent=True)) as connection:
            # The broker keeps order, so this comes last.
            connection.unsent += publication(source, 1, b"end")
            connection.flush()
            while payloads[-1:] != [b"end"]:
                is_heard = select.select([connection], [], [], 30)[0]
                require(is_heard and connection.is_open, "Mosquitto does not hand over its queue")
                payloads += connection.payloads()
        return _from_json(map(json.loads, payloads[:-1]))


class Endpoint(Remote):
    is_exactly_once = False

    def __init__(self) -> None:
        super().__init__()
        self._server = self.enter_context(_HttpServer())
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(self._server.shutdown)
        self.proxy = self.enter_context(Proxy(self._server.server_port))
        self.keys = {"url": f"http://127.0.0.1:{self.proxy.port}/{{from}}"}

    def rows(self, source: str) -> list[Row]:
        return _from_json(row for body in self._server.bodies[f"/{source}"] for row in json.loads(body))


class _HttpServer(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bodies: defaultdict[str, list[bytes]] = defaultdict(list)

    def handle_error(self, *_: object) -> None:
        """Connections are cut on purpose."""


class _Handler(BaseHTTPRequestHandler):
    server: _HttpServer
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        size = int(self.headers["Content-Length"])
        if len(body := self.rfile.read(size)) < size:
            self.close_connection = True
            return
        self.server.bodies[self.path].append(body)
        self.send_response_only(204)
        self.end_headers()


def _from_json(objects: Iterable[Row]) -> list[Row]:
    return [{name: _value(name, value) for name, value in each.items()} for each in objects]


def _plain(names: list[str], rows: Iterable[tuple[Any, ...]]) -> list[Row]:
    return [{name: _value(name, value) for name, value in zip(names, row, strict=True)} for row in rows]


def _value(name: str, value: Any) -> Any:
    if name in _TIMES and isinstance(value, str):
        value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return (value - _EPOCH) // _MICROSECOND
    return tuple(value) if isinstance(value, list) else value
