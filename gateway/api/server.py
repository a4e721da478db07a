"""The HTTP server: the port, the guard, and the routes behind it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from gateway import __version__
from gateway.access.audit import FOLDER, Entry, Trail
from gateway.access.keyring import Keyring
from gateway.api.access import AccessRoutes
from gateway.api.connections import Listener
from gateway.api.events import EventRoutes
from gateway.api.guard import Guard
from gateway.api.metrics import MetricRoutes
from gateway.api.openapi import description
from gateway.api.origins import add_headers
from gateway.api.replies import json_reply
from gateway.api.requests import Requests
from gateway.api.route import Routes
from gateway.api.sql import SqlRoutes
from gateway.daemon.runner import Runner
from gateway.tls import http_certificate

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_ROUNDS = 1


class HttpServer:
    def __init__(
        self,
        runner: Runner,
        token: str,
        requests: Requests,
        routes: Sequence[Routes],
        status: Callable[[], dict[str, Any]],
    ) -> None:
        self._batches, self._requests, self._status = runner, requests, status
        settings = runner.engine.site.settings
        self.listener = Listener(settings.http, http_certificate(settings.http))
        self.trail = Trail(settings.data_dir, settings.http.audit_size)
        self._keyring = Keyring(settings.data_dir / FOLDER / "tokens.json", token, settings.http)
        self._guard = Guard(self._keyring, self.trail, settings.http.max_body_size)
        self._sql = SqlRoutes(lambda: runner.engine.site.settings)
        self._stopping = asyncio.Event()
        self._rounds: asyncio.Task[None] | None = None
        metrics = MetricRoutes(runner, status)
        app = web.Application(
            middlewares=[metrics.count, self._guard.admit], client_max_size=settings.http.max_body_size
        )
        app.on_response_prepare.append(add_headers)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/v1/status", self._report)
        app.router.add_get("/v1/openapi.json", self._describe)
        access = AccessRoutes(self._keyring, self.trail, self._guard.cut_off_the_revoked)
        own: list[Routes] = [EventRoutes(runner, requests), self._sql, access, metrics]
        for each in [*own, *routes]:
            each.add_to(app.router)
        self._runner = web.AppRunner(app, shutdown_timeout=1)

    async def start(self) -> int:
        """Gives the port."""
        if warning := self.listener.config.warning:
            log.warning("%s", warning)
        await self._runner.setup()
        assert self._runner.server
        port = self.listener.start(self._runner.server)
        self._rounds = asyncio.create_task(self._make_rounds())
        await self.trail.record(Entry(action="start", target=__version__))
        return port

    async def stop(self, failure: BaseException | None) -> None:
        self.listener.stop()
        await self._runner.cleanup()
        self._sql.queries.close()
        self._stopping.set()
        if self._rounds:
            await self._rounds
            await self._keep_up(is_stopping=True)
            await self.trail.record(Entry.of("stop", failure))

    def counts(self) -> dict[str, int]:
        return {
            "connections": len(self.listener.connections),
            "connections_timed_out": self.listener.timed_out,
            "connections_turned_away": self.listener.turned_away,
            "malformed_requests": self.listener.malformed,
            "bodies_turned_away": self._guard.bodies.turned_away,
            "events_turned_away": self._requests.refused,
            "queries_turned_away": self._sql.queries.turned_away,
            "sessions": len(self._keyring.sessions()),
            **self._guard.counts,
            "audit_unwritten": self.trail.unwritten,
            "audit_lost": self.trail.lost,
        }

    async def _make_rounds(self) -> None:
        while not self._stopping.is_set():
            self._guard.cut_off_the_revoked()
            await self._keep_up()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _SECONDS_BETWEEN_ROUNDS)

    async def _keep_up(self, is_stopping: bool = False) -> None:
        await self._keyring.keep_up(is_stopping)
        await self.trail.keep_up(is_stopping)

    async def _health(self, request: web.Request) -> web.Response:
        stalled = self._batches.why_unacknowledged
        return json_reply({"status": "stalled", "reason": stalled}, 503) if stalled else json_reply({"status": "ok"})

    async def _report(self, request: web.Request) -> web.Response:
        return json_reply(self._status())

    async def _describe(self, request: web.Request) -> web.Response:
        return json_reply(await asyncio.to_thread(description, self._batches.engine.site))
