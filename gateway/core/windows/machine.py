"""Windows whose keys each have a small state machine: GROUP BY, and patterns."""

import math
import sqlite3
from abc import ABC, abstractmethod
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.aggregates.sums import Row
from gateway.core.frame import Frame
from gateway.core.windows.clock import Clock
from gateway.core.windows.state import (
    Window,
    WindowLimits,
    decode_key,
    encode_key,
    key_length,
    places_in_log,
    without_infinities,
)

_ROWS_BETWEEN_CHECKPOINTS = 64
_KEY_OVERHEAD, _BYTES_PER_STORED_BYTE, _BYTES_PER_ROW = 1_500, 8, 250


@dataclass
class Output:
    """What a key's machine gives for one entry of the log."""

    rows: list[Sequence[Any]] = field(default_factory=list)
    # Rows that it could not use, and why.
    late: list[tuple[Row, str]] = field(default_factory=list)
    # Set if the wall clock had a say, which a replay could not repeat.
    needs_snapshot: bool = False


class Machine(ABC):
    @abstractmethod
    def feed(self, row: Row, wall: int | None, output: Output) -> None:
        """`wall` is None in a replay."""

    @abstractmethod
    def time_out(self, is_end: bool, output: Output) -> None: ...

    @abstractmethod
    def patience(self) -> float | None:
        """How long the key may stay quiet before `time_out` is due. None if nothing is pending at all."""

    @abstractmethod
    def state(self) -> Any:
        """A value fit for MessagePack, from which it can be made again."""


class Timeline(Machine):
    """Holds each row back until `lateness` has passed it, so that subclasses get rows in order of time."""

    # Rows up to this time have been released. None before the first.
    _mark: Any

    def __init__(self, lateness: int, span: int, state: Any) -> None:
        self._lateness, self._span = lateness, span + lateness
        clock, self._mark, waiting = state or ([], None, [])
        self._clock = msgspec.convert(clock, Clock)
        self._waiting: list[Row] = list(map(tuple, waiting))

    def feed(self, row: Row, wall: int | None, output: Output) -> None:
        clock = self._clock
        if type(row[0]) is not int:
            output.late.append((row, "it has no time"))
            return
        if clock.doubted:
            self._settle(row[0] >= clock.doubted[2], output)
        if wall is not None and clock.doubts(row, wall, self._lateness):
            output.needs_snapshot = True
        else:
            self._accept(row, output, wall)

    def state(self) -> Any:
        return self._clock, self._mark, self._waiting

    def _settle(self, is_believed: bool, output: Output) -> None:
        assert self._clock.doubted
        (row, *_), self._clock.doubted = self._clock.doubted, None
        if is_believed:
            self._accept(row, output)
        else:
            output.late.append((row, "its time is far ahead of its key's other events"))

    def _accept(self, row: Row, output: Output, wall: int | None = None) -> None:
        clock = self._clock
        mark = clock.advance(row[0], self._span) - self._lateness
        self._mark = mark if self._mark is None or mark > self._mark else self._mark
        if row[0] > self._mark:
            insort(self._waiting, row)
        if self._waiting:
            self._release(self._mark, output)
        if row[0] > self._mark or self._apply(row, output):
            clock.late_in_a_row = 0
            self._reach(self._mark, output)
            return
        output.needs_snapshot |= clock.was_set_back(row[0], wall)
        if clock.is_wrong(row[0], self._span, wall):
            self._finish(output)
            self._clock, self._mark = Clock(), None
            self._start_over()
            self._accept(row, output)
            return
        was_idle = row[0] == clock.latest and not self._lateness
        cause = (
            "its window had closed while its key was idle" if was_idle else "it came after its key's time had moved on"
        )
        output.late.append((row, cause))
        self._reach(self._mark, output)

    def _release(self, until: float, output: Output) -> None:
        count = 0
        for row in self._waiting:
            if row[0] > until:
                break
            self._apply(row, output)
            count += 1
        del self._waiting[:count]

    def _finish(self, output: Output) -> None:
        """Take it that nothing more will come."""
        if self._clock.doubted:
            self._settle(not self._clock.doubted[1], output)
        self._release(math.inf, output)
        self._reach(math.inf, output)

    @abstractmethod
    def _apply(self, row: Row, output: Output) -> bool:
        """False if it is too late to be of any use."""

    @abstractmethod
    def _reach(self, mark: float, output: Output) -> None:
        """No row before this time is to be waited for."""

    @abstractmethod
    def _start_over(self) -> None: ...


class _Slot:
    """`machine` is `checkpoint` with `entries` applied. An undo drops it, and it is made again when needed."""

    __slots__ = ("checkpoint", "entries", "machine")

    def __init__(self, checkpoint: bytes | None) -> None:
        self.checkpoint = checkpoint
        self.entries: list[Callable[[Machine, Output], None] | tuple[Row, int | None]] = []
        self.machine: Machine | None = None


