"""What each peer is known to have, from its notes."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from gateway.mesh.records import Cursors
from gateway.times import SECOND

SILENCE = 5 * SECOND // 2

# A table, a key and an escrow column.
Cell = tuple[str, bytes, str]


class Note(msgspec.Struct, array_like=True, omit_defaults=True):
    """The order of its fields is part of the protocol."""

    origin: int
    is_frozen: bool
    # The sum of all its cursors. Only those that moved lately are given, and this tells whether any was missed.
    total: int
    cursors: Cursors
    # The origin that it hears at each member's address.
    hears: dict[int, int]
    # The members from which it wants all their cursors.
    lost_track: list[int] = []
    # For one addressee: the ask that this answers; and one to answer once it has our records, and has granted `wants`.
    answers: int = 0
    ask: int = 0
    wants: list[tuple[Cell, int]] = []


class Gap(NamedTuple):
    origin: int
    # The members that have more of it, each with the number of its last record.
    holders: dict[int, int]


class Peer:
    """One run of another member."""

    def __init__(self, note: Note) -> None:
        self.origin, self.note, self.heard_at = note.origin, note, 0
        self.cursors: Cursors = {}
        self.ahead: Cursors = {}
        self._total = 0
        # Whether nothing more of its earlier runs can turn up here unannounced.
        self.is_fenced = False
        # Its cursors at a moment when it had nothing that we lack now; and the origin that it then heard as us.
        self.reached: Cursors = {}
        self.confirms: int | None = None
        self._chased: tuple[Cursors, int | None] | None = None
        self._news: Cursors | None = None

    @property
    def is_tracked(self) -> bool:
        return self._total == self.note.total

    def hear(self, note: Note, age: int) -> None:
        if note.total < self.note.total:
            return
        self.note, self.heard_at = note, age
        news = self._news = self._news or {}
        for origin, number in note.cursors.items():
            if number > (known := self.cursors.get(origin, 0)):
                self._total += number - known
                self.cursors[origin] = self.ahead[origin] = news[origin] = number

    def is_heard(self, age: int) -> bool:
        return age - self.heard_at < SILENCE

    def catch_up(self, ours: Cursors, member: int) -> bool:
        """Says whether `reached` or `confirms` moved. Under load the latest note is always ahead, so one is chased."""
        has_moved = False
        while True:
            if self._chased is None and self._news is not None and self.is_tracked:
                self._chased, self._news = (self._news, self.note.hears.get(member)), None
            if self._chased is None or any(ours.get(o, 0) < number for o, number in self._chased[0].items()):
                return has_moved
            (cursors, confirms), self._chased = self._chased, None
            has_moved |= bool(cursors) or confirms != self.confirms
            self.reached |= cursors
            self.confirms = confirms


class Knowledge:
    def __init__(self) -> None:
        self.peers: dict[int, Peer] = {}

    def hear(self, member: int, note: Note, age: int) -> Peer:
        peer = self.peers.get(member)
        if peer is None or peer.origin != note.origin:
            # It may have been restored, and so have less than it said before.
            peer = self.peers[member] = Peer(note)
        peer.hear(note, age)
        return peer

    def is_held(self, records: Cursors, members: Iterable[int]) -> bool:
        """By any one of them."""
        peers = (self.peers[member] for member in members if member in self.peers)
        return any(all(peer.cursors.get(o, 0) >= number for o, number in records.items()) for peer in peers)

    def held_by_all(self, origin: int, ours: int, members: Iterable[int]) -> int:
        return min([ours, *(self.peers[m].cursors.get(origin, 0) if m in self.peers else 0 for m in members)])

    def stable(self, origin: int, ours: int, members: Iterable[int]) -> int:
        """Up to here all have seen the origin's records, and we have whatever they wrote before they did."""
        return min([ours, *(self.peers[m].reached.get(origin, 0) if m in self.peers else 0 for m in members)])
