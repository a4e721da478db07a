"""This gateway's own events of the replicated streams, with their decisions and claims, as its record has them."""

from collections import defaultdict
from collections.abc import Iterable

from gateway.core.log import Effects
from gateway.core.replication import Parts
from gateway.mesh.capture import Capture
from gateway.mesh.claims import entries
from gateway.mesh.draft import Draft
from gateway.mesh.history import add_spans
from gateway.mesh.records import Claim, Events, Undo, encode
from gateway.mesh.replica import Replica


class Departures:
    def __init__(self, replica: Replica, parts: Parts) -> None:
        self._replica, self._parts, self._db = replica, parts, replica.db
        self._claimed = parts.following.identified
        # The tables that are written by events which may have to be reversed.
        self.claimed_tables = {
            table
            for stream in self._claimed
            for pipeline in parts.site.downstream(stream)
            for table in (pipeline.procedure.access.writes if pipeline.procedure else ())
        }

    def running_claim(self, effects: Effects | None) -> int:
        """The `_seq` of the event whose procedure is running, if that may have to be reversed."""
        seq = self._parts.sql.seq
        event = effects and self._replica.standing.others and effects.event(seq)
        return seq if event and event[0].stream in self._claimed else 0

    def add_to(self, draft: Draft, effects: Effects, captures: Iterable[Capture], gap_at: int | None) -> None:
        """Call it once the changes to tables are drafted."""
        replica = self._replica
        undos: dict[int, list[Undo]] = defaultdict(list)
        for capture in captures:
            for seq, own in capture.undo_by_event(draft).items():
                undos[seq] += own
        if not effects.events or not replica.standing.others:
            return
        place, is_frozen = 0, replica.standing.is_frozen
        last_seq = effects.first_seq + len(effects.events) - 1
        for copies in self._parts.following.copies(self._db, effects.first_seq, last_seq):
            events, config = Events(copies), self._parts.site.streams[copies.stream].config
            if copies.stream in self._claimed:
                ids = self._parts.ids[copies.stream].since(effects.first_seq)
                events.claims = [
                    Claim(ids[r[0]], r[0] in undos, encode(u) if (u := undos.get(r[0])) else b"")
                    for r in copies.events.rows
                ]
                remember = config.keep if config.remember is None else config.remember
                events.has_gap = is_frozen or (gap_at is not None and effects.now.age < gap_at + remember)
                replica.claims.add(entries(draft.stamp, place, draft.member, is_frozen, events))
                place += len(events.claims)
            draft.events.append(events)
            add_spans(self._db, [(last_seq, draft.stamp[:2])])
