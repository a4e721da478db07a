"""The routes of alarm rules."""

from dataclasses import dataclass, field

from aiohttp import web

from gateway.api.operations import parsed_body
from gateway.api.replies import json_reply
from gateway.rules.keeping import Rules
from gateway.rules.listing import list_rules
from gateway.rules.preview import Previews
from gateway.rules.rule import ListedRule


@dataclass
class RuleRoutes:
    rules: Rules
    _previews: Previews = field(default_factory=Previews)

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/v1/rules", self._list)
        router.add_post("/v1/rules/preview", self._preview)
        router.add_put("/v1/rules/{name}", self._put)
        router.add_delete("/v1/rules/{name}", self._delete)

    async def _list(self, request: web.Request) -> web.Response:
        return json_reply(list_rules(self.rules.book))

    async def _preview(self, request: web.Request) -> web.Response:
        rule = (await parsed_body(request, ListedRule)).plain()
        site, engine = self.rules.book.filed, self.rules.runner.engine
        report = await self._previews.run(site, engine, rule, lambda: request.transport is not None)
        return web.Response(body=report, content_type="application/json")

    async def _put(self, request: web.Request) -> web.Response:
        name, rule = request.match_info["name"], (await parsed_body(request, ListedRule)).plain()
        book = await self.rules.put(name, rule)
        return json_reply(next(each for each in list_rules(book) if each.name == name))

    async def _delete(self, request: web.Request) -> web.Response:
        name = request.match_info["name"].encode(errors="replace").decode()
        await self.rules.remove(name)
        return json_reply({"removed": name})
