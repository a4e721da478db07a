"""All the drains of a running gateway."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gateway.config.settings import Settings
from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant
from gateway.daemon.runner import Runner
from gateway.drains.messages import Progress
from gateway.drains.orders import drain_orders
from gateway.drains.process import DrainProcess
from gateway.drains.progress import store_progress
from gateway.errors import ConfigError, GatewayError, suggest
from gateway.store.database import inspecting
from gateway.store.feeds import newest_seq, read_feeds
from gateway.times import SECOND

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.05


class Drains:
    """A `Port`, which stores their progress with the next batch."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._processes: dict[str, DrainProcess] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._waiting: list[tuple[str, Progress, Callable[[], None]]] = []
        self._storing: list[tuple[str, Progress, Callable[[], None]]] = []
        self._with_rows_set_aside: set[str] = set()
        self._has_batches = True

    def reconfigure(self, settings: Settings) -> None:
        """Call it between batches, and to begin with."""
        orders, before = drain_orders(settings), dict(self._processes)
        for name, process in before.items():
            if process.order != orders.get(name):
                self._processes.pop(name).stop()
                self._leaving.add(process.task)
                process.task.add_done_callback(self._leaving.discard)
        for name, order in orders.items():
            self._processes[name] = self._processes.get(name) or DrainProcess(order, self._hear, before.get(name))
        self._look_for_rows_set_aside()

    async def stop(self) -> None:
        """Once batches have ended. What is on its way is seen through, so that it is not sent again."""
        self._has_batches, self._waiting = False, self._storing + self._waiting
        self._store_alone()
        for process in self._processes.values():
            process.stop()
        await asyncio.gather(*self._leaving, *(each.task for each in self._processes.values()))

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        self._storing, self._waiting = self._waiting, []

    def write(self, engine: Engine, effects: Effects) -> None:
        for name, progress, _ in self._storing:
            store_progress(engine.db, name, progress, effects.now.wall)

    def release(self, effects: Effects) -> None:
        stored, self._storing = self._storing, []
        for name, progress, answer in stored:
            answer()
            if rows := progress.set_aside:
                log.warning("drain %s set %d rows of `%s` aside: %r", name, len(rows), progress.source, rows[0].reason)
            if rows or progress.retried:
                self._look_for_rows_set_aside()

    def names(self) -> Collection[str]:
        return self._processes.keys()

    def health(self) -> Mapping[str, str | None]:
        """A drain is left out while it is too early to say."""
        health: dict[str, str | None] = {}
        for name, each in self._processes.items():
            if name in self._with_rows_set_aside:
                health[name] = "rows were set aside"
            elif each.failing_since is None and each.report.has_tried:
                health[name] = None
            elif each.failing_since and time.monotonic() - each.failing_since >= each.order.config.alarm_after / SECOND:
                health[name] = each.report.problem
        return health

    def status(self, db: sqlite3.Connection) -> dict[str, Any]:
        """`db` is a reader."""
        report = {}
        for name, each in self._processes.items():
            waiting, since = each.report.waiting, each.failing_since
            counts = {
                feed.source: {"waiting": waiting.get(feed.source, 0)}
                | {key: getattr(feed, key) for key in ("delivered", "set_aside", "dropped")}
                for feed in read_feeds(db, name)
            }
            report[name] = {
                "url": each.order.config.shown_url,
                "problem": each.report.problem,
                "failing_seconds": None if since is None else round(time.monotonic() - since, 1),
                "bytes_sent": each.report.bytes_sent,
                "failures": each.report.failures,
                "from": counts,
            }
        return report

    async def flush(self, name: str | None, seconds: float) -> list[str]:
        """Wait until upstream has all that was committed before now. Gives the drains' names."""
        names, deadline = [self._known(name)] if name else list(self._processes), time.monotonic() + seconds
        with inspecting(self._runner.engine.site.settings.database) as db:
            assert db
            ends = {feed[:2]: newest_seq(db, feed.log) for feed in read_feeds(db) if feed.drain in names}
            for each in names:
                self._processes[each].hurry()
            while behind := [feed.drain for feed in read_feeds(db) if feed.done < ends.get(feed[:2], 0)]:
                if time.monotonic() > deadline or not self._has_batches:
                    process = self._processes.get(behind[0])
                    why = (process and process.report.problem) or "it is still sending"
                    raise GatewayError(f"drain `{behind[0]}` has not delivered everything yet: {why}")
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return names

    async def retry(self, name: str) -> int:
        """Gives how many rows will be sent again."""
        if self._processes[self._known(name)].order.config.writes_files:
            fix = f"`gateway drain set-aside {name} --json` prints them, and `gateway drain discard` deletes them."
            raise ConfigError("a Parquet file cannot take more rows", fix)
        return await self._change_rows_set_aside(name, "UPDATE _set_aside SET is_due = 1 WHERE drain = ?")

    async def discard(self, name: str) -> int:
        """The drain may be one that is no longer configured."""
        if name not in self._with_rows_set_aside:
            self._known(name)
        recount = "UPDATE _drains SET dropped = dropped + set_aside, set_aside = 0 WHERE drain = ?"
        return await self._change_rows_set_aside(name, recount, "DELETE FROM _set_aside WHERE drain = ?")

    async def _change_rows_set_aside(self, name: str, *statements: str) -> int:
        """Gives how many rows the last statement changed."""

        def change() -> int:
            with self._runner.engine.db as db:
                db.execute("BEGIN IMMEDIATE")
                count = [db.execute(statement, (name,)).rowcount for statement in statements][-1]
            self._look_for_rows_set_aside()
            if process := self._processes.get(name):
                process.hurry()
            return count

        return await self._runner.between_batches(change)

    def _known(self, name: str) -> str:
        if name not in self._processes:
            raise ConfigError(f"there is no drain `{name[:100]}`", suggest(name[:100], self._processes))
        return name

    def _look_for_rows_set_aside(self) -> None:
        rows = self._runner.engine.db.execute("SELECT DISTINCT drain FROM _set_aside")
        self._with_rows_set_aside = {name for (name,) in rows}

    def _hear(self, name: str, progress: Progress, answer: Callable[[], None]) -> None:
        self._waiting.append((name, progress, answer))
        if self._has_batches:
            self._runner.wake()
        else:
            self._store_alone()

    def _store_alone(self) -> None:
        db, waiting, self._waiting = self._runner.engine.db, self._waiting, []
        try:
            # After a failed batch, nothing more may be trusted to the disk.
            for name, progress, answer in waiting if self._runner.has_ended_well else ():
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    store_progress(db, name, progress, time.time_ns() // 1_000)
                answer()
        except sqlite3.Error as error:
            log.warning("a drain's progress cannot be stored, so some rows will be sent again: %s", error)
