"""paho's client without its socket calls, and without the objects that it makes for every message.

This overrides private methods, which is why pyproject.toml holds paho to one minor version.
"""

from typing import Literal

import msgspec
from paho.mqtt.client import Client, MQTTMessage, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.properties import Properties, VariableByteIntegers

SUCCESS = MQTTErrorCode.MQTT_ERR_SUCCESS


class Received(msgspec.Struct, gc=False):
    packet_id: int
    qos: int
    is_retained: bool
    topic: bytes
    payload: bytes
    # As they came on the wire.
    properties: bytes = b""


class LeanClient(Client):
    """Give it bytes with `feed`. It appends to `received`, `confirmed` and `unsent`, which the caller empties."""

    def __init__(self, client_id: str, speaks_v5: bool, largest_packet: int) -> None:
        super().__init__(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if speaks_v5 else False,
            protocol=MQTTv5 if speaks_v5 else MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self.speaks_v5, self._largest_packet = speaks_v5, largest_packet
        self.received: list[Received] = []
        # The packet id and reason code of each PUBACK.
        self.confirmed: list[tuple[int, int]] = []
        self.unsent = bytearray()
        self._unread, self._read_at = b"", 0
        self.on_socket_register_write = lambda *_: None
        self.on_message = lambda _client, _userdata, message: self._keep(message)

    def feed(self, data: bytes) -> MQTTErrorCode:
        self._unread, self._read_at, code = data, 0, SUCCESS
        while code == SUCCESS and self._read_at < len(data):
            code = self.loop_read()
        self._unread = b""
        # A packet may have 256 MiB. Its start is enough to reject and acknowledge it.
        del self._in_packet["packet"][self._largest_packet :]
        return code

    def send_once(self, topic: bytes, payload: bytes, qos: int, retain: bool, properties: Properties | None) -> int:
        """Gives the packet id. paho keeps no copy: sending again is the outbox's job."""
        if not qos:
            return self.publish(topic.decode(), payload, qos, retain, properties).mid
        packet_id = self._mid_generate()
        self._send_publish(packet_id, topic, payload, qos, retain, properties=properties)
        return packet_id

    def ping(self) -> None:
        self._send_pingreq()

    def _sock_recv(self, bufsize: int) -> bytes:
        chunk = self._unread[self._read_at : self._read_at + bufsize]
        if not chunk:
            raise BlockingIOError
        self._read_at += len(chunk)
        return chunk

    def _sock_send(self, buf: bytes | bytearray) -> int:
        self.unsent += buf
        return len(buf)

    def _handle_publish(self) -> MQTTErrorCode:
        """Properties are kept unread. paho refuses some legal ones, and the broker would resend those for ever."""
        command, packet = self._in_packet["command"], self._in_packet["packet"]
        qos = command >> 1 & 3
        if qos > 1:
            return super()._handle_publish()
        at = topic_end = 2 + (packet[0] << 8 | packet[1])
        packet_id, properties = 0, b""
        if qos:
            packet_id, at = packet[at] << 8 | packet[at + 1], at + 2
        if self.speaks_v5 and packet[at]:
            size, width = VariableByteIntegers.decode(packet[at : at + 4])
            properties, at = bytes(packet[at + width : at + width + size]), at + width + size
        elif self.speaks_v5:
            at += 1
        self.received.append(
            Received(packet_id, qos, bool(command & 1), bytes(packet[2:topic_end]), bytes(packet[at:]), properties)
        )
        return SUCCESS

    def _handle_pubackcomp(self, cmd: Literal["PUBACK", "PUBCOMP"]) -> MQTTErrorCode:
        packet = self._in_packet["packet"]
        self.confirmed.append((packet[0] << 8 | packet[1], packet[2] if len(packet) > 2 else 0))
        return SUCCESS

    def _keep(self, message: MQTTMessage) -> None:
        """QoS 2, which only a session that another program began under our client id can hold."""
        self.received.append(Received(message.mid, message.qos, message.retain, message._topic, bytes(message.payload)))
