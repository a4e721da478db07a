"""What peers have sent, brought into a transaction: their records or a snapshot, and the reversals that follow."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from gateway.core.attempts import Attempts
from gateway.core.log import Effects
from gateway.core.meta import read_meta, write_meta
from gateway.core.replication import Again, Parts
from gateway.errors import EventError
from gateway.mesh.arrivals import Arrivals
from gateway.mesh.conflicts import Conflict, key_shown, record_conflicts
from gateway.mesh.draft import Draft
from gateway.mesh.records import Misfit, Record
from gateway.mesh.replica import Offer, Replica
from gateway.mesh.rows import Stamp, apply, living
from gateway.mesh.snapshot import Snapshot
from gateway.mesh.tables import Table

# The key of `_meta` for the age at which a snapshot last stood in for events, and so for their ids.
_GAP_AT = "gap at"


class Incoming:
    def __init__(self, replica: Replica, parts: Parts, tables: Mapping[str, Table]) -> None:
        self._replica, self._parts, self._tables, self._db = replica, parts, tables, replica.db
        self.gap_at: int | None = read_meta(self._db, _GAP_AT)
        # After a failure to show several records' rows, each is shown alone, to find the one at fault.
        self._goes_singly = False
        self._cannot_reverse = False
        self._clear()

    def take(self, draft: Draft, attempts: Attempts, effects: Effects, own_weight: int) -> None:
        """`own_weight` is that of our last record."""
        if not effects.now.has_room:
            return
        arrivals = Arrivals(self._replica, self._parts, draft)
        if offer := self._replica.offer:
            self._merge_snapshot(offer, arrivals, effects)
        else:
            self._apply_records(arrivals, effects, own_weight)
        arrivals.take(self._db, attempts, effects)
        self._reverse(draft, effects)

    def finish(self, wall: int) -> None:
        if self._conflicts:
            record_conflicts(self._db, self._conflicts, wall, self._parts.site.settings.limits.conflicts)

    def committed(self) -> None:
        self._replica.counts.update(self.counts)
        if self.merged:
            self._replica.offer = None
            self.merged.on_end(None)
        self._goes_singly = False
        self._clear()

    def rolled_back(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.counts: Counter[str] = Counter()
        self.merged: Offer | None = None
        self._conflicts: list[Conflict] = []

    def _apply_records(self, arrivals: Arrivals, effects: Effects, own_weight: int) -> None:
        replica, origin = self._replica, None
        try:
            for origin, record, data in replica.inbox.take(own_weight):
                replica.log.append(origin, record, data, effects.now.wall)
                self._apply(Stamp(origin, replica.log.number(origin), record.clock), record, arrivals)
                if self._goes_singly:
                    self._show()
            origin = None
            self._show()
            arrivals.sort_out()
        except Misfit as misfit:
            if origin is not None:
                replica.inbox.paused[origin] = str(misfit)
            self._goes_singly = True
            raise Again from None

    def _apply(self, stamp: Stamp, record: Record, arrivals: Arrivals) -> None:
        replica, folded = self._replica, self._replica.log.folded
        self.counts["records_applied"] += 1
        for name, shape, changes in record.tables:
            rows = replica.state.learn(name, shape)
            for change in changes:
                row = rows.changed[change.key] = rows[change.key]
                if change.life or change.ends or any(sum(gains.values()) for gains in change.shares.values()):
                    rows.unshown[change.key] = row
                for what, column, kept, lost, origin in apply(row, change, stamp, rows.shape.rules, folded):
                    loser = replica.standing.name(replica.log.member_of(origin))
                    self._conflicts.append(Conflict(what, name, key_shown(change.key), column, kept, lost, loser))
                    self.counts["conflicts"] += 1
        if record.events:
            arrivals.add(stamp, record)
            replica.talk.is_urgent |= any(claim.undo for each in record.events for claim in each.claims)
        if record.lost or record.reversed:
            arrivals.sort_out()
            replica.claims.mark_lost(record.lost)
            replica.claims.remove(record.reversed)
        if record.member == replica.standing.id:
            replica.upkeep.freeze()  # this disk is older than one that has run under our name

    def _merge_snapshot(self, offer: Offer, arrivals: Arrivals, effects: Effects) -> None:
        replica = self._replica
        try:
            snapshot = Snapshot(offer.snapshot, replica.log)
            snapshot.merge_rows(replica.state, self._flush)
            snapshot.merge_claims(self._db, replica.claims, arrivals.add_claims)
            snapshot.merge_history(arrivals.add_history)
        except Misfit as misfit:
            replica.offer = None
            offer.on_end(str(misfit))
            raise Again from None
        if replica.standing.id in snapshot.members_ahead:
            replica.upkeep.freeze()
        snapshot.leap()
        write_meta(self._db, _GAP_AT, effects.now.age)
        self.merged, self.gap_at = offer, effects.now.age
        self.counts["snapshots"] += 1
        replica.escrow.sweep_all()

    def _reverse(self, draft: Draft, effects: Effects) -> None:
        replica, ids = self._replica, self._parts.ids
        if self._cannot_reverse:
            replica.claims.has_lost = False  # the reload that can help looks for them again
            return
        for claim in replica.claims.reverse(draft):
            loser = replica.standing.name(claim.member)
            self._conflicts.append(Conflict("reversed", claim.stream, claim.id, None, None, None, loser))
            self.counts["reversals"] += 1
            if claim.member == replica.standing.id and claim.handicap % 2 == 0 and claim.stream in ids:
                for first_seq, _ in ids[claim.stream].known([claim.id]).values():
                    for answers in self._parts.answers[claim.stream]:
                        with suppress(EventError):
                            answers.publish_reversal(first_seq, effects.first_seq - 1, effects)
        self._show_reversals()

    def _show_reversals(self) -> None:
        """With our insert taken back, what is left of a row is a peer's, and may not fit."""
        replica = self._replica
        left = [row for rows in replica.state.tables.values() for row in rows.unshown.values()]
        try:
            self._show()
        except Misfit as misfit:
            origins = {life.origin for row in left for life in living(row)}
            self._cannot_reverse = origins <= replica.inbox.paused.keys()
            replica.inbox.paused |= dict.fromkeys(origins, str(misfit))
            raise Again from None

    def _show(self) -> None:
        # The members first, since alarms are shown with their names.
        for rows in sorted(self._replica.state.tables.values(), key=lambda rows: rows.name != "_peers"):
            if rows.unshown:
                unshown, rows.unshown = rows.unshown, {}
                if table := self._tables.get(rows.name):
                    table.show(unshown)
                if rows.name == "_peers":
                    self._replica.standing.learn_names()
                    self._replica.upkeep.is_restating = True

    def _flush(self) -> None:
        self._show()
        self._replica.state.save()
        for rows in self._replica.state.tables.values():
            rows.shrink()
