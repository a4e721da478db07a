"""The little that the checks need of the database. It is read once, and only through SQLite."""

import os
import sqlite3
from typing import NamedTuple

from gateway.config.settings import Settings
from gateway.core.schema import read_catalog
from gateway.core.tables import PEER_COLUMN
from gateway.errors import GatewayError
from gateway.store import damage
from gateway.store.database import inspecting
from gateway.values import quoted

_LAST_ROWS = 1_000


class Stored(NamedTuple):
    was_read: bool = False
    live_bytes: int = 0
    spare_bytes: int = 0
    wal_bytes: int = 0
    newest_arrival: int | None = None
    fault: GatewayError | None = None


def read_stored(settings: Settings, may_run: bool) -> Stored:
    try:
        damage.refuse_if_noted(settings.data_dir)
        if not (size := damage.size_of(settings.database)):
            damage.refuse_if_broken(settings.data_dir)
            return Stored()
        wal = damage.size_of(settings.data_dir / damage.LOG)
        # SQLite may make files beside it, which only root's would hand to the owner.
        is_ours = os.geteuid() in (0, settings.database.stat().st_uid)
        if not (is_ours and os.access(settings.database, os.R_OK) and os.access(settings.data_dir, os.W_OK)):
            return Stored(live_bytes=size, wal_bytes=wal)
        if not may_run:
            # Opening the database would erase the evidence, which the next start needs too.
            damage.refuse_if_log_is_lost(settings.data_dir)
        with inspecting(settings.database) as db:
            if not db:
                return Stored()
            page, pages, spare = (
                db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_size", "page_count", "freelist_count")
            )
            return Stored(True, (pages - spare) * page, spare * page, wal, _newest_arrival(db))
    except GatewayError as error:
        return Stored(fault=error)
    except OSError:
        return Stored()  # the check of the folder says why


def _newest_arrival(db: sqlite3.Connection) -> int | None:
    """By this machine's clock: neither a device's nor a peer's."""
    times = []
    for name, entry in read_catalog(db).items():
        if entry.kind == "stream":
            peer = PEER_COLUMN if PEER_COLUMN in entry.columns else "NULL"
            last = f"SELECT _arrived, {peer} AS peer FROM {quoted(name)} ORDER BY _seq DESC LIMIT {_LAST_ROWS}"
            times.append(db.execute(f"SELECT max(_arrived) FROM ({last}) WHERE peer IS NULL").fetchone()[0])
    return max(filter(None, times), default=None)
