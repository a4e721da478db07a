"""What goes into the engine, and what comes out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec

from gateway.core.frame import Frame
from gateway.decode.parts import Part
from gateway.scoring.slot import Comparison, Trial

# How the `fault` begins for bytes that must never become an event, not even by a retry.
NOT_WHOLE = "not whole"


class Origin(msgspec.Struct, frozen=True, gc=False):
    """Where an event came from. Without `captures`, they are read from the payload like other fields."""

    stream: str
    topic: str | None = None
    captures: tuple[str | None, ...] | None = None
    # For an event that was held or rejected earlier: when it first came. It is not held again.
    arrived: int | None = None
    is_retry: bool = False
    # Set by a port that knows the bytes to be no event, such as a piece of a line.
    fault: str | None = None
    # The payload is a JSON object of the fields' final values, whatever the stream's format.
    is_row: bool = False
    # When a port got it, if that was well before its batch.
    received: int | None = None

    def arrival(self, now: "Instant") -> int:
        return self.arrived or self.received or now.wall


Event = tuple[Origin, bytes]
Deferred = list[tuple[str, Frame]]


class Instant(NamedTuple):
    """Both in microseconds. `wall` may be wrong and may jump; `age` counts only while the gateway runs."""

    wall: int
    age: int
    # Without room on the disk, ports bring no events, and peers' records wait.
    has_room: bool = True


class Message(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """An MQTT application message. The order of its fields is part of the database's format."""

    topic: bytes
    payload: bytes
    qos: int = 1
    retain: bool = False
    # MQTT 5 properties as they go on the wire, apart from the expiry.
    properties: bytes = b""
    # The gateway's age at which it is no longer worth delivering.
    expires: int | None = None


class Publication(NamedTuple):
    """Messages for a source, or for the built-in broker if `to` is None, and the events that caused them."""

    to: str | None
    seqs: Sequence[int]
    messages: list[Message]


@dataclass
class Effects:
    """What running some events gave, besides rows. It counts only once they are committed."""

    now: Instant
    # The batch's events, which are numbered from `first_seq`.
    events: Sequence[Event] = ()
    first_seq: int = 0
    # Whether the input is over, as at the end of a file; and whether windows may close for want of events.
    is_end: bool = False
    closes_windows: bool = True
    # Whether the transaction is only for peers, and no port takes part.
    is_aside: bool = False
    # Unless each message is one event: the `_seq` at which each begins, and then the end; and the parts of those
    # events that are being decided, or were rejected.
    starts: list[int] | None = None
    parts: dict[int, Part] = field(default_factory=dict)
    publications: list[Publication] = field(default_factory=list)
    # By (stream or pipeline, what happened).
    counts: defaultdict[tuple[str, str], int] = field(default_factory=partial(defaultdict, int))
    # The `_seq` of each repeated event, to that of its first arrival.
    repeats: dict[int, int] = field(default_factory=dict)
    rejects: dict[int, str] = field(default_factory=dict)
    # For the models that are watched, by name, the rows that they scored; and how the versions in a trial differed.
    scored: list[tuple[str, Frame]] = field(default_factory=list)
    comparisons: list[tuple[Trial, Comparison]] = field(default_factory=list)
    # Events of paused streams, which the engine left alone.
    held: set[int] = field(default_factory=set)
    # Rows that windows and patterns released; and, if they could not be processed, (pipeline, reason, JSON).
    deferred: Deferred = field(default_factory=list)
    sets_aside: frozenset[str] = frozenset()
    set_aside: dict[int, tuple[str, str, bytes]] = field(default_factory=dict)

    def fresh(self) -> "Effects":
        """For an attempt at part of the batch."""
        return Effects(self.now, self.events, self.first_seq, self.is_end)

    def event(self, seq: int) -> Event | None:
        """None for a time-out, and for what peers have caused."""
        return self.events[seq - self.first_seq] if 0 <= seq - self.first_seq < len(self.events) else None

    def seqs(self, places: range) -> range:
        """The events of the messages at these places in the batch."""
        if self.starts is None:
            return range(self.first_seq + places.start, self.first_seq + places.stop)
        return range(self.starts[places.start], self.starts[places.stop])

    def alone(self, seq: int) -> Event:
        """A message that holds only this event."""
        (origin, payload), part = self.events[seq - self.first_seq], self.parts.get(seq)
        return origin, part.alone() if part and part.alone else payload

    def add(self, other: "Effects") -> None:
        self.publications += other.publications
        for what, count in other.counts.items():
            self.counts[what] += count
        self.scored += other.scored
        self.comparisons += other.comparisons
        self.repeats |= other.repeats
        self.rejects |= other.rejects

    def messages(self, to: str | None) -> list[Message]:
        """In the order in which one event at a time would have sent them."""
        chosen = [publication for publication in self.publications if publication.to == to]
        if len(chosen) == 1:
            return chosen[0].messages
        return [message for _, message in self.numbered_messages(to)]

    def numbered_messages(self, to: str | None) -> list[tuple[int, Message]]:
        """As `messages`, each with the `_seq` that caused it."""
        chosen = (publication for publication in self.publications if publication.to == to)
        pairs = [pair for each in chosen for pair in zip(each.seqs, each.messages, strict=True)]
        return sorted(pairs, key=lambda pair: pair[0])
