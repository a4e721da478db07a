"""A Modbus source: each poll of a unit is one event of a stream."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from gateway.config import polling
from gateway.core.log import NOT_WHOLE, Event, Origin
from gateway.core.router import Router
from gateway.core.site import Site
from gateway.decode.registers import RegisterMap
from gateway.errors import EventError
from gateway.sources.modbus.link import Link
from gateway.sources.modbus.pool import Pool
from gateway.sources.modbus.protocol import Lost, PollFailed, Silent
from gateway.sources.modbus.turns import Job, Turns, Unit
from gateway.sources.polling import FAILURES_BEFORE_ALARM, PolledSource, Rhythm
from gateway.times import SECOND

log = logging.getLogger(__name__)

# A dead unit's turn may come by the mere passing of time.
_LONGEST_NAP_SECONDS = 1.0


class ModbusSource(PolledSource):
    def __init__(self, name: str, site: Site, wake: Callable[[], None]) -> None:
        super().__init__(name, wake)
        config = site.settings.sources[name]
        assert isinstance(config, polling.ModbusSource)
        self._config, self._pool, self._turns = config, Pool(config, self.counts), Turns(config.timeout / SECOND)
        self._units: dict[int, Unit] = {}
        self._jobs: list[Job] = []
        self._changed = asyncio.Event()
        self.reconfigure(site)

    @property
    def alarm_keys(self) -> set[str]:
        return {self._key(job.unit) for job in self._jobs}

    def reconfigure(self, site: Site) -> None:
        """What was read by an old map is dropped, as the new one may scale it differently."""
        streams = {stream.name: stream.config for stream in Router(site, self.name).streams}
        self._jobs = [job for job in self._jobs if job.map.config == streams.get(job.map.name)]
        self.drop_all_but(unchanged := {job.map.name for job in self._jobs})
        for name, stream in streams.items():
            if name not in unchanged:
                registers, period = RegisterMap(name, stream, self._config), stream.poll or self._config.poll
                units = [self._units.setdefault(unit, Unit(unit)) for unit in stream.unit]
                self._jobs += [Job(unit, registers, Rhythm(period, self.counts)) for unit in units]
        for key in self.health.keys() - self.alarm_keys:
            del self.health[key]
        self._changed.set()

    def status(self) -> dict[str, Any]:
        problems = {job.unit.id: job.problem for job in self._jobs if job.problem}
        first = next((f"unit {unit}: {problem}" for unit, problem in problems.items()), None)
        return {
            "url": self._config.url or self._config.port,
            "connected": any(job.problem is None for job in self._jobs),
            "problem": first if self._jobs else "no stream reads it",
            "units": {str(job.unit.id): problems.get(job.unit.id) for job in self._jobs},
            "units_failing": sum(trouble is not None for trouble in self.health.values()),
            "connections_allowed": self._pool.limit,
            **self.tally(),
            **{name: self.counts[name] for name in ("opens", "late_answers")},
        }

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as polls:
                while True:
                    self._changed.clear()
                    now = time.monotonic()
                    while turn := self._take_turn(now):
                        polls.create_task(self._poll(*turn))
                    naps = [job.due - now for job in self._jobs if job.due > now]
                    with suppress(TimeoutError):
                        async with asyncio.timeout(max(0.001, min([*naps, _LONGEST_NAP_SECONDS]))):
                            await self._changed.wait()
        finally:
            self._pool.close()

    def _take_turn(self, now: float) -> tuple[Job, Link] | None:
        if not self._pool.free(wants_proven=False):
            return None
        for job in self._turns.ready(self._jobs, self._pool.limit, now):
            if link := self._pool.free(wants_proven=job.unit.has_excuse):
                job.unit.is_busy = True
                self._pool.busy.add(link)
                return job, link
        return None

    async def _poll(self, job: Job, link: Link) -> None:
        unit, pool = job.unit, self._pool
        tests_excuse, unit.has_excuse = unit.has_excuse and link in pool.proven, False
        try:
            answers = [await link.read(unit.id, span) for span in job.map.requests]
        except Lost as error:
            if not pool.was_one_too_many(link):
                self._ended(job, str(error))
        except Silent as error:
            unit.has_excuse = not unit.silences and not link.has_served and bool(pool.proven) and pool.limit > 1
            self._turns.note_silence(job, time.monotonic())
            self._ended(job, str(error))
        except PollFailed as error:
            unit.silences = 0
            self._ended(job, str(error))
        else:
            if tests_excuse:
                pool.shrink(len(pool.proven))
            unit.silences = 0
            if job in self._jobs:
                self.keep([_event(job, answers)])
            else:
                self.counts["readings_dropped"] += 1
            self._ended(job, None)
        finally:
            unit.is_busy = False
            pool.busy.remove(link)
            self._changed.set()

    def _ended(self, job: Job, problem: str | None) -> None:
        if job not in self._jobs:
            return
        if problem and problem != job.problem:
            log.warning("source %s, unit %d, stream %s: %s", self.name, job.unit.id, job.map.name, problem)
        elif job.failures and not problem:
            log.info("source %s, unit %d, stream %s: it is read again", self.name, job.unit.id, job.map.name)
        job.problem, job.failures = problem, job.failures + 1 if problem else 0
        self.counts["polls"] += 1
        self.counts["failures"] += problem is not None
        job.rhythm.advance(time.monotonic())
        siblings = [each for each in self._jobs if each.unit is job.unit]
        failing = [each.problem for each in siblings if each.failures >= FAILURES_BEFORE_ALARM]
        if failing or job.unit.is_dead:
            self.set_health(self._key(job.unit), problem or failing[0])
        elif not problem:
            self.set_health(self._key(job.unit), None)

    def _key(self, unit: Unit) -> str:
        return f"{self.name}/{unit.id}"


def _event(job: Job, answers: list[bytes]) -> Event:
    try:
        reading = job.map.read(job.unit.id, datetime.now(UTC).isoformat(), answers)
    except EventError as error:
        return Origin(job.map.name, fault=f"{NOT_WHOLE}: {error}"), b"".join(answers).hex(" ", -2).encode()
    return Origin(job.map.name), msgspec.json.encode(reading)
