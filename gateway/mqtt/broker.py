"""The broker proper. Clients' packets take effect in order, with a batch, and are answered after its commit."""

import asyncio
import logging
import secrets
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant
from gateway.core.router import Router
from gateway.core.site import Site
from gateway.mqtt import replies
from gateway.mqtt.access import Access
from gateway.mqtt.connection import Connection
from gateway.mqtt.holdback import HoldBack
from gateway.mqtt.inbox import INBOX_BYTES, SMALL_INBOX_BYTES, Entry, Inbox, Left
from gateway.mqtt.packets import (
    V5,
    Connect,
    Disconnect,
    Kind,
    Ping,
    Publish,
    Reason,
    Step,
    Subscribe,
    Subscription,
    Unsubscribe,
)
from gateway.mqtt.protocol import TOPIC_ALIASES
from gateway.mqtt.relay import Relay
from gateway.mqtt.session import Session
from gateway.mqtt.sessions import Sessions
from gateway.mqtt.subscriptions import Deliveries
from gateway.mqtt.turns import Turns
from gateway.mqtt.wire import Property
from gateway.store.outbox import size_of
from gateway.times import SECOND

log = logging.getLogger(__name__)

# What any filter takes, in retained topics tried.
_WORK_PER_FILTER = 40

COUNTERS = (
    "connections_refused",
    "keep_alive_timeouts",
    "protocol_errors",
    "packets_too_large",
    "publishers_paused",
    "publishes_refused",
    "publishes_turned_away",
    "subscriptions_refused",
    "retained_refused",
    "slow_subscribers",
    "messages_dropped",
    "messages_expired",
    "messages_too_large",
)


