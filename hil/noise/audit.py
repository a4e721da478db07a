"""Compares what the gateway stored with what the board says that it sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from hil.failure import require
from hil.noise.witness import Run


class Reading(NamedTuple):
    run: int
    number: int
    hash: int
    samples: list[int]


class Overflow(NamedTuple):
    readings: int


Entry = Reading | Overflow


@dataclass
class Account:
    """Each reading that was offered is in exactly one of the first four."""

    stored: int = 0
    overflowed: int = 0
    lost_at_resets: int = 0
    overflowed_before_resets: int = 0  # the report of it was unacknowledged at the reset
    unacknowledged_but_stored: int = 0


def reading(run: int, number: int) -> Reading:
    """As counter.c makes it."""
    hashed = (number + (run << 24)) * 2_654_435_761 % 2**32
    return Reading(run, number, hashed, [hashed >> 17, 0, -(hashed >> 24)][: 1 + number % 3])


def entries_of(index: int, run: Run) -> list[Entry]:
    """All that the bridge took on in one run, in order."""
    refused = {number for stretch in run.refused for number in stretch}
    entries: list[Entry] = []
    for is_refused, stretch in groupby(range(run.offered), refused.__contains__):
        numbers = list(stretch)
        entries += [Overflow(len(numbers))] if is_refused else [reading(index, number) for number in numbers]
    return entries


def audit(runs: Sequence[Run], stored: Sequence[Entry]) -> Account:
    """Of each run, the gateway must have a beginning that includes all that was acknowledged, and nothing else."""
    account, at = Account(), 0
    for index, run in enumerate(runs):
        assert run.pending is not None
        sent, kept = entries_of(index, run), 0
        while kept < len(sent) and at < len(stored) and stored[at] == sent[kept]:
            kept, at = kept + 1, at + 1
        if (acknowledged := len(sent) - run.pending) > kept:
            instead = stored[at] if at < len(stored) else "nothing"
            require(False, f"{sent[kept]} was acknowledged, but in its place the gateway has {instead}")
        account.stored += _readings(sent[:kept])
        account.overflowed += _overflowed(sent[:kept])
        account.lost_at_resets += _readings(sent[kept:])
        account.overflowed_before_resets += _overflowed(sent[kept:])
        account.unacknowledged_but_stored += _readings(sent[acknowledged:kept])
    require(at == len(stored), f"the gateway has {stored[at : at + 1]} after the last that the board sent")
    return account


def _readings(entries: Sequence[Entry]) -> int:
    return sum(isinstance(entry, Reading) for entry in entries)


def _overflowed(entries: Sequence[Entry]) -> int:
    return sum(entry.readings for entry in entries if isinstance(entry, Overflow))
