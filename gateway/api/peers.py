"""The routes by which operators make and change a site of several gateways."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import msgspec
from aiohttp import web

from gateway.api.operations import parsed_body
from gateway.api.replies import json_reply

if TYPE_CHECKING:
    from gateway.peers.operations import PeerOperations


class Member(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    address: str


class Join(msgspec.Struct, forbid_unknown_fields=True):
    invitation: str
    rows: Literal["replace", "merge"] | None = None


class Remove(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    force: bool = False


@dataclass
class PeerRoutes:
    operations: "PeerOperations"

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/v1/peers", self._list)
        router.add_post("/v1/peers/create", self._create)
        router.add_post("/v1/peers/invite", self._invite)
        router.add_post("/v1/peers/join", self._join)
        router.add_post("/v1/peers/remove", self._remove)

    async def _list(self, request: web.Request) -> web.Response:
        return json_reply(self.operations.status())

    async def _create(self, request: web.Request) -> web.Response:
        body = await parsed_body(request, Member)
        return json_reply(await self.operations.create(body.name, body.address))

    async def _invite(self, request: web.Request) -> web.Response:
        body = await parsed_body(request, Member)
        invitation = await self.operations.invite(body.name, body.address)
        return json_reply({"invitation": invitation})

    async def _join(self, request: web.Request) -> web.Response:
        body = await parsed_body(request, Join)
        return json_reply(await self.operations.join(body.invitation, body.rows))

    async def _remove(self, request: web.Request) -> web.Response:
        body = await parsed_body(request, Remove)
        return json_reply(await self.operations.remove(body.name, body.force))
