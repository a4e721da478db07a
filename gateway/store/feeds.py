"""A feed is one source of one drain. `_drains` has its cursor, and all that is needed to read its rows.

The daemon writes that table, and the drain's process reads it.
"""

import sqlite3
from typing import Any, NamedTuple

import msgspec

from gateway.values import Columns, quoted


class Feed(NamedTuple):
    drain: str
    source: str
    # Where it goes, as far as that decides whether the cursor holds.
    place: str
    # The table that has its rows, in the order of `_seq`.
    log: str
    columns: Columns
    # Conditions on a row: that it is for this drain at all; and the user's filter, if there is one.
    ownership: str
    filter: str | None
    # Upstream has every row up to `done`. Those from there to `sending` may be on their way, so are never dropped.
    done: int = 0
    sending: int = 0
    delivered: int = 0
    set_aside: int = 0
    dropped: int = 0

    @property
    def settled(self) -> int:
        """How many rows no longer wait."""
        return self.delivered + self.set_aside + self.dropped


def read_feeds(db: sqlite3.Connection, drain: str | None = None) -> list[Feed]:
    rows = db.execute(f"SELECT {', '.join(Feed._fields)} FROM _drains WHERE drain = coalesce(?, drain)", (drain,))
    return [feed._replace(columns=msgspec.json.decode(str(feed.columns))) for feed in map(Feed._make, rows.fetchall())]


def write_feed(db: sqlite3.Connection, feed: Feed) -> None:
    values: dict[str, Any] = feed._asdict() | {"columns": msgspec.json.encode(feed.columns).decode()}
    names, marks = ", ".join(values), ", ".join("?" * len(values))
    db.execute(f"INSERT OR REPLACE INTO _drains ({names}) VALUES ({marks})", [*values.values()])


def newest_seq(db: sqlite3.Connection, log: str) -> int:
    return int(db.execute(f"SELECT max(_seq) FROM {quoted(log)}").fetchone()[0] or 0)


def first_seq_after(db: sqlite3.Connection, log: str, after: int) -> int | None:
    query = f"SELECT _seq FROM {quoted(log)} WHERE _seq > ? ORDER BY _seq LIMIT 1"
    return (db.execute(query, (after,)).fetchone() or (None,))[0]


def count_rows(db: sqlite3.Connection, feed: Feed, after: int, until: int) -> int:
    """Of those that the drain takes. A row on which its filter fails is one, as it would be set aside."""
    rows = f"FROM {quoted(feed.log)} WHERE _seq > ? AND _seq <= ? AND {feed.ownership}"
    try:
        return int(db.execute(f"SELECT count(*) {rows} AND {feed.filter or 1}", (after, until)).fetchone()[0])
    except sqlite3.Error as error:
        if not is_filter_fault(feed, error):
            raise
    first, last, count = db.execute(f"SELECT min(_seq), max(_seq), count(*) {rows}", (after, until)).fetchone()
    if first == last:
        return int(count)
    middle = (first + last) // 2
    return count_rows(db, feed, first - 1, middle) + count_rows(db, feed, middle, last)


def is_filter_fault(feed: Feed, error: sqlite3.Error) -> bool:
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
    return feed.filter is not None and code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG)
