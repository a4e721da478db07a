"""One class for each kind of upstream. All in UPSTREAMS must pass test_contract.py."""

import itertools
import json
import math
from contextlib import ExitStack
from datetime import datetime

import pyarrow.parquet
from psycopg import sql

from gateway.times import from_datetime, parse_time
from hil import postgresql, s3
from hil.harness import wait_until
from hil.mosquitto import Mosquitto
from hil.programs import run
from hil.proxy import Proxy
from tests.drains.parcels import samples
from tests.drains.receiver import Receiver, decode
from tests.sources.support import Device

_numbers = itertools.count()


class Servers(ExitStack):
    """Those that a whole session shares. Each is started when it is first asked for."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self._started = folder, {}

    def get(self, name, make):
        """`make(folder)` gives a context manager."""
        if name not in self._started:
            self._started[name] = self.enter_context(make(self.folder / name))
        return self._started[name]


class Upstream(ExitStack):
    """An empty place for one test's rows. It is made from the session's `Servers` and the test's folder."""

    is_exactly_once = False
    # What stands before the server, if there is a network.
    proxy = None
    # A reply that follows these bytes says that rows were taken.
    commit_marker = b""
    # A text that it can never take, if there is one, and words of the reason.
    impossible = None
    # The secret among `keys`, and keys with a wrong one that begins with it.
    secret, wrong_login = None, None

    def keys(self):
        """Of `[drains.NAME]`, but for `from`."""
        raise NotImplementedError

    def read(self, source):
        """Rows as dicts, with repeats, in the order in which they arrived. Values are in upstream's own types."""
        raise NotImplementedError

    def rows(self, source="readings", columns=None):
        """With `columns`: exactly those, and their values as SQLite stores them."""
        rows = self.read(source)
        if columns is None:
            return rows
        return [{name: stored(kind, row.get(name)) for name, kind in columns.items()} for row in rows]

    def toml(self, **more):
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in (self.keys() | more).items())


def stored(kind, value):
    if value is None:
        return None
    if kind == "time":
        return from_datetime(value) if isinstance(value, datetime) else parse_time(value, "us")
    if kind == "floats":
        return samples(*(math.nan if sample is None else sample for sample in value))
    assert type(value) is {"int": int, "float": float, "text": str, "bool": bool}[kind], (kind, value)
    return int(value) if kind == "bool" else value


class HttpUpstream(Upstream):
    commit_marker = b"_row_id"
    impossible = "never", "422"
    secret = "t0ken-s3cret"

    def __init__(self, servers, folder):
        super().__init__()
        self.receiver = self.enter_context(Receiver())
        self.receiver.answer = self._answer
        self.proxy = self.enter_context(Proxy(self.receiver.port))
        self.wrong_login = {"token": f"{self.secret}-not"}

    def keys(self):
        return {"url": f"http://127.0.0.1:{self.proxy.port}/in/{{from}}?key={self.secret}", "token": self.secret}

    def read(self, source):
        return [row for each in self.receiver.taken if each.path.startswith(f"/in/{source}?") for row in each.rows]

    def _answer(self, request):
        echo = f"{request.path} {request.headers['Authorization']}".encode()
        if request.headers["Authorization"] != f"Bearer {self.secret}":
            return 401, {}, echo
        return (422, {}, echo) if any(row.get("note") == "never" for row in request.rows) else 200


