"""What a check finds."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import msgspec

from gateway.errors import ConfigError, GatewayError

State = Literal["ok", "warning", "problem"]


class Finding(msgspec.Struct, frozen=True):
    """These are the keys of `--json`. Programs go by the first three, so their values never change either."""

    check: str
    subject: str
    state: State
    finding: str
    fix: str | None = None


class Topic(NamedTuple):
    """A run has at most one finding for each."""

    check: str
    subject: str

    def ok(self, finding: str) -> Finding:
        return Finding(*self, "ok", finding)

    def warning(self, finding: str, fix: str) -> Finding:
        return Finding(*self, "warning", finding, fix)

    def problem(self, finding: str, fix: str) -> Finding:
        return Finding(*self, "problem", finding, fix)

    def failure(self, error: GatewayError, fix: str) -> Finding:
        """`fix` is for an error that brings none."""
        cause, _, own = str(error).partition("\n")
        cause = error.cause if isinstance(error, ConfigError) else cause
        return self.problem(cause, "; ".join(" ".join(line.split()) for line in own.splitlines()) or fix)


class Check(NamedTuple):
    """`run` may block, and imports nothing heavy. If it hangs or fails, that is reported under `topic`."""

    topic: Topic
    run: Callable[[], Iterable[Finding]]
