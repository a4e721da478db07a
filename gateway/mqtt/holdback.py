"""While the disk has no room, a client is read no further than its first PUBLISH. Others go on as usual."""

from collections import Counter
from collections.abc import Callable, Iterator

from gateway.mqtt.connection import Connection
from gateway.mqtt.inbox import INBOX_BYTES, INBOX_PACKETS, Entry
from gateway.mqtt.packets import Publish

Taken = list[tuple[Connection, list[Entry]]]


class HoldBack:
    def __init__(self, wake: Callable[[], None], counts: Counter[str]) -> None:
        self._wake, self._counts = wake, counts
        self.waiting: dict[Connection, list[Entry]] = {}

    def sift(self, taken: Taken, has_room: bool) -> Iterator[tuple[Connection, list[Entry]]]:
        """What may take effect now, of this and of what has waited."""
        for connection, entries in taken:
            if connection in self.waiting:
                self.waiting[connection] += entries
                continue
            publishes = (at for at, entry in enumerate(entries) if type(entry) is Publish)
            if not has_room and (first := next(publishes, None)) is not None:
                entries, self.waiting[connection] = entries[:first], entries[first:]
                connection.hold_back(True)
            yield connection, entries
        yield from self._release_some() if has_room else self._give_up_those_gone()

    def _release_some(self) -> Iterator[tuple[Connection, list[Entry]]]:
        """All at once might be more than the room that there is."""
        packets = size = 0
        while self.waiting and packets < INBOX_PACKETS and size < INBOX_BYTES:
            entries = self.waiting.pop(connection := next(iter(self.waiting)))
            packets += len(entries)
            size += sum(len(entry.message.payload) for entry in entries if type(entry) is Publish)
            connection.hold_back(False)
            yield connection, entries
        if self.waiting:
            self._wake()

    def _give_up_those_gone(self) -> Iterator[tuple[Connection, list[Entry]]]:
        """Nothing of theirs was acknowledged, so they will send it again."""
        for connection in [each for each in self.waiting if each.is_closing]:
            entries = self.waiting.pop(connection)
            others: list[Entry] = [entry for entry in entries if type(entry) is not Publish]
            self._counts["publishes_turned_away"] += len(entries) - len(others)
            yield connection, others
