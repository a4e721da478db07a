"""The NATS server, this gateway's standing in its site, and the other gateways."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from gateway.config.settings import Settings
from gateway.doctor import advice
from gateway.doctor.daemon import Daemon
from gateway.doctor.finding import Check, Finding, Topic
from gateway.doctor.probe import Server, Unreached, reach
from gateway.doctor.waiting import begin
from gateway.errors import GatewayError
from gateway.peers.identity import Identity, parse_address, read_identity
from gateway.peers.server import find_server

_SERVER, _MEMBERSHIP = Topic("site", "nats-server"), Topic("site", "membership")


def checks(settings: Settings, daemon: Daemon) -> Iterator[Check]:
    yield Check(_MEMBERSHIP, partial(_check_site, settings, daemon))


def _check_site(settings: Settings, daemon: Daemon) -> Iterator[Finding]:
    if daemon.may_run and not daemon.contact:
        return  # data_dir is closed to this user
    site = daemon.status["peers"] if daemon.status else _as_status(read_identity(settings.data_dir))
    if not site:
        tables, streams = settings.tables.values(), settings.streams.values()
        if any(each.replicate for each in tables) or any(each.replicate for each in streams):
            fix = "Found one with `gateway peer create`, or enter one with `gateway peer join`."
            yield _judge_server(settings)
            yield _MEMBERSHIP.warning("`replicate` is set, but this gateway is in no site", fix)
        return
    judging: list[Future[Finding]] = [
        begin(partial(_judge_peer, Topic("peer", name), member, site["address"], settings))
        for name, member in site["members"].items()
    ]
    yield _judge_server(settings)
    yield _judge_membership(site, settings)
    yield from (each.result() for each in judging)


def _as_status(identity: Identity | None) -> dict[str, Any] | None:
    """As much of a running gateway's report as the identity can tell."""
    if identity is None:
        return None
    me, others = identity.me, [each for each in identity.others if not (each.is_removed or identity.me.is_removed)]
    names = [each.name for each in others]
    members = {
        f"{each.name}@{each.login}" if names.count(each.name) > 1 else each.name: {
            "address": each.address,
            "state": "unknown" if each.has_joined else "invited",
            "problem": None,
        }
        for each in sorted(others, key=lambda each: each.name)
    }
    state, problem = ("removed", "it has been removed from the site") if me.is_removed else ("unknown", None)
    return {"name": me.name, "address": me.address, "state": state, "problem": problem, "members": members}


def _judge_server(settings: Settings) -> Finding:
    try:
        return _SERVER.ok(f"it is {find_server(settings.peers)}")
    except GatewayError:
        fix = "Run `sudo apt install nats-server`, or give its path as `peers.server`."
        return _SERVER.problem(f"peers need it, and there is no program {settings.peers.server}", fix)


def _judge_membership(site: dict[str, Any], settings: Settings) -> Finding:
    if not (problem := site["problem"]):
        return _MEMBERSHIP.ok(f"this gateway is {site['name']}, at {site['address']}")
    if site["state"] == "removed":
        return _MEMBERSHIP.warning(problem, "To return, have it invited again, and run `gateway peer join`.")
    if problem.startswith(("it has yet to get", "it spends no escrow until")):
        return _MEMBERSHIP.warning(problem, "That ends by itself once it reaches its peers.")
    return _MEMBERSHIP.problem(
        problem, f"See to its port and to nats-server as above, and see {advice.its_log(settings)}."
    )


def _judge_peer(topic: Topic, member: dict[str, Any], own_address: str, settings: Settings) -> Finding:
    state, address, problem = member["state"], member["address"], member["problem"]
    if state == "connected":
        return topic.ok(f"the gateway is connected to {address}")
    remove = f"`{advice.command(settings, f'peer remove {topic.subject}')}`"
    if state == "invited":
        return topic.warning("it is invited, but has not joined", f"Run `gateway peer join` there, or {remove} here.")
    if state == "paused":
        return topic.problem(problem, "Give both gateways the same release, and the same replicated tables.")
    if state == "one-way":
        return topic.problem(problem, f"Let it reach {own_address}: check the firewalls, and run this there too.")
    try:
        reach(Server("", *parse_address(address)))
    except Unreached as fault:
        first = "Start the gateway there, and run this there too." if "refuses" in fault.finding else fault.fix
        return topic.problem(fault.finding, f"{first} If it is gone for good, run {remove}.")
    if problem:
        return topic.problem(f"{address} accepts connections, but no gateway is heard", "Run `gateway doctor` there.")
    return topic.ok(f"{address} accepts connections")
