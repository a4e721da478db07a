"""One connection to PostgreSQL, on which no call can hang."""

import math
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from gateway.drains.destination import Outage, Setup
from gateway.drains.destinations.access import check_password, check_tls, read_password, rereading, wrong
from gateway.drains.destinations.channel import bytes_delivered, paced
from gateway.times import SECOND

_TRUSTED_IDLE_SECONDS = 10
_FORM = "Write postgresql://USER@HOST:5432/DATABASE."


def connection_keys(setup: Setup) -> dict[str, Any]:
    """For libpq, without the password. Its own errors would quote the address."""
    config = setup.config
    rest = config.url.get_secret_value().partition("://")[2]
    try:
        keys: dict[str, Any] = conninfo_to_dict(f"postgresql://{rest}")
    except (psycopg.Error, UnicodeError):
        keys = {"port": "unknown"}
    if ":" in rest.partition("?")[0].rpartition("@")[0] or keys.keys() & {"password", "sslpassword"}:
        raise wrong(setup, "url", "the address holds a password", "Move it to `password` or `password_file`.")
    if not all(port.isdigit() and 0 < int(port) < 2**16 for port in keys.get("port", "").split(",") if port):
        raise wrong(setup, "url", "not such an address", _FORM)
    if not (keys.get("host") or keys.get("hostaddr")):
        raise wrong(setup, "url", "it names no host", _FORM)
    if config.username is not None and keys.setdefault("user", config.username) != config.username:
        raise wrong(setup, "username", "the address names another user")
    check_password(setup, "user" in keys)
    check_tls(setup, True, "postgresql")
    if config.ca or config.cert:
        if keys.setdefault("sslmode", "verify-full") not in ("verify-full", "verify-ca"):
            raise wrong(setup, "url", "certificates are set, but its `sslmode` would not check them", "Leave it out.")
        authorities = config.ca or keys.get("sslrootcert") or ssl.get_default_verify_paths().cafile
        files = {"sslrootcert": authorities, "sslcert": config.cert, "sslkey": config.key or config.cert}
        keys |= {name: str(file) for name, file in files.items() if file}
    seconds = math.ceil(config.timeout / SECOND)
    defaults = {"application_name": f"edge-gateway {setup.name}", "connect_timeout": seconds}
    return defaults | keys | {"client_encoding": "UTF8"}


def in_words(error: psycopg.Error) -> str:
    message = error.diag.message_primary or str(error).strip().partition("\n")[0].rpartition("failed: ")[2]
    return " ".join(message.split())[:300]


class Session:
    """A thread shuts the socket when a call has stalled. Keep-alives cannot, as a proxy answers those itself."""

    def __init__(self, setup: Setup, keys: dict[str, Any]) -> None:
        self._setup, self._seconds = setup, setup.config.timeout / SECOND
        with rereading():
            password = read_password(setup) or None
        try:
            # Nothing is prepared, and settings are local to a transaction, so that a pooler may stand between.
            self._db = psycopg.connect(autocommit=True, prepare_threshold=None, password=password, **keys)
        except psycopg.Error as error:
            raise Outage(f"cannot connect: {in_words(error)}") from None
        except UnicodeError:
            raise Outage("cannot connect: not such a host") from None
        self._socket = socket.socket(fileno=os.dup(self._db.fileno()))
        self._closed = threading.Event()
        self._waiting_since: float | None = None
        self._used_at, self._has_stalled = time.monotonic(), False
        self._watchdog = threading.Thread(target=self._watch, name="postgresql watchdog", daemon=True)
        self._watchdog.start()

    @property
    def encoding(self) -> str | None:
        return self._db.info.parameter_status("server_encoding")

    def is_alive(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        try:
            if poller.poll(0) or time.monotonic() - self._used_at > _TRUSTED_IDLE_SECONDS:
                self.run("SELECT 1")
        except (Outage, psycopg.Error):
            return False
        return not self._db.closed

    def pay_for(self, *statements: str) -> None:
        """Apart from `run`, since waiting for the cap inside a transaction would look like a dead client."""
        for _ in paced(self._setup, "".join(statements).encode()):
            pass

    def run(self, statements: str, parameters: list[Any] | None = None) -> list[tuple[Any, ...]]:
        with self._watched():
            cursor = self._db.execute(statements.encode(), parameters)
            return cursor.fetchall() if cursor.description else []

    def copy(self, statement: str, blocks: Iterable[bytes]) -> None:
        with self._watched(), self._db.cursor().copy(statement.encode()) as copy:
            try:
                self._waiting_since = None
                for block in blocks:
                    for piece in paced(self._setup, block):
                        self._waiting_since = time.monotonic()
                        copy.write(piece)
                        self._flush()
                        self._waiting_since = None
            finally:
                self._waiting_since = time.monotonic()

    def close(self) -> None:
        self._closed.set()
        self._watchdog.join()
        self._db.close()
        self._socket.close()

    def _flush(self) -> None:
        """libpq would gather all that the link cannot take yet, and hold back what was paid for."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN | select.POLLOUT)
        while self._db.pgconn.flush():
            poller.poll()
            self._db.pgconn.consume_input()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        self._waiting_since = time.monotonic()
        try:
            yield
        except psycopg.Error:
            if self._has_stalled:
                raise Outage(f"no answer within {self._seconds:g} s") from None
            raise
        finally:
            self._waiting_since, self._used_at = None, time.monotonic()

    def _watch(self) -> None:
        delivered, moved_at = 0, 0.0
        while not self._closed.wait(min(1, self._seconds / 8)):
            now, since = time.monotonic(), self._waiting_since
            if delivered != (delivered := bytes_delivered(self._socket)):
                moved_at = now
            elif since is not None and now - max(since, moved_at) >= self._seconds:
                self._has_stalled = True
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                return
