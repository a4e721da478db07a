"""The routes."""

import asyncio
import hmac
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.api.drains import DrainRoutes
from gateway.api.live import LiveRoutes
from gateway.api.models import ModelRoutes
from gateway.api.operations import OperationRoutes
from gateway.api.peers import PeerRoutes
from gateway.api.replies import error_reply, json_reply
from gateway.api.requests import MOST_EVENTS_PER_REQUEST, Requests
from gateway.config.settings import Settings
from gateway.core.answers import HELD
from gateway.core.log import Origin
from gateway.daemon.runner import Runner, Unavailable
from gateway.decode.json_format import as_strict_json
from gateway.errors import ConfigError, GatewayError, suggest
from gateway.store import reader
from gateway.topics import is_topic

QUERIES_AT_ONCE = 4


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    sql: str


class HttpServer:
    def __init__(
        self,
        runner: Runner,
        token: str,
        requests: Requests,
        routes: Sequence[OperationRoutes | ModelRoutes | PeerRoutes | DrainRoutes | LiveRoutes],
        status: Callable[[], dict[str, Any]],
    ) -> None:
        self._batches, self._requests, self._status = runner, requests, status
        self._token = token.encode()
        self._queries = asyncio.Semaphore(QUERIES_AT_ONCE)
        app = web.Application(middlewares=[self._guard], client_max_size=self._settings.http.max_body_size)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/v1/status", self._report)
        app.router.add_post("/v1/sql", self._sql)
        app.router.add_post("/v1/streams/{name}", self._post)
        app.router.add_get("/metrics", self._metrics)
        for each in routes:
            each.add_to(app.router)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, keepalive_timeout=75)

    @property
    def _settings(self) -> Settings:
        return self._batches.engine.site.settings

    async def start(self) -> int:
        """Gives the port."""
        await self._runner.setup()
        await web.TCPSite(self._runner, self._settings.http.host, self._settings.http.port).start()
        return int(self._runner.addresses[0][1])

    async def stop(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        has_token = scheme.lower() == "bearer" and hmac.compare_digest(
            given.strip().encode(errors="replace"), self._token
        )
        if not has_token and request.path != "/healthz":
            message = "send `Authorization: Bearer TOKEN`; the token is http.token, or in the file data_dir/token"
            return error_reply(401, message, {"WWW-Authenticate": "Bearer"})
        limit = self._settings.http.max_body_size
        try:
            if (request.content_length or 0) > limit and not (request.match_info.route.name or "").startswith("upload"):
                raise web.HTTPRequestEntityTooLarge(limit, request.content_length or 0)
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return error_reply(413, f"the body is over http.max_body_size, {limit:,} bytes")
        except web.RequestPayloadError:
            return error_reply(400, "the body cannot be read: check its Content-Encoding")
        except web.HTTPClientError as error:
            return error_reply(error.status, f"{error.reason.lower()}: {request.method} {request.path[:200]}")
        except Unavailable as error:
            return error_reply(503, str(error), {"Retry-After": "1"})
        except GatewayError as error:
            return error_reply(400 if isinstance(error, ConfigError) else 422, str(error))

    async def _health(self, request: web.Request) -> web.Response:
        stalled = self._batches.why_unacknowledged
        return json_reply({"status": "stalled", "reason": stalled}, 503) if stalled else json_reply({"status": "ok"})

    async def _report(self, request: web.Request) -> web.Response:
        return json_reply(self._status())

    async def _metrics(self, request: web.Request) -> web.Response:
        from gateway.api.metrics import exposition

        return web.Response(body=exposition(self._status()), headers={"Content-Type": "text/plain; version=0.0.4"})

    async def _post(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in self._settings.streams:
            return error_reply(404, f"there is no stream `{name[:100]}`. {suggest(name[:100], self._settings.streams)}")
        stream, origin = self._batches.engine.site.streams[name], Origin(name)
        if (topic := request.query.get("topic")) is not None:
            if not is_topic(topic) or (captures := stream.route(topic)) is None:
                return error_reply(400, f"stream `{name}` does not read the topic {topic[:200]!r}")
            origin = Origin(name, topic, captures)
        body = await request.read()
        events = None if stream.takes_lists else _split_list(body)
        if events is not None and len(events) > MOST_EVENTS_PER_REQUEST:
            return error_reply(413, f"the list has {len(events):,} events; the limit is {MOST_EVENTS_PER_REQUEST:,}")
        answers = await self._requests.submit(origin, [body] if events is None else [bytes(raw) for raw in events])
        shown = [{"error": answer} if isinstance(answer, str) else answer for answer in answers]
        status = 202 if any(answer is HELD for answer in answers) else 200
        if events is not None:
            return json_reply(shown, status)
        return json_reply(shown[0], 422 if isinstance(answers[0], str) else status)

    async def _sql(self, request: web.Request) -> web.StreamResponse:
        """JSON Lines: an object with the columns, a list for each row, and an object that ends it."""
        try:
            sql = msgspec.json.decode(await request.read(), type=_Query).sql
        except (ValueError, RecursionError) as error:
            return error_reply(400, f'the body must be {{"sql": "SELECT …"}}: {error}')
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        lines, rows, limits = msgspec.json.Encoder().encode_lines, 0, self._settings.limits
        try:
            # A client that stops reading would hold its snapshot, and the write-ahead log would grow.
            async with (
                self._queries,
                asyncio.timeout(limits.query_time / 1e6 + 1),
                reader.query(self._settings.database, sql, limits) as result,
            ):
                await response.prepare(request)
                await response.write(lines([{"columns": result.columns}]))
                async for batch in result.batches:
                    rows += len(batch)
                    await response.write(lines(batch))
            await response.write(lines([{"rows": rows}]))
        except GatewayError as error:
            if not response.prepared:
                raise
            await response.write(lines([{"error": str(error)}]))
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        return response


def _split_list(body: bytes) -> list[msgspec.Raw] | None:
    """None if the body is one event. So is a broken list, which lands in `rejects` whole."""
    if not body.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"["):
        return None
    for mend in (bytes, as_strict_json):
        try:
            return msgspec.json.decode(mend(body), type=list[msgspec.Raw])
        except (ValueError, RecursionError):
            continue
    return None
