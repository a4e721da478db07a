"""Messages on their way to one receiver, in order.

Each message has a position, counted from 0 for ever. A durable outbox writes a commit's messages as one
row, in the transaction that caused them, and keeps in memory only those that are about to be sent.
"""

import sqlite3
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import msgspec

from gateway.core.log import Message

MESSAGE_OVERHEAD = 160
READ_AHEAD_SIZE = 2**20

# The position at which it ends, its size, and its messages.
_Row = tuple[int, int, list[Message]]

_MESSAGES = msgspec.msgpack.Decoder(list[Message])
_topic, _payload, _properties = attrgetter("topic"), attrgetter("payload"), attrgetter("properties")


def size_of(messages: Sequence[Message]) -> int:
    """About the memory that they take."""
    parts = (sum(map(len, map(part, messages))) for part in (_topic, _payload, _properties))
    return sum(parts) + MESSAGE_OVERHEAD * len(messages)


def _as_rows(messages: list[Message], first: int) -> list[_Row]:
    """Rows within the read-ahead size, however unequal the messages, unless one alone is larger."""
    if not messages:
        return []
    size, half = size_of(messages), len(messages) // 2
    if size <= READ_AHEAD_SIZE or not half:
        return [(first + len(messages), size, messages)]
    return _as_rows(messages[:half], first) + _as_rows(messages[half:], first + half)


