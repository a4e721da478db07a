"""The HTTP port. Connections are limited in number, and those that do nothing give way to those that do."""

import asyncio
import errno
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiohttp import EMPTY_PAYLOAD, StreamReader, web

from gateway.api.origins import HEADERS
from gateway.api.replies import error_reply
from gateway.config.network import Http
from gateway.crowd import Crowd
from gateway.times import SECOND
from gateway.tls import Certificate

log = logging.getLogger(__name__)

_SECONDS_IDLE = 75
_SECONDS_AFTER_FAILED_ACCEPT = 1
_LARGEST_HEAD, _READ_SIZE = 32 * 2**10, 16 * 2**10
# Requests that a connection with no token may send ahead of their answers.
_MOST_AHEAD = 4
_BACKLOG, _ACCEPTS_PER_TURN = 1_024, 16
# The kernel ends a connection whose other end has vanished, or has taken nothing, for two minutes.
_TCP_OPTIONS = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 15, socket.TCP_USER_TIMEOUT: 120_000}


class Connection(web.RequestHandler):
    """It exists from the accept on, so that a TLS handshake counts too."""

    def __init__(self, listener: "Listener", server: web.Server, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        # `read_bufsize` is also how much of a compressed body is expanded before the token has been seen.
        super().__init__(
            server,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=_SECONDS_IDLE,
            read_bufsize=2 * _READ_SIZE,
        )
        self._body: StreamReader = EMPTY_PAYLOAD
        self._head_size = 0
        self._listener, self._socket = listener, accepted
        self.has_shown_token = False
        self._answering: asyncio.Task[object] | None = None
        self._is_work_dispensable = False
        self._deadline = self._loop.call_later(listener.config.header_timeout / SECOND, self._time_out)

    @property
    def is_busy(self) -> bool:
        return self._answering is not None and not self._answering.done()

    def begin_request(self, has_token: bool) -> None:
        self._answering = asyncio.current_task()
        if not self.has_shown_token:
            self.has_shown_token = has_token
            self._deadline.cancel()
            if has_token:
                self._listener.strangers.discard(self)
            else:
                self._deadline = self._loop.call_later(_SECONDS_IDLE, self._time_out)
                self._limit_strangers()

    @contextmanager
    def only_while_awaited(self) -> Iterator[None]:
        """For work that changes nothing: the request is cancelled if the client hangs up."""
        if not self.transport:
            raise ConnectionResetError
        self._is_work_dispensable = True
        try:
            yield
        finally:
            self._is_work_dispensable = False

    def data_received(self, data: bytes) -> None:
        """aiohttp limits each header, but would hold two megabytes of them."""
        at = 0
        while self._body.is_eof() and not (self._upgraded or self._close or self._force_close):
            piece = data[at : (at := at + _READ_SIZE)]
            # With a longer queue, whole requests may lie unread.
            if not self._parse(piece) and len(self._messages) <= _MOST_AHEAD:
                self._head_size += len(piece)
            if self._head_size > _LARGEST_HEAD:
                self._listener.malformed += 1
                self.drop()
                return
            if at >= len(data):
                break
        else:
            self._parse(data[at:])
        self._limit_strangers()

    def drop(self) -> None:
        self.forget()
        if self.transport:
            self.transport.abort()
        else:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def forget(self) -> None:
        self._deadline.cancel()
        self._listener.connections.pop(self, None)
        self._listener.strangers.discard(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.forget()
        if self._is_work_dispensable and self._answering:
            self._answering.cancel()
        super().connection_lost(exc)
        # It refers back to the connection, which with its last answer would wait for the garbage collector.
        self._body = EMPTY_PAYLOAD

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        if status >= 500:
            return super().handle_error(request, status, exc, message)
        self._listener.malformed += 1
        # aiohttp would log and echo the line at fault, which may hold a token.
        response = error_reply(status, "this is not valid HTTP, or a header is too long", HEADERS)
        response.force_close()
        return response

    def _parse(self, data: bytes) -> bool:
        """Says whether a request's head ended in it."""
        requests = self._request_count
        super().data_received(data)
        if is_new := self._request_count > requests:
            self._body, self._head_size = self._messages[-1][1], 0
        return is_new

    def _limit_strangers(self) -> None:
        if len(self._messages) > _MOST_AHEAD and self.is_busy and not self.has_shown_token:
            self._listener.turned_away += 1
            self._messages.clear()
            self.drop()

    def _time_out(self) -> None:
        self._listener.timed_out += 1
        self.drop()


class Listener:
    def __init__(self, config: Http, certificate: Certificate | None) -> None:
        self.config, self.certificate = config, certificate
        # Oldest first.
        self.connections: dict[Connection, None] = {}
        # Those that have shown no token.
        self.strangers: Crowd[Connection] = Crowd()
        self.timed_out = self.turned_away = self.malformed = 0
        self._sockets: list[socket.socket] = []
        self._greetings: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()

    def start(self, server: web.Server) -> int:
        """Gives the port."""
        self._server, port = server, self.config.port
        found = socket.getaddrinfo(self.config.host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        faults = []
        for family, address in dict.fromkeys((each[0], each[4]) for each in found):
            try:
                listening = socket.create_server((address[0], port, *address[2:]), family=family, backlog=_BACKLOG)
            except OSError as error:
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    raise
                faults.append(error)  # a name may have an IPv6 address on a box with no IPv6
                continue
            listening.setblocking(False)
            self._sockets.append(listening)
            self._listen(listening)
            port = listening.getsockname()[1]
        if not self._sockets:
            raise faults[0]
        return port

    def stop(self) -> None:
        while self._sockets:
            with self._sockets.pop() as listening:
                self._loop.remove_reader(listening)
        for connection in [each for each in self.connections if not each.transport]:
            connection.drop()

    def _listen(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, address = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                log.error("cannot accept an HTTP connection: %s", error.strerror)
                self._loop.remove_reader(listening)
                self._loop.call_later(_SECONDS_AFTER_FAILED_ACCEPT, self._listen, listening)
                return
            if self._make_room():
                self.connections[connection := Connection(self, self._server, accepted)] = None
                self.strangers.add(connection, address[0])
                self._greetings.add(task := asyncio.create_task(self._greet(connection, accepted)))
                task.add_done_callback(self._greetings.discard)
            else:
                accepted.close()

    def _make_room(self) -> bool:
        if len(self.connections) < self.config.max_connections:
            return True
        self.turned_away += 1
        log.warning("http.max_connections, %d, is reached", self.config.max_connections)
        strangers = iter(self.strangers.longest_line() if self.strangers else ())
        idle = (each for each in self.connections if not each.is_busy)
        if leaving := next(strangers, None) or next(idle, None):
            leaving.drop()
        return leaving is not None

    async def _greet(self, connection: Connection, accepted: socket.socket) -> None:
        try:
            for option, value in _TCP_OPTIONS.items():
                accepted.setsockopt(socket.IPPROTO_TCP, option, value)
            tls = self.certificate.context if self.certificate else None
            await self._loop.connect_accepted_socket(lambda: connection, accepted, ssl=tls)
        except OSError:
            connection.forget()
            accepted.close()
