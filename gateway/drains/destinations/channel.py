"""A TCP connection that keeps to the bandwidth cap, and gives up only when nothing moves."""

import select
import socket
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from gateway.drains.destination import Outage, Setup
from gateway.times import SECOND

LARGEST_PIECE, _SMALLEST_PIECE = 64 * 1024, 256
_PIECES_A_SECOND = 4
_MOST_UNREAD = 2**20
# Where Linux's `struct tcp_info` has `tcpi_bytes_acked`.
_BYTES_ACKED = slice(120, 128)
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class HungUp(Outage):
    """The other end, or something on the way, closed the connection."""


def paced(setup: Setup, data: bytes | bytearray | memoryview) -> Iterator[memoryview]:
    """Pieces that have been paid for. Under a low cap they are small, so that a server never hears a long silence."""
    cap, whole = setup.config.bandwidth, memoryview(data)
    size = min(LARGEST_PIECE, max(_SMALLEST_PIECE, cap // _PIECES_A_SECOND)) if cap else LARGEST_PIECE
    for start in range(0, len(whole), size):
        piece = whole[start : start + size]
        setup.spend(len(piece))
        yield piece


def bytes_delivered(connected: socket.socket) -> int:
    """A slow link may take minutes over what the kernel accepted at once. While this grows, it has not stalled."""
    try:
        info = connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
    except OSError:
        return 0
    return int.from_bytes(info[_BYTES_ACKED], sys.byteorder)


class Channel:
    """What arrives is appended to `unread`, also while sending. The caller empties it."""

    def __init__(self, setup: Setup, host: str, port: int, whom: str = "") -> None:
        self._seconds = setup.config.timeout / SECOND
        self.unread = bytearray()
        # Why no more will arrive.
        self.ended: str | None = None
        try:
            self._socket = socket.create_connection((host, port), self._seconds)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError as error:
            raise Outage(f"cannot connect{whom}: {self._in_words(error)}") from None
        self._socket.setblocking(False)

    def secure(self, context: ssl.SSLContext, host: str) -> None:
        self._socket.settimeout(self._seconds)
        try:
            self._socket = context.wrap_socket(self._socket, server_hostname=host)
        except OSError as error:
            raise Outage(f"cannot connect: {self._in_words(error)}") from None
        self._socket.setblocking(False)

    def send(self, piece: bytes | memoryview) -> None:
        while piece:
            try:
                piece = piece[self._socket.send(piece) :]
            except _NOT_YET:
                listens = not self.ended and len(self.unread) < _MOST_UNREAD
                self._wait(select.POLLOUT | (select.POLLIN if listens else 0))
            except OSError as error:
                # Its last words, such as a status or a TLS alert, say more than our failed write.
                self.listen()
                raise HungUp(self.ended or f"the connection broke: {self._in_words(error)}") from None
            self.listen()

    def listen(self) -> None:
        """Take what has arrived, without waiting."""
        try:
            while not self.ended and len(self.unread) < _MOST_UNREAD:
                data = self._socket.recv(LARGEST_PIECE)
                self.unread += data
                if not data:
                    self.ended = "it closed the connection"
        except _NOT_YET:
            pass
        except OSError as error:
            self.ended = f"the connection broke: {self._in_words(error)}"

    def receive(self) -> None:
        """Wait until something is unread, or the connection has ended."""
        self.listen()
        while not self.unread and not self.ended:
            self._wait(select.POLLIN)
            self.listen()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.close()

    def _wait(self, events: int) -> None:
        poller = select.poll()
        poller.register(self._socket, events)
        delivered, moved_at = bytes_delivered(self._socket), time.monotonic()
        while not poller.poll(min(1, self._seconds / 4) * 1_000):
            if delivered != (delivered := bytes_delivered(self._socket)):
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at >= self._seconds:
                raise Outage(self._in_words(TimeoutError()))

    def _in_words(self, error: OSError) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted: {error.verify_message}"
        if isinstance(error, ssl.SSLError):
            return f"TLS: {(error.reason or 'it failed').lower().replace('_', ' ')}"
        if isinstance(error, TimeoutError):
            return f"no answer within {self._seconds:g} s"
        return error.strerror or "it failed"
