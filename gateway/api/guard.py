"""What every request passes: its origin, its token, its role, and the audit trail."""

import asyncio
import base64
import logging
from collections import Counter
from contextlib import suppress
from typing import cast

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.access.audit import Entry, Trail
from gateway.access.gist import cut, gist, gist_of_json
from gateway.access.keyring import Grant, Keyring
from gateway.access.roles import covers
from gateway.api.bodies import SMALL_BODY, Bodies
from gateway.api.caller import CALLER
from gateway.api.catalog import route_of
from gateway.api.connections import Connection
from gateway.api.origins import is_foreign
from gateway.api.replies import error_reply
from gateway.api.route import Route
from gateway.daemon.runner import Unavailable
from gateway.errors import ConfigError, GatewayError

log = logging.getLogger(__name__)

_SUBPROTOCOL_PREFIX = "bearer."
# A connection begins with less, which would slow a large body on a busy gateway.
_TRUSTED_READ_SIZE = 256 * 2**10
_NO_TOKEN = "send `Authorization: Bearer TOKEN`; the token is http.token, or in the file data_dir/token"
_WRONG_TOKEN = "the token is wrong, or has expired or been revoked"
_FOREIGN = "pages from another origin are refused; a reverse proxy must pass on the Host header, with its port"


class Guard:
    def __init__(self, keyring: Keyring, trail: Trail, max_body_size: int) -> None:
        self._keyring, self._trail, self._max_body_size = keyring, trail, max_body_size
        self._running: dict[asyncio.Task[object], tuple[web.Request, Route, Grant]] = {}
        self.counts = Counter(wrong_tokens=0, refused_for_role=0, refused_for_origin=0, bodies_too_large=0)
        self.bodies = Bodies(max_body_size)

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            response = await self._admit(request, handler)
        finally:
            # An idle connection keeps its last request.
            request._read_bytes = None
        if response.status == 413:
            self.counts["bodies_too_large"] += 1
        if not request.content.is_eof() and "Content-Encoding" in request.headers:
            # Otherwise the rest would be expanded, only to be thrown away.
            response.force_close()
            request.protocol.close()
        return response

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection, token = cast(Connection, request.protocol), _token(request)
        caller = self._keyring.find(token) if token else None
        connection.begin_request(caller is not None)
        route = route_of(request)
        if (refusal := await self._refusal(request, route, caller, bool(token))) is not None:
            return refusal
        if caller and route.role:
            request[CALLER] = caller
            self._running[task := cast("asyncio.Task[object]", asyncio.current_task())] = request, route, caller
            task.add_done_callback(self._forget)
        if route.action:
            return await self._audited(request, route, handler)
        return await self._answer(request, route, handler)

    def cut_off_the_revoked(self) -> None:
        """A change that has arrived whole is seen through, since stopping it halfway could do more harm."""
        for task, (request, route, caller) in list(self._running.items()):
            if self._keyring.holds(caller) or (route.action and request.content.is_eof()):
                continue
            del self._running[task]
            cast(Connection, request.protocol).drop()
            if not route.action:
                task.cancel()

    def _forget(self, task: "asyncio.Task[object]") -> None:
        self._running.pop(task, None)

    async def _refusal(
        self, request: web.Request, route: Route, caller: Grant | None, has_token: bool
    ) -> web.Response | None:
        if is_foreign(request):
            self.counts["refused_for_origin"] += 1
            return error_reply(403, _FOREIGN)
        if route.role is None or (caller and covers(caller.role, route.role)):
            return None
        if caller:
            self.counts["refused_for_role"] += 1
            reason = f"this needs the role {route.role}, and `{caller.name}` has {caller.role}"
            await self._trail.record_refusal(_entry(request, route, caller, reason, is_refusal=True))
            return error_reply(403, reason)
        if has_token:
            await self._note_stranger(request, route, _WRONG_TOKEN)
        return error_reply(401, _WRONG_TOKEN if has_token else _NO_TOKEN, {"WWW-Authenticate": "Bearer"})

    async def _note_stranger(self, request: web.Request, route: Route, reason: str) -> None:
        self.counts["wrong_tokens"] += 1
        log.warning("refused %s: %s", request.remote, reason)
        await self._trail.record_refusal(_entry(request, route, None, reason, is_refusal=True))

    async def _audited(self, request: web.Request, route: Route, handler: Handler) -> web.StreamResponse:
        error: str | None = "it was broken off, and may have taken effect"
        status = 500
        try:
            response = await self._answer(request, route, handler)
            status, error = response.status, _error_in(response)
            return response
        finally:
            if caller := request.get(CALLER):
                entry = _entry(request, route, caller, error)
                entry.details = gist(request.query, route.query)
                # Only a body that has come whole, so that this cannot wait.
                if route.body and request.content.at_eof():
                    with suppress(web.HTTPException, web.RequestPayloadError, ConnectionError):
                        entry.details |= gist_of_json(await request.read(), route.body)
                entry.target = entry.target or (cut(str(entry.details.pop("name", "")), 100) or None)
                await self._trail.record(entry, is_change=route.role not in (None, "read"))
            elif status == 401:
                await self._note_stranger(request, route, error or "")

    async def _answer(self, request: web.Request, route: Route, handler: Handler) -> web.StreamResponse:
        limit = self._max_body_size if route.role else min(self._max_body_size, SMALL_BODY)
        try:
            if (request.content_length or 0) > limit and not route.is_upload:
                raise web.HTTPRequestEntityTooLarge(limit, request.content_length or 0)
            if self.bodies.is_small(request):
                return await handler(request)
            if route.role and "Content-Encoding" not in request.headers:
                request.content.set_read_chunk_size(_TRUSTED_READ_SIZE)
            if route.is_upload:
                return await handler(request)
            async with self.bodies.holding(request, limit):
                return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            name = "http.max_body_size" if limit == self._max_body_size else "the limit of this route"
            return error_reply(413, f"the body is over {name}, {limit:,} bytes")
        except web.RequestPayloadError:
            return error_reply(400, "the body cannot be read: check its Content-Encoding")
        except web.HTTPClientError as error:
            return error_reply(error.status, f"{error.reason.lower()}: {request.method} {cut(request.path, 200)}")
        except Unavailable as error:
            return error_reply(503, str(error), {"Retry-After": "1"})
        except GatewayError as error:
            return error_reply(400 if isinstance(error, ConfigError) else 422, str(error))
        except ConnectionError:
            if request.transport and not request.transport.is_closing():
                raise
            return error_reply(408, "the connection was lost")


def _token(request: web.Request) -> str:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return given.strip()
    # A browser's WebSocket can set no other header.
    for offer in map(str.strip, request.headers.get("Sec-WebSocket-Protocol", "").split(",")):
        if offer.startswith(_SUBPROTOCOL_PREFIX):
            try:
                return base64.urlsafe_b64decode(offer.removeprefix(_SUBPROTOCOL_PREFIX) + "==").decode()
            except ValueError:
                return offer
    return ""


def _entry(
    request: web.Request, route: Route, caller: Grant | None, error: str | None, is_refusal: bool = False
) -> Entry:
    return Entry(
        name=caller.name if caller else None,
        role=caller.role if caller else None,
        address=request.remote,
        action=route.action or f"{route.method} {route.path}",
        target=cut("/".join(request.match_info.values()), 100) or None,
        outcome="refused" if is_refusal else "failed" if error else "done",
        error=error and cut(error),
    )


def _error_in(response: web.StreamResponse) -> str | None:
    if response.status < 400:
        return None
    body = response.body if isinstance(response, web.Response) else None
    with suppress(ValueError, KeyError, TypeError):
        return str(msgspec.json.decode(body if isinstance(body, bytes) else b"")["error"])
    return response.reason
