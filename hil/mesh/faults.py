"""Each fault is done under load, checks what must hold while it lasts, and says what happened. The caller heals."""

import os
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path

from hil.failure import Failure, require
from hil.mesh.audit import Payment
from hil.mesh.node import Node
from hil.mesh.shop import ACCOUNTS
from hil.mesh.site import Site
from hil.programs import run

_TWINS, _LOSS_PERCENT = 5, 20
_SECONDS_OF_LOSS, _SECONDS_OF_A_CLONE = 3, 3


def split(site: Site) -> str:
    nodes = site.shuffled()
    side, other_side = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
    site.split(side, other_side)
    _pay_twice(site, side[0], other_side[0])
    _await_state(site, side[0], other_side[0], "unreachable")
    _overspend(site, side[0], other_side[0])
    site.await_decisions(nodes)
    return f"{_names(side)} from {_names(other_side)}"


def one_way(site: Site) -> str:
    sender, receiver, *_ = site.shuffled()
    receiver.host.drop_from([sender.host])
    _pay_twice(site, sender, receiver)
    _await_state(site, receiver, sender, "unreachable")
    site.await_decisions(site.nodes)
    return f"packets from {sender.name} to {receiver.name} dropped"


def refused(site: Site) -> str:
    caller, called, *_ = site.shuffled()
    called.host.refuse(caller.host)
    site.wait(lambda: {caller.sees(called), called.sees(caller)} != {"connected"}, "the refusal to be noticed")
    _pay_twice(site, caller, called)
    site.await_decisions(site.nodes)
    return f"connections from {caller.name} to {called.name} refused"


def relay(site: Site) -> str:
    one, other, *_ = site.shuffled()
    site.split([one], [other])
    site.await_decisions(site.nodes)
    began = time.monotonic()
    site.await_replication()
    return f"{one.name} cut from {other.name}, and relayed within {time.monotonic() - began:.1f} s"


def loss(site: Site) -> str:
    for node in site.nodes:
        node.host.lose(_LOSS_PERCENT)
    before = sum(node.peers()["records_applied"] for node in site.nodes)
    time.sleep(_SECONDS_OF_LOSS)
    site.await_decisions(site.nodes)
    applied = sum(node.peers()["records_applied"] for node in site.nodes) - before
    return f"{_LOSS_PERCENT}% of all packets, and {applied:,} records applied meanwhile"


def kill(site: Site) -> str:
    victim, *others = site.shuffled()
    site.tills.kill(victim)
    site.await_decisions(others)
    site.restart(victim)
    return victim.name


def kill_server(site: Site) -> str:
    victim = site.dice.choice(site.nodes)
    if (server := victim.server_pid) is None:
        raise Failure(f"{victim.name} has no server")
    os.kill(server, signal.SIGKILL)
    site.await_decisions(site.nodes)
    site.wait(lambda: victim.server_pid not in (None, server), f"{victim.name} to start another server")
    return f"that of {victim.name}"


def power_cut(site: Site) -> str:
    """It is cut off first, so that its disk has the only copy of what it then acknowledges."""
    victim = site.nodes[1]
    _isolate(site, victim)
    site.tills.kill(victim, just_before=site.disk.cut_power)
    site.disk.restore_power()
    site.restart(victim)
    return victim.name


def lost_database(site: Site) -> str:
    victim = site.dice.choice(site.nodes)
    _lose_disk(site, victim)
    for file in victim.data_dir.glob("gateway.db*"):
        file.unlink()
    site.network.heal()
    victim.start()
    site.wait(lambda: victim.peers()["state"] != "joining" and victim.sql("SELECT 1 FROM accounts"), "a snapshot")
    site.tills.attach(victim)
    return f"that of {victim.name}"


def wiped_disk(site: Site) -> str:
    victim, inviter, *_ = site.shuffled()
    _lose_disk(site, victim)
    shutil.rmtree(victim.data_dir)
    site.network.heal()
    inviter.call("/v1/peers/remove", {"name": victim.name, "force": True})
    victim.start().join(inviter)
    site.tills.attach(victim)
    return f"{victim.name} removed and invited again by {inviter.name}"


