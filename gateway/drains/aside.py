"""Rows that upstream would not take, as `_set_aside` keeps them. The layout is part of the database's format."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from gateway.drains.destination import Refusal
from gateway.drains.messages import SetAside
from gateway.times import format_time
from gateway.values import Columns, for_json

ROW_OVERHEAD = 200
_LONGEST_REASON = 1_000


def packed(columns: Columns, refusal: Refusal) -> SetAside:
    reason = refusal.reason[:_LONGEST_REASON].encode(errors="replace").decode()
    return SetAside(refusal.row[0], reason, msgspec.msgpack.encode([columns, refusal.row]))


def unpacked(row: bytes) -> tuple[Columns, Sequence[Any]]:
    columns, values = msgspec.msgpack.decode(row)
    return columns, values


def size_set_aside(db: sqlite3.Connection, drain: str, source: str) -> int:
    query = "SELECT total(size) FROM _set_aside WHERE drain = ? AND source = ?"
    return int(db.execute(query, (drain, source)).fetchone()[0])


def listed(db: sqlite3.Connection, drain: str) -> Iterator[dict[str, Any]]:
    """Oldest first, as JSON shows them."""
    query = (
        "SELECT id, _time, source, row_id, reason, row FROM _set_aside WHERE drain = ? AND id > ? ORDER BY id LIMIT 1"
    )
    last = 0
    # One at a time, so that a pager holds no snapshot.
    while found := db.execute(query, (drain, last)).fetchall():
        last, time, source, row_id, reason, row = found[0]
        columns, values = unpacked(row)
        shown = {name: for_json(kind, [value])[0] for (name, kind), value in zip(columns.items(), values, strict=True)}
        yield {"time": format_time(time), "source": source, "row_id": row_id, "reason": reason, "row": shown}
