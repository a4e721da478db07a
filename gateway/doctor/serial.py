"""Serial ports. None is opened, since that resets many boards."""

import grp
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from gateway.config.settings import Settings
from gateway.doctor import advice
from gateway.doctor.daemon import Daemon
from gateway.doctor.finding import Check, Finding, Topic
from gateway.sources.serial.finder import Finder, NotFound

_BY_ID, _PORTS_SHOWN = Path("/dev/serial/by-id"), 5
_GROUP_MAY_USE = stat.S_IRGRP | stat.S_IWGRP


def checks(settings: Settings, daemon: Daemon) -> Iterator[Check]:
    for name, source in settings.sources.items():
        if port := getattr(source, "port", None):
            topic = Topic("port", f"sources.{name}")
            yield Check(topic, partial(_check, topic, port, daemon.said_of("sources", name) or {}, settings))


def _check(topic: Topic, port: str, said: dict[str, object], settings: Settings) -> Iterator[Finding]:
    me, key = advice.user_name(), f"{topic.subject}.port"
    try:
        path = Path(Finder(port).find())
    except NotFound as error:
        if said.get("connected"):
            cause = f"{error}, though the gateway has followed its adapter to {said['url']}"
            yield topic.warning(cause, f"Set `{key}` to its name under {_BY_ID}, or the next start will miss it.")
        elif closed := advice.closed_folder(Path(port)):
            yield topic.problem(f"{me} cannot reach {port}", advice.to_enter(closed))
        elif str(error).startswith("there is no"):
            yield topic.problem(str(error), f"Plug the device in, or correct `{key}`.{_ports_here()}")
        else:
            yield topic.problem(str(error), f"Make `{key}` fit only one.")
        return
    if not path.is_char_device():
        yield topic.problem(f"{path} is not a serial device", f"Correct `{key}`.{_ports_here()}")
    elif os.access(path, os.R_OK | os.W_OK):
        yield topic.ok(f"{me} can read and write {path}")
    else:
        found = path.stat()
        owners = f"{advice.user_name(found.st_uid)}:{advice.group_name(found.st_gid)}"
        cause = f"{me} cannot read and write {path} ({owners}, {stat.filemode(found.st_mode)[1:]})"
        yield topic.problem(cause, _to_get_in(found, settings))


def _to_get_in(found: os.stat_result, settings: Settings) -> str:
    me, group = advice.user_name(), advice.group_name(found.st_gid)
    afresh = advice.restart(settings) if advice.is_packaged(settings) else "log in again and restart the gateway"
    if found.st_gid == 0 or found.st_mode & _GROUP_MAY_USE != _GROUP_MAY_USE:
        return f'Give it GROUP="dialout", MODE="0660" by a rule in /etc/udev/rules.d, and add {me} to that group.'
    with suppress(KeyError):
        if me in grp.getgrgid(found.st_gid).gr_mem:
            return f"{me} is in the group {group}, but this process is not: {afresh}."
    return f"Join the group {group} with `sudo usermod -aG {group} {me}`, then {afresh}."


def _ports_here() -> str:
    ports = sorted(_BY_ID.glob("*")) or sorted(Path("/dev").glob("tty[UA][SC][BM]*"))
    return f" This machine has {', '.join(map(str, ports[:_PORTS_SHOWN]))}." if ports else ""
