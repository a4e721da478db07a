"""An HTTP source: each body that a poll fetches is a message for every stream of the source."""

import asyncio
import logging
import os
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Any

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.config import polling
from gateway.core.log import NOT_WHOLE, Origin
from gateway.core.router import Router
from gateway.core.site import Site
from gateway.errors import ConfigError
from gateway.logins import login_headers
from gateway.sources.polling import FAILURES_BEFORE_ALARM, PolledSource, Rhythm
from gateway.times import SECOND
from gateway.tls import client_context

log = logging.getLogger(__name__)

MOST_REDIRECTS = 5
LONGEST_RETRY_AFTER_SECONDS = 3_600
REDIRECTS = (301, 302, 303, 307, 308)
_BYTES_KEPT_OF_TOO_MANY = 1_024
REMEDIES = {401: "; check the credentials", 403: "; check the credentials", 404: "; check `url`"}


class _Failed(Exception):
    """Its message says why. It quotes neither the address nor the server, which may repeat a secret."""


class Login:
    """What it takes to ask, read from the settings and their files."""

    def __init__(self, name: str, config: polling.HttpSource) -> None:
        self._config, self._key = config, f"sources.{name}"
        self.tls = client_context(self._key, config.ca, config.cert, config.key) if config.uses_tls else None
        self.headers = self.read_headers()

    def read_headers(self) -> dict[str, str]:
        return login_headers(self._key, self._config)


class HttpSource(PolledSource):
    def __init__(self, name: str, site: Site, wake: Callable[[], None]) -> None:
        super().__init__(name, wake)
        config = site.settings.sources[name]
        assert isinstance(config, polling.HttpSource)
        self._config, self._login = config, Login(name, config)
        try:
            self._url = URL(config.url.get_secret_value())
        except ValueError:
            raise ConfigError("not such an address", key=f"sources.{name}.url") from None
        self.alarm_keys = {name}
        self._problem: str | None = "not polled yet"
        self._failures, self._not_before = 0, 0.0
        self.reconfigure(site)

    def reconfigure(self, site: Site) -> None:
        self._streams = [stream.name for stream in Router(site, self.name).streams]
        self._most_bytes = site.settings.limits.event_size
        self.drop_all_but(set(self._streams))

    def status(self) -> dict[str, Any]:
        url = str(self._url.with_query(None).with_fragment(None))
        return {"url": url, "connected": self._problem is None, "problem": self._problem, **self.tally()}

    async def run(self) -> None:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._login.tls or True),
            headers={"User-Agent": f"edge-gateway/{__version__}"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            proxy=self._config.proxy.get_secret_value() if self._config.proxy else None,
        ) as session:
            rhythm = Rhythm(self._config.poll, self.counts)
            while True:
                self._note(await self._poll(session))
                rhythm.advance(max(time.monotonic(), self._not_before))
                await asyncio.sleep(rhythm.due - time.monotonic())

    async def _poll(self, session: aiohttp.ClientSession) -> str | None:
        """Gives what went wrong."""
        seconds = self._config.timeout / SECOND
        try:
            async with asyncio.timeout(seconds):
                await self._fetch(session)
        except TimeoutError:
            return f"no whole answer within {seconds:g} s"
        except _Failed as error:
            return str(error)
        # A ValueError is a redirect to something that is no address.
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            return in_words(error)
        return None

    async def _fetch(self, session: aiohttp.ClientSession) -> None:
        url = self._url
        for _ in range(MOST_REDIRECTS + 1):
            async with session.get(url, headers=self._login.headers, allow_redirects=False) as response:
                if response.status not in REDIRECTS or "Location" not in response.headers:
                    await self._take(response)
                    return
                url = url.join(URL(response.headers["Location"]))
            if (url.scheme, url.host, url.port) != (self._url.scheme, self._url.host, self._url.port):
                raise _Failed(f"it redirects to another origin, {str(url.origin())[:200]}; if that is right, set `url`")
        raise _Failed(f"it redirects more than {MOST_REDIRECTS} times")

    async def _take(self, response: aiohttp.ClientResponse) -> None:
        if not 200 <= response.status < 300:
            raise self._refusal(response)
        body, most = bytearray(), self._most_bytes
        while len(body) <= most and (chunk := await response.content.read(most + 1 - len(body))):
            body += chunk
        if len(body) > most:
            problem = f"the body has more than limits.event_size, {most:,} bytes"
            start = bytes(body[:_BYTES_KEPT_OF_TOO_MANY])
            self.keep([(Origin(stream, fault=f"{NOT_WHOLE}: {problem}"), start) for stream in self._streams[:1]])
            raise _Failed(problem)
        if response.status != HTTPStatus.NO_CONTENT:
            payload = bytes(body)
            self.keep([(Origin(stream), payload) for stream in self._streams])

    def _refusal(self, response: aiohttp.ClientResponse) -> _Failed:
        problem = f"HTTP {response.status}"
        with suppress(ValueError):
            problem += f" {HTTPStatus(response.status).phrase}"
        problem += REMEDIES.get(response.status, "")
        if seconds := seconds_to_wait(response.headers.get("Retry-After", "")):
            self._not_before = time.monotonic() + seconds
            problem += f"; waiting {seconds:g} s, as it asks"
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            try:
                self._login.headers = self._login.read_headers()  # they may have been renewed
            except ConfigError as error:
                problem += f": {error.cause}"
        return _Failed(problem)

    def _note(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            log.warning("source %s: %s", self.name, problem)
        elif self._failures and not problem:
            log.info("source %s answers again", self.name)
        self._problem, self._failures = problem, self._failures + 1 if problem else 0
        self.counts["polls"] += 1
        self.counts["failures"] += problem is not None
        if not problem or self._failures >= FAILURES_BEFORE_ALARM:
            self.set_health(self.name, problem)


def seconds_to_wait(retry_after: str) -> float:
    try:
        date = parsedate_tz(retry_after)
        seconds = round(mktime_tz(date) - time.time()) if date else int(retry_after)
    except (ValueError, OverflowError):
        return 0
    return max(0, min(seconds, LONGEST_RETRY_AFTER_SECONDS))


def in_words(error: Exception) -> str:
    """aiohttp's own messages quote the whole address."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted: {getattr(error.certificate_error, 'verify_message', '')}"
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error.__cause__ or error
    if isinstance(cause, ssl.SSLError):
        return f"TLS: {(cause.reason or 'it failed').lower().replace('_', ' ')}"
    if isinstance(error, aiohttp.ClientConnectorError):
        whom = " to the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        return f"cannot connect{whom}: {reason or 'it failed'}"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answers HTTP {error.status}"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the body broke off, or cannot be decompressed"
    if isinstance(error, aiohttp.ClientConnectionError | OSError):
        return "it closed the connection without a whole answer"
    return "its answer is not valid HTTP"
