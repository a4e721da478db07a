"""The loop that turns whatever is waiting into one commit."""

import asyncio
import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant
from gateway.core.port import Port
from gateway.metrics.timings import Timings
from gateway.store.database import explained
from gateway.times import SECOND

log = logging.getLogger(__name__)

_QUICK_COMMIT_SECONDS = 0.001
_SECONDS_BETWEEN_TICKS = 1.0
_SECONDS_BETWEEN_RETRIES, _SECONDS_BETWEEN_ASIDES = 1.0, 0.1
# A message passes through several tasks of the NATS client, and would otherwise wait for a batch at each.
_TURNS_FOR_PEERS = 5
# After any other failure, a failed fsync above all, a retry that succeeded would prove nothing.
_PASSING_FAULTS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE)

Result = TypeVar("Result")


class Unavailable(Exception):
    """The gateway cannot see to this now, and the sender should try again."""


class Peers(Protocol):
    """What a batch may have to wait for."""

    def borrowing(self) -> bool:
        """Whether the open transaction should be run again, after `wait`, with shares that have been asked for."""

    def committed(self, effects: Effects) -> bool:
        """Send the batch's record. Says whether to `wait` until a peer has it."""

    async def wait(self, aside: Callable[[], Awaitable[None]]) -> None:
        """Peers may be waiting for us in turn, so it serves them meanwhile by calling `aside`."""

    def hurry(self) -> None:
        """The gateway is stopping, which no wait may hold up for long."""


