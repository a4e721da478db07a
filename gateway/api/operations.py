"""The routes by which operators change a running gateway."""

import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web

from gateway.api.replies import error_reply, json_reply
from gateway.daemon.runner import Runner
from gateway.errors import ConfigError, GatewayError
from gateway.operations.alarms import Acknowledgements, alarms_query
from gateway.operations.holding import Holding
from gateway.operations.retries import Retries
from gateway.operations.tables import LARGEST_UPLOAD, UPLOAD_PREFIX, load_table
from gateway.store import reader
from gateway.values import INT_MAX

Body = TypeVar("Body")
_Positive = Annotated[int, msgspec.Meta(gt=0, le=INT_MAX)]


class Skip(msgspec.Struct, forbid_unknown_fields=True):
    count: _Positive | None = None


class Retry(msgspec.Struct, forbid_unknown_fields=True):
    seqs: list[_Positive] = []
    stream: str | None = None


class Acknowledge(msgspec.Struct, forbid_unknown_fields=True):
    key: str | int | None = None


@dataclass
class OperationRoutes:
    runner: Runner
    holding: Holding
    retries: Retries
    acknowledgements: Acknowledgements
    reload: Callable[[], Awaitable[None]]

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_post("/v1/tables/{name}", self._load_table)
        router.add_post("/v1/streams/{name}/pause", self._pause)
        router.add_post("/v1/streams/{name}/resume", self._resume)
        router.add_post("/v1/streams/{name}/skip", self._skip)
        router.add_post("/v1/rejects/retry", self._retry)
        router.add_post("/v1/reload", self._reload)
        router.add_get("/v1/alarms", self._list_alarms)
        router.add_post("/v1/alarms/{name}/ack", self._acknowledge)

    async def _load_table(self, request: web.Request) -> web.Response:
        """The body is the file, which is spooled to disk. Its name says how to read it."""
        name, shown = request.match_info["name"], request.query.get("file", "upload.csv")
        suffixes = "".join(suffix for suffix in Path(shown[-100:]).suffixes[-2:] if suffix[1:].isalnum())
        data_dir = self.runner.engine.site.settings.data_dir
        try:
            with tempfile.NamedTemporaryFile(prefix=UPLOAD_PREFIX, suffix=suffixes, dir=data_dir) as spool:
                async for chunk in request.content.iter_any():
                    if spool.tell() + len(chunk) > LARGEST_UPLOAD:
                        return error_reply(413, f"the file is over {LARGEST_UPLOAD:,} bytes")
                    spool.write(chunk)
                spool.flush()
                return json_reply(await self.runner.between_batches(lambda: self._load(name, spool.name, shown)))
        except OSError as error:
            raise GatewayError(f"cannot store the file in {data_dir}: {error.strerror or error}") from None

    def _load(self, name: str, spool: str, shown: str) -> dict[str, Any]:
        engine = self.runner.engine
        try:
            return load_table(engine.site, engine.db, name, Path(spool))
        except GatewayError as error:
            raise type(error)(str(error).replace(spool, shown).replace(Path(spool).name, shown)) from None

    async def _pause(self, request: web.Request) -> web.Response:
        return json_reply(await self.holding.set_paused(request.match_info["name"], True))

    async def _resume(self, request: web.Request) -> web.Response:
        return json_reply(await self.holding.set_paused(request.match_info["name"], False))

    async def _skip(self, request: web.Request) -> web.Response:
        return json_reply(await self.holding.skip(request.match_info["name"], (await parsed_body(request, Skip)).count))

    async def _retry(self, request: web.Request) -> web.Response:
        body = await parsed_body(request, Retry)
        return json_reply(await self.retries.retry(body.seqs, body.stream))

    async def _reload(self, request: web.Request) -> web.Response:
        await self.reload()
        return json_reply({"reloaded": str(self.runner.engine.site.settings.file)})

    async def _list_alarms(self, request: web.Request) -> web.Response:
        settings, with_cleared = self.runner.engine.site.settings, request.query.get("all") in ("", "1", "true")
        async with reader.query(settings.database, alarms_query(with_cleared), settings.limits) as result:
            rows = [row async for batch in result.batches for row in batch]
        return json_reply([dict(zip(result.columns, row, strict=True)) for row in rows])

    async def _acknowledge(self, request: web.Request) -> web.Response:
        name, key = request.match_info["name"], (await parsed_body(request, Acknowledge)).key
        count = await self.acknowledgements.acknowledge(name, None if key is None else str(key))
        return json_reply({"acknowledged": count})


async def parsed_body(request: web.Request, shape: type[Body]) -> Body:
    try:
        return msgspec.json.decode(await request.read() or b"{}", type=shape)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the body is not what this route takes: {error}") from None
