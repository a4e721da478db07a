"""From a compiled site to a running service: the data folder, the database and the event loop."""

import logging
import resource
import shutil
import sqlite3
import time
from pathlib import Path

import uvloop

from gateway.core.site import Site
from gateway.daemon.contact import contact_file
from gateway.daemon.service import Service
from gateway.daemon.systemd import Manager
from gateway.errors import located
from gateway.operations.tables import remove_uploads
from gateway.store.database import claim, explained, lay_out_log, writing

log = logging.getLogger(__name__)

_BYTES_TO_START = 2**20
_SECONDS_BETWEEN_LOOKS = 0.5


def serve(site: Site, manager: Manager) -> None:
    """Run until SIGINT or SIGTERM. SIGHUP reloads."""
    settings = site.settings
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    _wait_for_room(settings.data_dir, manager)
    with located(file=str(settings.file)), claim(settings.data_dir), explained(settings.database):
        contact_file(settings).unlink(missing_ok=True)
        remove_uploads(settings.data_dir)
        with writing(settings.database) as db:
            lay_out_log(settings.database)
            uvloop.run(_run(site, db, manager))


async def _run(site: Site, db: sqlite3.Connection, manager: Manager) -> None:
    await Service(site, db).run(manager.ready)


def _wait_for_room(data_dir: Path, manager: Manager) -> None:
    """A start must write a little. Exiting would leave it to a service manager, which soon gives up."""
    if _is_full(data_dir):
        log.error("the disk of %s is full. The gateway will start once there is room.", data_dir)
        manager.say(f"Waiting for room on the disk of {data_dir}")
    while _is_full(data_dir):
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _is_full(data_dir: Path) -> bool:
    try:
        usage = shutil.disk_usage(data_dir if data_dir.exists() else data_dir.parent)
    except OSError:
        return False  # the start will say what is wrong
    return usage.free < _BYTES_TO_START < usage.total
