"""What a column shows in rows that were written without it. That must be the same at every gateway."""

import re
import sqlite3
from typing import Any

from gateway.core.usersql import is_event_fault
from gateway.values import quoted

_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]""")
_MAY_VARY = re.compile(r"\w\s*\(|\bCURRENT_(TIME|DATE|TIMESTAMP)\b", re.IGNORECASE)


def fixed_defaults(db: sqlite3.Connection, table: str) -> dict[str, Any]:
    """As the columns would store them. None for one that calls a function, and so might differ each time."""
    columns = db.execute(f"PRAGMA table_info({quoted(table)})").fetchall()
    return {name: _stored(db, kind, text) for _, name, kind, _, text, _ in columns if text is not None}


def _stored(db: sqlite3.Connection, kind: str, text: str) -> Any:
    bare = _QUOTED.sub("q", text)
    if _MAY_VARY.search(bare):
        return None
    # A lone word is text, but in brackets it would name a column.
    default = text if bare.isidentifier() else f"({text}\n)"
    db.execute(f"CREATE TEMP TABLE _default (value {kind} DEFAULT {default}) STRICT")
    try:
        [(value,)] = db.execute("INSERT INTO _default DEFAULT VALUES RETURNING value").fetchall()
    except sqlite3.Error as error:
        if not is_event_fault(error):
            raise
        value = None
    db.execute("DROP TABLE temp._default")
    return float(value) if kind.upper() == "REAL" and value is not None else value