class MqttUpstream(Upstream):
    commit_marker = b"_row_id"
    impossible = "x" * 3_000_000, "2,000,000"
    secret = "m0squitto-s3cret"

    def __init__(self, servers, folder):
        super().__init__()
        self.broker = servers.get("mosquitto", self._broker)
        self.prefix = f"test{next(_numbers)}"
        self.proxy = self.enter_context(Proxy(self.broker.port))
        self.device = Device(self.broker.port, f"{self.prefix}/#")
        self.callback(self.device.close)
        self.wrong_login = {"password": f"{self.secret}-not"}

    def keys(self):
        url, topic = f"mqtt://127.0.0.1:{self.proxy.port}", f"{self.prefix}/{{from}}"
        return {"url": url, "topic": topic, "username": "edge", "password": self.secret}

    def read(self, source):
        messages = heard(self.device, f"{self.prefix}/-")
        return [row for each in messages if each.topic == f"{self.prefix}/{source}" for row in decode(each.payload)]

    def _broker(self, folder):
        broker = Mosquitto(folder, f"password_file {folder}/passwords\nmax_packet_size 2000000")
        run("mosquitto_passwd", "-c", "-b", folder / "passwords", "edge", self.secret)
        return broker


def heard(device, own_topic):
    """All that the broker had taken by now: it keeps order, so those come before a message of the device's own."""
    mark = b"%d" % next(_numbers)
    device.send(mark, topic=own_topic)
    wait_until(lambda: any(each.payload == mark for each in device.messages), "the broker's echo", pause=0.002)
    return [each for each in device.messages if each.topic != own_topic]


class PostgresqlUpstream(Upstream):
    is_exactly_once = True
    commit_marker = b"DO NOTHING"
    impossible = "a\0b", "NUL"
    secret = postgresql.PASSWORD

    def __init__(self, servers, folder):
        super().__init__()
        self.server = servers.get("postgresql", lambda _: postgresql.PostgresqlServer("fsync = off"))
        self.schema = f"test{next(_numbers)}"
        self.proxy = self.enter_context(Proxy(self.server.port))
        self.db = self.enter_context(self.server.connect())
        self.db.execute(f"SET search_path = {self.schema}; SET timezone = 'UTC'")
        self.wrong_login = {"password": f"{self.secret}-not"}

    def keys(self):
        url = f"postgresql://{postgresql.USER}@127.0.0.1:{self.proxy.port}/postgres"
        return {"url": url, "password": self.secret, "table": f"{self.schema}.{{from}}"}

    def read(self, source):
        table = sql.Identifier(self.schema, source).as_string()
        if not self.db.execute("SELECT to_regclass(%s)", [table]).fetchone()[0]:
            return []
        cursor = self.db.execute(f"SELECT * FROM {table} ORDER BY _seq")
        return [dict(zip([column.name for column in cursor.description], row, strict=True)) for row in cursor]


class FolderUpstream(Upstream):
    is_exactly_once = True

    def __init__(self, servers, folder):
        super().__init__()
        self._root = folder / f"lake{next(_numbers)}"

    def keys(self):
        return {"url": f"file://{self._root}"}

    def folder(self):
        """One that holds the lake as it is now."""
        return self._root

    def read(self, source):
        files = (self.folder() / source).rglob("*.parquet")
        rows = [row for file in files for row in pyarrow.parquet.ParquetFile(file).read().to_pylist()]
        return sorted(rows, key=lambda row: row["_seq"])


class S3Upstream(FolderUpstream):
    commit_marker = b"PAR1"
    secret = s3.SECRET

    def __init__(self, servers, folder):
        super().__init__(servers, folder)
        self.server, self.bucket = servers.get("s3", s3.S3Server), self._root.name
        self.server.make_bucket(self.bucket)
        self.proxy = self.enter_context(Proxy(self.server.port))
        self.wrong_login = {"secret_access_key": f"{self.secret}-not"} if self.server.name == "MinIO" else None

    def keys(self):
        return self.server.drain_keys(self.bucket, "site 7/é+%41", self.proxy.port)

    def folder(self):
        self.server.download(self.bucket, self._root)
        return self._root / "site 7/é+%41"


UPSTREAMS = {
    "folder": FolderUpstream,
    "s3": S3Upstream,
    "http": HttpUpstream,
    "mqtt": MqttUpstream,
    "postgresql": PostgresqlUpstream,
}
# Those without a `proxy`, and those without an `impossible`.
LOCAL = {"folder"}
TAKE_ANY_ROW = {"folder", "s3"}
