"""`GET /metrics`, and the counting of requests."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.daemon.runner import Runner
from gateway.metrics.histogram import Histogram
from gateway.store.scan import scanning

# Anyone can make up a path or a method, so all that match no route count as one.
_NO_ROUTE = ("other", "other")
# These last for as long as the client likes.
_SUBSCRIPTIONS = "/v1/live"


class MetricRoutes:
    def __init__(self, runner: Runner, status: Callable[[], dict[str, Any]]) -> None:
        self._runner, self._status = runner, status
        self._requests: Counter[tuple[str, ...]] = Counter()
        self._seconds: dict[tuple[str, ...], Histogram] = defaultdict(Histogram)

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/metrics", self._report)

    @web.middleware
    async def count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        began, route = time.monotonic(), request.match_info.route
        labels = (route.method, route.resource.canonical) if route.resource is not None else _NO_ROUTE
        try:
            response = await handler(request)
        except Exception as error:
            self._note(labels, error.status if isinstance(error, web.HTTPException) else 500, began)
            raise
        self._note(labels, response.status, began)
        return response

    def _note(self, labels: tuple[str, str], status: int, began: float) -> None:
        self._requests[*labels, f"{status // 100}xx"] += 1
        if not labels[1].startswith(_SUBSCRIPTIONS):
            self._seconds[labels].observe(time.monotonic() - began)

    async def _report(self, request: web.Request) -> web.Response:
        # Many sites have no Prometheus.
        from gateway.metrics.exposition import Report

        site = self._runner.engine.site
        alarms: dict[tuple[str, ...], int] = {(plan.name, plan.config.severity): 0 for plan in site.alarms}
        alarms |= await asyncio.to_thread(_open_alarms, site.settings.database)
        report = Report(self._status(), self._runner.timings, alarms, self._seconds, self._requests)
        return web.Response(body=report.text(), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


def _open_alarms(database: Path) -> dict[tuple[str, ...], int]:
    with scanning(database) as db:
        rows = db.execute("SELECT name, severity, count(*) FROM alarms WHERE cleared_at IS NULL GROUP BY 1, 2")
        return {(name, severity): count for name, severity, count in rows}
