"""One connection to a broker: a paho client, driven by the event loop.

A link is never reconnected. The next one starts empty, so no acknowledgement or unsent message of this one
can reach it: a stale packet id would consume a different message.
"""

import asyncio
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from paho.mqtt.client import DisconnectFlags
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from gateway.config.network import MqttSource
from gateway.config.packaged import to_read
from gateway.errors import ConfigError
from gateway.sources.mqtt.client import SUCCESS, LeanClient
from gateway.times import SECOND
from gateway.tls import client_context

RECEIVE_MAXIMUM = 4_096
SESSION_SECONDS = 30 * 86_400
_READ_SIZE = 64 * 1024
_SECONDS_TO_PART = 2
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Login:
    """What it takes to connect, read from the settings and their files."""

    def __init__(self, name: str, config: MqttSource) -> None:
        self.config = config
        self.tls = client_context(f"sources.{name}", config.ca, config.cert, config.key) if config.uses_tls else None
        self.password = config.password.get_secret_value() if config.password else None
        if config.password_file:
            key = f"sources.{name}.password_file"
            try:
                self.password = config.password_file.read_text(encoding="utf-8").rstrip("\r\n")
            except OSError as error:
                cause = f"cannot read {config.password_file}: {error.strerror}"
                raise ConfigError(cause, to_read(error), key) from None
            except UnicodeDecodeError:
                # Its message quotes a byte of the password.
                raise ConfigError(f"{config.password_file} is not UTF-8 text", key=key) from None


