"""Sockets to the rig's own gateway, and just enough MQTT 5 and HTTP to misuse them."""

import http.client
import socket
import ssl
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hil.failure import Failure, require
from hil.wire import Packet, packet, split_packets

# Only for liveness: no answer takes nearly as long.
PATIENCE_SECONDS = 30
CONNACK, PUBLISH, PUBACK, PUBREC, SUBACK, DISCONNECT = 2, 3, 4, 5, 9, 14
# Floods come from another address of the loopback interface, as they would from another machine.
_HOSTILE_SOURCE = "127.0.0.2"
_IP_BIND_ADDRESS_NO_PORT = 24


class Door(NamedTuple):
    """A port that the gateway has announced."""

    port: int
    certificate: Path | None

    def knock(self, is_hostile: bool = True, is_deaf: bool = False) -> socket.socket:
        """With no TLS handshake."""
        opened = socket.socket()
        opened.settimeout(PATIENCE_SECONDS)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if is_deaf:
            # Small segments keep the kernel from taking megabytes off the gateway's hands.
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2_048)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        if is_hostile:
            opened.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
            opened.bind((_HOSTILE_SOURCE, 0))
        opened.connect(("127.0.0.1", self.port))
        return opened

    def open(self, is_hostile: bool = True, is_deaf: bool = False) -> socket.socket:
        opened = self.knock(is_hostile, is_deaf)
        if self.certificate:
            return _trusting(self.certificate).wrap_socket(opened, server_hostname="localhost")
        return opened


@cache
def _trusting(certificate: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certificate)
    return context


def handshake_openings() -> list[bytes]:
    """Nothing, half a ClientHello, and a whole one."""
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, False, "localhost").do_handshake()
    return [b"", (hello := outgoing.read())[:100], hello]


def push(opened: socket.socket, data: bytes) -> None:
    """The gateway may hang up before it has all been sent."""
    with suppress(ConnectionError, ssl.SSLError):
        opened.sendall(data)


def receive(opened: socket.socket) -> bytes:
    try:
        return opened.recv(2**16)
    except (ConnectionError, ssl.SSLError):
        return b""


def read_to_end(opened: socket.socket) -> bytes:
    return b"".join(iter(lambda: receive(opened), b""))


def sized(text: str | bytes) -> bytes:
    data = text.encode() if isinstance(text, str) else text
    return len(data).to_bytes(2) + data


def _properties(block: bytes) -> bytes:
    return packet(0, block)[1:]


def connect(user: str, password: str, client_id: str = "", is_persistent: bool = False, will: bytes = b"") -> bytes:
    head = sized("MQTT") + bytes([5, 0xC6 if will else 0xC2, 0, 0])
    head += _properties(b"\x11" + (3_600).to_bytes(4) if is_persistent else b"") + sized(client_id)
    return packet(0x10, head + (b"\0" + sized("wills") + sized(will) if will else b"") + sized(user) + sized(password))


def publish(
    topic: str, payload: bytes, packet_id: int = 1, qos: int = 1, retain: bool = False, properties: bytes = b""
) -> bytes:
    head = sized(topic) + (packet_id.to_bytes(2) if qos else b"") + _properties(properties)
    return packet(0x30 | qos << 1 | retain, head + payload)


def subscribe(filters: list[str]) -> bytes:
    return packet(0x82, b"\0\1\0" + b"".join(sized(each) + b"\1" for each in filters))


class Mqtt:
    def __init__(self, opened: socket.socket) -> None:
        self.socket, self._unread = opened, b""
        self._packets: list[Packet] = []

    def read(self) -> Packet | None:
        """None once the gateway has hung up."""
        while not self._packets:
            if not (data := receive(self.socket)):
                return None
            packets, self._unread = split_packets(self._unread + data)
            self._packets = packets[::-1]
        return self._packets.pop()

    def expect(self, kind: int) -> bytes:
        if (found := self.read()) is None or found[0] >> 4 != kind:
            raise Failure(f"expected a packet of type {kind}, and got {str(found)[:100]}")
        return found[1]

    def log_in(self, request: bytes) -> int:
        """Gives the reason code, as the next two do."""
        push(self.socket, request)
        return self.expect(CONNACK)[1]

    def subscribe(self, filters: list[str]) -> list[int]:
        push(self.socket, subscribe(filters))
        return list(self.expect(SUBACK)[3:])

    def publish_all(self, packets: list[bytes], answer: int = PUBACK) -> list[int]:
        reasons = []
        for at in range(0, len(packets), 2_000):
            push(self.socket, b"".join(some := packets[at : at + 2_000]))
            reasons += [int.from_bytes(self.expect(answer)[2:3]) for _ in some]
        return reasons

    def ending(self) -> int | None:
        """The reason that the gateway gives for hanging up."""
        last = [body for first, body in iter(self.read, None) if first >> 4 == DISCONNECT]
        return last[0][0] if last else None


def request(method: str, path: str, token: str | None, body: bytes = b"", **headers: object) -> bytes:
    fields = {"Host": "localhost", "Content_Length": len(body), "Authorization": token and f"Bearer {token}"} | headers
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def response(opened: socket.socket) -> tuple[int, bytes]:
    with http.client.HTTPResponse(opened) as answer:
        answer.begin()
        return answer.status, answer.read()


def open_websocket(opened: socket.socket, token: str) -> None:
    key = {"Sec_WebSocket_Key": "A" * 22 + "==", "Sec_WebSocket_Version": 13}
    opened.sendall(request("GET", "/v1/live", token, b"", Connection="Upgrade", Upgrade="websocket", **key))
    require((status := response(opened)[0]) == 101, f"a WebSocket got {status}")


def frame(text: bytes, length: int | None = None) -> bytes:
    """Its mask is zero. `length` is what it claims to hold."""
    length = len(text) if length is None else length
    if length < 126:
        return bytes([0x81, 0x80 | length]) + bytes(4) + text
    return (b"\x81\xfe" + length.to_bytes(2) if length < 2**16 else b"\x81\xff" + length.to_bytes(8)) + bytes(4) + text
