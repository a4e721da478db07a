"""Sends a bundle to a gateway or to a topic."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable

import aiohttp
import msgspec

from gateway import __version__
from gateway.bundles.format import Refusal
from gateway.errors import GatewayError
from gateway.lifecycle.fetching.fleet import Door, Topic
from gateway.lifecycle.fetching.visit import Visit
from gateway.sources.http import in_words
from gateway.sources.mqtt.client import LeanClient
from gateway.sources.mqtt.handshake import VersionChoice
from gateway.sources.mqtt.link import Login
from gateway.times import SECOND

_SECONDS_TO_CONNECT = 15
_PIECE_BYTES = 2**16
_LARGEST_ANSWER = 2**20
# A PUBLISH has at most this much besides its topic and payload, and the protocol allows it so much in all.
_PUBLISH_HEAD_BYTES, _LARGEST_PACKET = 10, 2**28


class Answer(msgspec.Struct):
    """The part of a model's status that a push shows."""

    name: str
    changed: bool
    live: str | None = None
    candidate: str | None = None
    trial: str | None = None
    share: float | None = None
    previous: str | None = None


class _Error(msgspec.Struct):
    error: str


async def post(door: Door, model: str, content: bytes, query: dict[str, str], seconds: float) -> Answer:
    """The answer is read while the bundle is being sent, so an early refusal is heard. `seconds` limits silence."""
    loop = asyncio.get_running_loop()
    headers = door.headers | {"Content-Length": str(len(content)), "User-Agent": f"edge-gateway/{__version__}"}
    try:
        async with (
            asyncio.timeout(seconds) as silence,
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=door.tls or True),
                timeout=aiohttp.ClientTimeout(connect=_SECONDS_TO_CONNECT),
            ) as session,
            session.post(
                f"{door.url}/v1/models/{model}",
                params=query,
                headers=headers,
                data=_pieces(content, lambda: None if silence.expired() else silence.reschedule(loop.time() + seconds)),
                allow_redirects=False,
            ) as response,
        ):
            body = bytearray()
            while len(body) < _LARGEST_ANSWER and (chunk := await response.content.readany()):
                body += chunk
    except aiohttp.ConnectionTimeoutError:
        raise GatewayError(f"cannot connect: no answer within {_SECONDS_TO_CONNECT} s") from None
    except TimeoutError:
        raise GatewayError(f"no answer for {seconds:g} s; it may yet take the bundle, so push again to see") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
        raise GatewayError(in_words(error)) from None
    return _understood(response.status, bytes(body))


async def _pieces(content: bytes, on_progress: Callable[[], None]) -> AsyncIterator[bytes]:
    for at in range(0, len(content), _PIECE_BYTES):
        yield content[at : at + _PIECE_BYTES]
        on_progress()
        await asyncio.sleep(0)


def _understood(status: int, body: bytes) -> Answer:
    if status == 401:
        raise GatewayError("it does not accept the token")
    try:
        if status == 200:
            return msgspec.json.decode(body, type=Answer)
        error = msgspec.json.decode(body, type=_Error).error
    except (ValueError, RecursionError):
        if status == 413:
            raise Refusal("it is too large for a proxy in front of the gateway (HTTP 413)") from None
        raise GatewayError(f"its answer, HTTP {status}, is not a gateway's") from None
    raise Refusal(error.removeprefix("refused: ")) if error.startswith("refused: ") else GatewayError(error)


async def publish(target: Topic, content: bytes, seconds: float) -> None:
    """As a retained message. It returns once the broker has acknowledged that."""
    version, login = VersionChoice(None), target.login
    # No ping can pass a bundle that is on its way.
    login.config.keep_alive = round(max(seconds, 60) * SECOND)
    while True:
        visit = _visit(login, version.speaks_v5)
        try:
            await visit.link.open()
            await _until(visit, lambda now: now.is_subscribed, min(seconds, _SECONDS_TO_CONNECT))
            if visit.is_subscribed:
                return await _retain(visit, target.topic, content, seconds)
        finally:
            visit.leave()
        # It takes a second hang-up to fall back.
        may_be_old = version.speaks_v5 and visit.answer is None and visit.link.was_hung_up
        if not version.falls_back_after(visit) and not may_be_old:
            raise GatewayError(visit.link.lost.result())


def _visit(login: Login, speaks_v5: bool) -> Visit:
    return Visit(login, LeanClient(f"push-{secrets.token_hex(8)}", speaks_v5, _LARGEST_ANSWER), [], lambda: None)


async def _retain(visit: Visit, topic: str, content: bytes, seconds: float) -> None:
    largest = getattr(visit.told, "MaximumPacketSize", _LARGEST_PACKET)
    if len(content) + len(topic.encode()) + _PUBLISH_HEAD_BYTES > largest:
        raise Refusal(f"it is too large for the broker, which takes packets of up to {largest:,} bytes")
    if not getattr(visit.told, "RetainAvailable", True):
        raise GatewayError("the broker does not retain messages")
    visit.retain(topic, content)
    await _until(visit, lambda now: now.link.client.confirmed, seconds)
    if not (answers := visit.answers()):
        hint = f"; {len(content):,} bytes may be too large for it" * visit.link.was_hung_up
        raise GatewayError(visit.link.lost.result() + hint)
    if answers[0]:
        raise Refusal(f"the broker does not take it: {answers[0]}")


async def _until(visit: Visit, condition: Callable[[Visit], object], seconds: float) -> None:
    """Or until the link is lost."""
    while not condition(visit) and not visit.link.lost.done():
        unsent = len(visit.link.client.unsent)
        if not await visit.wait(seconds) and unsent == len(visit.link.client.unsent):
            visit.link.close("the broker does not answer")
