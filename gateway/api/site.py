"""The routes that tell what a site consists of, and what has happened in it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from gateway.api.replies import json_reply
from gateway.daemon.runner import Runner
from gateway.errors import ConfigError
from gateway.operations.description import describe_site
from gateway.operations.history import MOST_REJECTS, MOST_ROWS, HistoryQuestion, history, rejects
from gateway.operations.why import why
from gateway.values import INT_MAX

SEARCHES_AT_ONCE = 2
_USUAL_ROWS, _USUAL_REJECTS = 600, 50


class SiteRoutes:
    def __init__(self, runner: Runner, own_name: Callable[[], str]) -> None:
        self._runner, self._own_name = runner, own_name
        self._searches = asyncio.Semaphore(SEARCHES_AT_ONCE)

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/v1/site", self._describe)
        router.add_get("/v1/history/{name}", self._history)
        router.add_get("/v1/rejects", self._rejects)
        router.add_get("/v1/alarms/{name}/why", self._why)

    async def _describe(self, request: web.Request) -> web.Response:
        return json_reply(describe_site(self._runner.engine.site, self._own_name()))

    async def _history(self, request: web.Request) -> web.Response:
        question = HistoryQuestion(
            request.match_info["name"],
            [_text(each) for each in request.query.getall("key", [])],
            _names(request, "by"),
            _names(request, "columns"),
            _number(request, "around", 0),
            _number(request, "rows", 1, MOST_ROWS) or _USUAL_ROWS,
        )
        return await self._search(request, partial(history, self._runner.engine.site, question))

    async def _rejects(self, request: web.Request) -> web.Response:
        database, stream = self._runner.engine.site.settings.database, _text(request.query.get("stream", ""))
        limit, before = _number(request, "limit", 1, MOST_REJECTS) or _USUAL_REJECTS, _number(request, "before", 0)
        return await self._search(request, partial(rejects, database, stream, limit, before))

    async def _why(self, request: web.Request) -> web.Response:
        if (seq := _number(request, "seq", 0)) is None:
            raise ConfigError("`seq` is missing", "It is the alarm's `_seq`.")
        name, key = request.match_info["name"], request.query.get("key")
        return await self._search(request, partial(why, self._runner.engine.site, name, seq, key and _text(key)))

    async def _search(self, request: web.Request, search: Callable[[], Any]) -> web.Response:
        async with self._searches:
            # Someone who clicks through pages leaves questions behind that nobody waits for.
            is_awaited = request.transport is not None
            body = await asyncio.to_thread(lambda: msgspec.json.encode(search())) if is_awaited else b""
        return web.Response(body=body, content_type="application/json")


def _text(value: str) -> str:
    """A URL can hold bytes that are not UTF-8."""
    return value.encode(errors="replace").decode()


def _names(request: web.Request, key: str) -> list[str] | None:
    return _text(text).split(",") if (text := request.query.get(key)) else None


def _number(request: web.Request, key: str, least: int, most: int = INT_MAX) -> int | None:
    if not (text := request.query.get(key)):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most):
        raise ConfigError(f"`{key}` must be a whole number from {least} to {most:,}")
    return int(text)
