"""What all windows share: snapshots written a few keys at a time, and the rule for when."""

import math
import sqlite3
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from gateway.core.frame import Frame
from gateway.errors import EventError
from gateway.times import DAY

# A key is saved once this many events have followed its oldest unsaved one. Twice this bounds a start's replay.
SNAPSHOT_LAG = 200_000
# These stay in memory whatever their size, so that a few huge keys are not read again for every event.
RESIDENT_KEYS = 16
ROW_BITS = 16
MOST_ROWS_PER_EVENT = 1 << ROW_BITS
_KEYS_SWEPT_PER_TICK = 500


@dataclass(frozen=True)
class WindowLimits:
    memory: int
    keep: int
    forget: int = 400 * DAY


def key_parts(key: Any) -> tuple[Any, ...]:
    """A key of one column is its bare value."""
    return key if type(key) is tuple else (key,)


def key_length(key: Any) -> int:
    """The part of its memory that a sender chooses."""
    return sum(len(part) for part in key_parts(key) if type(part) in (str, bytes))


def key_weight(key: Any) -> int:
    """How many it counts as, where keys are limited by number."""
    return 1 + key_length(key) // 256


def encode_key(key: Any) -> bytes:
    """1 and 1.0 are one key, in SQL as in a dict."""
    parts = key_parts(key)
    whole = (
        int(p) if type(p) is bool or (type(p) is float and p.is_integer() and abs(p) < 2**63) else p for p in parts
    )
    return msgspec.msgpack.encode(list(whole))


def decode_key(stored: bytes) -> Hashable:
    parts: tuple[Hashable, ...] = tuple(msgspec.msgpack.decode(stored))
    return parts[0] if len(parts) == 1 else parts


def places_in_log(frame: Frame) -> list[int]:
    """A rising number for each row: its `_seq`, and below that its place among its event's rows."""
    seqs = frame.values("_seq")
    if len(set(seqs)) == len(seqs):
        return [seq << ROW_BITS for seq in seqs]
    numbers = frame.numbers_in_event()
    if max(numbers) >= MOST_ROWS_PER_EVENT:
        raise EventError(f"it gives more than {MOST_ROWS_PER_EVENT:,} rows")
    return [seq << ROW_BITS | number for seq, number in zip(seqs, numbers, strict=True)]


def without_infinities(values: Sequence[Any]) -> Sequence[Any]:
    """Only arithmetic that overflowed gives an infinity, and it counts as NULL."""
    if math.inf in values or -math.inf in values:
        return [None if value in (math.inf, -math.inf) else value for value in values]
    return values


