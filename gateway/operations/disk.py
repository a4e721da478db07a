"""Watching the disk between batches: the alarm, the budget, and a write-ahead log that a reader has made grow."""

import logging
import os
import sqlite3
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gateway.daemon.runner import Runner
from gateway.store.database import WAL_SIZE_AT_REST
from gateway.store.space import Space

log = logging.getLogger(__name__)

LOW, FULL = KEYS = ("low", "full")
# While there is plenty of room. Otherwise it looks before every batch.
_SECONDS_BETWEEN_LOOKS = 0.02
# At the limit, room comes and goes all the time. That is one alarm.
_SECONDS_FULL_LINGERS = 5
_PAGES = "SELECT page_size, page_count, freelist_count FROM pragma_page_size, pragma_page_count, pragma_freelist_count"


class DiskWatch:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._low: str | None = None
        self._full: str | None = None
        self._lingering: str | None = None
        self._looked_at = self._full_at = 0.0
        self._was_log_large = False
        self._space = self._measure()

    def check_room(self, tick: bool) -> str | None:
        """Call it between transactions."""
        now, engine = time.monotonic(), self._runner.engine
        if not (tick or self._low or self._full or engine.excess or now - self._looked_at > _SECONDS_BETWEEN_LOOKS):
            return None
        # Near the budget, a drain's brief read can be enough to fill the log. Events should not wait for ticks then.
        if tick or self._full:
            self._shrink_log()
        self._looked_at, self._space = now, self._measure()
        engine.excess = self._space.excess()
        low, full = self._space.why_low(bool(self._low)), self._space.why_full(bool(self._full))
        if low and not self._low:
            log.warning("the disk is filling up: %s", low)
        if full and not self._lingering:
            log.error("%s. Nothing is acknowledged until there is room.", full)
        if full:
            self._lingering, self._full_at = full, now
        elif self._lingering and now - self._full_at > _SECONDS_FULL_LINGERS:
            self._lingering = None
            log.warning("there is room on the disk again")
        self._low, self._full = low, full
        return full

    def health(self) -> Mapping[str, str | None]:
        return {LOW: self._low, FULL: self._lingering}

    def status(self) -> dict[str, Any]:
        space, counts = self._space, self._runner.engine.counts
        return {
            "state": FULL if self._full else LOW if self._low else "ok",
            "problem": self._full or self._low,
            "when_full": space.config.when_full,
            "budget_bytes": space.budget,
            "used_bytes": space.used,
            "free_bytes": space.free,
            "deleted_early": {table: count for (table, what), count in counts.items() if what == "deleted_early"},
        }

    def _measure(self) -> Space:
        engine, wal = self._runner.engine, 0
        settings = engine.site.settings
        size, pages, spare = engine.db.execute(_PAGES).fetchone()
        with suppress(FileNotFoundError):
            wal = settings.database.with_name(settings.database.name + "-wal").stat().st_size
        try:
            disk = os.statvfs(settings.data_dir)
            free, total = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
        except OSError:
            free = total = 0
        # Some filesystems tell no size. A write that fails will.
        if not total:
            free = total = 2**50
        return Space(settings.disk, (pages - spare) * size, spare * size, wal, free, total)

    def _shrink_log(self) -> None:
        """Commits do this by themselves once the reader has gone, but there may be none."""
        was_large, self._was_log_large = self._was_log_large, self._space.wal > WAL_SIZE_AT_REST
        if was_large and self._was_log_large:
            db = self._runner.engine.db
            (patience,) = db.execute("PRAGMA busy_timeout").fetchone()
            db.execute("PRAGMA busy_timeout = 0")
            try:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_BUSY):
                    raise
            finally:
                db.execute(f"PRAGMA busy_timeout = {patience}")
