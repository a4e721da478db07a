"""`_conflicts`: the writes that lost, for people to read. Each gateway lists those that it has come across."""

import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec


class Conflict(NamedTuple):
    what: str
    name: str
    key: str
    field: str | None
    kept: Any
    lost: Any
    # The one whose write lost.
    gateway: str


def key_shown(key: bytes) -> str:
    return msgspec.json.encode(msgspec.msgpack.decode(key)).decode()


def record_conflicts(db: sqlite3.Connection, conflicts: Sequence[Conflict], wall: int, limit: int) -> None:
    rows = [(wall, *each) for each in conflicts[-limit:]]
    db.executemany("INSERT INTO _conflicts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    db.execute("DELETE FROM _conflicts WHERE id <= (SELECT max(id) FROM _conflicts) - ?", (limit,))
