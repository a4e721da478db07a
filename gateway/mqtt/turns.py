"""Subscribing can mean searching all that is retained, many times for one packet. Such work is spread over batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from gateway.mqtt.connection import Connection
from gateway.mqtt.inbox import Entry
from gateway.mqtt.packets import Publish, Subscribe, Unsubscribe
from gateway.store.outbox import MESSAGE_OVERHEAD, size_of

# For each batch, in retained topics tried: what every client may use, and what they share beyond that.
OWN_WORK, SHARED_WORK = 1_000, 20_000

_Packets = tuple[Connection, list[Entry]]


class Turns:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self.waiting: dict[Connection, list[Entry]] = {}
        self._used: Counter[Connection] = Counter()
        self._shared = 0

    def arrange(self, taken: Iterable[_Packets], has_room: bool) -> Iterator[_Packets]:
        """A batch's packets. Those that were put off come first, and a client's later ones stay behind them."""
        self._used.clear()
        self._shared = SHARED_WORK
        # With nothing more done for them, they are soon through.
        for connection in [each for each in self.waiting if each.was_dropped and self._may_go(each, has_room)]:
            yield connection, self.waiting.pop(connection)
        for connection in [each for each in self.waiting if self._may_go(each, has_room)]:
            if self._shared <= 0:
                break
            entries = self.waiting.pop(connection)
            connection.put_off_size = 0
            connection.resume()
            yield connection, entries
        for connection, entries in taken:
            if connection in self.waiting:
                self.put_off(connection, entries)
            else:
                yield connection, entries
        if any(self._may_go(each, has_room) for each in self.waiting):
            self._wake()

    def allows(self, connection: Connection, work: int) -> bool:
        self._used[connection] += work
        if self._used[connection] <= OWN_WORK:
            return True
        if is_allowed := self._shared > 0:
            self._shared -= work
        return is_allowed

    def put_off(self, connection: Connection, entries: list[Entry]) -> None:
        self.waiting.setdefault(connection, []).extend(entries)
        connection.put_off_size += sum(map(_size, entries))
        connection.pause()

    def _may_go(self, connection: Connection, has_room: bool) -> bool:
        return has_room or not any(type(entry) is Publish for entry in self.waiting[connection])


def _size(entry: Entry) -> int:
    if isinstance(entry, Subscribe):
        return sum(len(topic_filter) + MESSAGE_OVERHEAD for topic_filter, _ in entry.filters)
    if isinstance(entry, Unsubscribe):
        return sum(len(topic_filter) + MESSAGE_OVERHEAD for topic_filter in entry.filters)
    return size_of([entry.message]) if isinstance(entry, Publish) else MESSAGE_OVERHEAD
