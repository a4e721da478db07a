"""Where all clients' packets wait for the next batch."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from gateway.mqtt.packets import Packet, Reason

if TYPE_CHECKING:
    from gateway.mqtt.connection import Connection

INBOX_PACKETS = 4_096
INBOX_BYTES = 4 * 2**20
# If a stream splits its messages, two bytes can be an event.
SMALL_INBOX_BYTES = 2**19


class Left(Struct):
    """The connection ended without a DISCONNECT."""

    reason: Reason | None = None


Entry = Packet | Left


class Inbox:
    """When it is full, publishers are no longer read, and TCP pushes back on them."""

    def __init__(self, wake: Callable[[], None], counts: Counter[str]) -> None:
        self._wake, self._counts = wake, counts
        self._entries: list[tuple[Connection, list[Entry]]] = []
        self._packets = self._bytes = 0
        self._paused: list[Connection] = []
        self.is_full = False
        self.size_limit = INBOX_BYTES

    def put(self, connection: "Connection", entries: list[Entry], size: int = 0) -> None:
        if not self._entries:
            self._wake()
        self._entries.append((connection, entries))
        self._packets += len(entries)
        self._bytes += size
        if self._packets >= INBOX_PACKETS or self._bytes >= self.size_limit:
            self.is_full = True
            self._counts["publishers_paused"] += 1
            self._paused.append(connection)
            connection.pause()

    def take(self) -> list[tuple["Connection", list[Entry]]]:
        entries, paused = self._entries, self._paused
        self._entries, self._paused, self._packets, self._bytes, self.is_full = [], [], 0, 0, False
        # Whoever filled it last time goes last.
        for connection in reversed(paused):
            connection.resume()
        return entries
