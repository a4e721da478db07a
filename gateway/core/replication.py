"""How replication takes part in a transaction."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.core.answers import Answers
from gateway.core.attempts import Attempts
from gateway.core.following import Following
from gateway.core.ids import Ids
from gateway.core.log import Effects
from gateway.core.site import Site
from gateway.core.steps.alarm import Alarm
from gateway.core.usersql import UserSql


class Again(Exception):
    """Roll back and begin again: it has learnt what to leave out."""


@dataclass(frozen=True)
class Parts:
    """Of an engine."""

    site: Site
    sql: UserSql
    ids: Mapping[str, Ids]
    following: Following
    alarms: Sequence[Alarm]
    # For each stream, those of the pipelines downstream.
    answers: Mapping[str, Sequence[Answers]]


class Replication(Protocol):
    def install(self) -> None:
        """Give the connection its functions."""

    def open(self) -> None:
        """In the transaction that brings the database in line with the configuration."""

    def begin(self, attempts: Attempts, effects: Effects) -> None:
        """Apply what peers have sent. It moves `effects.first_seq` past the numbers that it takes."""

    def needed_after(self, expired: Container[str]) -> dict[str, int]:
        """For any of its own tables among these, the last `_seq` that may be deleted."""

    def finish(self, effects: Effects) -> None:
        """Log the transaction's own changes. Nothing may be written after this."""

    def committed(self) -> None: ...

    def rolled_back(self) -> None: ...


Replicate = Callable[[Parts], Replication]
