"""The latest events of the replicated streams, which go with a snapshot so that windows and ids do not start empty.

`_mesh_spans` tells which record brought each event: that of the first span to end at or after it.
"""

import sqlite3
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby

import msgspec

from gateway.core.following import Arrival, Copies, Following
from gateway.core.ids import Ids, ids_table
from gateway.mesh.records import Dot, encode
from gateway.values import quoted

SPANS = "_mesh_spans"
# Events may be waveforms, so the first page is short, and tells how long the next can be.
_EVENTS_ON_FIRST_PAGE, _EVENTS_PER_PAGE, _BYTES_PER_PAGE = 4, 500, 2**20


class Mark(msgspec.Struct, array_like=True, gc=False):
    """The order of its fields is part of the protocol."""

    record: Dot
    gateway: str
    id: str | None


# For each stream, its events and a mark for each.
Page = list[tuple[Copies, list[Mark]]]


def add_spans(db: sqlite3.Connection, spans: Iterable[tuple[int, Dot]]) -> None:
    db.executemany("INSERT OR IGNORE INTO _mesh_spans VALUES (?, ?, ?)", [(seq, *dot) for seq, dot in spans])


def spans_needed_after(db: sqlite3.Connection, streams: Iterable[str]) -> dict[str, int]:
    """An event that outlived its span would be put down to a later record, and reach some peer twice."""
    oldest = [db.execute(f"SELECT min(_seq) FROM {quoted(stream)}").fetchone()[0] for stream in streams]
    return {SPANS: min(filter(None, oldest)) - 1} if any(oldest) else {}


def latest_pages(db: sqlite3.Connection, following: Following, own_name: str, most_bytes: int) -> list[bytes]:
    """Oldest first."""
    pages: list[bytes] = []
    last = db.execute("SELECT max(_seq) FROM _mesh_spans").fetchone()[0] or 0
    count = _EVENTS_ON_FIRST_PAGE
    while most_bytes > 0 and (seqs := _seqs_up_to(db, following.streams, last, count)):
        pages.append(encode(_page(db, following, own_name, seqs[0], last)))
        last, most_bytes = seqs[0] - 1, most_bytes - len(pages[-1])
        count = min(_EVENTS_PER_PAGE, 1 + len(seqs) * min(most_bytes, _BYTES_PER_PAGE) // len(pages[-1]))
    return pages[::-1]


def unseen(
    page: Page, following: Following, ids: Mapping[str, Ids], has: Callable[[Dot], bool]
) -> tuple[list[Arrival], list[Dot]]:
    """The events that this gateway lacks; and, in their order, the records that brought them."""
    arrivals, records = [], []
    for copies, marks in (pair for pair in page if pair[0].stream in following.streams):
        table = ids.get(copies.stream)
        known = table.known([mark.id for mark in marks if mark.id]) if table else {}
        by_gateway: dict[str, dict[int, str | None]] = defaultdict(dict)
        for place, mark in enumerate(marks):
            if not has(mark.record) and mark.id not in known:
                by_gateway[mark.gateway][place] = mark.id
                records.append((copies.events.rows[place][0], mark.record))
        arrivals += [Arrival(name, copies, own) for name, own in by_gateway.items()]
    return arrivals, [record for _, record in sorted(records)]


def spans_of(records: Iterable[Dot], first_seq: int) -> Iterator[tuple[int, Dot]]:
    """Given each event's record."""
    for record, events in groupby(records):
        first_seq += len(list(events))
        yield first_seq - 1, record


def _seqs_up_to(db: sqlite3.Connection, streams: Iterable[str], last: int, count: int) -> list[int]:
    query = f"SELECT _seq FROM {{}} WHERE _seq <= ? ORDER BY _seq DESC LIMIT {count}"
    seqs = (seq for stream in streams for (seq,) in db.execute(query.format(quoted(stream)), (last,)).fetchall())
    return sorted(seqs)[-count:]


def _page(db: sqlite3.Connection, following: Following, own_name: str, first: int, last: int) -> Page:
    reach = "(SELECT min(_seq) FROM _mesh_spans WHERE _seq >= ?)"
    spans = db.execute(f"SELECT * FROM _mesh_spans WHERE _seq BETWEEN ? AND {reach}", (first, last)).fetchall()
    page, between = [], "WHERE _seq BETWEEN ? AND ?"
    for copies in following.copies(db, first, last):
        stream, ids = copies.stream, {}
        if stream in following.identified:
            ids = dict(db.execute(f"SELECT _seq, id FROM {quoted(ids_table(stream))} {between}", (first, last)))
        peers = db.execute(f"SELECT _seq, _peer FROM {quoted(stream)} {between}", (first, last))
        marks = [Mark(spans[bisect_left(spans, (seq,))][1:], peer or own_name, ids.get(seq)) for seq, peer in peers]
        page.append((copies, marks))
    return page
