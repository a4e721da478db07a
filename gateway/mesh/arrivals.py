"""Peers' events: which of them are new, and which were decided twice."""

import sqlite3
from collections.abc import Callable
from typing import NamedTuple

from gateway.core.attempts import Attempts
from gateway.core.following import Arrival, Copies
from gateway.core.log import Effects
from gateway.core.replication import Parts
from gateway.mesh.claims import Entry, entries
from gateway.mesh.draft import Draft
from gateway.mesh.history import Page, add_spans, spans_of, unseen
from gateway.mesh.records import Dot, Events, Record, encode
from gateway.mesh.replica import Replica
from gateway.mesh.rows import Stamp

_MOST_UNFOLLOWED = 100


class _Unsorted(NamedTuple):
    stamp: Stamp
    record: Record
    had_seen: Callable[[Dot], bool]
    # For each of the record's `events`.
    claims: list[list[Entry]]


class Arrivals:
    """For one transaction."""

    def __init__(self, replica: Replica, parts: Parts, draft: Draft) -> None:
        self._replica, self._parts, self._draft = replica, parts, draft
        self._unsorted: list[_Unsorted] = []
        # For each record that is sorted out, its member, and the events to take. Names are known only at the end.
        self._sorted: list[tuple[int, list[tuple[Copies, dict[int, str | None]]]]] = []
        self._records: list[list[Arrival]] = []
        # For each of their events, the record that brought it.
        self._dots: list[Dot] = []
        # The streams and ids of the events that are waiting to be taken.
        self._waiting: set[tuple[str, str]] = set()
        # For each id whose decision is not the one stored here, that which stands.
        self._winners: dict[tuple[str, str], bytes] = {}

    def add(self, stamp: Stamp, record: Record) -> None:
        """Call it once the record is in the log."""
        claims, place = [], 0
        for events in record.events:
            claims.append(entries(stamp, place, record.member, record.is_frozen, events))
            place += len(claims[-1])
        self._unsorted.append(_Unsorted(stamp, record, self._replica.log.seen_by(stamp.origin), claims))

    def sort_out(self) -> None:
        """Store and judge the claims of what was added. Rivals are rare, so they are first sought for all at once."""
        unsorted, self._unsorted = self._unsorted, []
        claims = [claim for each in unsorted for own in each.claims for claim in own]
        is_contested = len({each.id for each in claims}) < len(claims) or bool(
            claims and self._replica.claims.with_ids_of(claims)
        )
        if not is_contested:
            self._replica.claims.add(claims)
        for each in unsorted:
            self._sort_out_record(each, is_contested)

    def add_history(self, page: Page, has: Callable[[Dot], bool]) -> None:
        arrivals, dots = unseen(page, self._parts.following, self._parts.ids, has)
        self._records.append(arrivals)
        self._dots += dots

    def add_claims(self, claims: list[Entry], had_seen: Callable[[Dot], bool]) -> None:
        """From a snapshot, apart from their events."""
        others = self._replica.claims.rivals(claims, lambda _: False)
        self._replica.claims.add(claims)
        for claim in claims:
            # Those that the snapshot's giver had, it has judged.
            found = others.get((claim.stream, claim.id), [])
            if rivals := [each for each in found if not had_seen(each[:2])]:
                self._replica.claims.judge(claim, rivals)
            elif claim.has_gap and not (found or claim.is_lost) and self._known(claim.stream, [claim.id]):
                self._refuse(claim)

    def take(self, db: sqlite3.Connection, attempts: Attempts, effects: Effects) -> None:
        name = self._replica.standing.name
        self._records += [[Arrival(name(member), *each) for each in own] for member, own in self._sorted]
        if self._dots:
            add_spans(db, spans_of(self._dots, effects.first_seq))
            effects.first_seq += self._parts.following.take(attempts, self._records, effects.first_seq, effects)
        for (stream, id), decisions in self._winners.items():
            for seq in self._known(stream, [id]).values():
                db.execute("INSERT OR REPLACE INTO _winners VALUES (?, ?)", (seq, decisions))

    def _sort_out_record(self, unsorted: _Unsorted, is_contested: bool) -> None:
        replica, record, arrivals = self._replica, unsorted.record, []
        for events, claims in zip(record.events, unsorted.claims, strict=True):
            stream, rivals = events.copies.stream, {}
            if is_contested:
                rivals = replica.claims.rivals(claims, unsorted.had_seen)
                replica.claims.add(claims)
            ids = (
                self._new_ids(events, claims, rivals)
                if claims
                else dict.fromkeys(range(len(events.copies.events.rows)))
            )
            if stream in self._parts.following.streams:
                arrivals.append((events.copies, ids))
            elif len(replica.unfollowed) < _MOST_UNFOLLOWED:
                replica.unfollowed.add(stream)
        if arrivals:
            self._sorted.append((record.member, arrivals))
            self._dots += [unsorted.stamp[:2]] * sum(len(ids) for _, ids in arrivals)

    def _new_ids(
        self, events: Events, claims: list[Entry], rivals: dict[tuple[str, str], list[Entry]]
    ) -> dict[int, str | None]:
        replica, stream = self._replica, events.copies.stream
        new: dict[int, str | None] = {}
        # Otherwise a known id without a rival is one that its gateway had seen and then forgotten: it is free again.
        known = self._known(stream, [each.id for each in claims]) if rivals or events.has_gap else {}
        for place, claim in enumerate(claims):
            identity = (stream, claim.id)
            is_known = claim.id in known or identity in self._waiting
            if others := rivals.get(identity):
                if replica.claims.judge(claim, others) and is_known:
                    self._winners[identity] = encode(events.copies.decisions(place))
            elif is_known and events.has_gap:
                self._refuse(claim)
            if not (is_known and (others or events.has_gap)):
                new[place] = claim.id
                self._waiting.add(identity)
        return new

    def _refuse(self, claim: Entry) -> None:
        """Its rival is settled, and so may be known to us alone."""
        self._replica.claims.mark_lost([claim[:3]])
        self._draft.lost.append(claim[:3])

    def _known(self, stream: str, ids: list[str]) -> dict[str, int]:
        table = self._parts.ids.get(stream)
        return {id: seq for id, (seq, _) in table.known(ids).items()} if table else {}
