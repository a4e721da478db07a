"""An MQTT client that does only what it is told. It shares no code with the broker, so it checks the wire format."""

import itertools
import socket
from dataclasses import dataclass, field

V311, V5 = 4, 5
CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP, SUBACK, UNSUBACK, PINGRESP, DISCONNECT = (
    2, 3, 4, 5, 6, 7, 9, 11, 13, 14
)  # fmt: skip
PING = b"\xc0\x00"
NO_LOCAL, RETAIN_AS_PUBLISHED, RETAINED_IF_NEW, NO_RETAINED = 0x04, 0x08, 0x10, 0x20

# Each property's number, and its width or form.
_PROPERTIES = {
    "payload_format": (0x01, 1),
    "message_expiry": (0x02, 4),
    "content_type": (0x03, "sized"),
    "response_topic": (0x08, "sized"),
    "correlation_data": (0x09, "sized"),
    "subscription_id": (0x0B, "varint"),
    "session_expiry": (0x11, 4),
    "assigned_client_id": (0x12, "sized"),
    "authentication_method": (0x15, "sized"),
    "authentication_data": (0x16, "sized"),
    "will_delay": (0x18, 4),
    "receive_maximum": (0x21, 2),
    "topic_alias_maximum": (0x22, 2),
    "topic_alias": (0x23, 2),
    "user_property": (0x26, "pair"),
    "maximum_packet_size": (0x27, 4),
    "shared_subscription_available": (0x2A, 1),
}
_NAMES = {number: (name, form) for name, (number, form) in _PROPERTIES.items()}


def _bytes(text):
    return text.encode() if isinstance(text, str) else text


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def sized(text):
    return len(_bytes(text)).to_bytes(2) + _bytes(text)


def frame(first, body=b""):
    return bytes([first]) + _varint(len(body)) + body


def _properties(version, values):
    """A list stands for a property that is given several times."""
    block = b""
    for name, given in values.items():
        number, form = _PROPERTIES[name]
        encode = {"sized": sized, "varint": _varint, "pair": lambda pair: b"".join(map(sized, pair))}.get(form)
        for value in given if isinstance(given, list) else [given]:
            block += bytes([number]) + (encode(value) if encode else value.to_bytes(form))
    return _varint(len(block)) + block if version == V5 else b""


def will(topic, payload="gone", qos=1, retain=False, **properties):
    return topic, payload, qos, retain, properties


def connect(version, client_id="", clean=True, keep_alive=0, user=None, password=None, will=None, **properties):
    flags, rest = clean << 1, sized(client_id)
    if will:
        topic, payload, qos, retain, will_properties = will
        flags |= 4 | qos << 3 | retain << 5
        rest += _properties(version, will_properties) + sized(topic) + sized(payload)
    for flag, credential in ((0x80, user), (0x40, password)):
        if credential is not None:
            flags, rest = flags | flag, rest + sized(credential)
    head = sized("MQTT") + bytes([version, flags]) + keep_alive.to_bytes(2)
    return frame(0x10, head + _properties(version, properties) + rest)


def publish(version, topic, payload="", qos=1, packet_id=1, retain=False, dup=False, **properties):
    head = sized(topic) + (packet_id.to_bytes(2) if qos else b"") + _properties(version, properties)
    return frame(0x30 | dup << 3 | qos << 1 | retain, head + _bytes(payload))


def subscribe(version, filters, options=1, **properties):
    listed = b"".join(sized(each) + bytes([options]) for each in filters)
    return frame(0x82, b"\0\1" + _properties(version, properties) + listed)


def unsubscribe(version, filters):
    return frame(0xA2, b"\0\1" + _properties(version, {}) + b"".join(map(sized, filters)))


def ack(kind, packet_id, reason=None):
    return frame(kind << 4 | 2 * (kind == PUBREL), packet_id.to_bytes(2) + bytes([] if reason is None else [reason]))


def disconnect(version, reason=0, **properties):
    return frame(0xE0, bytes([reason]) + _properties(version, properties) if version == V5 else b"")


@dataclass
class Packet:
    kind: int
    packet_id: int = 0
    reason: int = 0
    codes: list = field(default_factory=list)
    session_present: bool = False
    topic: str = ""
    payload: bytes = b""
    qos: int = 0
    retain: bool = False
    dup: bool = False
    # Each name has a list of values.
    properties: dict = field(default_factory=dict)


class _Cursor:
    def __init__(self, data):
        self.data = data

    def take(self, count):
        assert count <= len(self.data), "a packet ends too soon"
        taken, self.data = self.data[:count], self.data[count:]
        return taken

    def number(self, width):
        return int.from_bytes(self.take(width))

    def varint(self):
        byte = self.number(1)
        return byte if byte < 128 else byte - 128 + 128 * self.varint()

    def sized(self):
        return self.take(self.number(2))

    def pair(self):
        return self.sized(), self.sized()

    def properties(self):
        block, values = _Cursor(self.take(self.varint())), {}
        while block.data:
            name, form = _NAMES[block.number(1)]
            values.setdefault(name, []).append(block.number(form) if isinstance(form, int) else getattr(block, form)())
        return values


