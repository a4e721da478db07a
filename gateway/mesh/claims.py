"""An event with an `id` takes effect once, even if two gateways decide it apart.

Each leaves a claim, which every gateway keeps until no rival can turn up any more. Of rivals, all mark the same ones as
lost. Only the gateway that made a lost claim, or its heir, takes its effects back, with ordinary changes. So tables
converge whenever claims are forgotten.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from gateway.core.steps.store import Inserter
from gateway.mesh.draft import Draft
from gateway.mesh.escrow import Escrow
from gateway.mesh.members import Standing
from gateway.mesh.records import Change, ClaimId, Dot, Events, Undo
from gateway.mesh.rows import VOID, Stamp
from gateway.mesh.state import State

_CLAIMS_AT_ONCE = 1_000
_IS_THIS_CLAIM = "origin = ? AND number = ? AND place = ?"
_decode_list = msgspec.msgpack.Decoder(list[Undo]).decode


class Entry(NamedTuple):
    """A row of `_mesh_claims`."""

    origin: int
    number: int
    place: int
    stream: str
    id: str
    member: int
    # A claim loses first for coming from a frozen gateway, whose rival may be settled; then for having done nothing.
    handicap: int
    clock: int
    undo: bytes
    has_gap: int
    is_lost: int = 0

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.handicap, self.clock, self.origin


def entries(stamp: Stamp, first: int, member: int, is_frozen: bool, events: Events) -> list[Entry]:
    (origin, number, clock), stream, has_gap = stamp, events.copies.stream, int(events.has_gap)
    return [
        Entry(origin, number, at, stream, c.id, member, 2 * is_frozen + (not c.has_effects), clock, c.undo, has_gap)
        for at, c in enumerate(events.claims, first)
    ]


class Claims:
    def __init__(self, db: sqlite3.Connection, state: State, standing: Standing, escrow: Escrow) -> None:
        self._db, self._state, self._standing, self._escrow = db, state, standing, escrow
        self._inserter = Inserter(db, "_mesh_claims", Entry._fields)
        # Whether some of our own may be waiting to be reversed.
        self.has_lost = self._had_lost = True

    def with_ids_of(self, new: Sequence[Entry]) -> list[Entry]:
        query = "SELECT * FROM _mesh_claims WHERE id IN (SELECT value FROM json_each(?))"
        return list(map(Entry._make, self._db.execute(query, (msgspec.json.encode([e.id for e in new]).decode(),))))

    def rivals(self, new: Sequence[Entry], had_seen: Callable[[Dot], bool]) -> dict[tuple[str, str], list[Entry]]:
        """By stream and id, the claims that these were made without knowing of."""
        found = defaultdict(list)
        for old in self.with_ids_of(new):
            if not had_seen(old[:2]):
                found[old.stream, old.id].append(old)
        return found

    def add(self, new: Sequence[Entry]) -> None:
        if new:
            self._inserter.insert(list(zip(*new, strict=True)))
        self._lock(((each.member, each.undo) for each in new), 1)
        self.has_lost |= any(each.is_lost for each in new)

    def judge(self, new: Entry, rivals: Sequence[Entry]) -> bool:
        """Marks the losers, and says whether the new one wins."""
        best = min([new, *rivals], key=lambda each: each.rank)
        self.mark_lost(each[:3] for each in [new, *rivals] if each is not best)
        return best is new

    def mark_lost(self, claims: Iterable[ClaimId]) -> None:
        if self._db.executemany(f"UPDATE _mesh_claims SET is_lost = 1 WHERE {_IS_THIS_CLAIM}", claims).rowcount > 0:
            self.has_lost = True

    def remove(self, claims: Iterable[ClaimId]) -> None:
        for claim in claims:
            self._delete(_IS_THIS_CLAIM, claim)

    def settle(self, origin: int, up_to: int) -> bool:
        """They stand for good. Says whether more is due."""
        unopposed = "origin = ?1 AND number <= ?2 AND NOT is_lost"
        oldest = f"SELECT max(number) FROM (SELECT number FROM _mesh_claims WHERE {unopposed} ORDER BY number LIMIT ?3)"
        return (
            self._delete(f"{unopposed} AND number <= ({oldest})", (origin, up_to, _CLAIMS_AT_ONCE)) >= _CLAIMS_AT_ONCE
        )

    def give_up(self, origin: int, number: int) -> None:
        """Its record is dropped for want of room. A rival that turns up later will stand too."""
        self._delete("origin = ? AND number <= ? AND NOT is_lost", (origin, number))

    def reverse(self, draft: Draft) -> Iterator[Entry]:
        """Take back the effects of our lost claims."""
        if not self.has_lost or self._standing.is_frozen:
            return
        holds = ", ".join(map(str, self._standing.holds))
        query = f"SELECT * FROM _mesh_claims WHERE is_lost AND member IN ({holds}) LIMIT {_CLAIMS_AT_ONCE}"
        lost = list(map(Entry._make, self._db.execute(query)))
        self.has_lost = len(lost) == _CLAIMS_AT_ONCE
        for claim in lost:
            for undo in _decode_undo(claim.undo):
                self._take_back(undo, draft)
            self.remove([claim[:3]])
            draft.reversed.append(claim[:3])
            yield claim

    def recount_locks(self) -> None:
        self._escrow.unlock_all()
        self._lock(self._db.execute("SELECT member, undo FROM _mesh_claims"), 1)

    def committed(self) -> None:
        self._had_lost = self.has_lost

    def rolled_back(self) -> None:
        self.has_lost |= self._had_lost

    def _take_back(self, undo: Undo, draft: Draft) -> None:
        rows = self._state.tables[undo.table]
        change = Change(undo.key, undo.life, {}, VOID * undo.has_inserted, {})
        for name, delta in undo.deltas.items():
            if rows.shape.rules[name] == "escrow":
                change.shares[name] = {draft.member: -delta}
            else:
                change.cells[name] = -delta
        draft.add(rows, row := rows[undo.key], change)
        rows.unshown[undo.key] = row

    def _delete(self, where: str, parameters: tuple[int, ...]) -> int:
        gone = self._db.execute(f"DELETE FROM _mesh_claims WHERE {where} RETURNING member, undo", parameters).fetchall()
        self._lock(gone, -1)
        return len(gone)

    def _lock(self, claims: Iterable[tuple[int, bytes]], sign: int) -> None:
        """A credit that may be reversed must still be there when it is."""
        holds, tables = self._standing.holds, self._state.tables
        for undo in (undo for member, data in claims if member in holds for undo in _decode_undo(data)):
            for name, delta in undo.deltas.items():
                if delta > 0 and undo.table in tables and tables[undo.table].shape.rules.get(name) == "escrow":
                    self._escrow.lock((undo.table, undo.key, name), sign * delta)


def _decode_undo(data: bytes) -> list[Undo]:
    return _decode_list(data) if data else []
