"""What the broker keeps for one client, and the sending of its messages."""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from gateway.core.log import Message
from gateway.mqtt import replies
from gateway.mqtt.access import Rights
from gateway.mqtt.packets import NEVER, PACKET_IDS, Kind, Reason, Step, Subscription
from gateway.store.outbox import DurableOutbox, Outbox, ReadAhead, size_of

if TYPE_CHECKING:
    from gateway.mqtt.connection import Connection

_MESSAGES_PER_WRITE = 512
# About the memory of a number in a set, and of a level in the tree of filters.
PACKET_ID_SIZE, _LEVEL_SIZE = 100, 400


class SessionState(msgspec.Struct):
    """The part that a persistent session stores."""

    user: str
    client_id: str
    # Seconds for which it outlives its connection, and the gateway's age when that last ended.
    expiry: int
    left_at: int | None = None
    subscriptions: dict[str, Subscription] = {}
    # QoS 2: the client's packet ids that await PUBREL, and our positions that await PUBCOMP.
    received: set[int] = set()
    released: set[int] = set()
    # Messages before this position may have gone out on an earlier connection.
    sent_before: int = 0
    # The will of a client that has left, and the age at which it is due.
    will: Message | None = None
    will_due: int = 0


def session_name(user: str, client_id: str) -> str:
    """Each user has its own client ids, so that none can take over another's session."""
    return msgspec.json.encode([user, client_id]).decode()


def filter_size(topic_filter: str) -> int:
    return 2 * len(topic_filter.encode()) + _LEVEL_SIZE * (topic_filter.count("/") + 1)


class Session:
    """A message's packet id follows from its position in the outbox, so it is the same after a restart."""

    def __init__(
        self, state: SessionState, rights: Rights, disk_limit: int, read_ahead: ReadAhead, counts: Counter[str]
    ) -> None:
        self.state, self.rights, self._counts = state, rights, counts
        self.name = session_name(state.user, state.client_id)
        self.connection: Connection | None = None
        # `volatile` carries what need not survive: QoS 0, and everything if the session is not persistent.
        self.volatile = Outbox()
        self.durable = DurableOutbox(self.name, disk_limit, read_ahead) if state.expiry else None
        self.outbox = self.durable or self.volatile
        self.has_ended = False
        # Retained messages come all at once, so the queue may pass its limit by this much.
        self.largest_replay = 0
        self.filters_size = sum(map(filter_size, state.subscriptions))

    @property
    def size(self) -> int:
        """About the memory of what the client has asked us to remember."""
        will = self.connection.will if self.connection else self.state.will
        return self.filters_size + PACKET_ID_SIZE * len(self.state.received) + (size_of([will]) if will else 0)

    def load(self, db: sqlite3.Connection) -> None:
        assert self.durable
        self.durable.load(db)
        self.state.released = {position for position in self.state.released if position >= self.durable.done}
        if self.state.left_at is None:  # it was connected, and what it was sent is not on record
            self.state.sent_before = self.durable.tail

    def attach(self, connection: "Connection") -> None:
        self.connection, self.state.left_at = connection, None
        if self.durable:
            self.durable.is_read = True

    def detach(self, age: int) -> None:
        self.connection, self.state.left_at = None, age
        self.state.sent_before = max(self.state.sent_before, self.outbox.sent)
        self.volatile = Outbox()
        if self.durable:
            self.durable.close_reader()

    def acknowledged(self, packet_ids: Sequence[int]) -> None:
        outbox, count, released = self.outbox, len(packet_ids), self.state.released
        expected = outbox.done % PACKET_IDS + 1
        is_next = outbox.done + count <= outbox.sent and packet_ids == tuple(range(expected, expected + count))
        if is_next and not released:
            outbox.finish(outbox.done, count)
            return
        for packet_id in packet_ids:
            if (position := self._position(packet_id)) < outbox.sent:
                released.discard(position)
                outbox.finish(position)

    def step(self, step: Step, version: int) -> bytes:
        """Take one step of a QoS 2 exchange. Gives the answer, which must wait for the commit."""
        state, outbox, position = self.state, self.outbox, self._position(step.packet_id)
        if step.kind == Kind.PUBREL:
            answer, is_known = Kind.PUBCOMP, step.packet_id in state.received
            state.received.discard(step.packet_id)
        elif step.kind == Kind.PUBCOMP or step.failed:
            self.acknowledged([step.packet_id])
            return b""
        elif outbox.sent <= position < state.sent_before:
            return b""  # it is about to be sent again, and after a PUBREL the client would take it for a new one
        else:
            answer, is_known = Kind.PUBREL, position < outbox.sent and position not in outbox.finished
            if is_known:
                state.released.add(position)
        reason = Reason.SUCCESS if is_known else Reason.PACKET_IDENTIFIER_NOT_FOUND
        return replies.acknowledgement(version, answer, step.packet_id, reason)

    def send(self, age: int) -> None:
        """Send what the client's window and its socket have room for."""
        self._send_from(self.outbox, age)
        if self.durable:
            self._send_from(self.volatile, age)

    def _position(self, packet_id: int) -> int:
        """Of the first unfinished message that has this id, or that will have it."""
        return self.outbox.done + (packet_id - 1 - self.outbox.done) % PACKET_IDS

    def _send_from(self, outbox: Outbox, age: int) -> None:
        connection = self.connection
        while connection and connection.is_writable:
            window = min(connection.window, outbox.sent - outbox.done + _MESSAGES_PER_WRITE)
            first, messages = outbox.take(window, connection.bytes_per_write)
            if not messages:
                break
            packet_id = first % PACKET_IDS + 1
            is_routine = first >= self.state.sent_before and connection.max_packet_size == NEVER
            data = None
            if is_routine and packet_id + len(messages) <= PACKET_IDS:
                data = replies.plain_publishes(connection.version, messages, packet_id)
            if data is None:
                data = b"".join([self._packet(connection, outbox, *each, age) for each in enumerate(messages, first)])
            connection.write(data)

    def _packet(self, connection: "Connection", outbox: Outbox, position: int, message: Message, age: int) -> bytes:
        packet_id, again = position % PACKET_IDS + 1, bool(message.qos) and position < self.state.sent_before
        if position < outbox.done or position in outbox.finished:
            outbox.finish(position)
            return b""
        if message.qos == 2 and position in self.state.released:
            return replies.acknowledgement(connection.version, Kind.PUBREL, packet_id)
        packet = replies.publish(connection.version, message, packet_id, age, again)
        # A QoS 2 exchange that may have begun must be finished, or the client would keep its packet id.
        expired = message.expires is not None and message.expires <= age and not (again and message.qos == 2)
        if expired or len(packet) > connection.max_packet_size:
            self._counts["messages_expired" if expired else "messages_too_large"] += 1
            packet = b""
        if not packet or not message.qos:
            outbox.finish(position)
        return packet
