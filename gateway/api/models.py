"""The routes that update models."""

import asyncio
from typing import Annotated, Literal

import msgspec
from aiohttp import web

from gateway.api.operations import parsed_body
from gateway.api.replies import error_reply, json_reply
from gateway.bundles.format import too_large
from gateway.errors import ConfigError
from gateway.lifecycle import changes
from gateway.lifecycle.models import Models

_UPLOADS_AT_ONCE = 2
_SECONDS_OF_SILENCE = 60
_Share = Annotated[float, msgspec.Meta(gt=0, lt=1)]


class Push(msgspec.Struct, forbid_unknown_fields=True):
    stage: Literal["shadow", "canary", "live"] | None = None
    canary: _Share | None = None


class Promote(msgspec.Struct, forbid_unknown_fields=True):
    version: str | int | None = None
    canary: _Share | None = None


class ModelRoutes:
    def __init__(self, models: Models) -> None:
        self._models, self._uploads = models, asyncio.Semaphore(_UPLOADS_AT_ONCE)

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/v1/models", self._list)
        router.add_post("/v1/models/{name}", self._push)
        router.add_post("/v1/models/{name}/promote", self._promote)
        router.add_post("/v1/models/{name}/rollback", self._roll_back)

    async def _list(self, request: web.Request) -> web.Response:
        return json_reply([each.status() for each in self._models.supervisors.values()])

    async def _push(self, request: web.Request) -> web.Response:
        """The body is the bundle."""
        supervisor = self._models.find(request.match_info["name"])
        keeper, limit = supervisor.keeper, supervisor.keeper.settings.limits.model_size
        try:
            wanted = msgspec.convert(dict(request.query), Push, strict=False)
        except ValueError as error:
            raise ConfigError(f"the query is not what this route takes: {error}") from None
        if wanted.canary and wanted.stage in ("shadow", "live"):
            raise ConfigError(f"`canary` cannot go with the stage {wanted.stage}")
        origin = f"a push from {request.remote}"
        async with self._uploads:
            try:
                content = None if (request.content_length or 0) > limit else await _read(request, limit)
            except (TimeoutError, ConnectionError):
                return error_reply(408, "the bundle stopped coming")
            if content is None:
                return error_reply(413, str(keeper.refused(origin, too_large(limit))))
            is_new = await keeper.offer(content, origin, wanted.stage, wanted.canary)
        return json_reply(supervisor.status() | {"changed": is_new})

    async def _promote(self, request: web.Request) -> web.Response:
        supervisor, body = self._models.find(request.match_info["name"]), await parsed_body(request, Promote)
        version, on_probation = (
            None if body.version is None else str(body.version),
            supervisor.keeper.config.updates.probation > 0,
        )
        await supervisor.keeper.change(lambda state: changes.promoted(state, version, body.canary, on_probation))
        return json_reply(supervisor.status())

    async def _roll_back(self, request: web.Request) -> web.Response:
        supervisor = self._models.find(request.match_info["name"])
        await supervisor.keeper.roll_back()
        return json_reply(supervisor.status())


async def _read(request: web.Request, limit: int) -> bytes | None:
    chunks, size = [], 0
    while chunk := await asyncio.wait_for(request.content.readany(), _SECONDS_OF_SILENCE):
        chunks.append(chunk)
        if (size := size + len(chunk)) > limit:
            return None
    return b"".join(chunks)