class MachineWindow(Window):
    """`inputs` begin with the time. `make` builds a key's machine from its state, or from None."""

    def __init__(
        self,
        db: sqlite3.Connection,
        number: int,
        partition: Sequence[str],
        inputs: Sequence[str],
        limits: WindowLimits,
        make: Callable[[Any], Machine],
    ) -> None:
        super().__init__(db, number, partition, inputs, limits)
        self._make = make
        self.resident: OrderedDict[Hashable, _Slot] = OrderedDict()
        self._sizes: dict[Hashable, int] = {}
        self._memory = 0
        self._journal: list[tuple[int, Hashable]] = []
        self._written: dict[Hashable, bytes] = {}
        # The age at which each key with something pending times out. A restart begins the wait again.
        self._due: dict[Hashable, float] = {}
        self.age = 0

    def start_timers(self, age: int) -> None:
        self.age = age
        pending = "SELECT key, state FROM _window_keys WHERE window = ? AND pending"
        for stored, state in self.db.execute(pending, (self.number,)):
            self._due[decode_key(stored)] = age + (self._make(msgspec.msgpack.decode(state)).patience() or 0)

    def remake(self, make: Callable[[Any], Machine], last_seq: int) -> None:
        """Save every key, so that no row is ever replayed by the new kind of machine."""
        self._must_save.update(self._unsaved_since)
        self.save(last_seq, self.age, rows=0, needed_up_to=0)
        self.committed()
        self._make = make
        for key in list(self.resident):
            self._evict(key)

    def machines(self) -> Iterator[tuple[Hashable, Machine]]:
        """Of all the keys, as last saved."""
        for stored, state in self.db.execute("SELECT key, state FROM _window_keys WHERE window = ?", (self.number,)):
            yield decode_key(stored), self._make(msgspec.msgpack.decode(state))

    def due(self, age: float) -> list[Hashable]:
        """Not the keys that this transaction has touched: they are not quiet."""
        touched = {key for _, key in self._journal}
        return [key for key, due in self._due.items() if due <= age and key not in touched]

    def postpone(self, by: int) -> None:
        self._due = {key: due + by for key, due in self._due.items()}

    def feed(self, frame: Frame, wall: int | None) -> list[tuple[int, Hashable, Output]]:
        """Only the entries that gave something."""
        keys, results, output = self._note(frame), [], Output()
        columns = [without_infinities(frame.values(name)) for name in self.inputs]
        rows = zip(columns[0], places_in_log(frame), *columns[1:], strict=True)
        for key, seq, row in zip(keys, frame.values("_seq"), rows, strict=True):
            slot = self.resident.get(key) or self._load(key)
            machine = slot.machine or self._rebuild(slot)
            slot.entries.append((row, wall))
            self._journal.append((seq, key))
            machine.feed(row, wall, output)
            if output.rows or output.late or output.needs_snapshot:
                if output.needs_snapshot:
                    self._must_save.add(key)
                results.append((seq, key, output))
                output = Output()
        return results

    def time_out(self, seq: int, key: Hashable, is_end: bool) -> Output:
        slot, output = self.resident.get(key) or self._load(key), Output()
        machine = slot.machine or self._rebuild(slot)
        slot.entries.append(lambda again, unused: again.time_out(is_end, unused))
        self._journal.append((seq, key))
        self._unsaved_since.setdefault(key, seq)
        self._must_save.add(key)
        machine.time_out(is_end, output)
        return output

    @property
    def memory(self) -> int:
        return self._memory

    def _size(self, key: Hashable) -> int:
        return self._sizes.get(key, 0)

    def _absorb(self, frame: Frame) -> None:
        self.feed(frame, wall=None)

    def _load(self, key: Hashable) -> _Slot:
        snapshot = self._snapshot(key)
        self.loads += snapshot is not None
        self.resident[key] = slot = _Slot(snapshot[1] if snapshot else None)
        self._measure(key, slot)
        return slot

    def _rebuild(self, slot: _Slot) -> Machine:
        slot.machine = machine = self._make(slot.checkpoint and msgspec.msgpack.decode(slot.checkpoint))
        for entry in slot.entries:
            if isinstance(entry, tuple):
                machine.feed(*entry, Output())
            else:
                entry(machine, Output())
        return machine

    def _machine(self, key: Hashable) -> Machine:
        slot = self.resident[key]
        return slot.machine or self._rebuild(slot)

    def _measure(self, key: Hashable, slot: _Slot) -> None:
        size = _KEY_OVERHEAD + _BYTES_PER_STORED_BYTE * len(slot.checkpoint or b"") + _BYTES_PER_ROW * len(slot.entries)
        size += key_length(key)
        self._memory += size - self._sizes.get(key, 0)
        self._sizes[key] = size

    def _undo(self, seq: int) -> None:
        self._written = {}
        while self._journal and self._journal[-1][0] >= seq:
            slot = self.resident[self._journal.pop()[1]]
            slot.entries.pop()
            slot.machine = None

    def _save(self, key: Hashable, stored: bytes, age: int) -> bytes:
        self._written[key] = msgspec.msgpack.encode(self._machine(key).state())
        return self._written[key]

    def _is_pending(self, key: Hashable) -> bool:
        return self._machine(key).patience() is not None

    def _committed(self, saved: list[Hashable]) -> None:
        for key in dict.fromkeys(key for _, key in self._journal):
            slot, machine = self.resident[key], self._machine(key)
            if (patience := machine.patience()) is None:
                self._due.pop(key, None)
            else:
                self._due[key] = self.age + patience
            if len(slot.entries) > _ROWS_BETWEEN_CHECKPOINTS + len(slot.checkpoint or b"") // 100:
                slot.checkpoint, slot.entries = msgspec.msgpack.encode(machine.state()), []
            self._measure(key, slot)
        for key, state in self._written.items():
            slot = self.resident[key]
            slot.checkpoint, slot.entries = state, []
            self._measure(key, slot)
        self._journal, self._written = [], {}

    def _evict(self, key: Hashable) -> None:
        if self.resident.pop(key, None):
            self._memory -= self._sizes.pop(key)


def key_text(key: Hashable) -> str:
    """As a JSON list, for tables that people read."""
    return msgspec.json.encode(msgspec.msgpack.decode(encode_key(key))).decode()
