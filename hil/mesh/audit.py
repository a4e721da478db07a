"""Compares each gateway's tables with the others', and with what the tills sent and were told."""

import sqlite3
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hil.failure import require
from hil.mesh.shop import ACCOUNTS, OPENING_CENTS, REPLICATED_TABLES

Replica = dict[str, list[tuple[Any, ...]]]

_ALARMS = "SELECT name, key, severity, raised_at, cleared_at, acknowledged_at FROM alarms WHERE name = 'large'"
_BOOKS = """
SELECT sum(balance), min(balance), sum(spent),
       (SELECT coalesce(sum(cents), 0) FROM tills), (SELECT coalesce(sum(cents), 0) FROM receipts)
FROM accounts
"""


class Payment(NamedTuple):
    till: int
    payer: int
    payee: int
    cents: int


@dataclass(eq=False)
class Stretch:
    """What one gateway wrote to its disk since all the others were last seen to have caught up."""

    gateway: str
    is_lost: bool = False


@dataclass(eq=False)
class Event:
    number: int
    # None for a reading, whose stream is local.
    payment: Payment | None
    sent_to: set[Stretch] = field(default_factory=set)
    answered_by: set[Stretch] = field(default_factory=set)
    # The gateways that decided to pay it, and the reasons of those that did not.
    paid_by: set[str] = field(default_factory=set)
    refusals: set[str] = field(default_factory=set)
    is_reversed: bool = False

    @property
    def is_promised(self) -> bool:
        return any(not stretch.is_lost for stretch in self.answered_by)

    @property
    def is_fully_known(self) -> bool:
        """Whether every decision about it must have reached the tills."""
        return not any(stretch.is_lost for stretch in self.sent_to | self.answered_by)


def check_books(name: str, db: sqlite3.Connection) -> None:
    """What must hold at every moment. One statement sees one commit."""
    total, lowest, spent, taken, receipted = db.execute(_BOOKS).fetchone()
    require(total == ACCOUNTS * OPENING_CENTS, f"the accounts at {name} hold {total} cents")
    require(lowest >= 0, f"a balance at {name} is {lowest}")
    require(spent == taken == receipted, f"{name} has {spent} cents spent, {taken} in tills, {receipted} in receipts")


def read_counts(db: sqlite3.Connection) -> dict[int, int]:
    return dict(db.execute("SELECT * FROM payments_seen UNION ALL SELECT * FROM readings_seen"))


def read_replica(db: sqlite3.Connection) -> Replica:
    db.execute("BEGIN")
    tables = {table: db.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall() for table in REPLICATED_TABLES}
    return tables | {"alarms": db.execute(f"{_ALARMS} ORDER BY 2, 4, 5, 6").fetchall()}


def audit(replicas: Mapping[str, Replica], events: Sequence[Event]) -> None:
    """For when the load has ended and the gateways have converged. An event's number is its place in `events`."""
    (first_name, first), *others = replicas.items()
    for name, replica in others:
        for table, rows in first.items():
            ours, theirs = Counter(rows), Counter(replica[table])
            require(
                ours == theirs,
                f"`{table}` differs: only {first_name} has {list(ours - theirs)[:3]},"
                f" and only {name} has {list(theirs - ours)[:3]}",
            )
    counts = {row[0]: row[1] for row in first["payments_seen"] + first["readings_seen"]}
    receipts = {row[0]: row[1] for row in first["receipts"]}
    require(all(0 <= number < len(events) for number in counts | receipts), "an event is counted that nobody sent")
    for event in events:
        _check_event(event, counts.get(event.number, 0), receipts.get(event.number, 0))
    _check_sums(first, [event.payment for event in events if event.payment and receipts.get(event.number)])
    _check_extremes(first, events)


def _check_event(event: Event, counted: int, paid: int) -> None:
    require(counted in (0, 1), f"an event is counted {counted} times: {event}")
    require(counted or not event.is_promised, f"an acknowledged event is lost: {event}")
    require(0 <= paid <= counted, f"an event that is counted {counted} times is paid {paid} times: {event}")
    if event.payment and event.is_fully_known:
        require(paid <= len(event.paid_by), f"an event is paid, though no gateway said so: {event}")
        require(paid or event.refusals or not event.paid_by, f"a payment that nobody refused is lost: {event}")
        require(paid == len(event.paid_by) or event.is_reversed, f"a reversal was not published: {event}")
        is_contested = len(event.paid_by) > 1 or event.refusals
        require(is_contested or not event.is_reversed, f"the only decision on an event was reversed: {event}")


def _check_sums(replica: Replica, payments: list[Payment]) -> None:
    balances, spent, taken = dict.fromkeys(range(ACCOUNTS), OPENING_CENTS), Counter[int](), Counter[int]()
    for till, payer, payee, cents in payments:
        balances[payer] -= cents
        balances[payee] += cents
        spent[payer] += cents
        taken[till] += cents
    require(min(balances.values()) >= 0, "an account is overdrawn")
    expected = [(account, balance, spent[account]) for account, balance in balances.items()]
    require(replica["accounts"] == expected, "the accounts are not those that the receipts give")
    require({row[0]: row[1] for row in replica["tills"] if row[1]} == taken, "the tills do not add up to the receipts")
    extremes = {till: range(smallest, largest + 1) for till, _, largest, smallest, _ in replica["tills"]}
    require(all(each.cents in extremes[each.till] for each in payments), "a till's max or min has missed a payment")


def _check_extremes(replica: Replica, events: Sequence[Event]) -> None:
    """A reversal leaves max, min and lww columns as they are, so any payment of the till may have set them."""
    for till, _, largest, smallest, last_event in replica["tills"]:
        sent = {each.number: each.payment.cents for each in events if each.payment and each.payment.till == till}
        require(last_event in sent and {largest, smallest} <= set(sent.values()), f"till {till} has another's values")
