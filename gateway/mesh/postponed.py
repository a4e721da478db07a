"""No port takes part in a transaction aside, so its messages wait in `_mesh_messages` for the next batch."""

import sqlite3

import msgspec

from gateway.core.log import Effects, Message, Publication
from gateway.mesh.records import encode


class Postponed:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._has_any = self._had_any = True

    def store(self, effects: Effects) -> None:
        for to, _, messages in effects.publications:
            if messages:
                self._db.execute("INSERT INTO _mesh_messages VALUES (?, ?)", (to, encode(messages)))
                self._has_any = True

    def release(self, effects: Effects) -> None:
        if not self._has_any:
            return
        self._has_any = False
        for to, stored in self._db.execute("SELECT * FROM _mesh_messages ORDER BY rowid").fetchall():
            messages = msgspec.msgpack.decode(stored, type=list[Message])
            effects.publications.append(Publication(to, [effects.first_seq - 1] * len(messages), messages))
        self._db.execute("DELETE FROM _mesh_messages WHERE 1")

    def committed(self) -> None:
        self._had_any = self._has_any

    def rolled_back(self) -> None:
        self._has_any = self._had_any
