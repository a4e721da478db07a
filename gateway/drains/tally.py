"""How many rows wait. Each is counted once, as it comes, since counting a long backlog takes seconds."""

import sqlite3
from dataclasses import dataclass

from gateway.store.feeds import Feed, count_rows, first_seq_after, newest_seq

_NUMBERS_PER_COUNT = 100_000


@dataclass
class _Count:
    # Up to here, there were `rows` that had not been `settled` then.
    seq: int
    settled: int
    rows: int = 0


class Tally:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._counts: dict[str, _Count] = {}

    def waiting(self, feed: Feed) -> int:
        count = self._counts.get(feed.source)
        if count is None or count.seq <= feed.done:
            count = self._counts[feed.source] = _Count(feed.done, feed.settled)
        newest = newest_seq(self._db, feed.log)
        while count.seq < newest and (first := first_seq_after(self._db, feed.log, count.seq)):
            until = min(first + _NUMBERS_PER_COUNT, newest)
            count.seq, count.rows = until, count.rows + count_rows(self._db, feed, count.seq, until)
        return max(0, count.rows - (feed.settled - count.settled))
