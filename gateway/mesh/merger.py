"""Replication's part in each of an engine's transactions: peers' records first, and our own record last."""

import sqlite3
from collections.abc import Callable, Container

from gateway.core.attempts import Attempts
from gateway.core.log import Effects
from gateway.core.meta import UNREPLICATED, read_meta
from gateway.core.replication import Parts
from gateway.mesh.alarms import Alarms
from gateway.mesh.capture import Capture
from gateway.mesh.departures import Departures
from gateway.mesh.draft import Draft
from gateway.mesh.history import SPANS, add_spans, latest_pages, spans_needed_after
from gateway.mesh.incoming import Incoming
from gateway.mesh.members import MEMBERS
from gateway.mesh.opening import Opening
from gateway.mesh.postponed import Postponed
from gateway.mesh.replica import Replica
from gateway.mesh.tables import Table
from gateway.mesh.talk import Ask


class Merger:
    """A `Replication`."""

    def __init__(self, replica: Replica, wall: Callable[[], int], parts: Parts) -> None:
        self._replica, self._wall, self._parts, self._db = replica, wall, parts, replica.db
        site, sql, state = parts.site, parts.sql, replica.state
        self._departures, self._postponed = Departures(replica, parts), Postponed(self._db)
        written = self._departures.claimed_tables
        self._alarms = Alarms(sql, state, replica.standing, parts.alarms)
        tables = [Table(sql, state, name, merging) for name, merging in {"_peers": MEMBERS, **site.merging}.items()]
        self._tables = {table.name: table for table in [*tables, self._alarms]}
        self._captures = [Capture(self._db, t, replica.escrow, t.sql_name in written) for t in self._tables.values()]
        sql.tracks_events |= bool(written)
        self._incoming = Incoming(replica, parts, self._tables)
        # Whether rows that were written between batches have been taken up by a transaction that did not commit.
        self._is_behind = False
        self._own_weight = 0
        self._effects: Effects | None = None
        self._answering: list[tuple[int, Ask]] = []

    def install(self) -> None:
        self._db.create_function("_claim", 0, lambda: self._departures.running_claim(self._effects))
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
        if not effects.is_aside:
            self._postponed.release(effects)
        self._incoming.take(self._draft, attempts, effects, self._own_weight)
        self._alarms.follow(effects, is_news=self._incoming.merged is None)
        replica.upkeep.begin(lambda members: self._alarms.clear_those_of(members, effects.now.wall))

    def needed_after(self, expired: Container[str]) -> dict[str, int]:
        return spans_needed_after(self._db, self._parts.following.streams) if SPANS in expired else {}

    def finish(self, effects: Effects) -> None:
        replica, draft = self._replica, self._draft
        for table in self._tables.values():
            if table.touched:
                table.draft_changes(table.take_touched(), draft)
                replica.upkeep.is_restating |= table.name == "_peers"
        if self._parts.following.streams:
            self._departures.add_to(draft, effects, self._captures, self._incoming.gap_at)
        self._note_uneven_rows()
        self._answering = list(replica.talk.ripe_asks(replica.log.number))
        for member, ask in self._answering:
            self._grant(member, ask)
        replica.upkeep.finish(draft, effects.is_aside)
        self._seal()
        log_size = self._parts.site.settings.peers.log_size
        self._incoming.counts["records_dropped"] += replica.log.shed(log_size, replica.claims.give_up)
        self._incoming.finish(effects.now.wall)
        if effects.is_aside:
            self._postponed.store(effects)

    def committed(self) -> None:
        replica = self._replica
        replica.committed()
        replica.read_history = self._read_history
        for member, ask in self._answering:
            replica.talk.answer(member, ask)
        self._incoming.committed()
        self._postponed.committed()
        self._effects, self._answering, self._is_behind = None, [], False

    def rolled_back(self) -> None:
        for part in (self._replica, self._incoming, self._postponed):
            part.rolled_back()
        self._effects, self._answering = None, []

    def _read_history(self, db: sqlite3.Connection) -> list[bytes]:
        limit = self._parts.site.settings.peers.history_size
        return latest_pages(db, self._parts.following, self._replica.standing.me.name, limit)

    def _opening(self) -> Opening:
        return Opening(self._db, self._replica.standing, self._draft, self._seal)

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
