"""One site grows from 2 gateways to 3 and to 5. At each size it goes through faults, and is then audited."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from hil.failure import Failure, require
from hil.mesh.audit import Payment, audit, read_replica
from hil.mesh.faults import FAULTS
from hil.mesh.node import Node
from hil.mesh.shop import ACCOUNTS, LARGE_CENTS
from hil.mesh.site import Site

SIZES = (2, 3, 5)
_AT_EVERY_SIZE = ("split", "one-way", "refused", "loss", "kill")
_AT_ONE_SIZE = {
    2: ("power-cut", "lost-database", "old-backup-in-split"),
    3: ("relay", "kill-server", "clone", "wiped-disk"),
    5: ("old-backup",),
}
_MOST_RECORDS_AT_REST = 20


def run(
    folder: Path, seed: int, faults: Sequence[str] = (), sizes: Sequence[int] = SIZES, round_trip_ms: float = 0
) -> None:
    """Faults that are named are done at every size."""
    with ExitStack() as stack:
        site = Site(folder, seed, stack, round_trip_ms)
        try:
            for size in sorted(sizes):
                _run_at(site, size, faults or _AT_EVERY_SIZE + _AT_ONE_SIZE[size])
        except (Failure, OSError):
            _print_statuses(site)
            raise
        _print_totals(site)


def _run_at(site: Site, size: int, faults: Sequence[str]) -> None:
    began, site.tills.is_selling = time.monotonic(), True
    site.grow(size)
    print(f"  {size} gateways, joined under load in {time.monotonic() - began:.1f} s")
    for name in faults:
        if name == "relay" and size < 3:
            continue
        try:
            began = time.monotonic()
            what = FAULTS[name](site)
            site.dice.choice(site.nodes).call("/v1/alarms/large/ack", {})
            site.network.heal()
            healed = time.monotonic()
            site.await_recovery()
        except (Failure, TimeoutError) as failure:
            raise Failure(f"`{name}` with {size} gateways: {failure}") from None
        print(f"    {name}: {what}; lasted {healed - began:.1f} s, recovered in {time.monotonic() - healed:.1f} s")
    began, site.tills.is_selling = time.monotonic(), False
    _audit(site)
    tries = sum(_spend_whole_balance(site, node) for node in site.nodes)
    _audit(site)
    _check_streams(site)
    kept = _await_trimming(site)
    print(
        f"    audited in {time.monotonic() - began:.1f} s: tables and alarms identical; each gateway spent a whole"
        f" balance, in {tries} tries in all; logs trimmed to at most {kept} records"
    )


def _audit(site: Site) -> None:
    def check() -> None:
        replicas = {}
        for node in site.nodes:
            with node.reader() as db:
                replicas[node.name] = read_replica(db)
        with site.tills.held():
            audit(replicas, site.tills.events)

    site.wait(lambda: site.tills.is_settled, "every event to be answered")
    site.eventually(check)


def _spend_whole_balance(site: Site, node: Node) -> int:
    """Gives the number of tries. More than one may be needed, since a fresh credit cannot be spent at once."""
    payer = site.dice.choice(node.sql(f"SELECT account FROM accounts WHERE balance > {LARGE_CENTS}"))[0]
    tries = 0

    def spend() -> None:
        nonlocal tries
        tries += 1
        ((balance,),) = node.sql(f"SELECT balance FROM accounts WHERE account = {payer}")
        event = site.tills.pay(Payment(0, payer, (payer + 1) % ACCOUNTS, balance), [node])
        site.wait(lambda: event.answered_by, f"{node.name} to answer")
        require(event.paid_by, f"{node.name} cannot spend the {balance} cents of account {payer}: {event.refusals}")

    site.eventually(spend)
    _audit(site)
    return tries


def _check_streams(site: Site) -> None:
    for node in site.nodes:
        require(not (rejects := node.sql("SELECT reason FROM rejects LIMIT 1")), f"{node.name} rejected: {rejects}")
        require(node.sql("SELECT 1 FROM payments WHERE _peer NOT NULL LIMIT 1"), f"{node.name} has no peer's payment")
        for (number,) in node.sql("SELECT event FROM readings"):
            sent_to = {stretch.gateway for stretch in site.tills.events[number].sent_to}
            require(sent_to == {node.name}, f"{node.name} has a reading of {sent_to}, though the stream is local")


def _await_trimming(site: Site) -> int:
    kept: dict[str, int] = {}

    def check() -> None:
        kept.update({node.name: node.peers()["log_records"] for node in site.nodes})
        require(max(kept.values()) <= _MOST_RECORDS_AT_REST, f"the logs are not trimmed; their records: {kept}")

    site.eventually(check)
    return max(kept.values())


def _print_totals(site: Site) -> None:
    events, tills = site.tills.events, site.tills
    refusals = Counter(reason for event in events for reason in event.refusals)
    require(set(refusals) <= {"no local share", "insufficient funds"}, f"payments were refused for {refusals}")
    ((alarms, acknowledged),) = site.nodes[0].sql(
        "SELECT count(*), count(acknowledged_at) FROM alarms WHERE name = 'large'"
    )
    require(alarms, "no alarm was raised, so comparing them proved nothing")
    print(
        f"  {sum(event.is_promised for event in events):,} acknowledged events counted once, and"
        f" {sum(bool(event.answered_by) and not event.is_promised for event in events):,} that only a lost disk"
        f" acknowledged at most once; {tills.retries:,} retries and {tills.repeats:,} repeats;"
        f" {sum(event.is_reversed for event in events):,} reversals published; {refusals['no local share']:,} refused"
        f" for no local share; {alarms:,} alarms, {acknowledged:,} acknowledged; the books balanced in all"
        f" {tills.samples:,} samples"
    )


def _print_statuses(site: Site) -> None:
    for node in site.nodes:
        with suppress(Failure, OSError):
            print(f"  {node.name} says {node.peers()}")
