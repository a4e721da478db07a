"""A blocking HTTP/1.1 client for one origin. Its errors never quote a path, a query or a header."""

import base64
import io
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse, IncompleteRead
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit

from gateway import __version__
from gateway.drains.destination import Outage, Setup
from gateway.drains.destinations.access import check_tls, read_tls, rereading, split_address, wrong
from gateway.drains.destinations.channel import LARGEST_PIECE, Channel, HungUp, paced
from gateway.times import SECOND

# Of a longer reply, only this much is read.
LARGEST_REPLY = 8 * 2**20
LONGEST_RETRY_AFTER_SECONDS = 3_600
# Routers forget a quiet connection without telling either end.
_LONGEST_IDLE_SECONDS = 50
_TIMEOUTS_FOR_A_REPLY = 10
_EARLY_REFUSAL = re.compile(rb"HTTP/1\.\d [345]")
_AS_WRITTEN = "%/?:@!$&'()*,+;=[]"


class Reply(NamedTuple):
    status: int
    # Names match in any case.
    headers: Message
    body: bytes


def retry_after(reply: Reply) -> float | None:
    """In seconds. A date counts from the reply's own, since our clock may be wrong."""
    asked = str(reply.headers.get("Retry-After", ""))
    try:
        if then := parsedate_tz(asked):
            now = parsedate_tz(str(reply.headers.get("Date", "")))
            seconds = mktime_tz(then) - (mktime_tz(now) if now else time.time())
        else:
            seconds = float(asked)
    except (ValueError, OverflowError):
        return None
    return min(seconds, LONGEST_RETRY_AFTER_SECONDS) if seconds > 0 else None


def status_in_words(status: int) -> str:
    with suppress(ValueError):
        return f"HTTP {status} {HTTPStatus(status).phrase}"
    return f"HTTP {status}"


