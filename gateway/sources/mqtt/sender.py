"""Committed messages on their way to a source's broker, within the limits that it states."""

import logging
import sqlite3
from collections import Counter
from collections.abc import Callable

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from gateway.core.log import Message
from gateway.mqtt.responses import correlation_data
from gateway.sources.mqtt.client import LeanClient
from gateway.store.outbox import DurableOutbox
from gateway.times import SECOND

log = logging.getLogger(__name__)

MOST_IN_FLIGHT = 1_024
# MQTT 3.1.1 cannot refuse a message but by hanging up. One that causes this many in a row is given up.
MOST_HANG_UPS = 5
_LARGEST_PACKET, _PACKET_OVERHEAD = 2**28, 16
_FIRST_FAILURE, _QUOTA_EXCEEDED = 0x80, 0x97


class Sender:
    def __init__(
        self, name: str, db: sqlite3.Connection, size_limit: int, age: Callable[[], int], counts: Counter[str]
    ) -> None:
        self._name, self._age, self._counts = name, age, counts
        self.outbox = DurableOutbox(f"source {name}", size_limit)
        self.outbox.load(db)
        self._client: LeanClient | None = None
        # The position in the outbox for each packet id in flight.
        self._positions: dict[int, int] = {}
        self._postponed: list[int] = []
        self._dropped = 0
        # The oldest position that was in flight when the broker last hung up, and how often it was.
        self._suspect, self._hang_ups = -1, 0

    def write(self, db: sqlite3.Connection, messages: list[Message]) -> None:
        self._dropped = self.outbox.write(db, messages)

    def committed(self) -> None:
        self.outbox.committed()
        if self._dropped:
            self._counts["messages_dropped"] += self._dropped
            log.warning("source %s has max_queue_size waiting; new messages for it are dropped", self._name)

    def attach(self, client: LeanClient, told: Properties | None) -> None:
        self._client, self.outbox.is_read = client, True
        self._window = min(MOST_IN_FLIGHT, getattr(told, "ReceiveMaximum", MOST_IN_FLIGHT))
        self._largest_packet = getattr(told, "MaximumPacketSize", _LARGEST_PACKET)
        self._qos = min(1, getattr(told, "MaximumQoS", 1))
        self._may_retain = bool(getattr(told, "RetainAvailable", True))

    def detach(self, was_hung_up: bool) -> None:
        oldest = self.outbox.done
        if was_hung_up and oldest in self._positions.values():
            self._suspect, self._hang_ups = oldest, self._hang_ups + 1 if oldest == self._suspect else 1
            if self._hang_ups >= MOST_HANG_UPS:
                self._give_up(oldest, f"the broker hung up each of the {MOST_HANG_UPS} times that it was sent")
        self._client, self._positions, self._postponed = None, {}, []
        self.outbox.close_reader()

    def confirm(self, answers: list[tuple[int, int]]) -> None:
        for packet_id, reason in answers:
            if (position := self._positions.pop(packet_id, None)) is None:
                continue
            if reason < _FIRST_FAILURE:
                self.outbox.finish(position)
            elif reason == _QUOTA_EXCEEDED:
                self._postponed.append(position)
            else:
                self._give_up(position, _reason_in_words(reason))

    def send(self) -> None:
        client, outbox = self._client, self.outbox
        # At QoS 0 there is no window, and only the socket can hold us back.
        if client is None or (client.unsent and not self._qos):
            return
        # A suspect goes alone, so that it is not blamed for another.
        while not self._postponed and (taken := outbox.take(1 if outbox.done == self._suspect else self._window))[1]:
            for position, message in enumerate(taken[1], taken[0]):
                if position >= outbox.done:
                    self._publish(client, position, message)

    def send_postponed(self) -> None:
        postponed, self._postponed = self._postponed, []
        for position in postponed:
            assert self._client
            self._publish(self._client, position, self.outbox.message(position))

    def _publish(self, client: LeanClient, position: int, message: Message) -> None:
        if position in self.outbox.finished:
            self.outbox.finish(position)
            return
        properties = None
        if message.expires is not None:
            if (seconds := -((self._age() - message.expires) // SECOND)) <= 0:
                self._counts["messages_expired"] += 1
                self.outbox.finish(position)
                return
            if client.speaks_v5:
                properties = Properties(PacketTypes.PUBLISH)
                properties.MessageExpiryInterval = min(seconds, 2**32 - 1)
        if message.properties and client.speaks_v5:
            properties = properties or Properties(PacketTypes.PUBLISH)
            properties.CorrelationData = correlation_data(message)
        if (
            len(message.topic) + len(message.payload) + len(message.properties) + _PACKET_OVERHEAD
            > self._largest_packet
        ):
            self._give_up(position, "it is over the broker's packet size")
            return
        retain, qos = message.retain and self._may_retain, min(message.qos, self._qos)
        packet_id = client.send_once(message.topic, message.payload, qos, retain, properties)
        if qos:
            self._positions[packet_id] = position
        else:
            self.outbox.finish(position)

    def _give_up(self, position: int, why: str) -> None:
        topic = self.outbox.message(position).topic.decode()[:200]
        log.warning("source %s would not take a message for %r: %s", self._name, topic, why)
        self._counts["messages_refused"] += 1
        self.outbox.finish(position)


def _reason_in_words(code: int) -> str:
    try:
        return str(ReasonCode(PacketTypes.PUBACK, identifier=code))
    except (KeyError, ValueError):
        return f"reason code {code:#x}"
