import sqlite3
import tomllib

import pytest

from hil.failure import Failure
from hil.mesh.audit import Event, Payment, Stretch, audit, check_books
from hil.mesh.shop import ACCOUNTS, OPENING_CENTS, shop

KEPT, LOST = Stretch("g1"), Stretch("g2", is_lost=True)


def payment(stretch=KEPT, paid_by=("g1",), **more):
    return Event(0, Payment(till=3, payer=0, payee=1, cents=70), {stretch}, {stretch}, set(paid_by), **more)


def replica(times=1):
    """That of a gateway at which the payment took effect so many times."""
    cents = 70 * times
    accounts = [(0, OPENING_CENTS - cents, cents), (1, OPENING_CENTS + cents, 0)]
    return {
        "accounts": accounts + [(account, OPENING_CENTS, 0) for account in range(2, ACCOUNTS)],
        "tills": [(3, cents, 70, 70, 0)] * bool(times),
        "receipts": [(0, times, cents)] * bool(times),
        "payments_seen": [(0, times)] * bool(times),
        "readings_seen": [],
        "alarms": [],
    }


@pytest.mark.parametrize(
    ("event", "times"),
    [
        (payment(), 1),
        (payment(LOST), 1),
        (payment(LOST), 0),
        (payment(paid_by=["g1", "g2"], is_reversed=True), 1),
    ],
)
def test_what_is_promised_passes(event, times):
    audit({"g1": replica(times), "g2": replica(times)}, [event])


@pytest.mark.parametrize(
    ("event", "tables", "complaint"),
    [
        (payment(), replica(2), "counted 2 times"),
        (payment(LOST), replica(2), "counted 2 times"),
        (payment(), replica(0), "acknowledged event is lost"),
        (payment(), replica(2) | {"payments_seen": [(0, 1)]}, "paid 2 times"),
        (payment(), replica(0) | {"payments_seen": [(0, 1)]}, "nobody refused is lost"),
        (payment(paid_by=[], refusals={"no local share"}), replica(), "no gateway said so"),
        (payment(paid_by=["g1", "g2"]), replica(), "reversal was not published"),
        (payment(), replica() | {"accounts": replica(2)["accounts"]}, "accounts are not"),
        (payment(), replica() | {"tills": [(3, 70, 69, 69, 0)]}, "max or min"),
        (payment(), replica() | {"readings_seen": [(1, 1)]}, "nobody sent"),
    ],
)
def test_the_audit_notices(event, tables, complaint):
    with pytest.raises(Failure, match=complaint):
        audit({"g1": tables, "g2": tables}, [event])


def test_replicas_must_be_alike():
    with pytest.raises(Failure, match="`alarms` differs"):
        audit({"g1": replica(), "g2": replica() | {"alarms": [("large", "3")]}}, [payment()])


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE accounts SET balance = balance + 1 WHERE account = 0",
        f"UPDATE accounts SET balance = balance + {OPENING_CENTS + 1} * (2 * account - 1) WHERE account < 2",
        "INSERT INTO receipts VALUES (0, 1, 70)",
    ],
    ids=["money is made", "an overdraft", "part of a transaction"],
)
def test_a_sample_notices(damage):
    db = sqlite3.connect(":memory:")
    db.execute("PRAGMA ignore_check_constraints = true")
    for name, table in tomllib.loads(shop("g1"))["tables"].items():
        db.execute(f"CREATE TABLE {name} ({table['columns']})")
    db.executemany("INSERT INTO accounts VALUES (?, ?, ?)", replica(0)["accounts"])
    check_books("g1", db)
    db.execute(damage)
    with pytest.raises(Failure):
        check_books("g1", db)
    db.close()
