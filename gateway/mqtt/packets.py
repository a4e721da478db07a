"""The packets that a client sends, once read, and MQTT's numbers."""

from enum import IntEnum

from msgspec import Struct

from gateway.core.log import Message

V311, V5 = 4, 5
PACKET_IDS = 65_535
NEVER = 0xFFFF_FFFF


class Kind(IntEnum):
    CONNECT = 1
    CONNACK = 2
    PUBLISH = 3
    PUBACK = 4
    PUBREC = 5
    PUBREL = 6
    PUBCOMP = 7
    SUBSCRIBE = 8
    SUBACK = 9
    UNSUBSCRIBE = 10
    UNSUBACK = 11
    PINGREQ = 12
    PINGRESP = 13
    DISCONNECT = 14


class Reason(IntEnum):
    SUCCESS = 0x00
    DISCONNECT_WITH_WILL = 0x04
    NO_SUBSCRIPTION_EXISTED = 0x11
    UNSPECIFIED_ERROR = 0x80
    MALFORMED_PACKET = 0x81
    PROTOCOL_ERROR = 0x82
    UNSUPPORTED_PROTOCOL_VERSION = 0x84
    CLIENT_IDENTIFIER_NOT_VALID = 0x85
    BAD_USER_NAME_OR_PASSWORD = 0x86
    NOT_AUTHORIZED = 0x87
    SERVER_BUSY = 0x89
    SERVER_SHUTTING_DOWN = 0x8B
    BAD_AUTHENTICATION_METHOD = 0x8C
    KEEP_ALIVE_TIMEOUT = 0x8D
    SESSION_TAKEN_OVER = 0x8E
    TOPIC_FILTER_INVALID = 0x8F
    TOPIC_NAME_INVALID = 0x90
    PACKET_IDENTIFIER_NOT_FOUND = 0x92
    TOPIC_ALIAS_INVALID = 0x94
    PACKET_TOO_LARGE = 0x95
    QUOTA_EXCEEDED = 0x97
    SHARED_SUBSCRIPTIONS_NOT_SUPPORTED = 0x9E


class ProtocolError(Exception):
    """The client broke a rule, and its connection must end."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Publish(Struct, gc=False):
    """A message's `expires` is still the interval, in microseconds, that the client gave."""

    message: Message
    # The two bytes as they came; empty at QoS 0.
    packet_id: bytes = b""


class Connect(Struct):
    version: int
    client_id: str
    clean_start: bool
    keep_alive: int
    session_expiry: int
    username: str | None = None
    password: bytes | None = None
    will: Message | None = None
    will_delay: int = 0
    receive_maximum: int = PACKET_IDS
    max_packet_size: int = NEVER


class Subscription(Struct, array_like=True):
    """The order of its fields is part of the database's format."""

    qos: int
    no_local: bool = False
    retain_as_published: bool = False
    retain_handling: int = 0
    identifier: int = 0


class Subscribe(Struct):
    packet_id: int
    filters: list[tuple[str, Subscription]]
    # The answers to those that have been seen to.
    codes: list[int] = []


class Unsubscribe(Struct):
    packet_id: int
    filters: list[str]


class Pubacks(Struct):
    """A run of PUBACKs, which mostly come many at a time."""

    packet_ids: tuple[int, ...]


class Step(Struct):
    """A PUBREC, PUBREL or PUBCOMP: one step of a QoS 2 exchange."""

    kind: Kind
    packet_id: int
    failed: bool = False


class Ping(Struct):
    pass


class Disconnect(Struct):
    keeps_will: bool = False
    session_expiry: int | None = None


Packet = Publish | Connect | Subscribe | Unsubscribe | Pubacks | Step | Ping | Disconnect
