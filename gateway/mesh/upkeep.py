"""What follows from knowing how far all members have come: settling, trimming, folding, thawing and inheriting."""

import sqlite3
from collections.abc import Callable

import msgspec

from gateway.core.meta import JUNIOR, read_meta, write_meta
from gateway.mesh.claims import Claims
from gateway.mesh.draft import Draft
from gateway.mesh.escrow import Escrow
from gateway.mesh.log import Log
from gateway.mesh.members import FROZEN, INHERITED, Standing
from gateway.mesh.records import Cursors
from gateway.mesh.talk import Talk
from gateway.times import SECOND

_PAUSE = SECOND // 20
# For a while after a restart, peers still report hearing the run before.
_TIME_TO_DOUBT_ONESELF = 6 * SECOND


class Upkeep:
    def __init__(
        self,
        db: sqlite3.Connection,
        standing: Standing,
        log: Log,
        talk: Talk,
        claims: Claims,
        escrow: Escrow,
        age: Callable[[], int],
    ) -> None:
        self._db, self._standing, self._log, self._talk = db, standing, log, talk
        self._claims, self._escrow, self._age = claims, escrow, age
        # Whether the open transaction changes the standing; and whether that changed what is locked.
        self.is_restating = self._must_recount = True
        self._is_recounting = self._had_news = False
        self._tidied_at = self._watched_at = self._spread_at = -_PAUSE
        self._takers: set[int] = set()
        # The removed members, and, until all have as much, our cursors when we came to know of the last of them.
        self._removed: set[int] = set()
        self._removed_at: Cursors = {}
        self._supplanted_since: int | None = None
        # Our own records, up to the one that says that we have joined.
        self._entered_at: Cursors = {}

    @property
    def is_due(self) -> bool:
        return self._must_recount or self._is_time_to_tidy or (self._is_time_to_spread and bool(self._talk.lenders()))

    @property
    def is_clone(self) -> bool:
        """Whether peers hear another gateway as this member."""
        return self._supplanted_since is not None and self._age() - self._supplanted_since > _TIME_TO_DOUBT_ONESELF

    def unconfirmed_by(self) -> list[int]:
        """Those that may still have records which a copy of this gateway wrote."""
        peers, origin = self._talk.knowledge.peers, self._log.origin
        return [
            member
            for member in self._standing.partners
            if not (peer := peers.get(member))
            or peer.confirms != origin
            or any(peer.reached.get(each, 0) < number for each, number in self._entered_at.items())
        ]

    def freeze(self) -> None:
        write_meta(self._db, FROZEN, 1)
        self._log.doubt_predecessor()
        self._standing.is_frozen = self.is_restating = self._talk.has_news = True

    def begin(self, on_inheriting: Callable[[set[int]], None]) -> None:
        if self._must_recount:
            self._claims.recount_locks()
            self._is_recounting = True
        if self._age() - self._watched_at >= SECOND:
            self._watched_at = self._age()
            self._watch_for_double()
        if self._is_time_to_tidy:
            self._had_news, self._talk.has_news, self._tidied_at = True, False, self._age()
            self._enter()
            # A frozen gateway may not know all the members.
            is_sure = not self._standing.is_frozen and self._are_removals_known()
            if is_sure:
                self._inherit(on_inheriting)
            for origin in self._log.unfinished:
                self._tidy(origin, is_sure)

    def finish(self, draft: Draft, is_aside: bool) -> None:
        """Not aside: that would give away what has just been borrowed."""
        if not is_aside and self._age() - self._spread_at >= _PAUSE:
            takers, self._spread_at = set(self._talk.lenders()), self._age()
            if takers - self._takers:
                self._escrow.sweep_all()
            self._takers = takers
            if takers and not self._standing.is_frozen:
                self._escrow.spread(draft, takers)

    def note_seniority(self) -> None:
        standing = self._standing
        is_junior = int(standing.eldest != standing.id or standing.is_frozen)
        if read_meta(self._db, JUNIOR) != is_junior:
            write_meta(self._db, JUNIOR, is_junior)

    def committed(self) -> None:
        self._must_recount &= not self._is_recounting
        # With nobody else, each commit is seen by all.
        self._talk.has_news |= not (self._standing.partners or self._standing.is_frozen) and self._log.count > 0
        if self.is_restating:
            standing, holds, had_joined = self._standing, self._standing.holds, self._standing.me.has_joined
            standing.load()
            if standing.is_frozen and (standing.me.has_joined != had_joined or not self._entered_at):
                cursors = self._log.cursors.items()
                self._entered_at = {origin: n for origin, n in cursors if self._log.member_of(origin) == standing.id}
            self._must_recount |= holds != standing.holds
            self._claims.has_lost = self._talk.has_news = self._talk.is_urgent = True
            self._takers = set()
        self.is_restating = self._is_recounting = self._had_news = False

    def rolled_back(self) -> None:
        self._talk.has_news |= self._had_news
        self._tidied_at -= _PAUSE * self._had_news
        self._is_recounting = self._had_news = False

    @property
    def _is_time_to_tidy(self) -> bool:
        # One that borrows may be waiting for a credit to settle.
        is_pressed = self._talk.wait is not None and self._talk.wait.record is None
        return self._talk.has_news and (is_pressed or self._age() - self._tidied_at >= _PAUSE)

    @property
    def _is_time_to_spread(self) -> bool:
        has_rows = self._escrow.has_rows_to_spread or not self._takers
        is_free = not self._standing.is_frozen and self._talk.wait is None
        return has_rows and is_free and self._age() - self._spread_at >= _PAUSE

    def _watch_for_double(self) -> None:
        age, me = self._age(), self._standing.id
        heard = {peer.note.hears.get(me) for peer in self._talk.knowledge.peers.values() if peer.is_heard(age)}
        if heard <= {None, self._log.origin}:
            self._supplanted_since = None
        elif self._supplanted_since is None:
            self._supplanted_since = age
        if self.is_clone and not self._standing.is_frozen:
            self.freeze()

    def _enter(self) -> None:
        standing = self._standing
        if not standing.is_listed or standing.me.is_removed:
            return
        self.note_seniority()
        if not standing.me.has_joined:
            if any(peer.confirms == self._log.origin for peer in self._talk.knowledge.peers.values()):
                self._db.execute("UPDATE _peers SET has_joined = 1 WHERE id = ?", (standing.id,))
                self.is_restating = True
        elif standing.is_frozen and not self.is_restating and not self.is_clone and not self.unconfirmed_by():
            write_meta(self._db, FROZEN, 0)
            self.is_restating = True

    def _are_removals_known(self) -> bool:
        """Once all have locked the removed members out, nothing that those wrote can still turn up."""
        if self._standing.removed != self._removed:
            self._removed, self._removed_at = self._standing.removed, dict(self._log.cursors)
        if all(self._stable(origin) >= number for origin, number in self._removed_at.items()):
            self._removed_at = {}
        return not self._removed_at

    def _inherit(self, on_inheriting: Callable[[set[int]], None]) -> None:
        standing = self._standing
        if standing.eldest == standing.id and (new := standing.removed - standing.holds):
            write_meta(self._db, INHERITED, msgspec.json.encode(sorted(standing.removed)).decode())
            self.is_restating = True
            on_inheriting(new)

    def _tidy(self, origin: int, is_sure: bool) -> None:
        log, standing, knowledge = self._log, self._standing, self._talk.knowledge
        if not standing.is_listed or standing.me.is_removed:
            return
        last, stable = log.cursors.get(origin, 0), self._stable(origin)
        is_busy = log.trim(origin, knowledge.held_by_all(origin, last, standing.partners))
        is_busy |= is_sure and self._claims.settle(origin, stable)
        self._talk.has_news |= is_busy
        if is_sure and not is_busy and stable == log.number(origin):
            log.finish(origin)

    def _stable(self, origin: int) -> int:
        return self._talk.knowledge.stable(origin, self._log.cursors.get(origin, 0), self._standing.partners)
