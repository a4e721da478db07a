"""Runs. Each start and each reload begins one, with a name drawn at random: its *origin*.

After a restore, or on a cloned disk, numbers are used again for other rows. An origin and a number together never are.
"""

import secrets
import sqlite3
from typing import NamedTuple

import msgspec

from gateway.values import INT_MAX, Columns


class Run(NamedTuple):
    """It wrote the rows with `after < _seq <= until`."""

    origin: str
    after: int
    until: int
    # By log and column, both in lower case: the kinds that have changed since.
    former_kinds: dict[str, Columns]

    def as_written(self, log: str, columns: Columns) -> Columns:
        former = self.former_kinds.get(log.lower(), {})
        return {name: former.get(name.lower(), kind) for name, kind in columns.items()}

    @property
    def has_ended(self) -> bool:
        return self.until != INT_MAX


def begin_run(db: sqlite3.Connection, after: int, oldest_seq: int) -> None:
    """It forgets those that have no row left, which is all that end before `oldest_seq`."""
    db.execute("DELETE FROM _runs WHERE after >= ?", (after,))
    db.execute("INSERT INTO _runs VALUES (?, ?, '{}')", (after, secrets.token_hex(8)))
    db.execute("DELETE FROM _runs WHERE after < (SELECT max(after) FROM _runs WHERE after < ?)", (oldest_seq,))


def note_kinds(db: sqlite3.Connection, log: str, before: Columns, now: Columns) -> None:
    """Call it before the run that writes the new kinds begins."""
    kinds = {name.lower(): kind for name, kind in now.items()}
    changed = {name.lower(): kind for name, kind in before.items() if kinds.get(name.lower(), kind) != kind}
    if changed:
        # What a run already remembers is older, so it wins.
        patch = msgspec.json.encode({log.lower(): changed}).decode()
        db.execute("UPDATE _runs SET former_kinds = json_patch(?, former_kinds)", (patch,))


def run_of(db: sqlite3.Connection, seq: int) -> Run:
    end = "coalesce((SELECT min(after) FROM _runs WHERE after >= :seq), :never)"
    query = f"SELECT origin, after, {end}, former_kinds FROM _runs WHERE after < :seq ORDER BY after DESC LIMIT 1"
    origin, after, until, kinds = db.execute(query, {"seq": seq, "never": INT_MAX}).fetchone()
    return Run(origin, after, until, msgspec.json.decode(kinds))
