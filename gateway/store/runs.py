"""Runs. Each start and each reload begins one, with a name drawn at random: its *origin*.

After a restore, or on a cloned disk, numbers are used again for other rows. An origin and a number together never are.
"""

import secrets
import sqlite3
from typing import NamedTuple

from gateway.values import INT_MAX


class Run(NamedTuple):
    """It wrote the rows with `after < _seq <= until`."""

    origin: str
    after: int
    until: int

    @property
    def has_ended(self) -> bool:
        return self.until != INT_MAX


def begin_run(db: sqlite3.Connection, after: int, oldest_seq: int) -> None:
    """It forgets those that have no row left, which is all that end before `oldest_seq`."""
    db.execute("DELETE FROM _runs WHERE after >= ?", (after,))
    db.execute("INSERT INTO _runs VALUES (?, ?)", (after, secrets.token_hex(8)))
    db.execute("DELETE FROM _runs WHERE after < (SELECT max(after) FROM _runs WHERE after < ?)", (oldest_seq,))


def run_of(db: sqlite3.Connection, seq: int) -> Run:
    end = "coalesce((SELECT min(after) FROM _runs WHERE after >= :seq), :never)"
    query = f"SELECT origin, after, {end} FROM _runs WHERE after < :seq ORDER BY after DESC LIMIT 1"
    return Run(*db.execute(query, {"seq": seq, "never": INT_MAX}).fetchone())
