"""MQTT's primitive types and properties, read and written."""

from collections.abc import Collection
from enum import IntEnum
from typing import Any

from gateway.mqtt.packets import ProtocolError, Reason
from gateway.topics import is_safe_text


class Property(IntEnum):
    PAYLOAD_FORMAT = 0x01
    MESSAGE_EXPIRY = 0x02
    CONTENT_TYPE = 0x03
    RESPONSE_TOPIC = 0x08
    CORRELATION_DATA = 0x09
    SUBSCRIPTION_IDENTIFIER = 0x0B
    SESSION_EXPIRY = 0x11
    ASSIGNED_CLIENT_ID = 0x12
    AUTHENTICATION_METHOD = 0x15
    AUTHENTICATION_DATA = 0x16
    REQUEST_PROBLEM_INFORMATION = 0x17
    WILL_DELAY = 0x18
    REQUEST_RESPONSE_INFORMATION = 0x19
    REASON_STRING = 0x1F
    RECEIVE_MAXIMUM = 0x21
    TOPIC_ALIAS_MAXIMUM = 0x22
    TOPIC_ALIAS = 0x23
    USER_PROPERTY = 0x26
    MAXIMUM_PACKET_SIZE = 0x27
    SHARED_SUBSCRIPTION_AVAILABLE = 0x2A


# These travel on with a message, byte for byte.
FORWARDED = {
    Property.PAYLOAD_FORMAT,
    Property.CONTENT_TYPE,
    Property.RESPONSE_TOPIC,
    Property.CORRELATION_DATA,
    Property.USER_PROPERTY,
}
# A packet is read in one go, while all other clients wait.
MOST_PROPERTIES = 256
_FLAGS = {Property.PAYLOAD_FORMAT, Property.REQUEST_PROBLEM_INFORMATION, Property.REQUEST_RESPONSE_INFORMATION}
_NOT_ZERO = {Property.SUBSCRIPTION_IDENTIFIER, Property.RECEIVE_MAXIMUM, Property.MAXIMUM_PACKET_SIZE}
_BINARY = {Property.CORRELATION_DATA, Property.AUTHENTICATION_DATA}
_WIDTHS = {
    **dict.fromkeys([*_FLAGS, Property.SHARED_SUBSCRIPTION_AVAILABLE], 1),
    **dict.fromkeys([Property.RECEIVE_MAXIMUM, Property.TOPIC_ALIAS_MAXIMUM, Property.TOPIC_ALIAS], 2),
    **dict.fromkeys(
        [Property.MESSAGE_EXPIRY, Property.SESSION_EXPIRY, Property.WILL_DELAY, Property.MAXIMUM_PACKET_SIZE], 4
    ),
}


def malformed(detail: str) -> ProtocolError:
    return ProtocolError(Reason.MALFORMED_PACKET, detail)


def decode_text(raw: bytes) -> str:
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        raise malformed("a string is not UTF-8") from None
    if "\x00" in text:
        raise malformed("a string holds a null character")
    return text


class Reader:
    """Reads one packet's body."""

    def __init__(self, body: bytes) -> None:
        self._body, self._at = body, 0

    @property
    def has_more(self) -> bool:
        return self._at < len(self._body)

    def take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._body):
            raise malformed("the packet ends too soon")
        return self._body[self._at - count : self._at]

    def rest(self) -> bytes:
        return self.take(len(self._body) - self._at)

    def end(self) -> None:
        if self.has_more:
            raise malformed("the packet is longer than its contents")

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def packet_id(self) -> int:
        if not (packet_id := self.integer(2)):
            raise ProtocolError(Reason.PROTOCOL_ERROR, "a packet identifier is 0")
        return packet_id

    def varint(self) -> int:
        value = 0
        for shift in (0, 7, 14, 21):
            byte = self.integer(1)
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise malformed("a length has more than four bytes")

    def binary(self) -> bytes:
        return self.take(self.integer(2))

    def text(self) -> str:
        return decode_text(self.binary())

    def properties(self, allowed: Collection[Property]) -> tuple[dict[int, Any], bytes]:
        """Their values, and the bytes of those that are forwarded."""
        block = Reader(self.take(self.varint()))
        values: dict[int, Any] = {}
        forwarded, passes_on = [], Property.PAYLOAD_FORMAT in allowed
        count = 0
        while block.has_more:
            if (count := count + 1) > MOST_PROPERTIES:
                raise ProtocolError(Reason.PACKET_TOO_LARGE, f"a packet has over {MOST_PROPERTIES} properties")
            start, name = block._at, block.varint()
            if name not in allowed and name != Property.USER_PROPERTY:
                raise malformed(f"property {name:#x} does not belong in this packet")
            if name in values and name != Property.USER_PROPERTY:
                raise ProtocolError(Reason.PROTOCOL_ERROR, f"property {name:#x} is given twice")
            value = values[name] = block._value(Property(name))
            if (name in _FLAGS and value > 1) or (name in _NOT_ZERO and not value):
                raise ProtocolError(Reason.PROTOCOL_ERROR, f"property {name:#x} cannot be {value}")
            if name in FORWARDED:
                # Passed on, such text would cost the subscriber its connection instead of the publisher.
                if passes_on and isinstance(value, str | tuple) and not is_safe_text("".join(value)):
                    raise malformed(f"property {name:#x} holds a control character")
                forwarded.append(block._body[start : block._at])
        return values, b"".join(forwarded)

    def skip_value(self, name: int) -> None:
        """Of a message's property, unchecked."""
        if name in _WIDTHS:
            self.take(_WIDTHS[Property(name)])
        elif name == Property.SUBSCRIPTION_IDENTIFIER:
            self.varint()
        else:
            for _ in range(2 if name == Property.USER_PROPERTY else 1):
                self.binary()

    def _value(self, name: Property) -> Any:
        if name in _WIDTHS:
            return self.integer(_WIDTHS[name])
        if name == Property.SUBSCRIPTION_IDENTIFIER:
            return self.varint()
        if name == Property.USER_PROPERTY:
            return self.text(), self.text()
        return self.binary() if name in _BINARY else self.text()


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def encode_property(name: Property, value: int | str) -> bytes:
    if isinstance(value, str):
        return bytes([name]) + len(value.encode()).to_bytes(2) + value.encode()
    return bytes([name]) + (value.to_bytes(_WIDTHS[name]) if name in _WIDTHS else varint(value))


def packet(first_byte: int, body: bytes) -> bytes:
    return bytes([first_byte]) + varint(len(body)) + body