def _decode(version, first, data):
    body, packet = _Cursor(data), Packet(first >> 4)
    if packet.kind == PUBLISH:
        packet.dup, packet.qos, packet.retain = bool(first & 8), first >> 1 & 3, bool(first & 1)
        packet.topic, packet.packet_id = body.sized().decode(), body.number(2) if packet.qos else 0
        packet.properties = body.properties() if version == V5 else {}
        packet.payload = body.data
        return packet
    assert first & 15 == 2 * (packet.kind == PUBREL)
    if packet.kind == CONNACK:
        packet.session_present, packet.reason = bool(body.number(1)), body.number(1)
    elif packet.kind not in (PINGRESP, DISCONNECT):
        packet.packet_id = body.number(2)
    if version == V5 and body.data and packet.kind not in (CONNACK, SUBACK, UNSUBACK):
        packet.reason = body.number(1)
    if version == V5 and body.data:
        packet.properties = body.properties()
    packet.codes = list(body.data)
    assert not packet.codes or packet.kind in (SUBACK, UNSUBACK)
    return packet


class RawClient:
    """Messages that arrive while it waits for a reply are kept for `message`."""

    def __init__(self, port, version=V5, tls=None, socket_buffer=None, segment_size=None):
        self.version, self.socket = version, socket.socket()
        self.socket.settimeout(30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF) if socket_buffer else ():
            self.socket.setsockopt(socket.SOL_SOCKET, option, socket_buffer)
        if segment_size:  # the other end sizes its socket's buffer by it
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, segment_size)
        self.socket.connect(("127.0.0.1", port))
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self._file = self.socket.makefile("rb")
        self._ids = itertools.cycle(range(1, 65_536))
        self._messages = []

    def close(self):
        self._file.close()
        self.socket.close()

    def send(self, *packets):
        self.socket.sendall(b"".join(packets))

    def read(self):
        """None once the connection has ended."""
        try:
            head = self._file.read(2)
            while len(head) > 1 and head[-1] > 127 and (more := self._file.read(1)):
                head += more
            if len(head) < 2 or head[-1] > 127:
                return None
            body = self._file.read(size := _Cursor(head[1:]).varint())
        except ConnectionError:
            return None
        return _decode(self.version, head[0], body) if len(body) == size else None

    def expect(self, kind):
        while (packet := self.read()) and packet.kind == PUBLISH != kind:
            self._messages.append(packet)
        assert packet and packet.kind == kind, f"wanted a packet of type {kind}, and got {packet}"
        return packet

    def connect(self, client_id="", **options):
        self.send(connect(self.version, client_id, **options))
        self.connack = self.expect(CONNACK)
        return self

    def subscribe(self, *filters, options=1, **properties):
        self.send(subscribe(self.version, filters, options, **properties))
        return self.expect(SUBACK).codes

    def unsubscribe(self, *filters):
        self.send(unsubscribe(self.version, filters))
        return self.expect(UNSUBACK).codes

    def publish(self, topic, payload="", qos=1, **options):
        """Goes through the whole exchange, and gives the reason code."""
        packet_id = next(self._ids)
        self.send(publish(self.version, topic, payload, qos, packet_id, **options))
        if not qos:
            return self.settle()
        answer = self.expect(PUBACK if qos == 1 else PUBREC)
        assert answer.packet_id == packet_id
        if qos == 2 and not answer.reason:
            self.send(ack(PUBREL, packet_id))
            return self.expect(PUBCOMP).reason
        return answer.reason

    def publish_all(self, topic, payloads, **options):
        """At QoS 1, many at a time. All must be accepted, in order."""
        payloads = iter(payloads)
        while numbered := [(next(self._ids), payload) for payload in itertools.islice(payloads, 2_000)]:
            self.send(*(publish(self.version, topic, payload, 1, n, **options) for n, payload in numbered))
            answers = [self.expect(PUBACK) for _ in numbered]
            assert [(each.packet_id, each.reason) for each in answers] == [(n, 0) for n, _ in numbered]

    def message(self, acknowledge=True):
        message = self._messages.pop(0) if self._messages else self.expect(PUBLISH)
        if acknowledge and message.qos == 1:
            self.send(ack(PUBACK, message.packet_id))
        elif acknowledge and message.qos == 2:
            self.send(ack(PUBREC, message.packet_id))
            assert self.expect(PUBREL).packet_id == message.packet_id
            self.send(ack(PUBCOMP, message.packet_id))
        return message

    def settle(self):
        """Wait for a commit that follows all that was sent."""
        self.unsubscribe("nothing")

    def pending(self, acknowledge=True):
        """The messages that are on their way now, so that an absence needs no waiting."""
        self.settle()
        self.settle()  # a commit's replies come before its messages
        return [self.message(acknowledge) for _ in range(len(self._messages))]

    def payloads(self):
        return [message.payload for message in self.pending()]

    def ending(self):
        """Read until the broker hangs up. Gives the reason in its DISCONNECT, if it sent one."""
        reasons = [packet.reason for packet in iter(self.read, None) if packet.kind == DISCONNECT]
        return reasons[0] if reasons else None

    def leave(self, reason=0, **properties):
        """The broker hangs up only once the departure is committed."""
        self.send(disconnect(self.version, reason, **properties))
        return self.ending()
