"""A serial source with `framing = "bridge"`: a device that runs firmware-bridge."""

import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from gateway.bridge.boots import Boots
from gateway.bridge.commands import Order
from gateway.bridge.description import Description
from gateway.bridge.inbox import Inbox
from gateway.bridge.journal import load_boots, write_inbox
from gateway.bridge.messages import Outcome
from gateway.bridge.session import Session
from gateway.core.engine import Engine
from gateway.core.log import NOT_WHOLE, Effects, Event, Instant, Origin
from gateway.core.site import Site
from gateway.sources.serial.commands import Command, boot_time
from gateway.sources.serial.source import SerialSource

log = logging.getLogger(__name__)

# Less than this is the jitter of reading two clocks, and would only disorder readings.
_LEAST_CLOCK_STEP = 1_000
_REFUSALS = {
    Outcome.FAILED: "the device refused it",
    Outcome.UNKNOWN: "the device has no such command",
    Outcome.TOO_LONG: "it is too long for the device's rx buffer",
}
_NOTES = {
    "boot": ("boots", None),
    "overflow": ("overflowed", "source %s: the device's ring was full, and it dropped readings"),
    "invalid": ("invalid", "source %s: the device dropped readings that do not fit its own description or buffers"),
    "gap": ("gaps", "source %s: the device was told that readings were stored, which this database does not have"),
}
# By database: one for all the bridges of a gateway.
_boots: WeakValueDictionary[Path, Boots] = WeakValueDictionary()


class BridgeSource(SerialSource):
    COUNTS = (
        *("received", "unrouted", "unfit", "boots", "overflowed", "invalid", "gaps"),
        *("repeats", "damaged_frames", "unknown_frames"),
    )
    tick_seconds = 0.05

    def __init__(
        self, name: str, site: Site, db: sqlite3.Connection, age: Callable[[], int], wake: Callable[[], None]
    ) -> None:
        super().__init__(name, site, db, age, wake)
        wall_offset = _wall_offset()
        if (boots := _boots.get(site.settings.database)) is None:
            boots = _boots[site.settings.database] = Boots()
            load_boots(db, boots, wall_offset)
        self._session = Session(boots, name, self.counts)
        self._session.wall_offset = wall_offset
        self._batch = Inbox()
        self._command: Command | None = None
        self._commands_written = 0
        self._compared: Description | None = None

    def opened(self) -> None:
        self._session.reconnect()
        self.tick()

    def received(self, data: bytes) -> None:
        session = self._session
        if session.receive(data, boot_time()):
            self.heard(session.problem)
        self._answer()
        if session.description is not self._compared:
            self._compare_fields()

    def interrupted(self, reason: str) -> None:
        """The protocol itself makes up for lost bytes."""
        if self.wire is None:
            self._session.reconnect()

    def tick(self) -> None:
        if abs((offset := _wall_offset()) - self._session.wall_offset) >= _LEAST_CLOCK_STEP:
            self._session.wall_offset = offset
        self._answer()

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        self._batch = self._session.take() if now.has_room else Inbox()
        self.counts["received"] += len(self._batch.readings)
        route = self.router.origins
        for topic, payload, fault in self._batch.readings:
            origins = route(topic)
            if fault:
                self.counts["unfit"] += 1
                streams = [each.stream for each in origins or ()] or [each.name for each in self.router.streams]
                events += [
                    (Origin(name, topic.decode(), fault=f"{NOT_WHOLE}: {fault}"), payload) for name in streams[:1]
                ]
            elif origins:
                for origin in origins:
                    events.append((origin, payload))
            else:
                self.counts["unrouted"] += 1

    def write(self, engine: Engine, effects: Effects) -> None:
        super().write(engine, effects)
        self._commands_written = len(self._session.commands.finished)
        write_inbox(engine.db, self.name, self._batch, self._session.wall_offset)

    def release(self, effects: Effects) -> None:
        super().release(effects)
        batch, self._batch = self._batch, Inbox()
        del self._session.commands.finished[: self._commands_written]
        self._session.stored(batch)
        self._answer()
        for note in batch.notes:
            count, warning = _NOTES[note.what]
            self.counts[count] += note.entries
            if warning:
                log.warning(warning + "; see the table _bridge_log", self.name)
            else:
                log.info("source %s: a new boot of %s %s", self.name, note.device, note.firmware)

    def reconfigure(self, site: Site) -> None:
        super().reconfigure(site)
        self._compare_fields()

    def status(self) -> dict[str, Any]:
        session, device = self._session, None
        if (boot := session.boot) and session.description:
            clock = {"clock_drift_ppm": boot.clock.drift_ppm, "clock_error_us": boot.clock.anchor.error}
            device = session.description.summary() | {"boot": boot.id} | clock
        return super().status() | {"damaged_frames": session.damaged, "device": device}

    def _answer(self) -> None:
        session = self._session
        self._pass_commands()
        # The time is read afresh, as a clock's question is stamped with it.
        if self.wire and (data := session.outgoing(boot_time())):
            self.send(data)
        if self._command and not session.commands.waiting:
            self._pass_commands()
        if session.inbox.cursors or self.commands.has_unsaved_progress:
            self.wake()

    def _pass_commands(self) -> None:
        """Reports how the session's command ended, and gives it the next."""
        orders = self._session.commands
        if self._command and not orders.waiting:
            outcome = orders.finished[-1][1]
            if refusal := _REFUSALS.get(outcome):
                name = self._command.name[:100].decode(errors="replace")
                log.warning("source %s: the command %r was not carried out: %s", self.name, name, refusal)
            self.commands.finish(
                self._command, "refused" if refusal else "sent" if outcome == Outcome.DONE else "expired"
            )
            self._command = None
        if not self._command and (command := self.commands.next()):
            # With the deadline in it, a restored database that numbers its commands again still gives new tokens.
            token = int.from_bytes(blake2b(repr((self.name, *command)).encode(), digest_size=4).digest())
            orders.waiting.append(Order(command.id, token, command.name, command.payload, command.deadline))
            self._command = command

    def _compare_fields(self) -> None:
        description = self._compared = self._session.description
        known: defaultdict[str, set[str]] = defaultdict(set)
        captured: dict[str, int] = {}
        for kind in description.kinds if description else ():
            for origin in self.router.origins(kind.topic) or ():
                known[origin.stream] |= {field.name for field in kind.fields}
                captured[origin.stream] = len(origin.captures or ())
        for stream in self.router.streams:
            if description and stream.name not in known:
                topics = ", ".join(kind.topic.decode() for kind in description.kinds) or "none"
                log.warning("stream %s reads none of the topics of source %s: %s", stream.name, self.name, topics)
            elif description and not stream.is_split:
                # A time that the device does not send is the reading's own.
                wanted = [field for field in stream.fields[captured[stream.name] :] if field.kind != "time"]
                if missing := [field.name for field in wanted if field.path[0] not in {*known[stream.name], "_time"}]:
                    message = "stream %s declares %s, which the device on source %s does not describe; it has %s"
                    log.warning(
                        message, stream.name, ", ".join(missing), self.name, ", ".join(sorted(known[stream.name]))
                    )


def _wall_offset() -> int:
    """What turns `boot_time` into time since 1970. The quickest of a few tries is the one least interrupted."""
    tries = [(boot_time(), time.time_ns() // 1_000, boot_time()) for _ in range(3)]
    before, wall, after = min(tries, key=lambda each: each[2] - each[0])
    return wall - (before + after) // 2
