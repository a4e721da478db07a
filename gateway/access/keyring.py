"""Tokens, the console's sessions, and the links that start those. Only their hashes are kept."""

import asyncio
import hashlib
import logging
import re
import secrets
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from gateway.access.clock import Clock, Reading
from gateway.access.roles import Role
from gateway.config.network import Http
from gateway.errors import ConfigError, GatewayError, suggest
from gateway.store.files import make_folder, write_durably
from gateway.times import SECOND

log = logging.getLogger(__name__)

# Of `http.token`, or the one in data_dir/token.
OWNER = "owner"
MOST_TOKENS, MOST_LINKS = 1_000, 100
LINK_TIME = 600 * SECOND
# The most that a power cut adds to a token's life, on a box whose clock stops with it.
_TIME_BETWEEN_SAVES = 3_600 * SECOND
_NAME = re.compile(r"[A-Za-z0-9][\w.@-]{0,63}", re.ASCII)


class Grant(msgspec.Struct, frozen=True):
    """What a secret entitles its bearer to."""

    kind: Literal["token", "session", "link", "reusable link"]
    digest: str
    # The token's, also for what comes of one.
    name: str
    role: Role
    created_at: int
    # By `Clock`.
    until: int | None = None
    # The digests of those with which it ends.
    makers: tuple[str, ...] = ()


class _Saved(msgspec.Struct):
    format: Literal[1] = 1
    clock: Reading = msgspec.field(default_factory=Reading)
    grants: list[Grant] = []


def _digest(secret: str) -> str:
    """Secrets are 256 random bits, so a quick hash will do. How long a look-up by hash takes betrays nothing."""
    return hashlib.sha256(secret.encode(errors="backslashreplace")).hexdigest()


