"""One run of one member: all of replication that outlasts a reload. It is handed its clock and its bytes."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple

from gateway.mesh.claims import Claims
from gateway.mesh.escrow import Escrow
from gateway.mesh.inbox import Inbox
from gateway.mesh.knowledge import Knowledge
from gateway.mesh.log import Log
from gateway.mesh.members import Member, Standing
from gateway.mesh.records import Cursors
from gateway.mesh.snapshot import write_snapshot
from gateway.mesh.state import State
from gateway.mesh.talk import Talk, Wait
from gateway.mesh.upkeep import Upkeep

_MOST_ROUNDS_OF_BORROWING = 8


class Offer(NamedTuple):
    snapshot: BinaryIO
    # Called with None once it is committed, or with the reason why it cannot be used.
    on_end: Callable[[str | None], None]


class Replica:
    def __init__(
        self, db: sqlite3.Connection, member: int, origin: int, age: Callable[[], int], known: Iterable[Member] = ()
    ) -> None:
        self.db, self.age = db, age
        self.standing, self.log, self.state = Standing(db, member, known), Log(db, origin), State(db)
        if self.standing.is_frozen:
            self.log.doubt_predecessor()
        knowledge = Knowledge()
        self.inbox, self.escrow = Inbox(self.log, self.standing, knowledge), Escrow(self.state, self.standing)
        self.claims = Claims(db, self.state, self.standing, self.escrow)
        self.talk = Talk(self.log, self.inbox, self.standing, knowledge, age)
        self.upkeep = Upkeep(db, self.standing, self.log, self.talk, self.claims, self.escrow, age)
        self.offer: Offer | None = None
        # Our committed records that are yet to be sent, with their numbers.
        self.written: list[tuple[int, bytes]] = []
        self.counts: Counter[str] = Counter()
        self.read_history: Callable[[sqlite3.Connection], list[bytes]] = lambda db: []
        # The tables that this gateway's configuration has; and the streams that peers replicate and it does not.
        self.shown: set[str] = set()
        self.unfollowed: set[str] = set()

    @property
    def has_work(self) -> bool:
        """Whether a transaction is wanted, even with no event."""
        talk = self.talk
        return bool(
            self.inbox.has_ready
            or self.offer
            or any(talk.ripe_asks(lambda origin: self.log.cursors.get(origin, 0)))
            or not all(peer.is_fenced for peer in talk.knowledge.peers.values())
            or (self.claims.has_lost and not self.standing.is_frozen)
            or self.upkeep.is_due
        )

    @property
    def is_witnessed(self) -> bool:
        """Whether some peer has all of our records."""
        return self.talk.knowledge.is_held(self._own_records(), self.standing.partners)

    def borrow(self, last: Wait | None, patience: int) -> Wait | None:
        """Ask for the shares that the open transaction lacked. It should then roll back, wait, and run again."""
        self.talk.wait = None
        if not self.escrow.shortfalls or self.standing.is_frozen:
            return None
        if last and (last.round >= _MOST_ROUNDS_OF_BORROWING or self.age() >= last.deadline):
            return None
        if not (wants := self.escrow.loans(self.talk.lenders())):
            return None
        wait = self.talk.ask(wants, last.deadline if last else self.age() + patience)
        wait.round += last.round if last else 0
        self.counts["borrows"] += 1
        return wait

    def seek_witness(self, patience: int) -> Wait | None:
        """Ask peers to say when they have all that is committed here. None if none is likely to."""
        if not (members := self.talk.responsive()):
            return None
        wait = self.talk.ask({member: [] for member in members}, self.age() + patience)
        wait.record = self._own_records()
        return wait

    def write_snapshot(self, db: sqlite3.Connection, file: BinaryIO) -> None:
        """It only reads that connection, so it may run on any thread."""
        write_snapshot(db, file, self.read_history)

    def committed(self) -> None:
        self.written += self.log.written
        self.counts["records_written"] += len(self.log.written)
        moved = self.log.committed()
        # Claims last: a rollback must not forget that upkeep has found some to reverse.
        for part in (self.state, self.inbox, self.escrow, self.upkeep, self.claims):
            part.committed()
        self.talk.committed(moved)

    def rolled_back(self) -> None:
        for part in (self.log, self.state, self.escrow, self.claims, self.upkeep):
            part.rolled_back()

    def _own_records(self) -> Cursors:
        """Those of earlier runs too: a repeat may be of an event that one of them decided."""
        log = self.log
        return {origin: log.number(origin) for origin in log.unfinished if log.member_of(origin) == self.standing.id}
