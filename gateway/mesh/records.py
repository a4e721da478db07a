"""What a gateway writes to its log: the effects of one transaction.

The order of these fields is part of the protocol and of the database's format.
"""

from typing import Any

import msgspec

from gateway.config.peers import Rule
from gateway.core.following import Copies

FORMAT = 1

# An origin, and the number of one of its records.
Dot = tuple[int, int]
# A dot, and a place among that record's claims.
ClaimId = tuple[int, int, int]
# For each origin, the number of a record.
Cursors = dict[int, int]

THIS_RECORD: Dot = (0, 0)
# No row has this life, so cells that are given for it go straight to the row's ghost.
NO_LIFE: Dot = (0, 1)


class Misfit(Exception):
    """A peer's record or snapshot cannot be applied with this configuration, or by this release."""


class Change(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """To one row."""

    key: bytes
    # The record that inserted the row that `cells` are for.
    life: Dot | None = None
    # By rule: a counter's delta; a value for max or min; for lww, a value and the clock of the one that it replaces.
    cells: dict[str, Any] = {}
    flags: int = 0
    # For each escrow column, what each member's share gains.
    shares: dict[str, dict[int, int]] = {}
    ends: list[Dot] = []


class Shape(msgspec.Struct, array_like=True):
    """Of a table. All names are in lower case."""

    keys: list[str]
    rules: dict[str, Rule]


class Undo(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one event added to one row."""

    table: str
    key: bytes
    life: Dot | None
    deltas: dict[str, int]
    has_inserted: bool = False


class Claim(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """That this gateway is the one to have decided the event with this id."""

    id: str
    has_effects: bool = False
    # A list of Undo, encoded: few claims are ever looked into.
    undo: bytes = b""


class Events(msgspec.Struct, array_like=True, omit_defaults=True):
    copies: Copies
    # One for each event, if the stream has an `id`.
    claims: list[Claim] = []
    # The gateway may have missed earlier events with these ids.
    has_gap: bool = False


class Record(msgspec.Struct, array_like=True, omit_defaults=True):
    format: int
    member: int
    clock: int
    # What must be applied first, beyond what the origin's earlier records named.
    after: Cursors
    # Each shape has only the columns that its changes use.
    tables: list[tuple[str, Shape, list[Change]]]
    events: list[Events] = []
    is_frozen: bool = False
    # Others' claims that lost to one which is settled; and lost claims whose effects this record takes back.
    lost: list[ClaimId] = []
    reversed: list[ClaimId] = []
    # The origin that ran on the same disk before, all of whose records are in `after`.
    ends: int = 0

    @property
    def weight(self) -> int:
        """Roughly, the work of applying it."""
        return 1 + sum(len(each[2]) for each in self.tables) + sum(len(each.copies.events.rows) for each in self.events)


class _Head(msgspec.Struct, array_like=True):
    format: int


encode = msgspec.msgpack.Encoder().encode
_decode, _decode_head = msgspec.msgpack.Decoder(Record).decode, msgspec.msgpack.Decoder(_Head).decode


def decode_record(data: bytes) -> Record:
    try:
        if (found := _decode_head(data).format) > FORMAT:
            raise Misfit(f"its records have format {found}, and this release reads up to {FORMAT}: upgrade it")
        return _decode(data)
    except msgspec.DecodeError as error:
        raise Misfit(f"one of its records cannot be read: {error}") from None
