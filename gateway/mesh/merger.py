"""Replication's part in each of an engine's transactions: peers' records first, and our own record last."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress

import msgspec

from gateway.core.attempts import Attempts
from gateway.core.log import Effects, Message, Publication
from gateway.core.meta import UNREPLICATED, read_meta, write_meta
from gateway.core.replication import Again, Parts
from gateway.errors import EventError
from gateway.mesh.alarms import Alarms
from gateway.mesh.arrivals import Arrivals
from gateway.mesh.capture import Capture
from gateway.mesh.claims import entries
from gateway.mesh.conflicts import Conflict, key_shown, record_conflicts
from gateway.mesh.draft import Draft
from gateway.mesh.history import add_spans, latest_pages
from gateway.mesh.members import MEMBERS
from gateway.mesh.opening import Opening
from gateway.mesh.records import Claim, Events, Misfit, Record, Undo, encode
from gateway.mesh.replica import Offer, Replica
from gateway.mesh.rows import Stamp, apply
from gateway.mesh.snapshot import Snapshot
from gateway.mesh.tables import Table
from gateway.mesh.talk import Ask

# The key of `_meta` for the age at which a snapshot last stood in for events, and so for their ids.
_GAP_AT = "gap at"


class Merger:
    """A `Replication`."""

    def __init__(self, replica: Replica, wall: Callable[[], int], parts: Parts) -> None:
        self._replica, self._wall, self._parts, self._db = replica, wall, parts, replica.db
        site, sql, state = parts.site, parts.sql, replica.state
        self._claimed = parts.following.identified
        written = {
            table
            for stream in self._claimed
            for pipeline in site.downstream(stream)
            for table in (pipeline.procedure.access.writes if pipeline.procedure else ())
        }
        self._alarms = Alarms(sql, state, replica.standing, parts.alarms)
        tables = [Table(sql, state, name, merging) for name, merging in {"_peers": MEMBERS, **site.merging}.items()]
        self._tables = {table.name: table for table in [*tables, self._alarms]}
        self._captures = [Capture(self._db, t, replica.escrow, t.sql_name in written) for t in self._tables.values()]
        sql.tracks_events = bool(written)
        self._gap_at: int | None = read_meta(self._db, _GAP_AT)
        self._has_stored_messages = self._had_stored_messages = True
        # After a failure to show several records' rows, each is shown alone, to find the one at fault.
        self._goes_singly = self._is_behind = False
        self._effects: Effects | None = None
        self._own_weight = 0
        self._clear()

    def _clear(self) -> None:
        self._counts: Counter[str] = Counter()
        self._conflicts: list[Conflict] = []
        self._answering: list[tuple[int, Ask]] = []
        self._merged: Offer | None = None
        self._effects = None

    def install(self) -> None:
        self._db.create_function("_claim", 0, self._claim)
        for capture in self._captures:
            capture.install()

    def open(self) -> None:
        self.install()
        self._draft = Draft(self._replica.log, self._replica.standing.id, self._wall())
        self._opening().open(self._parts.site, list(self._tables.values()))
        for capture in self._captures:
            capture.open()
        self._replica.upkeep.note_seniority()
        self._replica.upkeep.is_restating = True
        self._replica.inbox.paused.clear()
        self._replica.shown = set(self._tables)
        self._replica.unfollowed -= {*self._parts.following.streams}
        self._seal()

    def begin(self, attempts: Attempts, effects: Effects) -> None:
        replica = self._replica
        self._effects, self._draft = effects, Draft(replica.log, replica.standing.id, effects.now.wall)
        self._alarms.begin(effects.first_seq - 1)
        self._catch_up_with_tables(effects.first_seq - 1)
        if not effects.is_aside and self._has_stored_messages:
            self._take_stored_messages(effects)
        arrivals = Arrivals(replica, self._parts, self._draft)
        if replica.offer:
            self._merge_snapshot(replica.offer, arrivals, effects)
        else:
            self._apply_records(arrivals, effects)
        arrivals.take(self._db, attempts, effects)
        self._reverse(effects)
        self._alarms.follow(effects, is_news=self._merged is None)
        replica.upkeep.begin(lambda members: self._alarms.clear_those_of(members, effects.now.wall))

    def finish(self, effects: Effects) -> None:
        replica, draft = self._replica, self._draft
        for table in self._tables.values():
            if table.touched:
                table.draft_changes(table.take_touched(), draft)
                replica.upkeep.is_restating |= table.name == "_peers"
        if self._parts.following.streams:
            self._draft_events(effects)
        self._note_uneven_rows()
        self._answering = list(replica.talk.ripe_asks(replica.log.number))
        for member, ask in self._answering:
            self._grant(member, ask)
        replica.upkeep.finish(draft, effects.is_aside)
        self._seal()
        self._counts["records_dropped"] += replica.log.shed(
            self._parts.site.settings.peers.log_size, replica.claims.give_up
        )
        if self._conflicts:
            record_conflicts(self._db, self._conflicts, effects.now.wall, self._parts.site.settings.limits.conflicts)
        if effects.is_aside:
            self._store_messages(effects)

    def committed(self) -> None:
        replica = self._replica
        replica.committed()
        replica.read_history = self._read_history
        replica.counts.update(self._counts)
        for member, ask in self._answering:
            replica.talk.answer(member, ask)
        if self._merged:
            replica.offer = None
            self._merged.on_end(None)
        self._had_stored_messages, self._goes_singly, self._is_behind = self._has_stored_messages, False, False
        self._clear()

    def rolled_back(self) -> None:
        self._replica.rolled_back()
        self._has_stored_messages = self._had_stored_messages
        self._clear()

    def _read_history(self, db: sqlite3.Connection) -> list[bytes]:
        limit = self._parts.site.settings.peers.history_size
        return latest_pages(db, self._parts.following, self._replica.standing.me.name, limit)

    def _opening(self) -> Opening:
        return Opening(self._db, self._replica.standing, self._draft, self._seal)

    def _claim(self) -> int:
        """The `_seq` of the event whose procedure is running, if that may have to be reversed."""
        seq = self._parts.sql.seq
        event = self._effects and self._replica.standing.others and self._effects.event(seq)
        return seq if event and event[0].stream in self._claimed else 0

    def _catch_up_with_tables(self, last_seq: int) -> None:
        """For what was written between two batches."""
        if (self._is_behind or any(t.touched for t in self._tables.values())) and read_meta(self._db, UNREPLICATED):
            self._db.execute("DELETE FROM _meta WHERE key = ?", (UNREPLICATED,))
            is_retry, self._is_behind, self._replica.upkeep.is_restating = self._is_behind, True, True
            for capture in self._captures:
                keys = capture.table.all_keys() if is_retry else capture.table.take_touched()
                self._opening().draft_all(capture.table, keys)
                capture.forget()
            # An invitation comes this way. Events from when the gateway was alone are in no record.
            if number := (log := self._replica.log).number(log.origin):
                add_spans(self._db, [(last_seq, (log.origin, number))])
            self._replica.escrow.sweep_all()

    def _apply_records(self, arrivals: Arrivals, effects: Effects) -> None:
        replica, origin = self._replica, None
        try:
            for origin, record, data in replica.inbox.take(self._own_weight):
                replica.log.append(origin, record, data, effects.now.wall)
                self._apply(Stamp(origin, replica.log.number(origin), record.clock), record, arrivals)
                if self._goes_singly:
                    self._show()
            origin = None
            self._show()
        except Misfit as misfit:
            if origin is not None:
                replica.inbox.paused[origin] = str(misfit)
            self._goes_singly = True
            raise Again from None

    def _apply(self, stamp: Stamp, record: Record, arrivals: Arrivals) -> None:
        replica, folded = self._replica, self._replica.log.folded
        self._counts["records_applied"] += 1
        for name, shape, changes in record.tables:
            rows = replica.state.learn(name, shape)
            for change in changes:
                row = rows.changed[change.key] = rows[change.key]
                if change.life or change.ends or any(sum(gains.values()) for gains in change.shares.values()):
                    rows.unshown[change.key] = row
                for what, column, kept, lost, origin in apply(row, change, stamp, rows.shape.rules, folded):
                    loser = replica.standing.name(replica.log.member_of(origin))
                    self._conflicts.append(Conflict(what, name, key_shown(change.key), column, kept, lost, loser))
                    self._counts["conflicts"] += 1
        if record.events:
            arrivals.add(stamp, record)
            replica.talk.is_urgent |= any(claim.undo for each in record.events for claim in each.claims)
        if record.lost or record.reversed:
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
        self._merged, self._gap_at = offer, effects.now.age
        self._counts["snapshots"] += 1
        replica.escrow.sweep_all()

    def _reverse(self, effects: Effects) -> None:
        replica, ids = self._replica, self._parts.ids
        for claim in replica.claims.reverse(self._draft):
            loser = replica.standing.name(claim.member)
            self._conflicts.append(Conflict("reversed", claim.stream, claim.id, None, None, None, loser))
            self._counts["reversals"] += 1
            if claim.member == replica.standing.id and claim.handicap % 2 == 0 and claim.stream in ids:
                for first_seq, _ in ids[claim.stream].known([claim.id]).values():
                    for answers in self._parts.answers[claim.stream]:
                        with suppress(EventError):
                            answers.publish_reversal(first_seq, effects.first_seq - 1, effects)
        self._show()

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

    def _draft_events(self, effects: Effects) -> None:
        replica, draft = self._replica, self._draft
        undos: dict[int, list[Undo]] = defaultdict(list)
        for capture in self._captures:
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
                events.has_gap = is_frozen or (self._gap_at is not None and effects.now.age < self._gap_at + remember)
                replica.claims.add(entries(draft.stamp, place, copies.stream, draft.member, is_frozen, events.claims))
                place += len(events.claims)
            draft.events.append(events)
            add_spans(self._db, [(last_seq, draft.stamp[:2])])

    def _note_uneven_rows(self) -> None:
        for rows in self._replica.state.tables.values():
            if rows.changed and rows.escrows:
                self._replica.escrow.note(rows.name, rows.changed)

    def _grant(self, member: int, ask: Ask) -> None:
        wait = self._replica.talk.wait
        for cell, amount in ask.wants:
            # Two that want the same balance would swap their shares for ever.
            if not (wait and cell in wait.wanted and member > self._draft.member):
                self._replica.escrow.grant(self._draft, member, cell, amount)

    def _seal(self) -> None:
        self._own_weight = self._draft.seal(self._replica.standing.is_frozen)
        self._replica.state.save()
        self._replica.log.save()

    def _store_messages(self, effects: Effects) -> None:
        """No port takes part in a transaction aside, so they wait for the next batch."""
        for to, _, messages in effects.publications:
            if messages:
                self._db.execute("INSERT INTO _mesh_messages VALUES (?, ?)", (to, encode(messages)))
                self._has_stored_messages = True

    def _take_stored_messages(self, effects: Effects) -> None:
        self._has_stored_messages = False
        for to, stored in self._db.execute("SELECT * FROM _mesh_messages ORDER BY rowid").fetchall():
            messages = msgspec.msgpack.decode(stored, type=list[Message])
            effects.publications.append(Publication(to, [effects.first_seq - 1] * len(messages), messages))
        self._db.execute("DELETE FROM _mesh_messages WHERE 1")
