"""A serial source with `framing = "lines"`: each line is a message for every stream of the source."""

import logging
import sqlite3
import time
from collections.abc import Callable

from gateway.core.log import NOT_WHOLE, Effects, Event, Instant, Origin
from gateway.core.site import Site
from gateway.decode.json_format import parse_json
from gateway.errors import EventError
from gateway.sources.backlog import Backlog
from gateway.sources.serial.source import SerialSource
from gateway.sources.serial.splitter import Line, LineSplitter
from gateway.times import SECOND

log = logging.getLogger(__name__)

_ENDS_IN_ZERO = f"{NOT_WHOLE}: it ends in a zero byte, which is how a parity or framing error shows"


class LineSource(SerialSource):
    COUNTS = ("received", "fragments", "lines_dropped")

    def __init__(
        self, name: str, site: Site, db: sqlite3.Connection, age: Callable[[], int], wake: Callable[[], None]
    ) -> None:
        super().__init__(name, site, db, age, wake)
        config = self.config
        self._terminator = config.terminator.encode("latin-1") if config.terminator else None
        self._splitter = LineSplitter(self._terminator, config.max_line_size)
        self._backlog = Backlog(name, wake)
        self._poll_due = 0.0
        self._is_first_poll = True
        # How many lines had come when a poll was last put off, as one was under way.
        self._put_off_at: int | None = None
        if config.poll:
            self.tick_seconds = min(self.tick_seconds, config.poll / SECOND / 4)

    def opened(self) -> None:
        if self.config.first_line == "keep":
            self._splitter.take_as_start()
        # By then, the rest of an answer to someone else has come.
        self._poll_due = time.monotonic() + min(1.0, (self.config.poll or 0) / SECOND)
        self._is_first_poll, self._put_off_at = True, None
        self._send_commands()

    def received(self, data: bytes) -> None:
        lines = self._splitter.feed(data)
        if any(line.is_first or not line.fault for line in lines):
            self.heard()
        self._keep(lines)

    def interrupted(self, reason: str) -> None:
        self._keep(self._splitter.interrupt(reason))

    def tick(self) -> None:
        self._send_commands()
        if self.config.poll and (now := time.monotonic()) >= self._poll_due:
            self._poll_due = max(self._poll_due + self.config.poll / SECOND, now)
            self._poll()

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        self._backlog.collect(events, now)

    def release(self, effects: Effects) -> None:
        super().release(effects)
        self._send_commands()

    def _keep(self, lines: list[Line]) -> None:
        if not lines:
            return
        streams, events = self.router.streams, list[Event]()
        origins = [Origin(stream.name) for stream in streams]
        is_json = all(each.config.format == "json" for each in streams)
        is_text = all(each.config.format != "binary" or each.config.encoding in ("hex", "base64") for each in streams)
        for text, fault, is_first in lines:
            if is_text and not (text := text.strip(b"\r\n")).strip():
                continue
            # Formats take a last zero for the end of a C string. Here it may have been a digit.
            if is_text and not is_json and text.endswith(b"\0"):
                fault = fault or _ENDS_IN_ZERO
            # No tail of a JSON object is one itself.
            if fault and not (is_first and is_json and _is_object(text)):
                self.counts["fragments"] += 1
                events += [(Origin(stream.name, fault=fault), text) for stream in streams[:1]]
            else:
                for origin in origins:
                    events.append((origin, text))
        self.counts["received"] += len(lines)
        if events and not self._backlog.keep(events):
            self.counts["lines_dropped"] += len(lines)

    def _poll(self) -> None:
        """An answer that broke off must not run into the next. One that is merely slow gets another period."""
        if self._is_first_poll:
            # Only now: later on, the rest of an answer that was given up may still come.
            self._splitter.take_as_start()
            self._is_first_poll = False
        if self._splitter.is_mid_line and self._put_off_at is None:
            self._put_off_at = self.counts["received"]
            return
        if self._splitter.is_mid_line and self._put_off_at == self.counts["received"]:
            self.interrupted("the next poll was due")
        self._put_off_at = None
        if self.wire and self.wire.is_clear:
            self.send((self.config.request or "").encode("latin-1"))

    def _send_commands(self) -> None:
        """One at a time, and only into an empty buffer, where it cannot grow old."""
        ending = self._terminator or b"\r\n"
        while (command := self.commands.next()) and self.wire and self.wire.is_clear:
            line = command.payload.rstrip(b"\r\n").removesuffix(ending)
            if any(each in line for each in (b"\r", b"\n", ending)):
                log.warning("source %s: a command is not sent, as it would be two lines: %r", self.name, line[:100])
                self.commands.finish(command, "refused")
            elif self.send(command.payload if line != command.payload else line + ending):
                self.commands.finish(command, "sent")
        if self.commands.has_unsaved_progress:
            self.wake()


def _is_object(text: bytes) -> bool:
    try:
        return type(parse_json(text)) is dict
    except EventError:
        return False
