"""Subscriptions over WebSocket and server-sent events."""

import asyncio
import itertools
import socket
from collections.abc import Coroutine
from contextlib import closing, suppress
from typing import Annotated, Any

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from gateway.errors import ConfigError, GatewayError
from gateway.live.hub import Hub
from gateway.live.outlet import Outlet
from gateway.live.subscription import Message
from gateway.live.wanted import Wanted

PROTOCOL = "edge-gateway"
_LARGEST_REQUEST = 16 * 2**10
_SECONDS_BETWEEN_HEARTBEATS = 20
# What waits in the kernel cannot be conflated, nor overtaken by an alarm.
_UNSENT_BYTES = 16 * 2**10
_Name = Annotated[str, msgspec.Meta(max_length=200)]


class _Subscribe(Wanted, kw_only=True):
    subscribe: _Name


class _Naming(msgspec.Struct):
    subscribe: _Name | None = None
    unsubscribe: _Name | None = None


class LiveRoutes:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._feeding: set[asyncio.Task[None]] = set()

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/v1/live", self._websocket, allow_head=False)
        router.add_get("/v1/live/{name}", self._events, allow_head=False)

    def close(self) -> None:
        for task in self._feeding:
            task.cancel()

    async def _websocket(self, request: web.Request) -> web.StreamResponse:
        websocket = web.WebSocketResponse(
            heartbeat=_SECONDS_BETWEEN_HEARTBEATS,
            protocols=[PROTOCOL],
            compress=False,
            max_msg_size=_LARGEST_REQUEST,
            writer_limit=_UNSENT_BYTES,
            timeout=1,
        )
        if not websocket.can_prepare(request).ok:
            raise ConfigError("this is for a WebSocket", "For server-sent events, GET /v1/live/NAME.")
        await websocket.prepare(request)

        async def send(_: Message, text: bytes) -> None:
            await websocket.send_frame(text, WSMsgType.TEXT)

        with closing(Outlet(self._hub)) as outlet:
            await self._until_one_ends(request, *outlet.works(send), self._listen(websocket, outlet))
        with suppress(TimeoutError):
            await asyncio.wait_for(websocket.close(code=WSCloseCode.GOING_AWAY), 1)
        _abort_if_unread(request)
        return websocket

    async def _listen(self, websocket: web.WebSocketResponse, outlet: Outlet) -> None:
        async for frame in websocket:
            if frame.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
                return
            name = None
            try:
                async with self._hub.heavy_turns.take():
                    naming = msgspec.json.decode(frame.data, type=_Naming)
                    if (name := naming.subscribe) is None and naming.unsubscribe is not None:
                        outlet.unsubscribe(naming.unsubscribe)
                    else:
                        outlet.subscribe(name, msgspec.json.decode(frame.data, type=_Subscribe))
            except (GatewayError, ValueError, RecursionError) as error:
                outlet.unsubscribe(name)
                await websocket.send_json({"id": name, "type": "error", "error": str(error)})

    async def _events(self, request: web.Request) -> web.StreamResponse:
        as_lines = request.query.get("format") == "lines"
        kind = "application/x-ndjson" if as_lines else "text/event-stream"
        headers = {"Content-Type": kind, "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        response, has_failed = web.StreamResponse(headers=headers), asyncio.Event()

        async def send(message: Message, text: bytes) -> None:
            await response.write(text + b"\n" if as_lines else _as_event(message, text))
            if message["type"] == "error":
                has_failed.set()

        async def beat() -> None:
            """It also finds out that the client has gone."""
            for second in itertools.count(1):
                with suppress(TimeoutError):
                    await asyncio.wait_for(has_failed.wait(), 1)
                if has_failed.is_set() or not request.transport:
                    return
                if second % _SECONDS_BETWEEN_HEARTBEATS == 0:
                    await response.write(b'{"type":"heartbeat"}\n' if as_lines else b":\n\n")

        with closing(Outlet(self._hub)) as outlet:
            async with self._hub.heavy_turns.take():
                outlet.subscribe(None, _wanted(request))
            await response.prepare(request)
            await self._until_one_ends(request, *outlet.works(send), beat())
        _abort_if_unread(request)
        return response

    async def _until_one_ends(self, request: web.Request, *works: Coroutine[Any, Any, None]) -> None:
        if request.transport and (connection := request.transport.get_extra_info("socket")):
            with suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        tasks = {asyncio.create_task(work) for work in works}
        self._feeding |= tasks
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in (task for task in ended if not task.cancelled()):
                with suppress(ConnectionError):
                    task.result()
        finally:
            self._feeding -= tasks
            for task in tasks:
                task.cancel()


def _as_event(message: Message, text: bytes) -> bytes:
    # A copy that is cut off within its snapshot must not be resumed.
    cursor = "" if message["type"] == "snapshot" else message.get("cursor")
    return (b"" if cursor is None else f"id: {cursor}\n".encode()) + b"data: %b\n\n" % text


def _abort_if_unread(request: web.Request) -> None:
    """Closing would wait for ever for a client that does not read."""
    if request.transport and request.transport.get_write_buffer_size():
        request.transport.abort()


def _wanted(request: web.Request) -> Wanted:
    query: dict[str, Any] = {**request.query, "from": request.match_info["name"]}
    if query.pop("format", "lines") != "lines":
        raise ConfigError("`format` can only be `lines`", "Leave it out for server-sent events.")
    if "key" in query:
        query["key"] = request.query.getall("key")
    for name in query.keys() & {"by", "columns"}:
        query[name] = [each.strip() for each in query[name].split(",") if each.strip()]
    if "Last-Event-ID" in request.headers:
        query["after"] = request.headers["Last-Event-ID"]
    try:
        return msgspec.convert(query, Wanted)
    except msgspec.ValidationError as error:
        raise ConfigError(f"the query is not what this route takes: {error}") from None
