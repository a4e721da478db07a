"""The routes for signing in, for tokens, and for the audit trail."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
from aiohttp import web

from gateway.access.audit import MOST_LISTED, Trail
from gateway.access.keyring import Grant, Keyring
from gateway.access.roles import Role, covers
from gateway.api.caller import CALLER
from gateway.api.operations import parsed_body
from gateway.api.origins import own_origin
from gateway.api.replies import error_reply, json_reply
from gateway.errors import ConfigError
from gateway.times import SECOND, format_time, parse_duration

# Anyone may send one.
_LARGEST_SIGN_IN = 1_024


class SignIn(msgspec.Struct, forbid_unknown_fields=True):
    code: str


class NewLink(msgspec.Struct, forbid_unknown_fields=True):
    role: Role | None = None
    reusable: bool = False


class NewToken(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    role: Role
    expires: Annotated[str, msgspec.Meta(max_length=100, examples=["90d"])] | None = None


class AuditQuery(msgspec.Struct, forbid_unknown_fields=True):
    limit: Annotated[int, msgspec.Meta(ge=1, le=MOST_LISTED)] = 100


class Identity(msgspec.Struct):
    name: str
    role: Role


class Session(Identity):
    token: str


class Link(msgspec.Struct):
    code: str
    url: str
    role: Role
    expires_in_seconds: int | None


class Token(Identity):
    created_at: str
    # By the box's clock as it is now.
    expires_at: str | None
    expired: bool
    sessions: int


class MadeToken(Token):
    token: str


@dataclass
class AccessRoutes:
    keyring: Keyring
    trail: Trail
    on_revoking: Callable[[], None]

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/v1/session", self._identify)
        router.add_post("/v1/session", self._sign_in)
        router.add_delete("/v1/session", self._sign_out)
        router.add_post("/v1/session/links", self._create_link)
        router.add_get("/v1/tokens", self._list_tokens)
        router.add_post("/v1/tokens", self._create_token)
        router.add_delete("/v1/tokens/{name}", self._revoke)
        router.add_get("/v1/audit", self._audit)

    async def _identify(self, request: web.Request) -> web.Response:
        return json_reply(Identity(request[CALLER].name, request[CALLER].role))

    async def _sign_in(self, request: web.Request) -> web.Response:
        try:
            body = await parsed_body(request.clone(client_max_size=_LARGEST_SIGN_IN), SignIn)
        except web.HTTPRequestEntityTooLarge:
            return error_reply(413, f"the body is over {_LARGEST_SIGN_IN:,} bytes")
        if not (issued := await self.keyring.sign_in(body.code)):
            reason = "the link is wrong, used or too old; `gateway console` prints a new one"
            return error_reply(401, reason, {"WWW-Authenticate": "Bearer"})
        token, session = issued
        request[CALLER] = session
        return json_reply(Session(session.name, session.role, token))

    async def _sign_out(self, request: web.Request) -> web.Response:
        """A token that was pasted into the page stays valid, since others may use it."""
        if is_session := request[CALLER].kind == "session":
            try:
                await self.keyring.end(request[CALLER])
            finally:
                self.on_revoking()
        return json_reply({"ended": is_session})

    async def _create_link(self, request: web.Request) -> web.Response:
        body, caller = await parsed_body(request, NewLink), request[CALLER]
        if not covers(caller.role, role := body.role or caller.role):
            return error_reply(403, f"this needs the role {role}, and `{caller.name}` has {caller.role}")
        code, link = self.keyring.create_link(caller, role, body.reusable)
        seconds = None if link.until is None else round((link.until - self.keyring.clock.now().age) / SECOND)
        return json_reply(Link(code, f"{own_origin(request)}/#signin={code}", role, seconds))

    async def _list_tokens(self, request: web.Request) -> web.Response:
        sessions = Counter(session.name for session in self.keyring.sessions())
        return json_reply([self._shown(token, sessions[token.name]) for token in self.keyring.tokens()])

    async def _create_token(self, request: web.Request) -> web.Response:
        body = await parsed_body(request, NewToken)
        secret, token = await self.keyring.create_token(body.name, body.role, _life(body.expires))
        return json_reply(MadeToken(**msgspec.structs.asdict(self._shown(token, 0)), token=secret))

    async def _revoke(self, request: web.Request) -> web.Response:
        try:
            await self.keyring.revoke(name := request.match_info["name"])
        finally:
            self.on_revoking()
        return json_reply({"revoked": name})

    async def _audit(self, request: web.Request) -> web.Response:
        try:
            query = msgspec.convert(dict(request.query), AuditQuery, strict=False)
        except ValueError as error:
            raise ConfigError(f"the query is not what this route takes: {error}") from None
        return json_reply(await self.trail.newest(query.limit))

    def _shown(self, token: Grant, sessions: int) -> Token:
        now = self.keyring.clock.now()
        expires_at = None if token.until is None else _to_the_second(now.wall + token.until - now.age)
        is_expired = not self.keyring.holds(token)
        return Token(token.name, token.role, _to_the_second(token.created_at), expires_at, is_expired, sessions)


def _to_the_second(time: int) -> str:
    return str(format_time(time // SECOND * SECOND))


def _life(expires: str | None) -> int | None:
    try:
        life = None if expires is None else parse_duration(expires)
    except ValueError as error:
        raise ConfigError(str(error), key="expires") from None
    if life == 0:
        raise ConfigError("it would be over at once", "Leave it out for a token that never expires.", "expires")
    return life