@dataclass
class ReadAhead:
    """The memory that durable outboxes have between them. Each is sure of its `share`."""

    limit: int = 2**63
    share: int = 0
    size: int = 0

    @property
    def is_full(self) -> bool:
        return self.size >= self.limit

    def allows(self, held: int, row: int) -> bool:
        """The second half is kept for those that have nothing to send."""
        return held + row <= self.share or self.size < (self.limit // 2 if held else self.limit)


class Outbox:
    def __init__(self) -> None:
        # done <= sent <= loaded <= tail. All before `done` are finished; `sent` is the next to go out.
        self.done = self.sent = self.tail = 0
        # Positions after `done` that are finished too.
        self.finished: set[int] = set()
        self.size = 0
        # The messages from position `_held_from` on, and the (end position, size) of each batch of them.
        self._held: list[Message] = []
        self._held_from = 0
        self._batches: deque[tuple[int, int]] = deque()

    @property
    def loaded(self) -> int:
        return self._held_from + len(self._held)

    @property
    def waiting(self) -> int:
        return self.tail - self.done - len(self.finished)

    def append(self, messages: list[Message]) -> None:
        size = size_of(messages)
        self.tail += len(messages)
        self.size += size
        self._held += messages
        self._batches.append((self.tail, size))

    def take(self, window: int, size_limit: int | None = None) -> tuple[int, list[Message]]:
        """The position of the next messages to send, and as many as keep within `window` of the oldest.

        They also keep within `size_limit`, unless the first alone is larger.
        """
        first = self.sent
        messages = self._held[first - self._held_from : max(0, self.done + window - self._held_from)]
        if size_limit is not None and self.size > size_limit:
            while len(messages) > 1 and size_of(messages) > size_limit:
                del messages[len(messages) // 2 :]
        self.sent += len(messages)
        return first, messages

    def message(self, position: int) -> Message:
        return self._held[position - self._held_from]

    def rewind(self) -> None:
        self.sent = self.done

    def finish(self, position: int, count: int = 1) -> None:
        """These have been delivered, or given up. Saying so twice does no harm."""
        end = position + count
        if end <= self.done:
            return
        if position > self.done:
            self.finished.update(range(position, end))
            return
        if self.finished:
            self.finished.difference_update(range(position, end))
            while end in self.finished and end < self.loaded:
                self.finished.remove(end)
                end += 1
        self.done, self.sent = end, max(end, self.sent)
        # Deleting moves all that is left, so a long queue is trimmed only as whole batches end.
        if self._batches and self._batches[0][0] <= end:
            while self._batches and self._batches[0][0] <= end:
                self._release(self._batches.popleft()[1])
            if end > self._held_from:
                del self._held[: end - self._held_from]
                self._held_from = end

    def _release(self, size: int) -> None:
        self.size -= size


class DurableOutbox(Outbox):
    """Call `write` inside a transaction, and `committed` after it. A transaction that fails needs no undoing."""

    def __init__(self, name: str, size_limit: int, read_ahead: ReadAhead | None = None) -> None:
        super().__init__()
        self.name, self.size_limit, self._read_ahead = name, size_limit, read_ahead or ReadAhead()
        # Whether its receiver is there. Otherwise nothing is held in memory.
        self.is_read = False
        self.held_size = 0
        # The size of the next row, if there was no room for it.
        self._refused_size = 0
        # After `let_go`: whether its receiver has yet to ask for more, and how many of the batches are not in memory.
        self._is_dormant, self._absent_batches = False, 0
        self._saved_done = 0
        self._writing: tuple[list[_Row], int] = ([], 0)

    def load(self, db: sqlite3.Connection) -> None:
        if row := db.execute("SELECT done, finished FROM _outboxes WHERE name = ?", (self.name,)).fetchone():
            self.done = self.sent = self._held_from = self._saved_done = row[0]
            self.finished = set(msgspec.msgpack.decode(row[1]))
        totals = "SELECT max(until), total(size) FROM _outbox_messages WHERE name = ? AND until > ?"
        tail, size = db.execute(totals, (self.name, self.done)).fetchone()
        self.tail, self.size = tail or self.done, int(size)

    @property
    def has_unsaved_progress(self) -> bool:
        return self.done != self._saved_done

    @property
    def needs_refill(self) -> bool:
        return self.loaded < self.tail and self.held_size < READ_AHEAD_SIZE // 2 and self._may_hold(self._refused_size)

    @property
    def is_starved(self) -> bool:
        """It has nothing in memory, because others have too much."""
        return bool(self._refused_size) and not self.held_size

    def take(self, window: int, size_limit: int | None = None) -> tuple[int, list[Message]]:
        is_all_sent = self.held_size and self.sent == self.loaded < self.tail
        if is_all_sent and not self._read_ahead.allows(self.held_size, self._refused_size):
            self.let_go()  # its receiver may acknowledge nothing until it has more
        if self._is_dormant:
            self._is_dormant = self.sent >= self.done + window
        return super().take(window, size_limit)

    def write(self, db: sqlite3.Connection, messages: list[Message], with_progress: bool = False) -> int:
        """Store the messages and the progress made. Gives how many were dropped because it is full."""
        offered = len(messages)
        if messages and self.size + size_of(messages) > self.size_limit:
            room = self.size_limit - self.size
            messages = [message for message in messages if (room := room - size_of([message])) >= 0]
        rows = _as_rows(messages, self.tail)
        for end, size, batch in rows:
            row = (self.name, end, size, msgspec.msgpack.encode(batch))
            db.execute("INSERT INTO _outbox_messages VALUES (?, ?, ?, ?)", row)
        if with_progress or self.has_unsaved_progress:
            progress = (self.name, self.done, msgspec.msgpack.encode(sorted(self.finished)))
            db.execute("INSERT OR REPLACE INTO _outboxes VALUES (?, ?, ?)", progress)
            db.execute("DELETE FROM _outbox_messages WHERE name = ? AND until <= ?", (self.name, self.done))
        self._writing = (rows, self.done)
        self._refill(db)
        return offered - len(messages)

    def committed(self) -> None:
        rows, self._saved_done = self._writing
        self._writing = ([], self._saved_done)
        for end, size, batch in rows:
            if self.loaded == self.tail and self._may_hold(size):
                self._hold(end, size, batch)
            self.tail, self.size = end, self.size + size

    def let_go(self) -> None:
        """Hold nothing until more is asked for. What was sent cannot be sent again before `close_reader`."""
        while self._batches and self._batches[-1][0] > self.sent:
            self._batches.pop()
        self._held, self._held_from, self._absent_batches = [], self.sent, len(self._batches)
        self._is_dormant, self._refused_size = True, 0
        self._weigh(-self.held_size)

    def close_reader(self) -> None:
        self.rewind()
        self.let_go()
        self.is_read = self._is_dormant = False

    @staticmethod
    def delete(db: sqlite3.Connection, name: str) -> None:
        db.execute("DELETE FROM _outboxes WHERE name = ?", (name,))
        db.execute("DELETE FROM _outbox_messages WHERE name = ?", (name,))

    def _may_hold(self, size: int) -> bool:
        held = self.held_size
        return self.is_read and not self._is_dormant and held < READ_AHEAD_SIZE and self._read_ahead.allows(held, size)

    def _refill(self, db: sqlite3.Connection) -> None:
        following = "FROM _outbox_messages WHERE name = ? AND until > ? ORDER BY until LIMIT 1"
        while self.loaded < self.tail and self._may_hold(self._refused_size):
            where = (self.name, self.loaded)
            end, size = db.execute(f"SELECT until, size {following}", where).fetchone()
            self._refused_size = size
            if self._may_hold(size):
                (blob,) = db.execute(f"SELECT messages {following}", where).fetchone()
                self._hold(end, size, _MESSAGES.decode(blob)[self.loaded - end :])

    def _hold(self, end: int, size: int, messages: list[Message]) -> None:
        self._held += messages
        self._batches.append((end, size))
        self._refused_size = 0
        self._weigh(size)

    def _release(self, size: int) -> None:
        self.size -= size
        if self._absent_batches:
            self._absent_batches -= 1
        else:
            self._weigh(-size)

    def _weigh(self, change: int) -> None:
        self.held_size += change
        self._read_ahead.size += change
