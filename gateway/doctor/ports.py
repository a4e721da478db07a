"""The ports that the gateway listens on."""

import errno
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from gateway.config.settings import Settings
from gateway.daemon.contact import reachable, url
from gateway.doctor import advice
from gateway.doctor.daemon import Daemon
from gateway.doctor.finding import Check, Finding, Topic
from gateway.doctor.holders import Holder, holder_of
from gateway.errors import GatewayError
from gateway.peers.identity import read_identity
from gateway.peers.server_config import listening_host

_FIRST_OPEN_TO_ALL, _PORTS_TRIED = 1_024, 20
_BROKERS = ("mosquitto", "nanomq", "flashmq")


def checks(settings: Settings, daemon: Daemon) -> Iterator[Check]:
    if settings.mqtt.enabled:
        yield Check(Topic("port", "mqtt"), partial(_check_own, "mqtt", settings, daemon))
    yield Check(Topic("port", "http"), partial(_check_own, "http", settings, daemon))
    yield Check(Topic("port", "peers"), partial(_check_peers, settings, daemon))


def _check_own(section: str, settings: Settings, daemon: Daemon) -> Iterator[Finding]:
    topic, config, mqtt = Topic("port", section), getattr(settings, section), settings.mqtt
    host, port = config.host, config.port
    held = daemon.contact and getattr(daemon.contact, f"{section}_port")
    is_shared = mqtt.enabled and mqtt.port == port and reachable(mqtt.host) == reachable(host)
    if held and port in (0, held):
        finding = topic.ok(f"this gateway listens on {_shown(host, held)}")
    elif section == "http" and port and is_shared:
        finding = topic.problem(f"MQTT is set to port {port} too", "Change `http.port` or `mqtt.port`.")
    else:
        finding = _try_port(topic, host, port, settings, daemon)
    if finding.state == "ok" and section == "http" and (warning := settings.http.warning):
        found, _, fix = warning.rpartition(". ")
        finding = topic.warning(found, fix)
    yield finding


def _check_peers(settings: Settings, daemon: Daemon) -> Iterator[Finding]:
    identity = None
    with suppress(GatewayError):  # the check of the peers says so
        identity = read_identity(settings.data_dir)
    if identity and not identity.me.is_removed:
        host = listening_host(settings.peers.host, identity.me)
        yield _try_port(Topic("port", "peers"), host, identity.me.port, settings, daemon)


def _try_port(topic: Topic, host: str, port: int, settings: Settings, daemon: Daemon) -> Finding:
    shown, section = _shown(host, port), topic.subject
    wrong_host = f"Set `{section}.host` to an address that `ip address` lists, or to 0.0.0.0 for all of them."
    try:
        places = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        return topic.problem(f"the name {host} cannot be looked up", wrong_host)
    faults = {str(address[0]): _fault_in_binding(family, address) for family, *_, address in places}
    for address, fault in faults.items():
        if fault == errno.EADDRINUSE:
            return _taken(topic, host, port, holder_of(address, port), settings, daemon)
    if None in faults.values():
        return topic.ok(f"{shown} is free" if port else "it is set to 0, so any free port will do")
    if errno.EACCES in faults.values() and port < _FIRST_OPEN_TO_ALL:
        allow = f"run `sudo sysctl net.ipv4.ip_unprivileged_port_start={port}` and keep that in /etc/sysctl.d"
        fix = f"{_to_move(section, f'{_FIRST_OPEN_TO_ALL} or above')}, or {allow}."
        return topic.problem(f"{advice.user_name()} may not listen on {shown}, as it is below 1024", fix)
    return topic.problem(f"this machine cannot listen on {shown}", wrong_host)


def _fault_in_binding(family: int, address: tuple[object, ...]) -> int | None:
    """It never listens, so a gateway that is starting can still have the port."""
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            probe.bind(address)
    except OSError as error:
        return error.errno
    return None


def _taken(topic: Topic, host: str, port: int, holder: Holder | None, settings: Settings, daemon: Daemon) -> Finding:
    shown, section = _shown(host, port), topic.subject
    if holder and daemon.contact and daemon.contact.pid in filter(None, (holder.pid, holder.parent)):
        return topic.ok(f"this gateway listens on {shown}")
    found = f"{shown} is taken by {_in_words(holder)}"
    if daemon.may_run and holder and not holder.pid and holder.uid == advice.nearest(settings.data_dir).stat().st_uid:
        return topic.warning(f"{found}, which may be this gateway", f"Run this as {advice.user_name(holder.uid)}.")
    stop = "stop that program" + f" (`sudo ss -ltnp 'sport = {port}'` names it)" * (not (holder and holder.program))
    if holder and holder.unit:
        stop = f"stop it with `sudo systemctl disable --now {holder.unit}`"
    fix = f"{_to_move(section, _spare_port(port, settings))}, or {stop}."
    if section == "mqtt" and (port in (1883, 8883) or (holder and holder.program in _BROKERS)):
        address = url("mqtts" if port == 8883 else "mqtt", reachable(host), port)
        fix += (
            " To read from that broker instead, set enabled = false under [mqtt], add [sources.broker] with"
            f' kind = "mqtt" and url = "{address}", and give each stream source = "broker".'
        )
    return topic.problem(found, fix)


def _in_words(holder: Holder | None) -> str:
    if holder is None:
        return "another program"
    if holder.pid:
        return f"{holder.program} (process {holder.pid})"
    user = advice.user_name(holder.uid)
    return f"a program of the user {user}" + f", probably {holder.program}" * bool(holder.program)


def _to_move(section: str, port: str) -> str:
    if section == "peers":
        return "Remove this gateway from the site and invite it again at another port"
    return f"Set port = {port} under [{section}]" if port.isdigit() else f"Set `{section}.port` to {port}"


def _spare_port(taken: int, settings: Settings) -> str:
    first = max(taken + 1, _FIRST_OPEN_TO_ALL)
    for port in range(first, min(first + _PORTS_TRIED, 2**16)):
        if port not in (settings.mqtt.port, settings.http.port) and not holder_of("0.0.0.0", port):
            return str(port)
    return "a free one"


def _shown(host: str, port: int) -> str:
    return url("", host, port).removeprefix("://")