class Window(ABC):
    """A key's state is its snapshot plus the inputs after it. Memory only caches that."""

    def __init__(
        self, db: sqlite3.Connection, number: int, partition: Sequence[str], inputs: Sequence[str], limits: WindowLimits
    ) -> None:
        self.db, self.number, self.partition, self.inputs, self.limits = db, number, partition, inputs, limits
        self.columns = list(dict.fromkeys(["_seq", *partition, *inputs]))
        # Every input up to this `_seq` is in a committed snapshot.
        self.covered: int = db.execute("SELECT covered FROM _windows WHERE id = ?", (number,)).fetchone()[0]
        self.loads = self._keys_length = 0
        self._unsaved_since: OrderedDict[Hashable, int] = OrderedDict()
        self._must_save: set[Hashable] = set()
        self._saving: dict[Hashable, None] = {}
        self._evicting: list[Hashable] = []
        self._covering: int = self.covered
        self._swept_to = b""
        self.on_forget: Callable[[Hashable], None] = lambda key: None
        # Only a saved key can be seen to be idle, so every so often all are saved: those up to this `_seq`.
        self._last_flush: int | None = None
        self._flush_up_to = 0

    def replay(self, frame: Frame) -> None:
        """Take in those of the rows that their key's snapshot lacks."""
        keys = self._keys(frame)
        saved = {key: (self._snapshot(key) or (0,))[0] for key in set(keys)}
        frame = frame.take([at for at, seq in enumerate(frame.values("_seq")) if seq > saved[keys[at]]])
        if len(frame):
            self._absorb(frame)

    def undo(self, seq: int) -> None:
        """Forget the uncommitted rows from this `_seq` on."""
        while self._unsaved_since and next(reversed(self._unsaved_since.values())) >= seq:
            self._unsaved_since.popitem()
        self._saving, self._evicting, self._covering = {}, [], self.covered
        self._undo(seq)

    def save(self, last_seq: int, age: int, rows: int, needed_up_to: int) -> None:
        """Write the snapshots that are due, in proportion to the batch."""
        self._evicting = self._surplus()
        self._saving = {key: None for key in [*self._evicting, *self._must_save] if key in self._unsaved_since}
        covering, quota = last_seq, 1 + rows // 32
        for taken, (key, since) in enumerate(self._unsaved_since.items()):
            urgent = since <= max(needed_up_to, self._flush_up_to, last_seq - 2 * SNAPSHOT_LAG) and taken < 64 + rows
            if not urgent and (since > last_seq - SNAPSHOT_LAG or taken >= quota):
                covering = since - 1
                break
            self._saving[key] = None
        for key in self._saving:
            stored = encode_key(key)
            self.db.execute(
                "INSERT INTO _window_keys VALUES (?, ?, ?, ?, 0, ?, ?) ON CONFLICT DO UPDATE SET seq = excluded.seq,"
                " age = excluded.age, swept = 0, pending = excluded.pending, state = excluded.state",
                (self.number, stored, last_seq, age, self._is_pending(key), self._save(key, stored, age)),
            )
        if self._saving or self.covered < min(covering, max(needed_up_to, last_seq - SNAPSHOT_LAG)):
            self._covering = covering
            self.db.execute("UPDATE _windows SET covered = ? WHERE id = ?", (covering, self.number))

    def committed(self) -> None:
        self._committed(list(self._saving))
        for key in self._saving:
            del self._unsaved_since[key]
        for key in self._evicting:
            self._evict(key)
        self._must_save.clear()
        self._saving, self._evicting, self.covered = {}, [], self._covering

    def sweep(self, age: int) -> None:
        """Visit the next few stored keys: tidy those that have gone quiet, and forget those long gone."""
        if self._last_flush is None or age - self._last_flush > self.limits.forget // 50:
            if self._last_flush is not None:
                self._flush_up_to = next(reversed(self._unsaved_since.values()), 0)
            self._last_flush = age
        visited = self.db.execute(
            "SELECT key, age, swept, pending FROM _window_keys WHERE window = ? AND key > ? ORDER BY key LIMIT ?",
            (self.number, self._swept_to, _KEYS_SWEPT_PER_TICK),
        ).fetchall()
        self._swept_to = visited[-1][0] if len(visited) == _KEYS_SWEPT_PER_TICK else b""
        for stored, saved_at, swept, pending in visited:
            forgotten = age - saved_at > self.limits.forget and not pending
            if not forgotten and (swept or age - saved_at <= self._history_time()):
                continue
            key = decode_key(stored)
            if key in self._unsaved_since:
                continue
            where = (self.number, stored)
            if forgotten:
                self.db.execute("DELETE FROM _window_keys WHERE window = ? AND key = ?", where)
                self.db.execute("DELETE FROM _window_rows WHERE window = ? AND key = ?", where)
                self.on_forget(key)
            else:
                update = "UPDATE _window_keys SET swept = 1, state = ? WHERE window = ? AND key = ?"
                self.db.execute(update, (self._tidy(key, stored, age), *where))
            self._evict(key)

    def _is_pending(self, key: Hashable) -> bool:
        """Whether the key still owes an answer."""
        return False

    def _history_time(self) -> int:
        return self.limits.keep

    def _tidy(self, key: Hashable, stored: bytes, age: int) -> bytes:
        """The snapshot of an idle key, once what it no longer needs is deleted."""
        return (self._snapshot(key) or (0, b""))[1]

    def _keys(self, frame: Frame) -> Sequence[Hashable]:
        partition = self.partition
        return frame.values(partition[0]) if len(partition) == 1 else list(frame.rows(partition))

    def _note(self, frame: Frame) -> Sequence[Hashable]:
        keys = self._keys(frame)
        deque(map(self._unsaved_since.setdefault, keys, frame.values("_seq")), maxlen=0)
        return keys

    def _snapshot(self, key: Hashable) -> tuple[int, bytes] | None:
        query = "SELECT seq, state FROM _window_keys WHERE window = ? AND key = ?"
        found: tuple[int, bytes] | None = self.db.execute(query, (self.number, encode_key(key))).fetchone()
        return found

    def _surplus(self) -> list[Hashable]:
        """The keys to leave memory, longest there first."""
        excess, surplus = self.memory - self.limits.memory, []
        for key in islice(self.resident, max(0, len(self.resident) - RESIDENT_KEYS) if excess > 0 else 0):
            surplus.append(key)
            if (excess := excess - self._size(key)) <= 0:
                break
        return surplus

    resident: "OrderedDict[Hashable, Any]"

    @property
    @abstractmethod
    def memory(self) -> int:
        """An estimate, in bytes."""

    @abstractmethod
    def _size(self, key: Hashable) -> int: ...

    @abstractmethod
    def _absorb(self, frame: Frame) -> None:
        """Take in rows whose answers were given long ago."""

    @abstractmethod
    def _undo(self, seq: int) -> None: ...

    @abstractmethod
    def _save(self, key: Hashable, stored: bytes, age: int) -> bytes: ...

    @abstractmethod
    def _committed(self, saved: list[Hashable]) -> None: ...

    @abstractmethod
    def _evict(self, key: Hashable) -> None: ...
