"""Single values that the gateway keeps for itself."""

import sqlite3
from typing import Any


def read_meta(db: sqlite3.Connection, key: str) -> Any:
    return (db.execute("SELECT value FROM _meta WHERE key = ?", (key,)).fetchone() or (None,))[0]


def write_meta(db: sqlite3.Connection, key: str, value: Any) -> None:
    db.execute("INSERT INTO _meta VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value", (key, value))


def pruned_mark(table: str) -> str:
    """The key that is set once any of the table's rows has outlived `keep`."""
    return f"pruned {table.lower()}"


# Set while a replicated table has changes that were made outside the engine, and so are not in the log for peers.
UNREPLICATED = "unreplicated"
# Set while another gateway of the site is the one to read replicated tables' `load` files.
JUNIOR = "junior"


def mark_unreplicated(db: sqlite3.Connection) -> None:
    write_meta(db, UNREPLICATED, 1)
