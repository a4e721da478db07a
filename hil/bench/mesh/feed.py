"""Open-loop MQTT load on one gateway."""

from collections.abc import Callable

from hil.failure import require
from hil.mesh.node import Node
from hil.wire import publication

# From an event's number to its topic and payload.
Maker = Callable[[int], tuple[str, bytes]]


class Feed:
    """Events are numbered from 0. Each has one answer."""

    def __init__(self, node: Node, answers: str, make: Maker) -> None:
        self._name, self._make, self._connection = node.name, make, node.connect("load", answers)
        self.sent = self.answered = 0

    def advance(self, due: int) -> None:
        """Sends until so many are sent, and takes the answers that have come."""
        for number in range(self.sent, due):
            topic, payload = self._make(number)
            self._connection.unsent += publication(topic, number % 65_535 + 1, payload)
        self.sent = max(self.sent, due)
        self._connection.flush()
        self.answered += len(self._connection.payloads())
        require(self._connection.is_open, f"{self._name} closed its connection")

    def close(self) -> None:
        self._connection.close()
