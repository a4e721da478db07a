"""The latest row of each key of a stream or a pipeline. It reads their tables, so costs nothing while nobody looks."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from typing import Any

from gateway.errors import GatewayError
from gateway.live.rows import Reader, is_key, selecting
from gateway.live.shapes import Key, Shape
from gateway.live.turns import Turns
from gateway.live.view import View, Watcher
from gateway.live.wanted import Selection
from gateway.values import quoted

log = logging.getLogger(__name__)

_ROWS_PER_TURN, _ROWS_AT_FIRST = 8_192, 64
_SECONDS_PER_TURN = 0.003
# Longer keys are left out, since a sender chooses them and thousands are read at once.
MOST_KEY_BYTES = 1_024
_SECONDS_BETWEEN_SWEEPS = 2
# With more, it does not ask how often they want to hear.
_FEW_WATCHERS = 64


class Latest(View):
    def __init__(self, shape: Shape, reader: Reader, most_keys: int, depth: int, turns: Turns) -> None:
        """It looks for keys in the last `depth` rows."""
        super().__init__(shape, reader, most_keys)
        self._depth, self._depth_left, self._turns, self._table = depth, depth, turns, quoted(shape.name)
        self._seqs: dict[Key, int] = {}
        # It has read the rows with `_low < _seq <= _high`.
        self._low = self._high = self._oldest = 0
        self._rows_per_turn, self._swept_at = _ROWS_AT_FIRST, time.monotonic()
        self._stirred = asyncio.Event()
        self.is_built = False
        self._task = asyncio.create_task(self._run())

    def stir(self) -> None:
        """There may be new rows."""
        if self.watchers:
            self._stirred.set()

    def add(self, key: Key | None, watcher: Watcher) -> None:
        if not self.watchers:
            self.is_built = False  # it has not kept up
        super().add(key, watcher)
        self.stir()

    def close(self) -> None:
        self._task.cancel()
        super().close()

    def all_keys(self, count: Callable[[], int]) -> Iterator[list[Key]]:
        keys = list(self._seqs)
        while keys:
            yield keys[: (taken := count())]
            del keys[:taken]

    def _query(self, selection: Selection) -> str:
        columns = selecting(self.shape, selection.columns, selection.filter or "1")
        last = "ORDER BY _n DESC" if "_n" in self.shape.columns else ""
        return f"{columns} WHERE _seq = ? AND {is_key(self.shape)} {last}"

    def _fetch(self, db: sqlite3.Connection, query: str, key: Key) -> Any:
        row = db.execute(query, (self._seqs.get(key), *key)).fetchone()
        return row[:-1] if row and row[-1] else None

    async def _run(self) -> None:
        while True:
            await self._stirred.wait()
            self._stirred.clear()
            began = time.monotonic()
            try:
                await self._catch_up()
            except GatewayError as error:
                log.warning("the subscribers of `%s` wait: %s", self.shape.name, error)
                await asyncio.sleep(1)
            if self.is_built and len(self.watchers) < _FEW_WATCHERS:
                pause = min((watcher.seconds_apart for watcher in self.everyone()), default=0)
                await asyncio.sleep(began + min(pause, 1) - time.monotonic())

    async def _catch_up(self) -> None:
        with self._reader.reading() as db:
            newest = db.execute(f"SELECT max(_seq) FROM {self._table}").fetchone()[0] or 0
        if not self.is_open or newest - self._high > self._depth:
            self._seqs, self._depth_left, self._low, self._high = {}, self._depth, newest, newest
            self.is_open, self.is_built, self.is_complete = True, False, True
            self.note(None)
        changed: dict[Key, None] = {}
        try:
            while self._high < newest:
                async with self._turns.take():
                    changed |= dict.fromkeys(self._read_newer(newest))
                if len(changed) > self._most_keys:
                    self.note([*changed, *self._forget_some()])
                    changed = {}
            if self._low and self._depth_left > 0 and len(self._seqs) < self._most_keys:
                async with self._turns.take():
                    changed |= dict.fromkeys(self._read_older())
                self.stir()
            elif not self.is_built:
                self.is_built, self.is_complete = True, self.is_complete and not self._low
                self._wake_everyone()
            changed |= dict.fromkeys(self._forget_some())
        finally:
            self.looks += 1
            if changed:
                self.note(changed)

    def _read_newer(self, newest: int) -> dict[Key, int]:
        far = f"SELECT _seq FROM {self._table} WHERE _seq > ? AND _seq <= {newest} ORDER BY _seq LIMIT 1 OFFSET ?"
        until = self._boundary(far, self._high, newest)
        found = self._latest_between(self._high, until, is_full=until < newest)
        self._seqs |= found
        self._high = until
        return found

    def _read_older(self) -> list[Key]:
        self._depth_left -= self._rows_per_turn
        far = f"SELECT _seq - 1 FROM {self._table} WHERE _seq <= ? ORDER BY _seq DESC LIMIT 1 OFFSET ?"
        after = self._boundary(far, self._low, 0)
        found = self._latest_between(after, self._low, is_full=True)
        new = [key for key in found if key not in self._seqs]
        self._seqs |= {key: found[key] for key in new}
        self._low = after
        return new

    def _boundary(self, query: str, start: int, otherwise: int) -> int:
        with self._reader.reading() as db:
            return int((db.execute(query, (start, self._rows_per_turn - 1)).fetchone() or (otherwise,))[0])

    def _latest_between(self, after: int, until: int, is_full: bool) -> dict[Key, int]:
        keys, began = list(map(quoted, self.shape.keys)), time.thread_time()
        is_long = " OR ".join(f"length(CAST({key} AS BLOB)) > {MOST_KEY_BYTES}" for key in keys) or "NULL"
        groups = ", ".join([f"({is_long}) IS TRUE", *(f"iif({is_long}, NULL, {key})" for key in keys)])
        rows = f"FROM {self._table} NOT INDEXED WHERE _seq > ? AND _seq <= ?"
        query = f"SELECT max(_seq), {groups} {rows}" + f" GROUP BY {groups}" * bool(keys)
        with self._reader.reading() as db:
            latest = db.execute(query, (after, until)).fetchall()
        found = {row[2:]: row[0] for row in latest if row[0] and not row[1]}
        self.is_complete &= not any(row[1] for row in latest)
        if is_full:
            fitting = int(self._rows_per_turn * _SECONDS_PER_TURN / max(time.thread_time() - began, 1e-6))
            self._rows_per_turn = max(1, min(fitting, 4 * self._rows_per_turn, _ROWS_PER_TURN))
        return found

    def _forget_some(self) -> list[Key]:
        """Those whose rows have been deleted; and, of too many, the tenth that have been quiet the longest."""
        seqs, gone = self._seqs, []
        if len(seqs) > self._most_keys:
            gone = sorted(seqs, key=seqs.__getitem__)[: -max(1, self._most_keys * 9 // 10)]
            # Any that it found further back would be quieter still.
            self.is_complete, self._depth_left = False, 0
        elif time.monotonic() - self._swept_at > _SECONDS_BETWEEN_SWEEPS:
            self._swept_at = time.monotonic()
            with self._reader.reading() as db:
                oldest = db.execute(f"SELECT min(_seq) FROM {self._table}").fetchone()[0] or self._high + 1
            if oldest > self._oldest:
                gone, self._oldest = [key for key, seq in seqs.items() if seq < oldest], oldest
        for key in gone:
            del seqs[key]
        return gone