class Keyring:
    def __init__(self, file: Path, owner: str, config: Http, make_clock: Callable[[Reading], Clock] = Clock) -> None:
        saved = _load(file)
        self._file, self._config, self._saving = file, config, asyncio.Lock()
        self.clock, self._saved_at, self._is_unsaved = make_clock(saved.clock), saved.clock, False
        self._owner = Grant("token", _digest(owner), OWNER, "admin", 0)
        # Oldest first.
        self._grants = {grant.digest: grant for grant in (self._owner, *saved.grants)}

    def find(self, token: str) -> Grant | None:
        grant = self._grants.get(_digest(token))
        return grant if grant and grant.kind in ("token", "session") and self.holds(grant) else None

    def holds(self, grant: Grant) -> bool:
        """Nothing is given longer than its makers have, so only its own time needs a look."""
        is_known = grant.digest in self._grants and all(maker in self._grants for maker in grant.makers)
        return is_known and (grant.until is None or self.clock.now().age < grant.until)

    def tokens(self) -> list[Grant]:
        """Those that have expired too, until they are revoked."""
        return [grant for grant in self._of_kind("token") if grant is not self._owner]

    def sessions(self) -> list[Grant]:
        return list(filter(self.holds, self._of_kind("session")))

    async def create_token(self, name: str, role: Role, life: int | None) -> tuple[str, Grant]:
        if not _NAME.fullmatch(name):
            raise ConfigError("a token's name is a letter or digit, then up to 63 of those or of . _ - @")
        if name.lower() == OWNER:
            raise ConfigError(f"`{OWNER}` is the name of the gateway's own token", "Choose another.")
        if any(each.name.lower() == name.lower() for each in self.tokens()):
            raise GatewayError(f"there is a token `{name}` already\n  Revoke it first, or choose another name.")
        if len(self.tokens()) >= MOST_TOKENS:
            raise GatewayError(f"there are {MOST_TOKENS:,} tokens, which is the limit\n  Revoke one.")
        now = self.clock.now()
        secret, grant = self._issue(Grant("token", "", name, role, now.wall, None if life is None else now.age + life))
        if fault := await self._save():
            self._grants.pop(grant.digest, None)
            raise GatewayError(f"no token was made: {fault}")
        return secret, grant

    async def revoke(self, name: str) -> None:
        if name == OWNER:
            fix = "Change http.token, or delete data_dir/token; then restart."
            raise ConfigError("the gateway's own token cannot be revoked", fix)
        tokens = {each.name: each for each in self.tokens()}
        if name not in tokens:
            raise ConfigError(f"there is no token `{name[:100]}`", suggest(name[:100], tokens))
        await self.end(tokens[name])

    async def end(self, grant: Grant) -> None:
        self._grants.pop(grant.digest, None)
        if fault := await self._save():
            raise GatewayError(
                f"it is refused from now on, but a restart would bring it back: {fault}\n"
                "  The gateway saves this as soon as it can."
            )

    def create_link(self, maker: Grant, role: Role, is_reusable: bool) -> tuple[str, Grant]:
        """Links are not saved."""
        self._make_room(MOST_LINKS, "link", "reusable link")
        now, makers = self.clock.now(), (*maker.makers, maker.digest)
        until = maker.until if is_reusable else _sooner(now.age + LINK_TIME, maker.until)
        return self._issue(
            Grant("reusable link" if is_reusable else "link", "", maker.name, role, now.wall, until, makers)
        )

    async def sign_in(self, code: str) -> tuple[str, Grant] | None:
        link = self._grants.get(_digest(code))
        if not (link and link.kind in ("link", "reusable link") and self.holds(link)):
            return None
        if link.kind == "link":
            del self._grants[link.digest]
        # So that a session cannot prolong itself by making a link.
        now, latest = self.clock.now(), self._grants[link.makers[-1]].until
        until = _sooner(now.age + self._config.session_time, latest)
        self._make_room(self._config.max_sessions, "session")
        issued = self._issue(Grant("session", "", link.name, link.role, now.wall, until, link.makers[:1]))
        await self._save()  # a full disk must not keep out those who come to see to it
        return issued

    async def keep_up(self, is_stopping: bool = False) -> None:
        """Save what could not be saved before, and the clock while anything depends on it."""
        is_stale = is_stopping or self.clock.now().age - self._saved_at.age > _TIME_BETWEEN_SAVES
        if self._is_unsaved or ((is_stale or self.clock.was_set_since(self._saved_at)) and self._is_counting_down()):
            await self._save()

    def _is_counting_down(self) -> bool:
        return any((grant.until or 0) > self._saved_at.age for grant in self._of_kind("token", "session"))

    def _of_kind(self, *kinds: str) -> list[Grant]:
        return [grant for grant in self._grants.values() if grant.kind in kinds]

    def _issue(self, draft: Grant) -> tuple[str, Grant]:
        # The prefix tells a stray token for what it is, and keeps it from beginning like an option.
        secret = "gw_" + secrets.token_urlsafe(32)
        grant = self._grants[_digest(secret)] = msgspec.structs.replace(draft, digest=_digest(secret))
        return secret, grant

    def _make_room(self, limit: int, *kinds: str) -> None:
        """At the cost of the token that has most, so that none can push the others' out."""
        for grant in self._of_kind(*kinds):
            if not self.holds(grant):
                del self._grants[grant.digest]
        while len(grants := self._of_kind(*kinds)) >= limit:
            ((name, _),) = Counter(grant.name for grant in grants).most_common(1)
            del self._grants[next(grant.digest for grant in grants if grant.name == name)]

    async def _save(self) -> str | None:
        """Gives what went wrong."""
        async with self._saving:
            saved = _Saved(clock=self.clock.now(), grants=[*self.tokens(), *self.sessions()])
            try:
                await asyncio.to_thread(_store, self._file, saved)
            except OSError as error:
                fault = f"cannot write {self._file}: {error.strerror}"
                if not self._is_unsaved:
                    log.error("%s", fault)
                self._is_unsaved = True
                return fault
            self._saved_at, self._is_unsaved = saved.clock, False
            return None


def _sooner(time: int, other: int | None) -> int:
    return time if other is None else min(time, other)


def _load(file: Path) -> _Saved:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_Saved)
    except FileNotFoundError:
        return _Saved()
    except OSError as error:
        raise GatewayError(f"cannot read {file}: {error.strerror}\n  Check its owner.") from None
    except ValueError as error:
        # Devices must not wait for this to be mended.
        log.error("%s cannot be used (%s). Only the gateway's own token works; make the others again.", file, error)
        return _Saved()


def _store(file: Path, saved: _Saved) -> None:
    make_folder(file.parent, 0o700)
    write_durably(file, msgspec.json.encode(saved), is_private=True)
