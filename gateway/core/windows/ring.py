"""Short frames of rows in arrival order, answered for a whole batch at once.

Each key has a ring of its last rows. Every answer comes from two passes over its own frame, oldest row
first, so it carries no error from rows that have left and does not depend on how events were batched.
"""

import math
import sqlite3
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gateway.core.frame import Column, Floats, Frame
from gateway.core.windows.state import Window, WindowLimits, key_length
from gateway.sql.over import Call, Grouping

Ints = NDArray[np.intp]

# Frames are gathered in slices of about this many values, which stay in the processor's cache.
_VALUES_PER_SLICE = 65_536
_KEY_OVERHEAD = 300
_EPSILON = float(np.finfo(np.float64).eps)
_RESCALE = 2.0**600


class _Overwritten(NamedTuple):
    seq: int
    places: Ints
    values: Floats
    slots: Ints
    counts: Ints


class RingWindow(Window):
    def __init__(
        self, db: sqlite3.Connection, number: int, grouping: Grouping, calls: dict[Call, str], limits: WindowLimits
    ) -> None:
        bounds = grouping.short_frame
        assert bounds is not None and bounds.start is not None
        self._start, self._end = int(bounds.start), int(bounds.end)
        self._channels = list(dict.fromkeys(name for call in calls for name in call.inputs))
        super().__init__(db, number, grouping.partition, self._channels, limits)
        self.calls = calls
        self._functions = {call.function for call in calls if call.inputs}
        # numpy sums a lone column pairwise, and several columns row by row: never give it a lone one.
        self._gathered = self._channels + ["_seq"] * (2 - len(self._channels))
        self._width = len(self._gathered)
        self._counts_rows = any(not call.inputs for call in calls)
        self._places = [
            (name, call.function, self._channels.index(call.inputs[0])) for call, name in calls.items() if call.inputs
        ]
        self._length = 1 << self._start.bit_length()
        self._back = np.arange(self._start, self._end - 1, -1)[:, None]
        self._slice = max(1, _VALUES_PER_SLICE // (len(self._back) * self._width))
        self.resident: OrderedDict[Hashable, int] = OrderedDict()
        self._free: list[int] = []
        # The first rows of the pool hold the slice in hand; the rings follow.
        self._pool: Floats = np.empty((self._slice, self._width))
        self._counts: Ints = np.empty(0, np.intp)
        self._journal: list[_Overwritten] = []

    @property
    def memory(self) -> int:
        return len(self.resident) * self._size(None) + self._keys_length

    def _size(self, key: Hashable) -> int:
        return self._length * self._width * 8 + _KEY_OVERHEAD + key_length(key)

    def advance(self, frame: Frame) -> dict[str, Column]:
        """Take in the rows, and answer each call for each of them."""
        with np.errstate(all="ignore"):
            parts = self._take_in(self._note(frame), frame, answer=True)
        results = parts[0] if len(parts) == 1 else {f: np.concatenate([p[f] for p in parts]) for f in parts[0]}
        by_channel = {f: results[f].T.tolist() if f == "count" else results[f].T for f in self._functions}
        columns: dict[str, Column] = {name: by_channel[function][channel] for name, function, channel in self._places}
        if self._counts_rows:
            columns |= {name: results["rows"].tolist() for call, name in self.calls.items() if not call.inputs}
        return columns

    def _absorb(self, frame: Frame) -> None:
        self._take_in(self._note(frame), frame, answer=False)

    def _take_in(self, keys: Sequence[Hashable], frame: Frame, answer: bool) -> list[dict[str, Any]]:
        values = frame.matrix(self._gathered).T
        try:
            slots = list(map(self.resident.__getitem__, keys))
        except KeyError:
            slots = [self.resident[key] if key in self.resident else self._load(key) for key in keys]
        seq = frame.values("_seq")[0]
        return [
            self._step(seq, slots[at : at + self._slice], values[at : at + self._slice], answer)
            for at in range(0, len(slots), self._slice)
        ]

    def _step(self, seq: int, slot_list: list[int], values: Floats, answer: bool) -> dict[str, Any]:
        size, pool, mask = len(slot_list), self._pool, self._length - 1
        slots = np.array(slot_list, np.intp)
        before = self._counts[slots]
        rings = slots * self._length + self._slice
        results: dict[str, Any] = {}
        if len(set(slot_list)) == size:
            places = rings + (before & mask)
            self._journal.append(_Overwritten(seq, places, pool[places], slots, before))
            pool[places] = values
            self._counts[slots] = before + 1
            if answer:
                results = self._answer(rings + ((before - self._back) & mask), before)
            return results

        # With the slice sorted by key, a row's frame runs back through its key's rows and on into the ring.
        order = np.argsort(slots, kind="stable")
        sorted_at = np.empty(size, np.intp)
        sorted_at[order] = np.arange(size)
        in_order = slots[order]
        earlier = sorted_at - np.searchsorted(in_order, slots)
        later = np.searchsorted(in_order, slots, "right") - sorted_at - 1
        position = before + earlier
        if answer:
            pool[:size] = values[order]
            in_ring = rings + ((position - self._back) & mask)
            results = self._answer(np.where(self._back <= earlier, sorted_at - self._back, in_ring), position)
        kept = later <= mask
        places = (rings + (position & mask))[kept]
        self._journal.append(_Overwritten(seq, places, pool[places], slots, before))
        pool[places] = values[kept]
        self._counts[slots] = position + later + 1
        return results

    def _answer(self, places: Ints, position: Ints) -> dict[str, Any]:
        """`places` has a column for each event: where the rows of its frame lie in the pool."""
        results = _statistics(self._pool.take(places, axis=0), self._functions) if self._functions else {}
        if results.pop("overflowed", False):
            # Sums or squares of values near the largest float. Powers of two scale without rounding.
            scaled = _statistics(self._pool.take(places, axis=0) / _RESCALE, self._functions)
            for function in self._functions & {"sum", "avg", "stddev_pop", "stddev_samp"}:
                results[function] = np.where(
                    np.isinf(results[function]), scaled[function] * _RESCALE, results[function]
                )
        if self._counts_rows:
            results["rows"] = np.clip(position + 1 - self._end, 0, len(self._back))
        return results

    def _load(self, key: Hashable) -> int:
        slot = self._free.pop() if self._free else len(self.resident)
        if slot == len(self._counts):
            self._grow(max(64, 2 * slot))
        snapshot = self._snapshot(key)
        rows = np.frombuffer(snapshot[1] if snapshot else b"", "<f8").reshape(-1, self._width)
        ring = self._ring(slot)
        ring[:] = np.nan
        ring[: len(rows)] = rows
        self._counts[slot] = len(rows)
        self.resident[key] = slot
        self._keys_length += key_length(key)
        self.loads += snapshot is not None
        return slot

    def _grow(self, slots: int) -> None:
        pool, counts = np.empty((self._slice + slots * self._length, self._width)), np.zeros(slots, np.intp)
        pool[: len(self._pool)], counts[: len(self._counts)] = self._pool, self._counts
        self._pool, self._counts = pool, counts

    def _ring(self, slot: int) -> Floats:
        first = self._slice + slot * self._length
        return self._pool[first : first + self._length]

    def _undo(self, seq: int) -> None:
        while self._journal and self._journal[-1].seq >= seq:
            _, places, values, slots, counts = self._journal.pop()
            self._pool[places], self._counts[slots] = values, counts

    def _save(self, key: Hashable, stored: bytes, age: int) -> bytes:
        slot = self.resident[key] if key in self.resident else self._load(key)
        count = int(self._counts[slot])
        newest = np.arange(max(0, count - self._start), count) & (self._length - 1)
        return self._ring(slot).take(newest, axis=0).astype("<f8", copy=False).tobytes()

    def _committed(self, saved: list[Hashable]) -> None:
        self._journal.clear()

    def _evict(self, key: Hashable) -> None:
        if key in self.resident:
            self._free.append(self.resident.pop(key))
            self._keys_length -= key_length(key)


def _statistics(frames: Floats, functions: set[str]) -> dict[str, Any]:
    """From [row of the frame, event, channel] to [event, channel]. `frames` is used up."""
    results: dict[str, Any] = {}
    total = np.add.reduce(frames)
    count: Any = len(frames)
    absent = None
    if not math.isfinite(np.add.reduce(total, axis=None)):
        absent = ~np.isfinite(frames)
    for function, extreme in (("min", np.fmin), ("max", np.fmax)):
        if function in functions:
            results[function] = extreme.reduce(frames if absent is None else np.where(absent, np.nan, frames))
    if absent is not None:
        frames[absent] = 0.0
        count = len(frames) - np.add.reduce(absent, dtype=np.intp)
        total = np.add.reduce(frames)
        results["overflowed"] = not math.isfinite(np.add.reduce(total, axis=None))
    results["avg"] = mean = total / count
    if "sum" in functions:
        results["sum"] = np.where(count, total, np.nan)
    if "count" in functions:
        results["count"] = np.broadcast_to(count, total.shape)
    spreads = functions - {"count", "sum", "avg", "min", "max"}
    if spreads:
        frames -= mean
        if absent is not None:
            frames[absent] = 0.0
        frames *= frames
        squares = np.add.reduce(frames)
        # A constant's mean can be off in its last bits. Its deviation must still be 0, so that x / 0 is NULL.
        squares[np.sqrt(squares) < np.abs(mean) * (_EPSILON * len(frames))] = 0.0
        results["overflowed"] = results.get("overflowed") or np.maximum.reduce(squares, axis=None) == math.inf
        for function in spreads:
            # With too few values this is 0 / 0, which is NaN, which is NULL.
            variance = squares / (np.maximum(count - 1, 0) if function.endswith("samp") else count)
            results[function] = np.sqrt(variance) if function.startswith("stddev") else variance
    return results
