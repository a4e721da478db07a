"""Peers' records that wait to be applied: in each origin's order, and after all that they depend on."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from gateway.mesh.knowledge import Knowledge
from gateway.mesh.log import RECORD_OVERHEAD, Log
from gateway.mesh.members import Standing
from gateway.mesh.records import Misfit, Record, decode_record

BYTES_PER_ORIGIN = 2**20
# At least so much is applied between two batches of our own events.
_WEIGHT_PER_TRANSACTION = 2_000


@dataclass
class _Queue:
    first: int
    entries: deque[tuple[Record, bytes]] = field(default_factory=deque)
    size: int = 0


class Inbox:
    def __init__(self, log: Log, standing: Standing, knowledge: Knowledge) -> None:
        self._log, self._standing, self._knowledge = log, standing, knowledge
        self._queues: dict[int, _Queue] = {}
        # For each origin whose next record cannot be applied, why not. Nothing is ever skipped.
        self.paused: dict[int, str] = {}

    def received(self, origin: int) -> int:
        queue = self._queues.get(origin)
        return queue.first + len(queue.entries) - 1 if queue else self._log.cursors.get(origin, 0)

    def has_room(self, origin: int) -> bool:
        queue = self._queues.get(origin)
        return origin not in self.paused and (queue is None or queue.size < BYTES_PER_ORIGIN)

    def member_of(self, origin: int) -> int | None:
        queue = self._queues.get(origin)
        return queue.entries[0][0].member if queue else self._log.member_of(origin)

    def receive(self, origin: int, number: int, data: bytes) -> None:
        if number != self.received(origin) + 1 or origin == self._log.origin:
            return
        try:
            record = decode_record(data)
        except Misfit as misfit:
            self.paused[origin] = str(misfit)
            return
        if (queue := self._queues.get(origin)) is None:
            queue = self._queues[origin] = _Queue(number)
        queue.entries.append((record, data))
        queue.size += len(data) + RECORD_OVERHEAD

    @property
    def has_ready(self) -> bool:
        return any(self._next(origin) for origin in self._queues)

    def take(self, own_weight: int) -> Iterator[tuple[int, Record, bytes]]:
        """Append each to the log before asking for the next. `own_weight` is that of our last batch."""
        # Or a busy gateway would fall further and further behind peers that are as busy.
        room, has_moved = _WEIGHT_PER_TRANSACTION + 2 * own_weight * len(self._queues), True
        while has_moved:
            has_moved = False
            for origin in self._queues:
                while room > 0 and (entry := self._next(origin)):
                    room, has_moved = room - entry[0].weight, True
                    yield origin, *entry

    def committed(self) -> None:
        for origin, queue in list(self._queues.items()):
            while queue.entries and queue.first <= self._log.cursors.get(origin, 0):
                queue.size -= len(queue.entries.popleft()[1]) + RECORD_OVERHEAD
                queue.first += 1
                self.paused.pop(origin, None)
            if not queue.entries:
                del self._queues[origin]

    def forget(self, member: int, but: int | None) -> None:
        """Call it between transactions. Whatever somebody has applied will come again."""
        for origin in [each for each in self._queues if each != but and self.member_of(each) == member]:
            del self._queues[origin]
            self.paused.pop(origin, None)

    def is_ready(self, record: Record) -> bool:
        return all(self._log.number(origin) >= number for origin, number in record.after.items())

    def _next(self, origin: int) -> tuple[Record, bytes] | None:
        queue = self._queues[origin]
        number = self._log.number(origin) + 1
        if number - queue.first >= len(queue.entries) or origin in self.paused:
            return None
        record, _ = entry = queue.entries[number - queue.first]
        # Others count on us to take nothing more from a member that is removed, except through them.
        if record.member in self._standing.removed and not self._knowledge.is_held(
            {origin: number}, self._standing.others
        ):
            return None
        return entry if self.is_ready(record) else None
