"""A gateway's whole replicated state, for a peer that needs records which have been trimmed.

It is merged into the receiver's own, so whatever that has done meanwhile is kept, even if no log has it any more.
The file is a head and then pages, each with its length before it.
"""

import heapq
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, BinaryIO, TypeVar

import msgspec

from gateway.mesh import history
from gateway.mesh.claims import Claims, Entry
from gateway.mesh.log import ENDED, FOLDED_AWAY, Log, Origin
from gateway.mesh.records import FORMAT, Cursors, Dot, Misfit, Shape, encode
from gateway.mesh.rows import FOLDED, Row, merged
from gateway.mesh.state import Rows, State, decode_row

_ROWS_PER_PAGE, _BYTES_PER_PAGE = 1_000, 2**20
Page = TypeVar("Page")


class _Head(msgspec.Struct, array_like=True):
    format: int
    # The rows of `_mesh_origins`.
    origins: list[tuple[int, int, int, int, bytes, int]]
    tables: dict[str, Shape]


def write_snapshot(
    db: sqlite3.Connection, file: BinaryIO, read_history: Callable[[sqlite3.Connection], list[bytes]]
) -> None:
    def write(value: Any) -> None:
        data = encode(value)
        file.write(len(data).to_bytes(4) + data)

    def write_pages(query: str, *parameters: str) -> None:
        for page in _paged(db.execute(query, parameters)):
            write(page)
        write([])

    db.execute("BEGIN")
    try:
        shapes = db.execute("SELECT name, shape FROM _mesh_tables").fetchall()
        tables = {name: msgspec.msgpack.decode(shape, type=Shape) for name, shape in shapes}
        write(_Head(FORMAT, db.execute("SELECT * FROM _mesh_origins").fetchall(), tables))
        for name in tables:
            write_pages("SELECT key, state FROM _mesh_rows WHERE name = ? ORDER BY key", name)
        write_pages("SELECT * FROM _mesh_claims")
        for page in read_history(db):
            write(msgspec.Raw(page))
        write([])
    finally:
        db.execute("ROLLBACK")


def _paged(rows: Iterable[tuple[Any, ...]]) -> Iterator[list[msgspec.Raw]]:
    page, size = [], 0
    for row in map(encode, rows):
        page.append(msgspec.Raw(row))
        if (size := size + len(row)) >= _BYTES_PER_PAGE or len(page) >= _ROWS_PER_PAGE:
            yield page
            page, size = [], 0
    if page:
        yield page


class Snapshot:
    """Merge its rows, then its claims, then its history, and then leap."""

    def __init__(self, file: BinaryIO, log: Log) -> None:
        self._file, self._log = file, log
        file.seek(0)
        self._head = head = self._read(_Head)
        if head.format > FORMAT:
            raise Misfit(f"its snapshot has format {head.format}, and this release reads up to {FORMAT}: upgrade it")
        self._ours, self._theirs = dict(log.cursors), {row[0]: row[2] for row in head.origins}
        for row in head.origins:
            if row[5] == FOLDED_AWAY:
                log.fold(row[0])
            elif row[5] == ENDED:
                log.end(row[0])
        # Folded sums cannot be told apart, so one side must have all of them.
        leads = {
            self._ours.get(o, 0) > self._theirs.get(o, 0)
            for o in log.folded
            if self._ours.get(o) != self._theirs.get(o)
        }
        if len(leads) > 1:
            raise Misfit("it lacks some of this gateway's oldest records, and must fetch those first")
        self._ours[FOLDED], self._theirs[FOLDED] = 0, int(leads == {False})

    @property
    def members_ahead(self) -> set[int]:
        return {row[1] for row in self._head.origins if row[2] > self._ours.get(row[0], 0)}

    def merge_rows(self, state: State, flush: Callable[[], None]) -> None:
        for name, shape in self._head.tables.items():
            rows = state.learn(name, shape)
            self._merge_table(rows, self._pages(list[tuple[bytes, bytes]]), flush)
            flush()

    def merge_claims(
        self, db: sqlite3.Connection, claims: Claims, add: Callable[[list[Entry], Callable[[Dot], bool]], None]
    ) -> None:
        """Those that it has seen and no longer has are settled or reversed."""
        gone = {row for row in db.execute("SELECT origin, number, place FROM _mesh_claims") if _has(self._theirs, row)}
        for page in self._pages(list[Entry]):
            gone.difference_update(each[:3] for each in page)
            claims.mark_lost(each[:3] for each in page if each.is_lost)
            add([each for each in page if not _has(self._ours, each)], lambda dot: _has(self._theirs, dot))
        claims.remove(gone)

    def merge_history(self, add: Callable[[history.Page, Callable[[Dot], bool]], None]) -> None:
        for page in self._pages(history.Page):
            add(page, lambda dot: _has(self._ours, dot))

    def leap(self) -> None:
        for origin, member, number, clock, past, _ in self._head.origins:
            if number > self._ours.get(origin, 0):
                self._log.leap(origin, Origin(member, number, clock, msgspec.msgpack.decode(past)))

    def _merge_table(self, rows: Rows, pages: Iterator[list[tuple[bytes, bytes]]], flush: Callable[[], None]) -> None:
        ours = ((key, 0, state) for key, state in rows.stored())
        theirs = ((key, 1, state) for page in pages for key, state in page)
        for key, group in groupby(heapq.merge(ours, theirs), itemgetter(0)):
            states = {side: state for _, side, state in group}
            if states.get(0) != states.get(1):
                one, other = (decode_row(states[side]) if side in states else Row() for side in (0, 1))
                rows.replace(key, merged(one, other, (self._ours, self._theirs), self._log.folded, rows.shape.rules))
                if len(rows.changed) >= _ROWS_PER_PAGE:
                    flush()

    def _pages(self, kind: type[list[Page]]) -> Iterator[list[Page]]:
        while page := self._read(kind):
            yield page

    def _read(self, kind: type[Page]) -> Page:
        try:
            return msgspec.msgpack.decode(self._file.read(int.from_bytes(self._file.read(4))), type=kind)
        except (msgspec.DecodeError, OSError) as error:
            raise Misfit(f"its snapshot cannot be read: {error}") from None


def _has(cursors: Cursors, dot: tuple[Any, ...]) -> bool:
    return bool(cursors.get(dot[0], 0) >= dot[1])
