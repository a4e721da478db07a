"""One client's socket."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING, cast

from gateway.core.log import Message
from gateway.mqtt import replies
from gateway.mqtt.access import Rights
from gateway.mqtt.encryption import Encryption
from gateway.mqtt.inbox import Entry, Left
from gateway.mqtt.packets import NEVER, Connect, Ping, ProtocolError, Pubacks, Publish, Reason
from gateway.mqtt.protocol import ServerProtocol
from gateway.mqtt.session import Session

if TYPE_CHECKING:
    from gateway.mqtt.listener import Listener

log = logging.getLogger(__name__)

# More than the replies to all that a client may have in flight.
UNREAD_REPLIES_BYTES = 512 * 1024
# Once the inbox is full, each client is read this much more and then paused, so that a quiet one gets its turn.
_FAIR_SHARE_BYTES = 2_048
# What is written is a copy. With small ones, a whole fleet on slow links stays within the limit on all buffers.
_BYTES_PER_WRITE, _BYTES_PER_SMALL_WRITE = 256 * 1024, 4 * 1024
_SECONDS_TO_FLUSH_AT_CLOSE = 5
_READ_BUFFER = memoryview(bytearray(64 * 1024))


class Connection(asyncio.BufferedProtocol):
    # With thousands of clients each is cold in the cache when its turn comes, so it is kept compact.
    __slots__ = (
        "_broker",
        "_client_id",
        "_closes_at_flush",
        "_deadline",
        "_early",
        "_has_pinged",
        "_has_spoken",
        "_inbox",
        "_is_admitted",
        "_is_blocked",
        "_is_held_back",
        "_is_open",
        "_is_paused",
        "_listener",
        "_patience",
        "_peer",
        "_protocol",
        "_task",
        "_tls",
        "_transport",
        "_unread_bytes",
        "_unsent",
        "_was_heard",
        "held",
        "is_closing",
        "is_writable",
        "max_packet_size",
        "put_off_size",
        "rights",
        "session",
        "version",
        "was_dropped",
        "will",
        "will_delay",
        "window",
    )

    rights: Rights

    def __init__(self, listener: "Listener") -> None:
        self._listener, self._broker, self._inbox = listener, listener.broker, listener.broker.inbox
        self._protocol = ServerProtocol(self._broker.config.max_packet_size, waits_for_login=True)
        self._tls: Encryption | None = None
        self.session: Session | None = None
        self.will: Message | None = None
        self.version = self.will_delay = self.window = 0
        self.max_packet_size = NEVER
        # Replies that wait for a commit.
        self.held: list[bytes] = []
        # Replies that wait for the client to read. The transport would keep an object for each.
        self._unsent = bytearray()
        self.is_writable = self.is_closing = self.was_dropped = self._is_blocked = False
        self._is_open = self._is_paused = self._is_held_back = self._is_admitted = self._closes_at_flush = False
        self._client_id = self._peer = ""
        self._unread_bytes = self.put_off_size = 0
        # It is dropped at this time, unless it is heard from first. Hearing buys `_patience` seconds more.
        self._deadline: float | None = time.monotonic() + self._broker.config.connect_timeout / 1e6
        self._patience = 0.0
        self._was_heard = self._has_pinged = False
        self._early: list[Entry] = []
        self._task: asyncio.Task[None] | None = None
        self._has_spoken = asyncio.Event()

    def __str__(self) -> str:
        return f"client {self._client_id[:100]!r} at {self._peer}" if self._client_id else f"the client at {self._peer}"

    @property
    def buffered(self) -> int:
        """The bytes that are held for it, apart from its session's."""
        return self._protocol.size + self.put_off_size + len(self._unsent) + self._transport.get_write_buffer_size()

    @property
    def bytes_per_write(self) -> int:
        return _BYTES_PER_SMALL_WRITE if self._listener.is_congested else _BYTES_PER_WRITE

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_BYTES_PER_SMALL_WRITE)
        self._peer = (transport.get_extra_info("peername") or ("an unknown address",))[0]
        if self._listener.admits(self, self._peer):
            self._tls = Encryption(self._listener.tls) if self._listener.tls else None
            self._task = asyncio.create_task(self._greet())
        else:
            self.refuse(Reason.SERVER_BUSY, "mqtt.max_connections is reached")

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER[:_FAIR_SHARE_BYTES] if self._inbox.is_full else _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        if self.is_closing:
            return
        data, tls = bytes(_READ_BUFFER[:nbytes]), self._tls
        if tls:
            data = tls.decrypt(data)
            self._transmit(b"")
        self._unread_bytes += nbytes
        entries = self._read(data)
        self._listener.note_buffered(nbytes)
        if not entries:
            return
        self._was_heard, self._has_pinged, size, self._unread_bytes = True, False, self._unread_bytes, 0
        if not self._is_admitted:
            self._early += entries
            self._has_spoken.set()
            self.pause()
        elif entries := [each for each in entries if type(each) is Publish or not self._answer_at_once(each)]:
            self._inbox.put(self, entries, size)

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.forget(self)
        self._protocol.close()
        self._unsent.clear()
        self.is_closing, self.is_writable = True, False
        if self._is_admitted:
            self._inbox.put(self, [Left()])
        elif self._task:
            self._task.cancel()
        # A cancelled task refers back to it, so these would wait for the garbage collector.
        self._tls, self._task, self._early = None, None, []

    def pause_writing(self) -> None:
        self._is_blocked, self.is_writable = True, False

    def resume_writing(self) -> None:
        self._is_blocked, self.is_writable = False, self._is_open and not self.is_closing
        self._write_unsent()
        if self.session:
            self._broker.send(self.session)

    def renew_rights(self) -> None:
        """Its CONNECT may still be waiting for a batch."""
        if self._is_admitted:
            self.rights = self._broker.access.renewed(self.rights)

    def pause(self) -> None:
        if not self._is_paused and not self._transport.is_closing():
            self._is_paused = True
            self._transport.pause_reading()

    def hold_back(self, is_held_back: bool) -> None:
        self._is_held_back = is_held_back
        if is_held_back:
            self.pause()
        else:
            self.resume()

    def resume(self) -> None:
        if self._is_paused and not self._is_held_back and not self._transport.is_closing():
            self._is_paused, self._was_heard = False, True
            self._transport.resume_reading()

    def write(self, data: bytes) -> None:
        if self._transport.is_closing():
            self.is_writable = False
        elif not self._is_blocked:
            self._transmit(data)
            if self._is_blocked:
                self._listener.note_buffered(len(data))
        elif len(self._unsent) < UNREAD_REPLIES_BYTES:
            self._unsent += data
            self._listener.note_buffered(len(data))
        elif not self.is_closing:
            self.is_closing = True
            self._broker.counts["slow_subscribers"] += 1
            self.drop(Reason.QUOTA_EXCEEDED, "it does not read its replies")

    def flush(self) -> None:
        """A commit is over: send the replies that waited for it."""
        if self.held:
            if not self._is_open:
                self._is_open, self.is_writable = True, not self.is_closing
            self.write(b"".join(self.held))
            self.held.clear()
        if self._closes_at_flush:
            self._close()

    def close_after_flush(self, reason: Reason | None) -> None:
        self._closes_at_flush = self.is_closing = True
        self.is_writable = False
        if reason:
            self.held.append(replies.disconnect(self.version, reason))

    def refuse(self, reason: Reason, why: str) -> None:
        self._broker.counts["connections_refused"] += 1
        log.warning("%s is refused: %s", self, why)
        if self._protocol.version:
            self.write(replies.connack(self._protocol.version, reason))
        self._close()

    def give_way(self) -> None:
        """It has not logged in, and another wants its place."""
        if not self._transport.is_closing():
            self.refuse(Reason.SERVER_BUSY, "mqtt.max_connections is reached, and it has not logged in")
        self._abort()

    def shed(self) -> None:
        if not self._transport.is_closing():
            counter = "slow_subscribers" if self._is_blocked else "packets_too_large"
            self._broker.counts[counter if self._is_admitted else "connections_refused"] += 1
            self.drop(Reason.QUOTA_EXCEEDED, "buffers are over mqtt.max_total_queue_size, and it has the largest")
        self._abort()

    def drop(self, reason: Reason, why: str = "") -> None:
        if why:
            log.warning("%s is disconnected: %s", self, why)
        if self._is_open:
            self.write(replies.disconnect(self.version, reason))
        self.is_closing, self.is_writable, self.was_dropped = True, False, True
        if self._is_blocked:
            self._transport.abort()
        else:
            self._close()

    def check(self, now: float) -> None:
        """Called often, to end a connection that has gone quiet."""
        is_excused = self._is_paused and not self._is_held_back
        if self._is_admitted and (self._was_heard or is_excused) and not self._transport.is_closing():
            self._was_heard, self._deadline = False, now + self._patience if self._patience else None
        elif self._deadline is None or now <= self._deadline:
            return
        elif self._transport.is_closing():
            self._transport.abort()
        elif self._is_held_back:
            # Its pings have gone unanswered, so it has most likely left.
            self.drop(Reason.SERVER_BUSY, "the disk has had no room for longer than its keep-alive")
        elif self._is_admitted:
            self._broker.counts["keep_alive_timeouts"] += 1
            self.drop(Reason.KEEP_ALIVE_TIMEOUT, "it went silent")
        else:
            self.refuse(Reason.SERVER_BUSY, "it did not log in within mqtt.connect_timeout")

    def _read(self, data: bytes) -> list[Entry]:
        protocol = self._protocol
        entries = cast("list[Entry]", protocol.receive(data))
        if error := protocol.error:
            self.is_closing = True
            entries.append(Left(error.reason))
            counter = "packets_too_large" if error.reason == Reason.PACKET_TOO_LARGE else "protocol_errors"
            self._broker.counts[counter] += 1
            if protocol.is_connected:
                log.warning("%s broke the protocol: %s", self, error)
        # What follows a CONNECT is still to be read.
        elif self._tls and self._tls.ending and not (protocol.waits_for_login and protocol.is_connected):
            self.is_closing = True
            entries.append(Left())
        return entries

    def _abort(self) -> None:
        self._listener.forget(self)
        self._protocol.close()
        self._transport.abort()
        if self._task:
            self._task.cancel()

    def _transmit(self, data: bytes | bytearray) -> None:
        if tls := self._tls:
            tls.encrypt(data)
            data = tls.output()
        self._transport.write(data)

    def _write_unsent(self) -> None:
        unsent, self._unsent = self._unsent, bytearray()
        if unsent and not self._transport.is_closing():
            self._transmit(unsent)

    def _close(self) -> None:
        self.is_closing, self._deadline = True, time.monotonic() + _SECONDS_TO_FLUSH_AT_CLOSE
        self._write_unsent()
        if self._tls and not self._transport.is_closing():
            self._tls.close()
            self._transmit(b"")
        self._transport.close()

    def _answer_at_once(self, entry: Entry) -> bool:
        if self._is_open and self.session:
            if type(entry) is Pubacks:
                self._broker.acknowledged(self.session, entry.packet_ids)
                return True
            # One for each read. A flood of them waits in the inbox, which pushes back.
            if type(entry) is Ping and not self._has_pinged:
                self._has_pinged = True
                self.write(replies.PINGRESP)
                return True
        return False

    async def _greet(self) -> None:
        await self._has_spoken.wait()
        connect, tls = self._early[0], self._tls
        try:
            if not isinstance(connect, Connect):
                raise self._protocol.error or ProtocolError(Reason.NOT_AUTHORIZED, str(tls and tls.ending))
            self._client_id = connect.client_id
            self.rights = await self._broker.access.admit(connect, tls.common_name if tls else None, self._peer)
        except ProtocolError as error:
            self.refuse(error.reason, str(error))
            return
        self.version, self.will, self.will_delay = connect.version, connect.will, connect.will_delay
        self.window = min(connect.receive_maximum, self._broker.config.max_inflight)
        self.max_packet_size, self._patience = connect.max_packet_size, 1.5 * connect.keep_alive
        self._is_admitted, self._task = True, None
        self._listener.strangers.discard(self)
        self._protocol.waits_for_login = False
        self.resume()
        self._inbox.put(self, self._early + self._read(b""))
        self._early = []
