"""A `kind = "mqtt"` source: events from the site's own broker, and decisions back to it."""

import asyncio
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant
from gateway.core.meta import read_meta, write_meta
from gateway.core.router import Router
from gateway.core.site import Site
from gateway.mqtt.responses import Responses, ReturnAddress, return_address
from gateway.sources.mqtt.client import LeanClient, Received
from gateway.sources.mqtt.handshake import Handshake, VersionChoice
from gateway.sources.mqtt.link import Link, Login
from gateway.sources.mqtt.sender import Sender
from gateway.topics import is_topic, overlap, without_overlaps

log = logging.getLogger(__name__)

WAITING_MESSAGES = 4_096
WAITING_BYTES = 4 * 2**20
# So much of a message is read beyond limits.event_size. The rest is thrown away.
EXCESS_BYTES = 8 * 2**20
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 5.0
_SECONDS_TO_SUBSCRIBE = 15
_COUNTS = (
    "received",
    "retained_ignored",
    "empty_ignored",
    "topics_ignored",
    "responses_refused",
    "sessions_lost",
    "messages_dropped",
    "messages_refused",
    "messages_expired",
)


class MqttSource:
    """A `Port`."""

    def __init__(
        self, name: str, site: Site, db: sqlite3.Connection, age: Callable[[], int], wake: Callable[[], None]
    ) -> None:
        self.name, self._wake = name, wake
        self._config = config = site.settings.brokers[name]
        self._login = Login(name, config)
        self._client_id = config.client_id or f"gateway-{read_meta(db, 'gateway_id')}-{name}"
        self._route(site)
        # The broker's session may hold any filter that we ever asked for and did not take back.
        self._filters_key = f"filters of {name}"
        known = msgspec.json.decode(read_meta(db, self._filters_key) or "[]", type=set[str])
        self._stale_filters = sorted(known - {*self._filters})
        self._save_filters(db, self._filters + self._stale_filters)
        self._is_forgetting_filters = self._has_new_filters = False
        self._responses = Responses(name)
        self._counts: Counter[str] = Counter()
        self._sender = Sender(name, db, config.max_queue_size, age, self._counts)
        self._version = VersionChoice(config.version)
        self._link: Link | None = None
        self._handshake: Handshake | None = None
        self._is_ready = self._has_had_session = False
        self._problem: str | None = None
        # A broker that is away shows in `status`. Its devices are watched by `silent` alarms.
        self.health: dict[str, str | None] = {}
        self.alarm_keys: set[str] = set()
        self._waiting: list[Received] = []
        self._waiting_bytes = 0
        self._deciding: tuple[Link | None, list[Received]] = (None, [])

    async def run(self) -> None:
        delay = 0.0
        while True:
            began = time.monotonic()
            client = LeanClient(self._client_id, self._version.speaks_v5, self._largest_packet)
            self._link = link = Link(self._login, client, self._after_read)
            self._handshake = handshake = Handshake(link, self._filters, self._stale_filters)
            try:
                await link.open()
                await self._watch(link)
            finally:
                link.part()
                self._is_ready = False
                self._sender.detach(link.was_hung_up)
                self._drop_unacknowledged()
            if self._version.falls_back_after(handshake):
                continue
            if link.lost.result() != self._problem:
                log.warning("source %s: %s; trying again", self.name, link.lost.result())
            self._problem = link.lost.result()
            # A link that dies young is no success: two gateways with one client id would never slow down.
            was_steady = handshake.is_subscribed and time.monotonic() - began > _LONGEST_RETRY_SECONDS
            delay = _FIRST_RETRY_SECONDS if was_steady or not delay else min(2 * delay, _LONGEST_RETRY_SECONDS)
            await asyncio.sleep(delay)
            while self._is_full:  # noqa: ASYNC110 - only while nothing can be committed
                await asyncio.sleep(delay)

    def reconfigure(self, site: Site) -> None:
        """Call it between batches. The connection stays up."""
        before = self._filters
        self._route(site)
        if self._filters != before:
            self._stale_filters = sorted({*before, *self._stale_filters} - {*self._filters})
            self._has_new_filters = True
            if self._handshake:
                self._handshake.change_filters(self._filters, self._stale_filters)

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        if self._link and self._link.lost.done():
            self._drop_unacknowledged()
        if not now.has_room:
            return
        self._deciding, self._waiting, self._waiting_bytes = (self._link, self._waiting), [], 0
        for message in self._deciding[1]:
            origins = self._router.origins(message.topic)
            if not origins or (self._twins and any(twin.origins(message.topic) is None for twin in self._twins)):
                self._counts["topics_ignored"] += 1
            # A live message comes without the flag, even if it was published with it.
            elif message.is_retained:
                self._counts["retained_ignored"] += 1
            # This is how a retained message is deleted, and the broker passes it on like any other.
            elif not message.payload:
                self._counts["empty_ignored"] += 1
            else:
                if message.properties and (address := return_address(message.properties)):
                    self._expect_response(address, range(len(events), len(events) + len(origins)))
                for origin in origins:
                    events.append((origin, message.payload))
        if self._link:
            self._link.pause(False)

    def write(self, engine: Engine, effects: Effects) -> None:
        self._responses.write(engine, effects)
        self._sender.write(engine.db, effects.messages(self.name))
        if self._stale_filters and self._handshake and self._handshake.has_unsubscribed:
            self._is_forgetting_filters = True
        if self._is_forgetting_filters:
            self._save_filters(engine.db, self._filters)
        elif self._has_new_filters:
            self._save_filters(engine.db, self._filters + self._stale_filters)

    def release(self, effects: Effects) -> None:
        self._sender.committed()
        self._responses.committed()
        self._has_new_filters = False
        if self._is_forgetting_filters:
            self._stale_filters, self._is_forgetting_filters = [], False
        (link, messages), self._deciding = self._deciding, (None, [])
        if link and not link.lost.done():
            for message in messages:
                link.client.ack(message.packet_id, message.qos)
        self._send()

    def status(self) -> dict[str, Any]:
        return {
            "url": self._config.url,
            "connected": self._is_ready,
            "version": ("5" if self._version.speaks_v5 else "3.1.1") if self._is_ready else None,
            "problem": None if self._is_ready else self._problem or "connecting",
            "queued": self._sender.outbox.waiting,
        } | {name: self._counts[name] for name in _COUNTS}

    @property
    def _is_full(self) -> bool:
        return len(self._waiting) >= WAITING_MESSAGES or self._waiting_bytes >= WAITING_BYTES

    async def _watch(self, link: Link) -> None:
        received, progressed_at = self._counts["received"], time.monotonic()
        while not (await asyncio.wait([link.lost], timeout=min(1, link.keep_alive_seconds / 4)))[0]:
            self._sender.send_postponed()
            self._send()
            link.keep_alive()
            # The answer to our subscription may be queued behind a long backlog.
            if link.is_paused or received != self._counts["received"]:
                received, progressed_at = self._counts["received"], time.monotonic()
            elif not self._is_ready and time.monotonic() - progressed_at > _SECONDS_TO_SUBSCRIBE:
                link.close("the broker does not answer")

    def _after_read(self) -> None:
        link, handshake = self._link, self._handshake
        assert link and handshake
        if handshake.is_subscribed and not self._is_ready and not link.lost.done():
            self._become_ready(link, handshake)
        self._sender.confirm(link.client.confirmed)
        link.client.confirmed.clear()
        if received := link.client.received:
            self._counts["received"] += len(received)
            self._waiting += received
            self._waiting_bytes += _size_of(received)
            received.clear()
            self._wake()
            # Mosquitto 2.0.11 overshoots Receive Maximum, and nothing restrains QoS 0.
            link.pause(self._is_full)
        self._send()

    def _route(self, site: Site) -> None:
        name, config, sources = self.name, self._config, site.settings.brokers
        self._largest_packet = site.settings.limits.event_size + EXCESS_BYTES
        self._router = Router(site, name)
        # What we publish through another source on the same broker is our own too.
        self._twins = [
            Router(site, each) for each in sources if each != name and sources[each].address == config.address
        ]
        self._filters = without_overlaps([stream.read.filter for stream in self._router.streams if stream.read])

    def _expect_response(self, address: ReturnAddress, places: range) -> None:
        """The event stands even if it cannot be answered: the broker has told its sender that it was taken."""
        topic, routers = address.topic.decode(errors="replace"), [self._router, *self._twins]
        is_plain = is_topic(topic) and topic.encode() == address.topic and not topic.startswith("$")
        is_allowed = is_plain and any(overlap(topic, allowed) for allowed in self._config.response_topics)
        if is_allowed and all(router.origins(address.topic) == () for router in routers):
            self._responses.expect(address, places)
        else:
            self._counts["responses_refused"] += 1
            log.warning("source %s: a request is not answered, since %r is no topic for that", self.name, topic[:200])

    def _become_ready(self, link: Link, handshake: Handshake) -> None:
        log.info("source %s is connected to %s", self.name, self._config.url)
        for topic_filter in handshake.granted_only_qos_0:
            log.warning('source %s: "%s" is granted only QoS 0, so its readings can be lost', self.name, topic_filter)
        if self._has_had_session and self._filters and not handshake.found_session:
            self._counts["sessions_lost"] += 1
            log.warning("source %s: the broker had forgotten us, so it kept no readings meanwhile", self.name)
        self._is_ready, self._has_had_session, self._problem = True, True, None
        self._sender.attach(link.client, handshake.told)

    def _send(self) -> None:
        if self._link and not self._link.lost.done():
            self._sender.send()
            self._link.flush()
            if self._sender.outbox.needs_refill:
                self._wake()

    def _drop_unacknowledged(self) -> None:
        """The broker sends these again, to the next link. It does not send QoS 0 again."""
        self._waiting = [message for message in self._waiting if not message.qos]
        self._waiting_bytes = _size_of(self._waiting)

    def _save_filters(self, db: sqlite3.Connection, filters: list[str]) -> None:
        write_meta(db, self._filters_key, msgspec.json.encode(filters).decode())


def _size_of(messages: list[Received]) -> int:
    return sum(len(message.topic) + len(message.payload) + len(message.properties) for message in messages)
