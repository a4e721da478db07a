"""The HTTP port. Connections are limited in number, and those that do nothing give way to those that do."""

import asyncio
import errno
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiohttp import web

from gateway.api.origins import HEADERS
from gateway.api.replies import error_reply
from gateway.config.network import Http
from gateway.times import SECOND
from gateway.tls import Certificate

log = logging.getLogger(__name__)

_SECONDS_IDLE = 75
_SECONDS_AFTER_FAILED_ACCEPT = 1
_BACKLOG, _ACCEPTS_PER_TURN = 1_024, 16
# The kernel ends a connection whose other end has vanished, or has taken nothing, for two minutes.
_TCP_OPTIONS = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 15, socket.TCP_USER_TIMEOUT: 120_000}


class Connection(web.RequestHandler):
    """It exists from the accept on, so that a TLS handshake counts too."""

    def __init__(self, listener: "Listener", server: web.Server, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(server, loop=loop, access_log=None, keepalive_timeout=_SECONDS_IDLE)  # type: ignore[arg-type]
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
            if not has_token:
                self._deadline = self._loop.call_later(_SECONDS_IDLE, self._time_out)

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

    def connection_lost(self, exc: BaseException | None) -> None:
        self.forget()
        if self._is_work_dispensable and self._answering:
            self._answering.cancel()
        super().connection_lost(exc)

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        if status >= 500:
            return super().handle_error(request, status, exc, message)
        # aiohttp would log and echo the line at fault, which may hold a token.
        response = error_reply(status, "this is not valid HTTP, or a header is too long", HEADERS)
        response.force_close()
        return response

    def _time_out(self) -> None:
        self._listener.timed_out += 1
        self.drop()


class Listener:
    def __init__(self, config: Http, certificate: Certificate | None) -> None:
        self.config, self.certificate = config, certificate
        # Oldest first.
        self.connections: dict[Connection, None] = {}
        self.timed_out = self.turned_away = 0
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
                accepted, _address = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                log.error("cannot accept an HTTP connection: %s", error.strerror)
                self._loop.remove_reader(listening)
                self._loop.call_later(_SECONDS_AFTER_FAILED_ACCEPT, self._listen, listening)
                return
            if self._make_room():
                self.connections[connection := Connection(self, self._server, accepted)] = None
                self._greetings.add(task := asyncio.create_task(self._greet(connection, accepted)))
                task.add_done_callback(self._greetings.discard)
            else:
                accepted.close()

    def _make_room(self) -> bool:
        if len(self.connections) < self.config.max_connections:
            return True
        self.turned_away += 1
        log.warning("http.max_connections, %d, is reached", self.config.max_connections)
        strangers = (each for each in self.connections if not each.has_shown_token)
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