class Committer:
    """Runs COMMIT on a thread, so that sockets are served while the disk syncs.

    Where commits are so quick that handing over would take as long, it runs them on the spot.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self._loop = db, asyncio.get_running_loop()
        self._usual_seconds = _QUICK_COMMIT_SECONDS
        self._requests: queue.SimpleQueue[asyncio.Future[None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="commit", daemon=True)
        self._thread.start()

    async def commit(self) -> None:
        if self._usual_seconds < _QUICK_COMMIT_SECONDS:
            self._commit()
        else:
            self._requests.put(done := self._loop.create_future())
            await done

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join()

    def _commit(self) -> None:
        began = time.monotonic()
        self._db.execute("COMMIT")
        self._usual_seconds += (time.monotonic() - began - self._usual_seconds) / 8

    def _serve(self) -> None:
        while done := self._requests.get():
            try:
                self._commit()
            except sqlite3.Error as error:
                self._loop.call_soon_threadsafe(done.set_exception, error)
            else:
                self._loop.call_soon_threadsafe(done.set_result, None)


class Runner:
    def __init__(self, engine: Engine) -> None:
        # A reload replaces it, between two batches.
        self.engine = engine
        self._jobs: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._age_offset = engine.saved_age - time.monotonic_ns() // 1_000
        self._work = asyncio.Event()
        self._is_stopping = self._is_abandoned = self._is_tick_due = False
        self.commits, self.has_ended_well = 0, False
        # For the watchdog. A turn is a batch, or a second of waiting for room, a lock or `commit_interval`.
        self.turns, self.is_in_job = 0, False
        self.timings, self._woken_at = Timings(), 0.0
        self.peers: Peers | None = None
        # Why nothing can be committed, and so nothing is acknowledged.
        self.stalled: str | None = None
        # Asked before each batch, and told whether it is a tick. It gives `no_room`: why no event is taken.
        self.check_room: Callable[[bool], str | None] = lambda _: None
        self.no_room: str | None = None

    @property
    def why_unacknowledged(self) -> str | None:
        return self.stalled or self.no_room

    def age(self) -> int:
        return time.monotonic_ns() // 1_000 + self._age_offset

    def wake(self) -> None:
        if not self._work.is_set():
            self._woken_at = time.monotonic()
            self._work.set()

    def stop(self) -> None:
        """`run` returns after one more batch."""
        self._is_stopping = True
        self.wake()
        if self.peers:
            self.peers.hurry()

    def abandon(self) -> None:
        """For a job that has left the engine unfit to run: `run` returns with no other job or batch."""
        self._is_abandoned = True

    async def between_batches(self, job: Callable[[], Result]) -> Result:
        """Run the job while no transaction is open. A batch follows at once."""
        if self.stalled:
            raise Unavailable(f"the gateway cannot commit: {self.stalled}")
        done: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._jobs.append((job, done))
        self.wake()
        return await self.outcome(done)

    async def outcome(self, future: asyncio.Future[Result]) -> Result:
        """Of work that batches do. It goes on even if the waiting is cancelled."""
        either: list[asyncio.Future[Any]] = [future, self._ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            raise Unavailable("the gateway stopped before this was finished")
        return future.result()

    async def run(self, ports: Sequence[Port]) -> None:
        committer, is_last, not_before = Committer(self.engine.db), False, 0.0
        self._tick()
        try:
            while not is_last:
                await self._work.wait()
                # Spacing commits makes batches, which cost less time and less flash. An idle gateway does not wait.
                while not_before - time.monotonic() > _SECONDS_BETWEEN_TICKS and not self._is_stopping:
                    self.turns += 1
                    await asyncio.sleep(_SECONDS_BETWEEN_TICKS)
                await asyncio.sleep(0 if self._is_stopping else max(0.0, not_before - time.monotonic()))
                self._work.clear()
                woken_at = self._woken_at
                self._run_jobs()
                if self._is_abandoned:
                    return
                is_last, began, commits = self._is_stopping, time.monotonic(), self.commits
                events = await self._batch(ports, committer, is_last)
                ended = time.monotonic()
                self.timings.note_batch(ended, events, ended - woken_at, self.engine.stopwatch.take())
                if self.commits > commits:
                    not_before = began + self.engine.site.settings.commit_interval / SECOND
                for _ in range(_TURNS_FOR_PEERS if self.peers else 0):
                    await asyncio.sleep(0)
                if self.engine.has_chores:
                    self.wake()
            self.has_ended_well = True
        finally:
            self._timer.cancel()
            self._ended.set_result(None)
            committer.close()

    def _run_jobs(self) -> None:
        while self._jobs and not self._is_abandoned:
            job, done = self._jobs.pop(0)
            self.is_in_job = True
            try:
                with explained(self.engine.site.settings.database):
                    done.set_result(job())
            except Exception as error:  # noqa: BLE001 - it is raised again in whoever waits, and costs only them
                done.set_exception(error)
            self.is_in_job = False

    async def _batch(self, ports: Sequence[Port], committer: Committer, is_last: bool) -> int:
        """Gives how many events it had."""
        tick, self._is_tick_due = self._is_tick_due, False
        self.no_room = self.check_room(tick)
        now = Instant(time.time_ns() // 1_000, self.age(), has_room=not self.no_room)
        events: list[Event] = []
        for port in ports:
            port.collect(events, now, tick)
        while True:
            self.turns += 1
            try:
                effects = await self._attempt(ports, committer, events, now, tick, is_last)
                break
            except sqlite3.Error as error:
                self.engine.roll_back()
                if not _is_passing(error) or self._is_stopping:
                    raise
                if not self.stalled:
                    log.error("cannot commit: %s. Nothing is acknowledged until this passes.", error)
                self.stalled = str(error)
                await asyncio.sleep(_SECONDS_BETWEEN_RETRIES)
        if self.stalled:
            log.warning("committing again")
            self.stalled = None
        self.engine.committed(effects)
        if self.peers and self.peers.committed(effects):
            await self.peers.wait(partial(self._aside, committer, now))
        for port in ports:
            port.release(effects)
        return len(effects.events)

    async def _attempt(
        self, ports: Sequence[Port], committer: Committer, events: list[Event], now: Instant, tick: bool, is_last: bool
    ) -> Effects:
        engine, changes, began = self.engine, self.engine.db.total_changes, time.monotonic()
        effects = engine.begin(events, now, tick)
        while self.peers and self.peers.borrowing():
            engine.roll_back()
            await self.peers.wait(partial(self._aside, committer, now))
            effects = engine.begin(events, now, tick)
        for port in ports:
            port.write(engine, effects)
        if is_last:
            engine.save_age(now.age)
        if events:
            self.timings.work.observe(time.monotonic() - began)
        await self._commit(committer, effects, changes)
        return effects

    async def _aside(self, committer: Committer, now: Instant) -> None:
        engine, changes = self.engine, self.engine.db.total_changes
        # These are the batch's to delete.
        leaving, engine.rejects.leaving = engine.rejects.leaving, ()
        try:
            await self._commit(committer, effects := engine.begin_aside(now), changes)
            engine.committed(effects)
            self.wake()  # ports learn of it with the next batch
        except sqlite3.Error as error:
            engine.roll_back()
            if not _is_passing(error):
                raise
            await asyncio.sleep(_SECONDS_BETWEEN_ASIDES)
        finally:
            engine.rejects.leaving = leaving

    async def _commit(self, committer: Committer, effects: Effects, changes_before: int) -> None:
        self.engine.finish(effects)
        if self.engine.db.total_changes == changes_before:
            self.engine.db.execute("COMMIT")
        else:
            began = time.monotonic()
            await committer.commit()
            self.timings.commit.observe(time.monotonic() - began)
            self.commits += 1

    def _tick(self) -> None:
        self._is_tick_due = True
        self.wake()
        self._timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_TICKS, self._tick)


def _is_passing(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) in _PASSING_FAULTS
