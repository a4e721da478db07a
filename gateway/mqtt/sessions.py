"""All sessions: their beginning and end, their storage, and the hand-over of their messages at a commit."""

import logging
import sqlite3
from collections import Counter

import msgspec

from gateway.config.network import Mqtt
from gateway.mqtt.access import Access, Rights
from gateway.mqtt.packets import Reason
from gateway.mqtt.session import PACKET_ID_SIZE, Session, SessionState, session_name
from gateway.mqtt.subscriptions import Deliveries, Subscriptions
from gateway.store.outbox import DurableOutbox, ReadAhead
from gateway.times import SECOND

log = logging.getLogger(__name__)

# Of memory for filters, wills and packet ids, and for backlogs, however low the limit on queues is.
_LEAST_TOTAL, _LEAST_SHARE = 16 * 2**20, 4_096
# Common clients keep up to 20 messages in flight.
SURE_PACKET_IDS = 32


class Sessions:
    def __init__(self, db: sqlite3.Connection, config: Mqtt, access: Access, counts: Counter[str], age: int) -> None:
        self._config, self._counts = config, counts
        self.subscriptions = Subscriptions()
        self.by_name: dict[str, Session] = {}
        self.persistent = 0
        # Those whose state, and those whose outbox, the next transaction must see to.
        self.changed: set[Session] = set()
        self.progressed: set[Session] = set()
        self._ended: list[str] = []
        self._writing: set[Session] = set()
        self._dropped: dict[Session, int] = {}
        # No less than the sum of their sizes. It is added up afresh only when it seems too large, once a tick.
        self._size = self._size_limit = max(config.max_total_queue_size, _LEAST_TOTAL)
        self._may_add_up = True
        share = max(self._size_limit // (2 * config.max_connections), _LEAST_SHARE)
        self._read_ahead = ReadAhead(self._size_limit, share)
        # Those that wait for room in it, the longest first.
        self._starved: dict[Session, None] = {}
        for (blob,) in db.execute("SELECT state FROM _mqtt_sessions").fetchall():
            state = msgspec.msgpack.decode(blob, type=SessionState)
            state.expiry = min(state.expiry, config.session_expiry // SECOND)
            session = self._add(state, access.rights(state.user))
            session.load(db)
            if state.left_at is None:
                state.left_at = age
                self.changed.add(session)
            for topic_filter, subscription in list(state.subscriptions.items()):
                self.subscriptions.add(session, topic_filter, subscription)

    def find(self, rights: Rights, client_id: str) -> Session | None:
        return self.by_name.get(session_name(rights.user, client_id))

    def begin(self, rights: Rights, client_id: str, expiry: int) -> Session:
        return self._add(SessionState(rights.user, client_id, expiry), rights)

    def make_room(self, session: Session | None, growth: int) -> bool:
        """For a filter, a will or a packet id. Over the total, only sessions below an equal share may grow."""
        config, limit = self._config, self._size_limit
        if self._size + growth > limit and self._may_add_up:
            self._size, self._may_add_up = sum(each.size for each in self.by_name.values()), False
        share = max(limit // (config.max_connections + config.max_sessions), _LEAST_SHARE)
        if fits := self._size + growth <= limit or (session.size if session else 0) + growth <= share:
            self._size += growth
        return fits

    def make_room_for_id(self, session: Session) -> bool:
        """Filters, whoever has them, must not stop a client from publishing at QoS 2."""
        if len(session.state.received) >= SURE_PACKET_IDS:
            return self.make_room(session, PACKET_ID_SIZE)
        self._size += PACKET_ID_SIZE
        return True

    def end(self, session: Session) -> None:
        for topic_filter in list(session.state.subscriptions):
            self.subscriptions.remove(session, topic_filter)
        session.has_ended = True
        del self.by_name[session.name]
        self._starved.pop(session, None)
        if session.durable:
            self.persistent -= 1
            self._ended.append(session.name)

    def expired(self, age: int) -> list[Session]:
        states = ((session, session.state) for session in self.by_name.values())
        return [s for s, state in states if state.left_at is not None and age - state.left_at >= state.expiry * SECOND]

    def write(self, db: sqlite3.Connection, deliveries: Deliveries) -> None:
        for name in self._ended:
            db.execute("DELETE FROM _mqtt_sessions WHERE name = ?", (name,))
            DurableOutbox.delete(db, name)
        self._writing |= {*deliveries, *self.changed, *self.progressed}
        self.progressed.clear()
        self._dropped = {}
        fed = [] if self._read_ahead.is_full else list(self._starved)
        self._writing.update(fed)
        for session in dict.fromkeys([*fed, *self._writing]) if fed else self._writing:
            if not session.durable or session.has_ended:
                continue
            if has_changed := session in self.changed:
                state = msgspec.msgpack.encode(session.state)
                db.execute("INSERT OR REPLACE INTO _mqtt_sessions VALUES (?, ?)", (session.name, state))
            lasting = [message for message in deliveries.get(session, ()) if message.qos]
            if dropped := session.durable.write(db, lasting, with_progress=has_changed):
                self._dropped[session] = dropped
            if session.durable.is_starved:
                self._starved[session] = None
            else:
                self._starved.pop(session, None)

    def committed(self, deliveries: Deliveries) -> set[Session]:
        """Put the messages in their outboxes. Gives the sessions that may now have something to send."""
        touched = {session for session in self._writing if not session.has_ended}
        self._writing, self.changed, self._ended = set(), set(), []
        for session, dropped in self._dropped.items():
            self._counts["messages_dropped"] += dropped
            log.warning(
                "the queue of client %r is full; new messages for it are dropped", session.state.client_id[:100]
            )
        for session in touched:
            messages = deliveries.get(session, [])
            if session.durable:
                session.durable.committed()
                messages = [message for message in messages if not message.qos]
            if messages and session.connection:
                if session.volatile.size > self._config.max_queue_size + session.largest_replay:
                    self._cut_off(session, "mqtt.max_queue_size")
                else:
                    session.volatile.append(messages)
        return touched

    def enforce_total_sizes(self) -> None:
        self._may_add_up = True
        self._share_memory()
        self._share_disk()
        self._share_read_ahead()

    def _share_read_ahead(self) -> None:
        """Or clients that do not read would keep others from their large messages."""
        # With very many connections, the shares alone can fill it.
        for spared in (self._read_ahead.share, 0):
            for session in self.by_name.values() if self._starved and self._read_ahead.is_full else ():
                if session.durable and session.durable.held_size > spared:
                    session.durable.let_go()
                    self.progressed.add(session)

    def _share_disk(self) -> None:
        """A full disk would stop every commit. Over the total, only queues below an equal share may grow."""
        config, queues = self._config, [session.durable for session in self.by_name.values() if session.durable]
        limit = config.max_session_queue_size
        if sum(queue.size for queue in queues) > config.max_total_session_queue_size:
            limit = min(limit, config.max_total_session_queue_size // len(queues))
        for queue in queues:
            queue.size_limit = limit

    def _share_memory(self) -> None:
        excess = sum(session.volatile.size for session in self.by_name.values()) - self._config.max_total_queue_size
        for session in sorted(self.by_name.values(), key=lambda each: -each.volatile.size) if excess > 0 else ():
            if excess > 0:
                excess -= session.volatile.size
                self._cut_off(session, "its share of mqtt.max_total_queue_size")

    def _cut_off(self, session: Session, limit: str) -> None:
        """A subscriber that cannot keep up is told so. A silent gap would be worse."""
        if session.connection and not session.connection.is_closing:
            self._counts["slow_subscribers"] += 1
            session.connection.drop(Reason.QUOTA_EXCEEDED, f"it reads too slowly, and has {limit} waiting")

    def _add(self, state: SessionState, rights: Rights) -> Session:
        session = Session(state, rights, self._config.max_session_queue_size, self._read_ahead, self._counts)
        self.by_name[session.name] = session
        self.persistent += session.durable is not None
        return session
