"""The notes that gateways exchange: what each has, and what it asks of another. Any note may be lost."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import msgspec

from gateway.mesh.inbox import Inbox
from gateway.mesh.knowledge import Cell, Gap, Knowledge, Note
from gateway.mesh.log import Log
from gateway.mesh.members import Standing
from gateway.mesh.records import Cursors, encode
from gateway.times import SECOND

_BETWEEN_NOTES, _BETWEEN_IDLE_NOTES = SECOND // 4, SECOND
# A cursor that has moved is repeated for so long, and then left out.
_NEWS_LASTS = 2 * SECOND
_decode_note = msgspec.msgpack.Decoder(Note).decode

Wants = list[tuple[Cell, int]]


@dataclass
class Ask:
    """A peer's."""

    number: int
    wants: Wants
    # The last of our records that it had written, which we must have first.
    after: int


@dataclass
class Wait:
    """For answers to our ask: all of them, or else any one peer's word that it has our records."""

    ask: int
    members: list[int]
    deadline: int
    wanted: set[Cell] = field(default_factory=set)
    record: Cursors | None = None
    round: int = 1


class Talk:
    def __init__(
        self, log: Log, inbox: Inbox, standing: Standing, knowledge: Knowledge, age: Callable[[], int]
    ) -> None:
        self._log, self._inbox, self._standing, self._age = log, inbox, standing, age
        self.knowledge = knowledge
        # To be sent, each to a member or to all.
        self.outgoing: list[tuple[int | None, bytes]] = []
        self.asks: dict[int, Ask] = {}
        self.wait: Wait | None = None
        # Whether all have been seen to have more since this was last cleared.
        self.has_news = True
        self.is_urgent = False
        self._last_ask = 0
        self._answered: dict[int, tuple[int, int]] = {}
        # Those that let an ask time out, and are not waited for until they answer it.
        self._overdue: dict[int, int] = {}
        self._moved_at: dict[int, int] = {}
        self._told_at, self._told_total, self._tells_all = -_BETWEEN_IDLE_NOTES, -1, True

    def hear(self, member: int, data: bytes) -> None:
        try:
            note = _decode_note(data)
        except msgspec.DecodeError:
            return
        if member not in self._standing.others:
            return
        known = self.knowledge.peers.get(member)
        peer = self.knowledge.hear(member, note, self._age())
        if peer is not known:
            self.asks.pop(member, None)
            self._overdue.pop(member, None)
            self.is_urgent = self._tells_all = True
        if self._standing.id in note.lost_track:
            self.is_urgent = self._tells_all = True
        if note.ask:
            self.asks[member] = Ask(note.ask, note.wants, note.cursors.get(note.origin, 0))
        if note.answers:
            self._answered[member] = (note.answers, note.cursors.get(note.origin, 0))
            if note.answers >= self._overdue.get(member, 0):
                self._overdue.pop(member, None)
        self.has_news |= peer.catch_up(self._log.cursors, self._standing.id)

    def committed(self, moved: Cursors) -> None:
        self._moved_at.update(dict.fromkeys(moved, self._age()))
        for member, peer in self.knowledge.peers.items():
            self.has_news |= bool(moved) and peer.catch_up(self._log.cursors, self._standing.id)
            if not peer.is_fenced:
                self._inbox.forget(member, but=peer.origin)
                peer.is_fenced = self.is_urgent = True

    def beat(self) -> None:
        """Call it many times a second."""
        age = self._age()
        pause = _BETWEEN_IDLE_NOTES if self._log.total == self._told_total else _BETWEEN_NOTES
        if self.is_urgent or age - self._told_at >= pause:
            self._moved_at = {origin: at for origin, at in self._moved_at.items() if age - at < _NEWS_LASTS}
            self.outgoing.append((None, encode(self._note(self._tells_all))))
            self._told_at, self._told_total, self.is_urgent, self._tells_all = age, self._log.total, False, False
            for member in self._overdue.keys() & self.connected():
                self._tell(member, ask=self._overdue[member])

    def connected(self) -> list[int]:
        """Those that we hear, and that hear us."""
        age, me, others = self._age(), self._standing.id, self._standing.others
        return [
            member
            for member, peer in self.knowledge.peers.items()
            if member in others and peer.is_heard(age) and peer.note.hears.get(me) == self._log.origin
        ]

    def responsive(self) -> list[int]:
        return [each for each in self.connected() if each not in self._overdue and each in self._standing.partners]

    def lenders(self) -> list[int]:
        return [each for each in self.responsive() if not self.knowledge.peers[each].note.is_frozen]

    def gaps(self) -> list[Gap]:
        gaps: dict[int, dict[int, int]] = {}
        for member, peer in self.knowledge.peers.items():
            if peer.ahead and member in self._standing.others and peer.is_heard(self._age()):
                peer.ahead = {o: number for o, number in peer.ahead.items() if number > self._log.cursors.get(o, 0)}
                for origin, number in peer.ahead.items():
                    if number > self._inbox.received(origin):
                        gaps.setdefault(origin, {})[member] = number
        return [Gap(origin, holders) for origin, holders in gaps.items()]

    def ripe_asks(self, applied: Callable[[int], int]) -> Iterator[tuple[int, Ask]]:
        for member, ask in self.asks.items():
            if applied(self.knowledge.peers[member].origin) >= ask.after:
                yield member, ask

    def answer(self, member: int, ask: Ask) -> None:
        if self.asks.get(member) is ask:
            del self.asks[member]
        self._tell(member, answers=ask.number)

    def ask(self, wants: Mapping[int, Wants], deadline: int) -> Wait:
        self._last_ask += 1
        for member, own in wants.items():
            self._tell(member, ask=self._last_ask, wants=own)
        self.wait = Wait(self._last_ask, list(wants), deadline, {cell for own in wants.values() for cell, _ in own})
        return self.wait

    def is_met(self, wait: Wait) -> bool:
        if wait.record is not None:
            return self.knowledge.is_held(wait.record, wait.members)
        return all(self._has_answered(member, wait) for member in wait.members)

    def give_up(self, wait: Wait) -> None:
        self._overdue |= {member: wait.ask for member in wait.members if not self._has_answered(member, wait)}

    def _has_answered(self, member: int, wait: Wait) -> bool:
        """And whether we have applied what it granted."""
        ask, record = self._answered.get(member, (0, 0))
        return ask >= wait.ask and self._log.cursors.get(self.knowledge.peers[member].origin, 0) >= record

    def _tell(self, member: int, answers: int = 0, ask: int = 0, wants: Wants | None = None) -> None:
        note = self._note(has_all=False)
        note.answers, note.ask, note.wants = answers, ask, wants or []
        self.outgoing.append((member, encode(note)))

    def _note(self, has_all: bool) -> Note:
        log, age = self._log, self._age()
        cursors = (
            log.cursors if has_all else {o: log.cursors[o] for o in [*self._moved_at, log.origin] if o in log.cursors}
        )
        heard = [(member, peer) for member, peer in self.knowledge.peers.items() if peer.is_heard(age)]
        hears = {member: peer.origin for member, peer in heard if peer.is_fenced}
        lost_track = [member for member, peer in heard if not peer.is_tracked]
        return Note(log.origin, self._standing.is_frozen, log.total, cursors, hears, lost_track)