def old_backup(site: Site) -> str:
    victim = _restore_old_backup(site)
    site.network.heal()
    site.restart(victim)
    return f"that of {victim.name}"


def old_backup_in_split(site: Site) -> str:
    victim = _restore_old_backup(site)
    site.restart(victim)
    return f"that of {victim.name}, which {_stay_frozen(site, victim, 0)}"


def clone(site: Site) -> str:
    original, copy = site.dice.choice(site.nodes), site.new_node(f"clone-of-{len(site.nodes)}")
    _copy_data(original, copy.data_dir)
    site.restart(copy)
    what_it_did = _stay_frozen(site, copy, _SECONDS_OF_A_CLONE)
    site.await_decisions(site.nodes)
    site.tills.kill(copy)
    site.tills.lose_disk(copy)
    return f"of {original.name}; it {what_it_did}"


def _pay_twice(site: Site, one: Node, other: Node) -> None:
    """The audit will ask for the reversals."""

    def is_paid_by_both() -> bool:
        payers = site.dice.sample(range(1, ACCOUNTS), _TWINS)
        twins = [site.tills.pay(Payment(0, payer, 0, 1), [one, other]) for payer in payers]
        site.wait(lambda: all(len(twin.answered_by) > 1 for twin in twins), "both gateways to answer")
        return any(len(twin.paid_by) > 1 for twin in twins)

    site.wait(is_paid_by_both, f"{one.name} and {other.name} to pay the same id")


def _overspend(site: Site, one: Node, other: Node) -> None:
    """Each side is asked for most of the same balance."""
    with one.reader() as db:
        payer, balance = db.execute("SELECT account, balance FROM accounts ORDER BY balance DESC").fetchone()
    payment = Payment(0, payer, (payer + 1) % ACCOUNTS, balance * 3 // 4)
    tries = [site.tills.pay(payment, [node]) for node in (one, other)]
    site.wait(lambda: all(each.answered_by for each in tries), "answers in the split")
    require(any(each.refusals for each in tries), f"both sides of a split spent most of one balance: {tries}")


def _await_state(site: Site, node: Node, other: Node, state: str) -> None:
    site.wait(lambda: node.sees(other) == state, f"{node.name} to show {other.name} as {state}")


def _isolate(site: Site, victim: Node) -> None:
    site.split([victim], [node for node in site.nodes if node is not victim])
    site.await_decisions([victim])


def _lose_disk(site: Site, victim: Node) -> None:
    """It dies cut off, so that some of what it acknowledged is nowhere else."""
    _isolate(site, victim)
    site.tills.kill(victim)
    site.tills.lose_disk(victim)


def _copy_data(node: Node, target: Path) -> None:
    """As a snapshot of its disk would."""
    with node.suspended():
        run("cp", "-a", node.data_dir, target)


def _restore_old_backup(site: Site) -> Node:
    """The backup lacks records of its own that the others have. The gateway is left dead and cut off."""
    victim, backup = site.dice.choice(site.nodes), site.folder / "backup"
    _copy_data(victim, backup)
    site.await_decisions([victim])
    site.await_replication()
    _lose_disk(site, victim)
    shutil.rmtree(victim.data_dir)
    run("cp", "-a", backup, victim.data_dir)
    shutil.rmtree(backup)
    return victim


def _stay_frozen(site: Site, node: Node, seconds: float) -> str:
    before = site.tills.decided(node)
    time.sleep(seconds)
    site.wait(lambda: (site.tills.decided(node) - before).total() >= 20, f"{node.name} to decide while frozen")
    decided, state = site.tills.decided(node) - before, node.peers()["state"]
    require(state == "frozen", f"{node.name} is {state}, though its disk is a copy")
    require(not decided["paid"], f"{node.name} paid {decided['paid']} times while it was frozen")
    return f"stayed frozen and refused {decided['refused']} payments"


def _names(nodes: list[Node]) -> str:
    return "+".join(sorted(node.name for node in nodes))


FAULTS: dict[str, Callable[[Site], str]] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        *(split, one_way, refused, relay, loss, kill, kill_server, power_cut),
        *(lost_database, wiped_disk, old_backup, old_backup_in_split, clone),
    )
}
