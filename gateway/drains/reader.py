"""Reading a feed's rows, a page at a time. Snapshots are brief, so the write-ahead log stays small."""

import sqlite3
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from gateway.drains.destination import GATEWAY, ROW_ID, Page, Refusal, Span
from gateway.drains.values import conformed, sent_kinds
from gateway.sql.functions import Faults, add_functions
from gateway.store.database import reader_uri
from gateway.store.feeds import Feed, is_filter_fault
from gateway.values import INT_MAX, Columns, quoted

_PAGE_BYTES, _PAGE_ROWS, _ROWS_AT_FIRST = 2 * 2**20, 4_096, 16
_BYTES_OF_A_NUMBER = 8
_STRICT: dict[str, type] = {"INTEGER": int, "REAL": float, "TEXT": str, "BLOB": bytes}


class Flood(Exception):
    """So many rows are unfit by this `_seq` that the parcel should end there."""

    def __init__(self, until: int) -> None:
        self.until = until


class Reader:
    def __init__(self, database: Path) -> None:
        self.db = sqlite3.connect(reader_uri(database), uri=True, isolation_level=None, check_same_thread=False)
        self._faults = Faults()
        add_functions(self.db, self._faults)
        self._rows_per_step: dict[str, int] = {}

    def measure(self, feed: Feed, after: int, until: int, most_bytes: int) -> tuple[int, int]:
        """How far about that many bytes reach, and how many they are. It takes one event's rows, however large."""
        size = 0
        while after < until and size < most_bytes:
            after, more = self._step(feed, after, until, min(_PAGE_BYTES, most_bytes - size))
            size += more
        return after, size

    def pages(
        self, feed: Feed, span: Span, gateway: str, refusals: list[Refusal], most_refusals: int = INT_MAX
    ) -> Iterator[Page]:
        """`refusals` gets the rows that it leaves out."""
        after, columns = span.after, sent_columns(feed)
        while after < span.until:
            if len(refusals) >= most_refusals:
                raise Flood(after)
            until = self._step(feed, after, span.until, _PAGE_BYTES)[0]
            failed: list[tuple[Sequence[Any], str]] = []
            known = self._strict_types(feed)
            if rows := self._rows(feed, after, until, failed):
                # A reload may have changed them meanwhile.
                known = dict(known.items() & self._strict_types(feed).items())
                page = conformed(columns, _as_page(feed, span, gateway, rows), refusals, known)
                if page[0]:
                    yield page
            refusals += [Refusal([each[0] for each in _as_page(feed, span, gateway, [r])], why) for r, why in failed]
            after = until

    def _strict_types(self, feed: Feed) -> dict[str, type]:
        query = "SELECT c.name, c.type FROM pragma_table_list(?) t, pragma_table_info(t.name) c WHERE t.strict"
        declared = self.db.execute(query, (feed.log,))
        return {ROW_ID: str, GATEWAY: str} | {name: _STRICT[kind] for name, kind in declared if kind in _STRICT}

    def _step(self, feed: Feed, after: int, until: int, most_bytes: int) -> tuple[int, int]:
        sizes = [
            f"coalesce(length({quoted(n)}), 0)" for n, kind in feed.columns.items() if kind in ("text", "floats", "any")
        ]
        sizes = [f"sum({each})" for each in sizes] + [f"count(*) * {_BYTES_OF_A_NUMBER * len(feed.columns)}"]
        log, limit = quoted(feed.log), self._rows_per_step.get(feed.source, _ROWS_AT_FIRST)
        while True:
            far = f"SELECT _seq FROM {log} WHERE _seq > ? AND _seq <= ? ORDER BY _seq LIMIT 1 OFFSET ?"
            (end,) = self.db.execute(far, (after, until, limit - 1)).fetchone() or (until,)
            query = f"SELECT {', '.join(sizes)} FROM {log} WHERE _seq > ? AND _seq <= ? AND {feed.ownership}"
            try:
                parts = self.db.execute(f"{query} AND {feed.filter or 1}", (after, end)).fetchone()
            except sqlite3.Error as error:
                if not is_filter_fault(feed, error):
                    raise
                parts = self.db.execute(query, (after, end)).fetchone()
            size = sum(filter(None, parts))
            if size <= most_bytes or limit == 1:
                if end < until:
                    fitting = limit * _PAGE_BYTES * 3 // 4 // max(size, 1)
                    self._rows_per_step[feed.source] = max(1, min(fitting, 8 * limit, _PAGE_ROWS))
                return end, size
            limit = max(1, min(limit // 2, limit * most_bytes // size))

    def _rows(self, feed: Feed, after: int, until: int, failed: list[tuple[Sequence[Any], str]]) -> list[Any]:
        """`failed` gets those on which the filter fails."""
        names, order = ", ".join(map(quoted, feed.columns)), "_seq, _n" if "_n" in feed.columns else "_seq"
        query = f"SELECT {names} FROM {quoted(feed.log)} WHERE _seq > ? AND _seq <= ? AND {feed.ownership}"
        try:
            return self._fetch(f"{query} AND {feed.filter or 1} ORDER BY {order}", after, until)
        except sqlite3.Error as error:
            if not is_filter_fault(feed, error):
                raise
            reason = f"`where` fails on it: {self._faults.explain(error)}"
        if until - after > 1:
            middle = (after + until) // 2
            return self._rows(feed, after, middle, failed) + self._rows(feed, middle, until, failed)
        failed += [(row, reason) for row in self._fetch(f"{query} ORDER BY {order}", after, until)]
        return []

    def _fetch(self, query: str, after: int, until: int) -> list[Any]:
        try:
            return self.db.execute(query, (after, until)).fetchall()
        except sqlite3.OperationalError as error:
            if not str(error).startswith("Could not decode"):
                raise
        self.db.text_factory = lambda text: text.decode(errors="backslashreplace")
        try:
            return self.db.execute(query, (after, until)).fetchall()
        finally:
            self.db.text_factory = str


def sent_columns(feed: Feed) -> Columns:
    own: Columns = {ROW_ID: "text", GATEWAY: "text"}
    return own | sent_kinds(feed.columns)


def _as_page(feed: Feed, span: Span, gateway: str, rows: Sequence[Sequence[Any]]) -> Page:
    values, width = list(chain.from_iterable(rows)), len(feed.columns)
    columns = {name: values[place::width] for place, name in enumerate(feed.columns)}
    head = f"{span.origin}-{span.source}-"
    if "_n" in columns:
        pairs = zip(columns["_seq"], columns["_n"], strict=True)
        ids = [f"{head}{seq}-{n}" if n else f"{head}{seq}" for seq, n in pairs]
    else:
        ids = [f"{head}{seq}" for seq in columns["_seq"]]
    return [ids, [gateway] * len(rows), *columns.values()]
