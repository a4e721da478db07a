"""The routes of `gateway drain`."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
from aiohttp import web

from gateway.api.operations import parsed_body
from gateway.api.replies import json_reply
from gateway.drains.service import Drains


class Flush(msgspec.Struct, forbid_unknown_fields=True):
    drain: str | None = None
    timeout_seconds: Annotated[float, msgspec.Meta(ge=0)] = 60


@dataclass
class DrainRoutes:
    drains: Drains

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_post("/v1/drains/flush", self._flush)
        router.add_post("/v1/drains/{name}/retry", self._retry)
        router.add_post("/v1/drains/{name}/discard", self._discard)

    async def _flush(self, request: web.Request) -> web.Response:
        body = await parsed_body(request, Flush)
        return json_reply({"flushed": await self.drains.flush(body.drain, body.timeout_seconds)})

    async def _retry(self, request: web.Request) -> web.Response:
        return json_reply({"retrying": await self.drains.retry(request.match_info["name"])})

    async def _discard(self, request: web.Request) -> web.Response:
        return json_reply({"discarded": await self.drains.discard(request.match_info["name"])})
