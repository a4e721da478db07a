"""Commands on their way to a serial device, in order. They commit with the decision, and expire in real time."""

import logging
import sqlite3
import time
from collections import Counter, deque
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from gateway.core.log import Effects, Message
from gateway.core.meta import read_meta, write_meta

log = logging.getLogger(__name__)

Outcome = Literal["sent", "refused", "expired"]
COUNTS = ("commands_sent", "commands_refused", "commands_expired", "commands_withheld", "commands_dropped")


def boot_time() -> int:
    """Microseconds since the box started. No setting of the clock moves it, and it runs on while we are down."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1_000


@cache
def _boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return f"unknown {time.time_ns()}"


class Command(NamedTuple):
    # Counted from 1 for each source, for the life of the database.
    id: int
    name: bytes
    payload: bytes
    # On `boot_time`.
    deadline: int


class Commands:
    """Call `write` inside each transaction, and `committed` after it."""

    def __init__(self, source: str, db: sqlite3.Connection, most: int, counts: Counter[str]) -> None:
        self._source, self._most, self._counts, self._key = source, most, counts, f"last command of {source}"
        self._last_id: int = read_meta(db, self._key) or 0
        stored = db.execute("SELECT id, name, payload, deadline, boot FROM _commands WHERE source = ?", (source,))
        # After the box has restarted, nothing tells how long it was off.
        self._queue = deque(
            sorted(Command(n, name, text, due * (boot == _boot())) for n, name, text, due, boot in stored)
        )
        self._finished_id = self._deleted_id = 0
        self._writing: tuple[list[Command], Counter[str], int] = ([], Counter(), 0)

    def __len__(self) -> int:
        return len(self._queue)

    def next(self) -> Command | None:
        """The oldest that has not expired. It stays the next until it is finished."""
        while self._queue and self._queue[0].deadline <= boot_time():
            self.finish(self._queue[0], "expired")
        return self._queue[0] if self._queue else None

    def finish(self, command: Command, outcome: Outcome) -> None:
        if self._queue and self._queue[0].id == command.id:
            self._finished_id = self._queue.popleft().id
            self._counts[f"commands_{outcome}"] += 1
            if outcome == "expired":
                log.warning(
                    "source %s: the command %r expired unconfirmed",
                    self._source,
                    command.name[:100].decode(errors="replace"),
                )

    @property
    def has_unsaved_progress(self) -> bool:
        return self._finished_id != self._deleted_id

    def write(self, db: sqlite3.Connection, effects: Effects, age: int) -> None:
        """`age` is the gateway's just now, which is later than the batch's if its commit has had to wait."""
        added: list[Command] = []
        counts: Counter[str] = Counter()
        for seq, message in effects.numbered_messages(self._source):
            if (left := _time_left(seq, message, effects, age)) is None:
                counts["commands_withheld"] += 1
            elif len(self._queue) + len(added) >= self._most:
                counts["commands_dropped"] += 1
            else:
                added.append(
                    Command(self._last_id + len(added) + 1, message.topic, message.payload, boot_time() + left)
                )
        if added:
            rows = [(self._source, each.id, each.name, each.payload, _boot(), each.deadline) for each in added]
            db.executemany("INSERT INTO _commands VALUES (?, ?, ?, ?, ?, ?)", rows)
            write_meta(db, self._key, added[-1].id)
        if self.has_unsaved_progress:
            db.execute("DELETE FROM _commands WHERE source = ? AND id <= ?", (self._source, self._finished_id))
        self._writing = (added, counts, self._finished_id)

    def committed(self) -> None:
        added, counts, self._deleted_id = self._writing
        self._queue += added
        self._last_id += len(added)
        self._counts.update(counts)
        if counts["commands_dropped"]:
            log.warning("source %s has max_commands waiting; new commands are dropped", self._source)
        self._writing = ([], Counter(), self._deleted_id)


def _time_left(seq: int, message: Message, effects: Effects, age: int) -> int | None:
    """None for a retried reject. For an event that was held, the time counts from its arrival."""
    assert message.expires is not None
    origin, _ = effects.event(seq) or (None, b"")
    if origin and origin.is_retry:
        return None
    waited = 0 if origin is None or origin.arrived is None else abs(effects.now.wall - origin.arrived)
    return message.expires - age - waited