class Broker:
    """A `Port`."""

    def __init__(self, site: Site, db: sqlite3.Connection, age: Callable[[], int], wake: Callable[[], None]) -> None:
        self.config = config = site.settings.mqtt
        self.counts: Counter[str] = Counter()
        self.access = Access(config)
        self.inbox = Inbox(wake, self.counts)
        self._hold_back = HoldBack(wake, self.counts)
        self._turns = Turns(wake)
        self._sending_later: set[Session] | None = None
        self._age, self._wake, self._now = age, wake, age()
        self._sessions = Sessions(db, config, self.access, self.counts, self._now)
        self._subscriptions = self._sessions.subscriptions
        self._relay = Relay(site, db, self._subscriptions, self.counts)
        self.retained = self._relay.retained.messages
        self._size_inbox()
        # The batch in hand: whom it must answer, and what it sends.
        self._answering: dict[Connection, None] = {}
        self._deliveries: Deliveries = defaultdict(list)

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        self._now = now.age
        self._relay.begin(events, now.age)
        taken = self._hold_back.sift(self.inbox.take(), now.has_room)
        for connection, entries in self._turns.arrange(taken, now.has_room):
            self._answering[connection] = None
            self._apply(connection, entries)
        self.inbox.is_full |= not now.has_room
        if tick:
            self._tick()

    def write(self, engine: Engine, effects: Effects) -> None:
        changes = engine.db.total_changes
        self._relay.responses.write(engine, effects)
        self._deliveries = self._relay.write(engine.db, effects.messages(None))
        self._sessions.write(engine.db, self._deliveries)
        # Deadlines are stored as ages. If a crash set the age back, they would all move away.
        if engine.db.total_changes > changes and self._now - engine.saved_age >= SECOND:
            engine.save_age(self._now)

    def release(self, effects: Effects) -> None:
        self._relay.committed([each.session for each in self._turns.waiting if each.session])
        touched = self._sessions.committed(self._deliveries)
        # A client that is new must see its CONNACK or SUBACK first. Otherwise decisions are the more urgent.
        for session in touched:
            if session.connection in self._answering:
                session.connection.flush()
            self.send(session)
        for connection in self._answering:
            connection.flush()
        self._answering, self._deliveries = {}, defaultdict(list)

    def reconfigure(self, site: Site) -> None:
        """Call it between batches. Only topics and permissions change."""
        self.config = site.settings.mqtt
        self.access.reconfigure(self.config)
        self._relay.router = Router(site, None)
        self._size_inbox()
        for session in self._sessions.by_name.values():
            session.rights = self.access.renewed(session.rights)
        self._subscriptions.forget_targets()

    def acknowledged(self, session: Session, packet_ids: Sequence[int]) -> None:
        """PUBACKs do not wait for a batch: they only make room to send more."""
        session.acknowledged(packet_ids)
        self.send(session)

    def send(self, session: Session) -> None:
        if self._sending_later is not None:
            self._sending_later.add(session)
            return
        session.send(self._age())
        if (durable := session.durable) and (durable.has_unsaved_progress or durable.needs_refill):
            self._sessions.progressed.add(session)
            if durable.needs_refill:
                self._wake()

    def send_later(self) -> None:
        """For one turn of the event loop, which a closed socket needs to let go of its buffers."""
        if self._sending_later is None:
            self._sending_later = set()
            asyncio.get_running_loop().call_soon(self._send_now)

    def status(self) -> dict[str, Any]:
        sessions = self._sessions
        return {
            "persistent_sessions": sessions.persistent,
            "held_back": len(self._hold_back.waiting),
            "retained": len(self._relay.retained.messages),
            "queued": sum(session.outbox.waiting for session in sessions.by_name.values()),
        } | {name: self.counts[name] for name in COUNTERS}

    def _send_now(self) -> None:
        sessions, self._sending_later = self._sending_later, None
        for session in sessions or ():
            self.send(session)

    def _size_inbox(self) -> None:
        is_split = any(stream.is_split for stream in self._relay.router.streams)
        self.inbox.size_limit = SMALL_INBOX_BYTES if is_split else INBOX_BYTES

    def _apply(self, connection: Connection, entries: list[Entry]) -> None:
        events, routes, targets = self._relay.events, self._relay.router.cache, self._subscriptions.cache
        session, held = connection.session, connection.held
        for entry in (rest := iter(entries)):
            if type(entry) is Publish and session:
                message = entry.message
                origins, may_publish = routes.get(message.topic), session.rights.may_publish
                # Nearly every packet: a reading that no other client subscribes to.
                if (
                    origins
                    and message.qos == 1
                    and not message.retain
                    and not message.properties
                    and targets.get(message.topic) == ()
                    and (may_publish is None or may_publish(message.topic))
                ):
                    for origin in origins:
                        events.append((origin, message.payload))
                    held += (replies.PUBACK_HEAD, entry.packet_id)
                    continue
            if type(entry) is not Subscribe:
                self._handle(connection, entry)
            elif session and not self._subscribe_all(connection, session, entry):
                self._turns.put_off(connection, [entry, *rest])
            session = connection.session

    def _handle(self, connection: Connection, entry: Entry) -> None:
        session = connection.session
        if isinstance(entry, Connect):
            self._connect(connection, entry)
        elif session is None:
            return
        elif isinstance(entry, Publish):
            self._publish(connection, session, entry)
        elif isinstance(entry, Step):
            connection.held.append(session.step(entry, connection.version))
            self._sessions.changed.add(session)
        elif isinstance(entry, Unsubscribe):
            existed = [self._subscriptions.remove(session, topic_filter) for topic_filter in entry.filters]
            codes = [Reason.SUCCESS if each else Reason.NO_SUBSCRIPTION_EXISTED for each in existed]
            connection.held.append(replies.unsuback(connection.version, entry.packet_id, codes))
            self._sessions.changed.add(session)
        elif isinstance(entry, Ping):
            connection.held.append(replies.PINGRESP)
        elif isinstance(entry, Disconnect):
            self._disconnect(connection, session, entry)
        elif isinstance(entry, Left):
            self._leave(connection, entry.reason)

    def _connect(self, connection: Connection, connect: Connect) -> None:
        rights, config = connection.rights, self.config
        expiry = min(connect.session_expiry, config.session_expiry // SECOND)
        client_id = connect.client_id or f"auto-{secrets.token_hex(8)}"
        session = self._sessions.find(rights, client_id)
        if connect.will and (refusal := self._relay.refusal(rights, connect.will.topic)):
            connection.refuse(Reason.NOT_AUTHORIZED, f"its will is not allowed: {refusal}")
            return
        if expiry and not (session and session.durable) and self._sessions.persistent >= config.max_sessions:
            connection.refuse(Reason.QUOTA_EXCEEDED, "mqtt.max_sessions persistent sessions exist")
            return
        if connect.will and not self._sessions.make_room(None, size_of([connect.will])):
            connection.refuse(Reason.QUOTA_EXCEEDED, "sessions hold mqtt.max_total_queue_size, and its will is large")
            return
        if session and session.connection:
            self._leave(session.connection, Reason.SESSION_TAKEN_OVER)
        if session and connect.clean_start and not session.has_ended:
            self._end(session)
        is_resumed = session is not None and not session.has_ended
        if session is None or not is_resumed:
            session = self._sessions.begin(rights, client_id, expiry)
        session.state.expiry, session.state.will, session.rights = expiry, None, rights
        session.attach(connection)
        self._sessions.changed.add(session)
        connection.session = session
        properties: dict[Property, int | str] = {
            Property.MAXIMUM_PACKET_SIZE: config.max_packet_size,
            Property.TOPIC_ALIAS_MAXIMUM: TOPIC_ALIASES,
            Property.SHARED_SUBSCRIPTION_AVAILABLE: 0,
        }
        if expiry != connect.session_expiry:
            properties[Property.SESSION_EXPIRY] = expiry
        if not connect.client_id:
            properties[Property.ASSIGNED_CLIENT_ID] = client_id
        connection.held.append(replies.connack(connection.version, Reason.SUCCESS, is_resumed, properties))

    def _disconnect(self, connection: Connection, session: Session, disconnect: Disconnect) -> None:
        if disconnect.session_expiry and not session.state.expiry:
            self._leave(connection, Reason.PROTOCOL_ERROR)
            return
        if disconnect.session_expiry is not None:
            session.state.expiry = min(disconnect.session_expiry, self.config.session_expiry // SECOND)
        if not disconnect.keeps_will:
            connection.will = None
        self._leave(connection, None)

    def _leave(self, connection: Connection, reason: Reason | None) -> None:
        session, connection.session = connection.session, None
        assert session is not None
        connection.close_after_flush(reason)
        self._answering[connection] = None
        session.detach(self._now)
        self._sessions.changed.add(session)
        session.state.will, session.state.will_due = connection.will, self._now + connection.will_delay * SECOND
        if not session.state.expiry:
            self._end(session)
        elif not connection.will_delay:
            self._publish_will(session)

    def _end(self, session: Session) -> None:
        self._sessions.end(session)
        self._publish_will(session)

    def _publish_will(self, session: Session) -> None:
        if will := session.state.will:
            session.state.will = None
            self._sessions.changed.add(session)
            # One that waited through a restart was allowed by another configuration.
            if not self._relay.refusal(session.rights, will.topic):
                self._relay.accept(will, session, can_refuse=False)

    def _publish(self, connection: Connection, session: Session, publish: Publish) -> None:
        message, packet_id, reason = publish.message, int.from_bytes(publish.packet_id), Reason.SUCCESS
        relay, rights, address = self._relay, session.rights, self._relay.return_address(message)
        if refusal := relay.refusal(rights, message.topic) or relay.response_refusal(rights, address):
            reason = Reason.NOT_AUTHORIZED
            self.counts["publishes_refused"] += 1
            log.warning("%s may not publish: %s", connection, refusal)
        elif message.qos == 2 and packet_id in session.state.received:
            pass
        elif message.qos == 2 and not self._sessions.make_room_for_id(session):
            reason = Reason.QUOTA_EXCEEDED
            self.counts["publishes_refused"] += 1
            log.warning("%s may not publish: too many of its messages at QoS 2 await PUBREL", connection)
        elif not relay.accept(message, session, can_refuse=message.qos > 0, address=address):
            reason = Reason.QUOTA_EXCEEDED
        elif message.qos == 2:
            session.state.received.add(packet_id)
            self._sessions.changed.add(session)
        if reason and message.qos and connection.version != V5:
            self._leave(connection, reason)  # 3.1.1 cannot say no, and an acknowledgement would be a lie
        elif message.qos:
            kind = Kind.PUBACK if message.qos == 1 else Kind.PUBREC
            connection.held.append(replies.acknowledgement(connection.version, kind, packet_id, reason))

    def _subscribe_all(self, connection: Connection, session: Session, subscribe: Subscribe) -> bool:
        """False if some filters must wait for another batch."""
        for topic_filter, wanted in subscribe.filters[len(subscribe.codes) :]:
            if connection.was_dropped:
                return True
            work = _WORK_PER_FILTER + len(topic_filter) + self._relay.retained.work(topic_filter)
            if not self._turns.allows(connection, work):
                return False
            subscribe.codes.append(self._subscribe(connection, session, topic_filter, wanted))
        connection.held.append(replies.suback(connection.version, subscribe.packet_id, subscribe.codes))
        return True

    def _subscribe(self, connection: Connection, session: Session, topic_filter: str, wanted: Subscription) -> int:
        if refusal := self._relay.subscribe(session, topic_filter, wanted, self._sessions.make_room):
            self.counts["subscriptions_refused"] += 1
            log.warning("%s may not subscribe to %r: %s", connection, topic_filter[:200], refusal.name.lower())
            return refusal
        self._sessions.changed.add(session)
        return wanted.qos

    def _tick(self) -> None:
        for session in self._sessions.by_name.values():
            if session.state.will and session.state.will_due <= self._now:
                self._publish_will(session)
        for session in self._sessions.expired(self._now):
            if waiting := session.outbox.waiting:
                self.counts["messages_expired"] += waiting
                log.warning("the session of %r has expired, with %d messages", session.state.client_id[:100], waiting)
            self._end(session)
        self._sessions.enforce_total_sizes()
