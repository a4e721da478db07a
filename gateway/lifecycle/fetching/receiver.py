"""Hands what was fetched to the keeper, and remembers it, so that no bundle is fetched or checked twice."""

import asyncio
import hashlib
import logging
import random

import msgspec
from msgspec.structs import replace

from gateway.bundles.format import Refusal, too_large
from gateway.errors import GatewayError
from gateway.lifecycle.keeper import Keeper
from gateway.store.files import write_durably

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.5
_OVERSIZED = "oversized"


class Seen(msgspec.Struct, frozen=True):
    # A digest, since the address may hold a secret.
    address: str
    sha256: str = ""
    # The headers that ask for it only if it has changed.
    conditions: dict[str, str] = {}


class Receiver:
    """Only what was accepted outlives it. After a reload or a restart, the cause of a refusal may be gone."""

    def __init__(self, keeper: Keeper, address: str, shown: str) -> None:
        self.keeper, self.shown, self._file = keeper, shown, keeper.shelf.folder / "fetched.json"
        self.seen = Seen(hashlib.sha256(address.encode()).hexdigest())
        self.refusal: str | None = None
        self.is_checking = False
        try:
            if (saved := msgspec.json.decode(self._file.read_bytes(), type=Seen)).address == self.seen.address:
                self.seen = saved
        except (OSError, ValueError):
            pass  # it costs one download

    @property
    def size_limit(self) -> int:
        return self.keeper.settings.limits.model_size

    async def take(self, content: bytes | None, conditions: dict[str, str]) -> None:
        """`content` is None if it is over the limit. Raises GatewayError if the box is at fault: try again."""
        self.is_checking = True
        try:
            digest = _OVERSIZED if content is None else await asyncio.to_thread(_sha256, content)
            if digest != self.seen.sha256:
                self.refusal = await self._offer(content)
            before, self.seen = self.seen, replace(self.seen, sha256=digest, conditions=conditions)
            if self.seen != before and not self.refusal:
                await asyncio.to_thread(self._save)
        finally:
            self.is_checking = False

    async def _offer(self, content: bytes | None) -> str | None:
        try:
            if content is None:
                raise self.keeper.refused(self.shown, too_large(self.size_limit))
            await self.keeper.offer(content, self.shown)
        except Refusal as refusal:
            return in_a_line(refusal).removeprefix("refused: ")
        return None

    def _save(self) -> None:
        try:
            write_durably(self._file, msgspec.json.encode(self.seen))
        except OSError as error:
            log.warning("cannot write %s: %s", self._file, error.strerror)


class Trouble:
    """What has been going wrong, and how long to wait because of it."""

    def __init__(self, receiver: Receiver) -> None:
        self._whose = f"model {receiver.keeper.name}: {receiver.shown}"
        self.problem: str | None = None
        self._failures = 0

    def note(self, problem: str, longest_seconds: float) -> float:
        """Gives the seconds to wait. They are spread, so that a fleet does not come back all at once."""
        if problem != self.problem:
            log.warning("%s: %s; trying again", self._whose, problem)
        self.problem, self._failures = problem, min(self._failures + 1, 32)
        return min(_FIRST_RETRY_SECONDS * 2.0**self._failures, longest_seconds) * random.uniform(0.5, 1)

    def clear(self, is_steady: bool = True) -> None:
        if self.problem:
            log.info("%s: it works again", self._whose)
        self.problem, self._failures = None, 0 if is_steady else self._failures


def in_a_line(error: GatewayError) -> str:
    cause, _, fix = str(error).partition("\n")
    return " ".join(f"{cause}. {fix.removesuffix('.')}".split()) if fix else cause


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