class WebClient:
    """Making one opens nothing, and raises ConfigError for `url`, `proxy` or certificates that cannot work."""

    def __init__(self, setup: Setup, url: str) -> None:
        self._setup, config = setup, setup.config
        key = "endpoint" if config.endpoint else "url"
        origin = split_address(setup, key, url, ("http", "https"), "Write https://HOST/PATH.")
        if "@" in origin.netloc:
            raise wrong(setup, key, "the address holds credentials", "Move them to keys of their own.")
        self._uses_tls, self._host = origin.scheme == "https", (origin.hostname or "").encode("idna").decode()
        self._port = origin.port or (443 if self._uses_tls else 80)
        self._host_in_url = f"[{self._host}]" if ":" in self._host else self._host
        self._authority = self._host_in_url + (f":{origin.port}" if origin.port else "")
        self._proxy: SplitResult | None = None
        if config.proxy:
            address = config.proxy.get_secret_value()
            self._proxy = split_address(setup, "proxy", address, ("http",), "Write http://HOST:PORT.")
        check_tls(setup, self._uses_tls, "https")
        self._channel: Channel | None = None
        self._used_at, self._has_answered = 0.0, False

    def connect(self) -> None:
        """Unless the connection is still good. `request` calls this itself."""
        if channel := self._channel:
            channel.listen()
            if not (channel.unread or channel.ended) and time.monotonic() - self._used_at < _LONGEST_IDLE_SECONDS:
                return
        self.close()
        try:
            self._open()
        except BaseException:
            self.close()
            raise
        self._used_at, self._has_answered = time.monotonic(), False

    def request(
        self, method: str, url: str, body: bytes | memoryview = b"", headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Gives any status, and follows no redirect. Of `url`, the path and query are sent as they are written.

        A server may close a kept connection just as it is used. The request is then made again, so it may arrive twice.
        """
        parts = urlsplit(url)
        target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), _AS_WRITTEN)
        own = {"Host": self._authority, "User-Agent": f"edge-gateway/{__version__}"}
        if body or method in ("POST", "PUT"):
            own["Content-Length"] = str(len(body))
        if self._proxy and not self._uses_tls:
            target, own = f"http://{self._authority}{target}", own | proxy_login(self._proxy)
        head = _head(method, target, own, headers or {})
        self.connect()
        if self._has_answered:
            with suppress(HungUp):
                return self._exchange(method, head, body)
            self.connect()
        return self._exchange(method, head, body)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def _open(self) -> None:
        if proxy := self._proxy:
            self._channel = Channel(self._setup, proxy.hostname or "", proxy.port or 80, " to the proxy")
        else:
            self._channel = Channel(self._setup, self._host, self._port)
        if not self._uses_tls:
            return
        if proxy:
            target = f"{self._host_in_url}:{self._port}"
            self._send(self._channel, _head("CONNECT", target, {"Host": target}, proxy_login(proxy)), b"")
            # As after HEAD, no body follows.
            if (status := self._read(self._channel, "HEAD")[0].status) != HTTPStatus.OK:
                raise Outage(f"the proxy answers {status_in_words(status)}")
        with rereading():
            self._channel.secure(read_tls(self._setup), self._host)

    def _exchange(self, method: str, head: bytes, body: bytes | memoryview) -> Reply:
        assert self._channel
        is_reusable = False
        try:
            is_whole = self._send(self._channel, head, body)
            reply, may_go_on = self._read(self._channel, method)
            if not is_whole and reply.status < HTTPStatus.MULTIPLE_CHOICES:
                raise Outage("it closed the connection before it had the whole request")
            is_reusable, self._used_at, self._has_answered = is_whole and may_go_on, time.monotonic(), True
            return reply
        finally:
            if not is_reusable:
                self.close()

    def _send(self, channel: Channel, head: bytes, body: bytes | memoryview) -> bool:
        """Whether it all went. If not, an answer is waiting."""
        try:
            for part in (head + body,) if len(body) < LARGEST_PIECE else (head, body):
                for piece in paced(self._setup, part):
                    if _EARLY_REFUSAL.match(channel.unread):
                        return False
                    channel.send(piece)
        except Outage:
            if not channel.unread:
                raise
            return False
        return True

    def _read(self, channel: Channel, method: str) -> tuple[Reply, bool]:
        """Also whether the connection can take another request."""
        channel.receive()
        if not channel.unread:
            raise HungUp(f"{channel.ended}, with no answer")
        source: Any = _ReplyFile(_Arriving(channel, _TIMEOUTS_FOR_A_REPLY * self._setup.config.timeout / SECOND))
        try:
            while True:
                response = HTTPResponse(source, method=method)
                response.begin()
                if response.status >= HTTPStatus.OK:
                    break
            body = response.read(LARGEST_REPLY)
            if response.length and len(body) < LARGEST_REPLY:
                raise IncompleteRead(b"")
        except (HTTPException, ValueError, OSError):
            raise Outage("its answer broke off" if channel.ended else "its answer is not valid HTTP") from None
        return Reply(response.status, response.headers, body), len(body) < LARGEST_REPLY and not response.will_close


class _Arriving(io.RawIOBase):
    def __init__(self, channel: Channel, seconds: float) -> None:
        self._channel, self._deadline = channel, time.monotonic() + seconds
        self._allowance = 2 * LARGEST_REPLY

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if time.monotonic() > self._deadline or self._allowance < 0:
            raise Outage("its answer does not end")
        self._channel.receive()
        unread = self._channel.unread
        size = min(len(buffer), len(unread))
        buffer[:size] = unread[:size]
        del unread[:size]
        self._allowance -= size
        return size


class _ReplyFile(io.BufferedReader):
    """Both the socket and the file that `HTTPResponse` wants. It outlives an interim response."""

    def makefile(self, _mode: str) -> "_ReplyFile":
        return self

    def close(self) -> None:
        pass


def _head(method: str, target: str, own: Mapping[str, str], given: Mapping[str, str]) -> bytes:
    headers = {name.lower(): f"{name}: {value}" for name, value in (*own.items(), *given.items())}
    if not all(line.isprintable() for line in headers.values()):
        raise Outage("a header holds a line break or another control character")
    return "\r\n".join([f"{method} {target} HTTP/1.1", *headers.values(), "", ""]).encode()


def proxy_login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    pair = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"Proxy-Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
