"""What both framings share: keeping the port open, noticing silence, and commands."""

import asyncio
import logging
import sqlite3
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar

import serial

from gateway.config import serial as serial_config
from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant
from gateway.core.router import Router
from gateway.core.site import Site
from gateway.sources.serial import commands
from gateway.sources.serial.finder import Finder, NotFound
from gateway.sources.serial.wire import PORT_FAULTS, Wire, close_port, in_words, open_port
from gateway.times import SECOND

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_TRIES = 0.25
# A port that is back within this time, as after a board's reset, raises no alarm.
_SECONDS_BEFORE_ALARM = 3.0


class SerialSource(ABC):
    """A `Source`. A subclass that extends `write` or `release` calls these too."""

    # The names of a subclass's counts, for `status`.
    COUNTS: ClassVar[tuple[str, ...]] = ()
    # How often `tick` is called while the port is open.
    tick_seconds = 0.1

    def __init__(
        self, name: str, site: Site, db: sqlite3.Connection, age: Callable[[], int], wake: Callable[[], None]
    ) -> None:
        config = site.settings.sources[name]
        assert isinstance(config, serial_config.SerialSource)
        self.name, self.config, self.wake, self._age = name, config, wake, age
        self.router = Router(site, name)
        self.counts: Counter[str] = Counter()
        self.commands = commands.Commands(name, db, config.max_commands, self.counts)
        self.health: dict[str, str | None] = {}
        self.alarm_keys = {name}
        # None while the port is closed.
        self.wire: Wire | None = None
        self._finder = Finder(config.port)
        self._path: str | None = None
        self._problem: str | None = "opening"
        self._heard_at = self._closed_at = time.monotonic()

    @abstractmethod
    def opened(self) -> None:
        """What comes next has nothing to do with what came before, and may begin in the middle."""

    @abstractmethod
    def received(self, data: bytes) -> None:
        """Call `heard` if it shows that the device is alive, and `wake` if there are events to collect."""

    @abstractmethod
    def interrupted(self, reason: str) -> None:
        """Bytes were lost here: the port has closed, or its driver had no room."""

    @abstractmethod
    def tick(self) -> None: ...

    @abstractmethod
    def collect(self, events: list[Event], now: Instant, tick: bool) -> None: ...

    def write(self, engine: Engine, effects: Effects) -> None:
        self.commands.write(engine.db, effects, self._age())

    def release(self, effects: Effects) -> None:
        self.commands.committed()

    def reconfigure(self, site: Site) -> None:
        self.router = Router(site, self.name)

    def send(self, data: bytes) -> bool:
        """False if the port is closed, or takes no more."""
        return self.wire is not None and self.wire.send(data)

    def heard(self, trouble: str | None = None) -> None:
        """A device with `trouble` raises the alarm, but is not mute: reopening its port might reset it."""
        self._heard_at = time.monotonic()
        if trouble and trouble != self.health.get(self.name):
            log.warning("source %s: %s", self.name, trouble)
        self._set_trouble(trouble)

    def status(self) -> dict[str, Any]:
        names = ("opens", "overruns", *self.COUNTS, *commands.COUNTS)
        return {
            "url": self._path or self.config.port,
            "connected": self._problem is None and not self.health.get(self.name),
            "problem": self._problem or self.health.get(self.name),
            "queued": len(self.commands),
        } | {name: self.counts[name] for name in names}

    async def run(self) -> None:
        while True:
            try:
                path, port = await asyncio.to_thread(self._open)
            except NotFound as error:
                self._note_closed(str(error))
            else:
                try:
                    reason = await self._serve(path, port)
                finally:
                    await asyncio.to_thread(close_port, port)
                self._note_closed(f"{path}: {reason}")
            self.commands.next()
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)

    def _open(self) -> tuple[str, serial.Serial]:
        path = self._finder.find()
        try:
            port = open_port(path, self.config)
        except PORT_FAULTS as error:
            raise NotFound(f"cannot open {path}: {in_words(error)}") from None
        self._finder.opened(path)
        return path, port

    async def _serve(self, path: str, port: serial.Serial) -> str:
        """Gives why it ended."""
        self.wire = wire = Wire(port, self.received, self._overran)
        silence, opened_at = self.config.longest_silence, time.monotonic()
        self._path, self._problem = path, None
        self.counts["opens"] += 1
        log.info("source %s has opened %s", self.name, path)
        # Where silence is allowed, being open is all that can be asked.
        if silence is None:
            self._set_trouble(None)
        try:
            self.opened()
            was_silent = False
            while not (await asyncio.wait([wire.lost], timeout=self.tick_seconds))[0]:
                is_silent = silence is not None and time.monotonic() - max(self._heard_at, opened_at) > silence / SECOND
                # Twice, as the first time it may be we who were too busy to read.
                if is_silent and was_silent:
                    assert silence
                    self._set_trouble(trouble := f"nothing intelligible came for {silence / SECOND:g} s")
                    wire.close(trouble)
                else:
                    self.tick()
                was_silent = is_silent
        finally:
            wire.close("the gateway is stopping")
            self.wire, self._path, self._closed_at = None, None, time.monotonic()
            self.interrupted("the port closed")
        # One that keeps closing at once has not been open in any useful sense.
        if silence is not None and time.monotonic() - self._heard_at > max(silence / SECOND, _SECONDS_BEFORE_ALARM):
            self._set_trouble(self.health.get(self.name) or wire.lost.result())
        return wire.lost.result()

    def _overran(self) -> None:
        self.counts["overruns"] += 1
        log.warning("source %s: the port's driver lost bytes; lower the rate, or use flow control", self.name)
        self.interrupted("the port's driver lost bytes")

    def _note_closed(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("source %s: %s; trying again", self.name, problem)
        self._problem = problem
        if time.monotonic() - self._closed_at > _SECONDS_BEFORE_ALARM:
            self._set_trouble(problem)

    def _set_trouble(self, trouble: str | None) -> None:
        if self.health.get(self.name, "") != trouble:
            self.health[self.name] = trouble
            self.wake()
