"""Deleting rows before their time, oldest first, to stay within the disk's budget. Every row that goes is counted."""

import sqlite3
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from gateway.core.changes import AFTER_EVENT
from gateway.core.log import Effects
from gateway.core.tables import CHANGES_PREFIX
from gateway.store.feeds import Feed, count_rows, first_seq_after, newest_seq, read_feeds
from gateway.values import INT_MAX, quoted

_LEAST_NUMBERS_PER_PASS = 2_000
# An event may make many changes.
_CHANGES_PER_NUMBER = 8
# Their rows stay for as long as older ones of other tables do, so must not set the pace.
_KEPT_FOR_OTHERS = ("_mesh_spans",)


class Excess(NamedTuple):
    # Of all that is stored, the part that should go.
    share: float
    # Whether that may be rows which are not upstream.
    takes_undrained: bool


class Shedding:
    """For one transaction. It must ask windows and peers what they need between being made and `delete`."""

    def __init__(
        self, db: sqlite3.Connection, tables: Collection[str], excess: Excess, last_seq: int, events: int
    ) -> None:
        self._db, self._feeds = db, read_feeds(db)
        limits: dict[str, int] = dict.fromkeys(tables, INT_MAX) if excess.takes_undrained else {}
        for feed in () if excess.takes_undrained else self._feeds:
            limits[feed.log] = min(feed.done, limits.get(feed.log, INT_MAX))
        firsts = {table: first for table, limit in limits.items() if (first := self._oldest(table, limit))}
        ages = {table: self._event_of(table, first) for table, first in firsts.items()}
        oldest = min((age for table, age in ages.items() if table not in _KEPT_FOR_OTHERS), default=0)
        self.has_rows_to_delete = any(table not in _KEPT_FOR_OTHERS for table in ages)
        # A snapshot counts only from the next commit, so windows are asked well before their rows are to go.
        self.warning = oldest + (last_seq - oldest) // 4
        most = 2 * events + _LEAST_NUMBERS_PER_PASS
        last_event = oldest + min(int(excess.share * max(0, last_seq - oldest)), most)
        # For each table that has rows to lose, the last `_seq` among them.
        self.horizons: dict[str, int] = {}
        for table in (table for table, age in ages.items() if age <= last_event):
            horizon, first = last_event, firsts[table]
            if table.startswith(CHANGES_PREFIX):
                reach = min(int(excess.share * (newest_seq(db, table) - first)), _CHANGES_PER_NUMBER * most)
                query = f"SELECT max(_seq) FROM {quoted(table)} WHERE _seq BETWEEN ? AND ? AND {AFTER_EVENT} <= ?"
                (horizon,) = db.execute(query, (first, first + reach, last_event)).fetchone()
            self.horizons[table] = min(limits[table], horizon)

    def delete(self, needed_after: Mapping[str, int], effects: Effects) -> None:
        for table, horizon in self.horizons.items():
            for after, until in self._free_stretches(table, min(horizon, needed_after.get(table, horizon))):
                for feed in self._readers(table):
                    if dropped := count_rows(self._db, feed, max(after, feed.done), until):
                        counting = "UPDATE _drains SET dropped = dropped + ? WHERE drain = ? AND source = ?"
                        self._db.execute(counting, (dropped, feed.drain, feed.source))
                deletion = f"DELETE FROM {quoted(table)} WHERE _seq > ? AND _seq <= ?"
                effects.counts[table, "deleted_early"] += self._db.execute(deletion, (after, until)).rowcount

    def _event_of(self, table: str, seq: int) -> int:
        if not table.startswith(CHANGES_PREFIX):
            return seq
        return int(self._db.execute(f"SELECT {AFTER_EVENT} FROM {quoted(table)} WHERE _seq = ?", (seq,)).fetchone()[0])

    def _oldest(self, table: str, limit: int) -> int | None:
        for after, until in self._free_stretches(table, limit):
            if (first := first_seq_after(self._db, table, after)) and first <= until:
                return first
        return None

    def _free_stretches(self, table: str, until: int) -> Iterator[tuple[int, int]]:
        """Whether rows that are on their way have arrived is not known, so they could not be counted."""
        after = 0
        for done, sending in sorted((each.done, each.sending) for each in self._readers(table)):
            if sending > done:
                if after < min(done, until):
                    yield after, min(done, until)
                after = max(after, sending)
        if after < until:
            yield after, until

    def _readers(self, table: str) -> list[Feed]:
        return [feed for feed in self._feeds if feed.log == table]
