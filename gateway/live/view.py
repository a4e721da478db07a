"""What all the subscribers of one table share: which keys changed when. No row is kept, so it is all conflated."""

import secrets
import sqlite3
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, Protocol

from gateway.core.windows.state import key_weight
from gateway.live.rows import Reader, is_key, keys_after, selecting
from gateway.live.shapes import Key, Shape
from gateway.live.wanted import Selection

# A reading stops here, since rows may turn out far larger than the last ones were.
_BYTES_PER_READ = 128 * 2**10


class Watcher(Protocol):
    seconds_apart: float

    def wake(self) -> None: ...

    def detach(self) -> None:
        """The view is no more."""


class View:
    def __init__(self, shape: Shape, reader: Reader, most_keys: int) -> None:
        self.shape, self._reader, self._most_keys = shape, reader, most_keys
        # A cursor is an epoch and a version. It can be resumed from unless it is below `floor`.
        self.epoch, self.version, self.floor = secrets.token_hex(6), 0, 0
        self._changed_at: OrderedDict[Key, int] = OrderedDict()
        self._weight = 0
        # Under None, those that follow every key.
        self.watchers: defaultdict[Key | None, set[Watcher]] = defaultdict(set)
        # Whether changes are being noticed; whether every key is known that will be; and whether that is all of them.
        self.is_open, self.is_built, self.is_complete = False, True, True
        self.unwatched_since: float | None = None
        # How often it has looked for changes. One can be read before it is noted, but is noted within two looks.
        self.looks = 0

    def everyone(self) -> list[Watcher]:
        return [watcher for watchers in self.watchers.values() for watcher in watchers]

    def add(self, key: Key | None, watcher: Watcher) -> None:
        self.watchers[key].add(watcher)
        self.unwatched_since = None

    def remove(self, key: Key | None, watcher: Watcher) -> None:
        self.watchers[key].discard(watcher)
        if not self.watchers[key]:
            del self.watchers[key]

    def open(self) -> None:
        self.is_open = True
        self._wake_everyone()

    def close(self) -> None:
        for watcher in self.everyone():
            watcher.detach()

    def note(self, keys: Iterable[Key] | None) -> None:
        """These have changed, and that is committed. None is any."""
        self.version += 1
        changed_at, watchers = self._changed_at, self.watchers
        if keys is None:
            self.floor, self._weight = self.version, 0
            changed_at.clear()
            self._wake_everyone()
            return
        for key in keys:
            if changed_at.pop(key, None) is None:
                self._weight += key_weight(key)
            changed_at[key] = self.version
            for watcher in watchers.get(key, ()):
                watcher.wake()
        while self._weight > self._most_keys:
            key, self.floor = changed_at.popitem(last=False)
            self._weight -= key_weight(key)
        for watcher in watchers.get(None, ()):
            watcher.wake()

    def changed_since(self, version: int) -> list[Key]:
        """The longest unchanged first."""
        return [key for key, _ in takewhile(lambda pair: pair[1] > version, reversed(self._changed_at.items()))][::-1]

    def has_changed(self, key: Key, version: int) -> bool:
        return self._changed_at.get(key, self.floor) > version

    def all_keys(self, count: Callable[[], int]) -> Iterator[list[Key]]:
        """A few at a time. Any that it misses have changed meanwhile."""
        after = None
        while True:
            with self._reader.reading() as db:
                keys = keys_after(db, self.shape, after, count())
            if not keys or keys[-1] == after:
                return
            yield keys
            after = keys[-1]

    def read(self, selection: Selection, keys: list[Key]) -> tuple[list[Key], dict[Key, Any]]:
        """The first keys, as many as fit; and the rows of those that exist and pass the filter."""
        query, rows, size = self._query(selection), {}, 0
        with self._reader.reading(bool(selection.filter)) as db:
            for count, key in enumerate(keys, 1):
                if row := self._fetch(db, query, key):
                    rows[key] = row
                    if (size := size + sum(len(each) for each in row if type(each) in (str, bytes))) > _BYTES_PER_READ:
                        return keys[:count], rows
        return keys, rows

    def _query(self, selection: Selection) -> str:
        return f"{selecting(self.shape, selection.columns)} WHERE {is_key(self.shape)} AND {selection.filter or 1}"

    def _fetch(self, db: sqlite3.Connection, query: str, key: Key) -> Any:
        row = db.execute(query, key).fetchone()
        # Under NOCASE, a key finds the row of another.
        return row if row and row[: len(key)] == key else None

    def _wake_everyone(self) -> None:
        for watcher in self.everyone():
            watcher.wake()
