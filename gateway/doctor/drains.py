"""The drains' destinations. Nothing is written to any."""

import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from gateway.config.packaged import UNIT
from gateway.config.settings import Settings
from gateway.doctor import advice, probe
from gateway.doctor.daemon import Daemon
from gateway.doctor.finding import Check, Finding, Topic
from gateway.doctor.probe import Server, Unreached, server_at
from gateway.doctor.upstream import Said, fix_for, judge, logged_in, unusable_file
from gateway.drains.catalog import make_destination
from gateway.drains.destination import Destination, Outage, Setup
from gateway.drains.destinations.lake.folder import Folder, unmounted_above
from gateway.drains.orders import drain_orders
from gateway.errors import ConfigError
from gateway.s3 import endpoint_of
from gateway.times import SECOND

UNIT_OVERRIDES = Path(f"/etc/systemd/system/{UNIT}.service.d")
# As in the packaged unit.
_OPEN_TO_THE_SERVICE = (Path("/media"), Path("/mnt"), Path("/srv"))


def checks(settings: Settings, daemon: Daemon) -> Iterator[Check]:
    for name, order in drain_orders(settings).items():
        topic, status = Topic("drain", name), daemon.said_of("drains", name)
        config = order.config.model_copy(update={"timeout": int(probe.SECONDS * SECOND)})
        try:
            run = _judging(topic, Setup(name, config, order.folder, order.gateway, lambda _: None), status, settings)
        except ConfigError as error:
            yield unusable_file(topic, error, config)
        else:
            yield Check(topic, partial(_check, topic, run, status, daemon, settings))


def _judging(
    topic: Topic, setup: Setup, status: dict[str, Any] | None, settings: Settings
) -> Callable[[], Iterator[Finding]]:
    config, section, destination = setup.config, f"drains.{setup.name}", make_destination(setup)
    # A drain connects only when rows are due. So "no problem" may be old news, and the server is tried all the same.
    said = Said(problem=(status and status["problem"]) or None)
    if status and not said.problem and status["bytes_sent"]:
        said = Said(success="the gateway has been delivering to")
    log_in = partial(_log_in, destination, section, settings)
    if config.way == "file":
        return partial(_check_folder, topic, Folder(setup), said, settings)
    if config.way == "s3":
        return partial(
            judge, topic, server_at(section, endpoint_of(config), config, "endpoint"), said, settings, log_in
        )
    if config.way != "postgresql":
        return partial(judge, topic, server_at(section, config.url.get_secret_value(), config), said, settings)
    if server := _postgresql(section, setup):
        return partial(judge, topic, server, said, settings, log_in)
    if said.problem:
        return partial(iter, [topic.problem(said.problem, fix_for(said.problem, section, settings))])
    return lambda: iter([logged_in(topic, config.shown_url, log_in)])


def _check(
    topic: Topic,
    run: Callable[[], Iterator[Finding]],
    status: dict[str, Any] | None,
    daemon: Daemon,
    settings: Settings,
) -> Iterator[Finding]:
    finding, *certificates = run()
    if finding.state == "ok" and daemon.status and not status:
        finding = topic.warning("the running gateway lacks it", f"Run `{advice.command(settings, 'reload')}`.")
    yield from (finding, *certificates)


def _log_in(destination: Destination, section: str, settings: Settings) -> None:
    """Only for S3, where it reads a key that is never there, and PostgreSQL, where it runs no statement."""
    try:
        with closing(destination):
            destination.connect()
    except Outage as error:
        raise Unreached(str(error), fix_for(str(error), section, settings)) from None


def _postgresql(section: str, setup: Setup) -> Server | None:
    """None for a Unix socket or for several hosts, which are left to libpq."""
    from gateway.drains.destinations.postgresql_session import connection_keys

    keys, tls = connection_keys(setup), None
    host, port = keys.get("hostaddr") or keys["host"], keys.get("port") or os.environ.get("PGPORT") or "5432"
    if "," in host or host.startswith(("/", "@")) or not port.isdigit():
        return None
    if keys.get("sslmode", "").startswith("verify"):
        # Only to read the certificate's dates. libpq verifies it, by rules of its own, as it logs in.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return Server(section, host, int(port), tls, is_postgresql=True)


def _check_folder(topic: Topic, folder: Folder, said: Said, settings: Settings) -> Iterator[Finding]:
    root = Path(os.path.normpath(folder.root))
    fault = _folder_fault(folder, root)
    if said.problem and not fault:
        fix = f"Check its disk, and that {advice.user_name()} owns what is in {root}."
        fault = said.problem, "Let the gateway write there." if "Read-only" in said.problem else fix
    places = (settings.data_dir.resolve(), *_OPEN_TO_THE_SERVICE)
    is_shut_out = advice.is_packaged(settings) and not any(map(root.resolve().is_relative_to, places))
    let_out = (
        f"The service can write only to data_dir, /media, /mnt and /srv. Run `sudo systemctl edit {UNIT}`, add"
        f" ReadWritePaths={advice.quoted(root)} under [Service], and restart it once that folder exists."
    )
    if fault:
        yield topic.problem(fault[0], f"{fault[1]} {let_out}" if is_shut_out else fault[1])
    elif is_shut_out and not said.success and not _is_unit_widened():
        yield topic.warning(f"{advice.user_name()} can write to {root}, but the service's sandbox cannot", let_out)
    else:
        yield topic.ok(f"{advice.user_name()} can write to {root}")


def _is_unit_widened() -> bool:
    with suppress(OSError):
        return any(b"ReadWritePaths" in file.read_bytes() for file in UNIT_OVERRIDES.glob("*.conf"))
    return True


def _folder_fault(folder: Folder, root: Path) -> tuple[str, str] | None:
    me, there = advice.user_name(), advice.nearest(root)
    if closed := advice.closed_folder(root):
        return f"{me} cannot reach {root}", advice.to_enter(closed)
    if point := unmounted_above(root):
        return f"{point} is in /etc/fstab and is not mounted", f"Run `sudo mount {advice.quoted(point)}`."
    if not there.is_dir():
        return f"{there} is not a folder", "Move it away, or correct `url`."
    if there not in (root, root.parent):
        return f"there is no folder {root.parent}", f"Mount its disk, or run {advice.to_make(root)}."
    if advice.is_read_only(there):
        return f"{root} is on a read-only filesystem", "Mount it for writing."
    if not os.access(there, os.W_OK | os.X_OK):
        fix = f"Run `sudo chown {me} {advice.quoted(root)}`." if there == root else f"Run {advice.to_make(root)}."
        return f"{me} cannot write to {there}", fix
    try:
        if there == root:
            folder.require_room(0)
    except Outage as error:
        return str(error), "Move old files away, or use a larger disk."
    return None
