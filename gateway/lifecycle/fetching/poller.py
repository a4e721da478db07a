"""Polls an HTTP or S3 address for a model's bundle."""

import asyncio
import io
import random
import time
import zipfile
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.bundles.format import is_bundle
from gateway.config.fetching import FetchKeys
from gateway.errors import ConfigError, GatewayError
from gateway.lifecycle.fetching.catalog import own_keys
from gateway.lifecycle.fetching.receiver import Receiver, Trouble, in_a_line
from gateway.lifecycle.fetching.s3 import object_address
from gateway.lifecycle.keeper import Keeper
from gateway.sources.http import MOST_REDIRECTS, REDIRECTS, REMEDIES, Login, in_words, seconds_to_wait
from gateway.times import SECOND

_JITTER = 0.1
# While it fails, the wait grows to `poll`, or to this if that is longer.
_BACK_OFF_SECONDS = 30
_LONGEST_VALIDATOR = 1_000


class Request:
    """It is made for each poll, so that renewed files take effect."""

    def __init__(self, name: str, keys: FetchKeys) -> None:
        config, section = keys.as_http_source(), f"models.{name}.updates"
        with own_keys(name):
            login = Login("", config)
        self.tls, self.headers = login.tls, login.headers
        self.proxy = keys.proxy.get_secret_value() if keys.proxy else None
        try:
            self.url = _as_written(object_address(keys, section) if keys.way == "s3" else config.url.get_secret_value())
        except ValueError:
            raise ConfigError("not such an address", key=f"{section}.url") from None


class Poller:
    """Its messages quote neither the server nor the address's query, which may hold a secret."""

    def __init__(self, keeper: Keeper) -> None:
        self._name, self._keys = keeper.name, keeper.config.updates
        assert self._keys.url
        address = self._keys.url.get_secret_value()
        shown = address if self._keys.way == "s3" else address.partition("?")[0].partition("#")[0]
        self._receiver = Receiver(keeper, f"{address} {self._keys.endpoint}", shown)
        self._trouble = Trouble(self._receiver)
        self._has_polled, self._not_before = False, 0.0

    @property
    def is_content(self) -> bool:
        return not (self._trouble.problem or self._receiver.refusal or self._receiver.is_checking)

    def status(self) -> str:
        receiver = self._receiver
        if problem := self._trouble.problem:
            return f"{receiver.shown}: {problem}; trying again"
        if receiver.refusal:
            return f"{receiver.shown}: refused: {receiver.refusal}"
        return f"{receiver.shown}: {'up to date' if self._has_polled else 'asking'}"

    async def run(self) -> None:
        period = self._keys.poll / SECOND
        while True:
            if problem := await self._poll():
                seconds = self._trouble.note(problem, max(period, _BACK_OFF_SECONDS))
            else:
                self._trouble.clear()
                self._has_polled, seconds = True, period * random.uniform(1 - _JITTER, 1 + _JITTER)
            asked_for = (self._not_before - time.monotonic()) * random.uniform(1, 1 + _JITTER)
            await asyncio.sleep(max(seconds, asked_for))

    async def _poll(self) -> str | None:
        """Gives what went wrong."""
        seconds = self._keys.timeout / SECOND
        try:
            request = await asyncio.to_thread(Request, self._name, self._keys)
            async with aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=request.tls or True),
                headers={"User-Agent": f"edge-gateway/{__version__}", "Accept-Encoding": "identity"},
                cookie_jar=aiohttp.DummyCookieJar(),
                # Only silence is limited: a slow link may take hours over a bundle.
                timeout=aiohttp.ClientTimeout(connect=seconds, sock_read=seconds),
                proxy=request.proxy,
            ) as session:
                found = await self._fetch(session, request)
            if found:
                await self._receiver.take(*found)
        except TimeoutError:
            return f"it sent nothing for {seconds:g} s"
        except GatewayError as error:
            return in_a_line(error)
        # A ValueError is a redirect to something that is no address.
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            return in_words(error)
        return None

    async def _fetch(
        self, session: aiohttp.ClientSession, request: Request
    ) -> tuple[bytes | None, dict[str, str]] | None:
        """None if it has not changed."""
        url, credentials, conditions = request.url, request.headers, self._receiver.seen.conditions
        for _ in range(MOST_REDIRECTS + 1):
            async with session.get(url, headers=credentials | conditions, allow_redirects=False) as response:
                if response.status == HTTPStatus.NOT_MODIFIED and conditions:
                    return None
                if response.status == HTTPStatus.OK:
                    return await _body(response, self._receiver.size_limit), _conditions(response)
                if response.status not in REDIRECTS or "Location" not in response.headers:
                    raise self._failure(response)
                before, url = url, url.join(_as_written(response.headers["Location"]))
            # Stores of releases send their downloads to other hosts, which must not see the credentials.
            if (url.scheme, url.host, url.port) != (before.scheme, before.host, before.port):
                if url.scheme != "https":
                    raise GatewayError("it redirects to another origin, which is not HTTPS")
                credentials = {}
        raise GatewayError(f"it redirects more than {MOST_REDIRECTS} times")

    def _failure(self, response: aiohttp.ClientResponse) -> GatewayError:
        problem = f"HTTP {response.status}"
        with suppress(ValueError):
            problem += f" {HTTPStatus(response.status).phrase}"
        if self._keys.way == "s3" and response.status in (HTTPStatus.MOVED_PERMANENTLY, HTTPStatus.BAD_REQUEST):
            problem += "; check `region`"
        if seconds := seconds_to_wait(response.headers.get("Retry-After", "")):
            self._not_before = time.monotonic() + seconds
            problem += f"; waiting {seconds:g} s, as it asks"
        return GatewayError(problem + REMEDIES.get(response.status, ""))


def _as_written(address: str) -> URL:
    """Spelling an escape in another way could void a signature."""
    return URL(address, encoded=address.isascii() and address.isprintable() and " " not in address)


async def _body(response: aiohttp.ClientResponse, most: int) -> bytes | None:
    """None if it is over the limit."""
    if (response.content_length or 0) > most:
        return None
    body = io.BytesIO()
    while chunk := await response.content.readany():
        if body.tell() + len(chunk) > most:
            return None
        body.write(chunk)
    content = body.getvalue()
    # Where the end of the connection is the end of the body, only the archive can tell that it was cut.
    is_framed = response.content_length is not None or "chunked" in response.headers.get("Transfer-Encoding", "")
    if not is_framed and (len(content) < 4 or (is_bundle(content) and not _has_its_end(body))):
        raise GatewayError("the body broke off")
    return content


def _has_its_end(archive: io.BytesIO) -> bool:
    try:
        return zipfile.is_zipfile(archive)
    except zipfile.BadZipFile:  # it has one, which the check will refuse
        return True


def _conditions(response: aiohttp.ClientResponse) -> dict[str, str]:
    usable = {
        name: value
        for name in ("ETag", "Last-Modified", "Date")
        if (value := response.headers.get(name, "")).isascii() and value.isprintable()
        if 0 < len(value) <= _LONGEST_VALIDATOR
    }
    if "ETag" in usable:
        return {"If-None-Match": usable["ETag"]}
    with suppress(KeyError, ValueError, TypeError, OverflowError):
        # A file that was changed in this very second may change again, and keep its time.
        if parsedate_to_datetime(usable["Last-Modified"]) < parsedate_to_datetime(usable["Date"]):
            return {"If-Modified-Since": usable["Last-Modified"]}
    return {}
