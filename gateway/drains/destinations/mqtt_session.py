"""One connection to an upstream broker: paho's client on a `Channel`. It is never reconnected."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from paho.mqtt.client import DisconnectFlags
from paho.mqtt.enums import MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from gateway.drains.destination import Outage, Setup
from gateway.drains.destinations.access import read_password, read_tls, rereading
from gateway.drains.destinations.channel import LARGEST_PIECE, Channel, HungUp, paced
from gateway.drains.destinations.messages import SURELY_SMALL, Row
from gateway.sources.mqtt.client import SUCCESS, LeanClient

# Nothing is sent between parcels, so it is long. Some cloud brokers allow no more than 19 minutes.
KEEP_ALIVE_SECONDS = 600
MOST_IN_FLIGHT = 1_024
_IN_FLIGHT_IF_NOT_TOLD = 100
_TRUSTED_IDLE_SECONDS = 10
_LARGEST_PACKET, _LARGEST_ANSWER = 2**28 - 1, 2**17
_UNSUPPORTED_VERSION = 0x84
_FILLER = "filler/" + "x" * (SURELY_SMALL - 100)


class Message(NamedTuple):
    topic: bytes
    payload: bytes
    rows: list[Row]

    @property
    def size(self) -> int:
        """Of its packet in MQTT 5."""
        rest = 2 + len(self.topic) + 3 + len(self.payload)
        return 1 + -(-rest.bit_length() // 7) + rest


class WrongVersion(Outage):
    pass


class Dismissed(Outage):
    """The broker said why it closed the connection."""

    def __init__(self, reason: ReasonCode) -> None:
        super().__init__(f"the broker closed the connection: {reason}")
        self.code: int = reason.value


class _NoSocket:
    def setblocking(self, _: bool) -> None:
        pass

    def close(self) -> None:
        pass


class _Client(LeanClient):
    def __init__(self, client_id: str, speaks_v5: bool) -> None:
        super().__init__(client_id, speaks_v5, _LARGEST_ANSWER)
        # The cursor is the only session. A packet id that the broker remembered would belong to another message.
        # In MQTT 5, a client's first connection is clean by default.
        self._clean_session = True
        self.pongs = 0

    def _create_socket(self) -> Any:
        return _NoSocket()

    def _handle_pingresp(self) -> MQTTErrorCode:
        self.pongs += 1
        return SUCCESS


class Session:
    def __init__(self, setup: Setup, client_id: str, speaks_v5: bool) -> None:
        self._setup, self._client = setup, _Client(client_id, speaks_v5)
        self._answer: tuple[ReasonCode, Properties | None] | None = None
        self._farewell: ReasonCode | None = None
        self._unsubscribed = 0
        self._is_at_rest = False
        client = self._client
        client.on_connect = lambda _client, _data, _flags, reason, told: setattr(self, "_answer", (reason, told))
        client.on_disconnect = lambda _client, _data, flags, reason, _told: self._ended(flags, reason)
        client.on_unsubscribe = lambda *_: setattr(self, "_unsubscribed", self._unsubscribed + 1)
        # The largest packet that the broker has taken on this connection.
        self.proven = SURELY_SMALL

    def open(self, host: str, port: int, uses_tls: bool) -> None:
        setup, client = self._setup, self._client
        with rereading():
            tls = read_tls(setup) if uses_tls else None
            if setup.config.username is not None:
                client.username_pw_set(setup.config.username, read_password(setup) or None)
        self._channel = Channel(setup, host, port)
        try:
            if tls:
                self._channel.secure(tls, host)
            client.connect(host, port, KEEP_ALIVE_SECONDS)
            self._wait_for(lambda: self._answer is not None)
            self._accept_terms()
        except BaseException:
            self._channel.close()
            raise

    @property
    def keep_alive_seconds(self) -> int:
        return self._client.keepalive or KEEP_ALIVE_SECONDS

    def is_alive(self) -> bool:
        self._channel.listen()
        idle, pongs = time.monotonic() - self._sent_at, self._client.pongs
        if self._channel.ended or idle > self.keep_alive_seconds or not self._is_at_rest:
            return False
        if idle > _TRUSTED_IDLE_SECONDS or self._channel.unread:
            self._client.ping()
            try:
                self._wait_for(lambda: self._client.pongs > pongs)
            except Outage:
                return False
        return True

    def publish(self, messages: Iterable[Message]) -> Iterator[tuple[Message, int]]:
        """Gives each with the reason code of its PUBACK, as those come."""
        client, in_flight = self._client, dict[int, Message]()

        def answers(most_left: int) -> Iterator[tuple[Message, int]]:
            while len(in_flight) > most_left:
                self._wait_for(lambda: bool(client.confirmed))
                confirmed, client.confirmed = client.confirmed, []
                yield from ((in_flight.pop(each), code) for each, code in confirmed if each in in_flight)

        self._is_at_rest, queued = False, 0
        for message in messages:
            yield from answers(self._window - 1)
            in_flight[client.send_once(message.topic, message.payload, 1, False, None)] = message
            if (queued := queued + len(message.payload)) >= LARGEST_PIECE:
                self._flush()
                queued = 0
        yield from answers(0)
        self._is_at_rest = True

    def carry_filler(self, size: int) -> None:
        """Send so many bytes in small packets that change nothing, and wait until the broker has answered them all."""
        count = size // len(_FILLER) + 1
        expected = self._unsubscribed + count
        for _ in range(count):
            self._client.unsubscribe(_FILLER)
        self._wait_for(lambda: self._unsubscribed >= expected)

    def close(self) -> None:
        if self._is_at_rest and not self._channel.ended:
            with suppress(Outage):
                self._channel.send(bytes([PacketTypes.DISCONNECT << 4, 0]))
        self._channel.close()

    def _accept_terms(self) -> None:
        assert self._answer
        reason, told = self._answer
        if reason.is_failure:
            raise (WrongVersion if reason.value == _UNSUPPORTED_VERSION else Outage)(f"the broker refused us: {reason}")
        if getattr(told, "MaximumQoS", 1) < 1:
            raise Outage("the broker takes only QoS 0, so it could confirm no row")
        unstated = MOST_IN_FLIGHT if self._client.speaks_v5 else _IN_FLIGHT_IF_NOT_TOLD
        self._window = max(1, min(MOST_IN_FLIGHT, getattr(told, "ReceiveMaximum", unstated)))
        self.largest_packet: int = getattr(told, "MaximumPacketSize", _LARGEST_PACKET)
        self._is_at_rest = True

    def _ended(self, flags: DisconnectFlags, reason: ReasonCode) -> None:
        if flags.is_disconnect_packet_from_server:
            self._farewell = reason

    def _flush(self) -> None:
        self._client.loop_write()
        unsent, self._client.unsent = self._client.unsent, bytearray()
        try:
            for piece in paced(self._setup, unsent):
                self._channel.send(piece)
                self._sent_at = time.monotonic()
        except HungUp:
            self._is_at_rest = False
            self._read()
            raise

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        was_at_rest, self._is_at_rest = self._is_at_rest, False
        self._flush()
        while not condition():
            self._channel.receive()
            if not self._channel.unread:
                raise HungUp(self._channel.ended or "")
            is_sound = self._read()
            if not is_sound and not condition():
                raise HungUp(f"the answer is not MQTT {'5' if self._client.speaks_v5 else '3.1.1'}")
        self._is_at_rest = was_at_rest

    def _read(self) -> bool:
        data = bytes(self._channel.unread)
        self._channel.unread.clear()
        try:
            is_sound = self._client.feed(data) == SUCCESS
        except Exception:  # noqa: BLE001 - paho raises all sorts for a packet that it cannot read
            is_sound = False
        self._client.received.clear()
        if self._farewell is not None:
            raise Dismissed(self._farewell)
        if not is_sound:
            self._channel.ended = "the broker sent something that cannot be read"
        return is_sound