class Link:
    def __init__(self, login: Login, client: LeanClient, after_read: Callable[[], None]) -> None:
        self.client, self._config, self._after_read = client, login.config, after_read
        self._loop = asyncio.get_running_loop()
        # Gives the reason, once the link is dead.
        self.lost: asyncio.Future[str] = self._loop.create_future()
        # Whether the other end closed it, rather than we or silence.
        self.was_hung_up = False
        self.is_paused = self._awaits_room = False
        self._socket: socket.socket | None = None
        self._keep_alive = min(65_535, max(1, login.config.keep_alive // SECOND))
        self._pinged_at = 0.0
        self._unanswered_since: float | None = None
        client.on_disconnect = lambda _client, _userdata, flags, reason, _properties: self._ended(flags, reason)
        if login.config.username is not None:
            client.username_pw_set(login.config.username, login.password)
        if login.tls:
            client.tls_set_context(login.tls)

    @property
    def keep_alive_seconds(self) -> int:
        """A broker may ask for less than we did."""
        return min(self._keep_alive, self.client.keepalive or self._keep_alive)

    async def open(self) -> None:
        """Looking up a name can block for long, so it is done on a thread that cannot hold up an exit."""
        opened: asyncio.Future[None] = self._loop.create_future()

        def connect() -> None:
            failure = None
            try:
                self._connect()
            except Exception as error:  # noqa: BLE001 - if this thread died, the source would wait for ever
                failure = f"cannot connect: {_in_words(error)}"
            with suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._opened, opened, failure)

        threading.Thread(target=connect, daemon=True).start()
        await opened

    def flush(self) -> None:
        """Send what paho has queued."""
        if not self._socket:
            return
        self.client.loop_write()
        unsent = self.client.unsent
        try:
            while unsent and self._socket:
                del unsent[: self._socket.send(unsent)]
        except _NOT_YET:
            pass
        except OSError as error:
            reason = f"the connection broke: {_in_words(error)}"
            # The broker's last words, such as a TLS alert, say more than our failed write.
            unsent.clear()
            self._loop.call_soon(self._read_last_words, reason)
        if self._socket and bool(unsent) != self._awaits_room:
            self._awaits_room = bool(unsent)
            if unsent:
                self._loop.add_writer(self._descriptor, self.flush)
            else:
                self._loop.remove_writer(self._descriptor)

    def keep_alive(self) -> None:
        """Call often. paho's own check would blame the broker for the silence while we are not reading."""
        now, seconds = time.monotonic(), self.keep_alive_seconds
        if self.is_paused:
            self._unanswered_since = None
        if self._unanswered_since is not None and now - self._unanswered_since >= seconds:
            self.close("the broker does not answer")
        elif now - self._pinged_at >= seconds / 2:
            self._pinged_at, self._unanswered_since = now, self._unanswered_since or now
            self.client.ping()
            self.flush()

    def pause(self, is_paused: bool) -> None:
        if self._socket and is_paused != self.is_paused:
            self.is_paused = is_paused
            if is_paused:
                self._loop.remove_reader(self._descriptor)
            else:
                self._loop.add_reader(self._descriptor, self._read)

    def part(self) -> None:
        """Blocks until the broker has read our last acknowledgements. Closing on unread input would discard them."""
        if connected := self._socket:
            self.client.loop_write()
            self._forget_socket()
            deadline = time.monotonic() + _SECONDS_TO_PART
            with suppress(OSError):
                connected.settimeout(_SECONDS_TO_PART)
                connected.sendall(self.client.unsent + bytes([PacketTypes.DISCONNECT << 4, 0]))
                while connected.recv(_READ_SIZE) and time.monotonic() < deadline:
                    pass
        self.close("the gateway is stopping")

    def close(self, reason: str) -> None:
        self._forget_socket()
        if connected := self.client.socket():
            connected.close()
        if not self.lost.done():
            self.lost.set_result(reason)

    def _connect(self) -> None:
        host, port = self._config.address
        if not self.client.speaks_v5:
            self.client.connect(host, port, self._keep_alive)
            return
        properties = Properties(PacketTypes.CONNECT)
        properties.SessionExpiryInterval, properties.ReceiveMaximum = SESSION_SECONDS, RECEIVE_MAXIMUM
        self.client.connect(host, port, self._keep_alive, clean_start=False, properties=properties)

    def _opened(self, opened: "asyncio.Future[None]", failure: str | None) -> None:
        connected = self.client.socket()
        if failure or self.lost.done() or not isinstance(connected, socket.socket):
            self.close(failure or "closed")
        else:
            self._socket, self._descriptor = connected, connected.fileno()
            self._pinged_at = time.monotonic()
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.client.on_socket_close = lambda *_: self._forget_socket()
            self._loop.add_reader(self._descriptor, self._read)
            self.flush()
        if not opened.done():
            opened.set_result(None)

    def _ended(self, flags: DisconnectFlags, reason: ReasonCode) -> None:
        if flags.is_disconnect_packet_from_server:
            self._hung_up(f"the broker closed the connection: {reason}")
        else:
            self._hung_up(f"the answer is not MQTT {'5' if self.client.speaks_v5 else '3.1.1'}")

    def _hung_up(self, reason: str) -> None:
        self.was_hung_up |= not self.lost.done()
        self.close(reason)

    def _forget_socket(self) -> None:
        if self._socket:
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._socket = None

    def _read_last_words(self, reason: str) -> None:
        if self._socket:
            self._read()
        self._hung_up(reason)

    def _read(self) -> None:
        try:
            assert self._socket
            data, self._unanswered_since = self._socket.recv(_READ_SIZE), None
            if not data:
                self._hung_up("the broker closed the connection")
            elif (code := self.client.feed(data)) != SUCCESS:
                self.close(f"the connection ended: {code.name}")
        except _NOT_YET:
            return
        except OSError as error:
            self._hung_up(f"the connection broke: {_in_words(error)}")
        except Exception as error:  # noqa: BLE001 - whatever it was, a link that may be deaf must not live on
            self.close(f"the broker sent something that cannot be read: {error!r}")
        self._after_read()


def _in_words(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the broker's certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError) and error.reason:
        return f"TLS: {error.reason.lower().replace('_', ' ')}"
    return getattr(error, "strerror", None) or str(error)
