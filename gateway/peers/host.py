"""What the network asks of the gateway. To the network, records and notes are just bytes.

An origin is one run of one gateway, named by a random number. Its records are numbered from 1.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from gateway.mesh.knowledge import Gap


class Host(Protocol):
    """All of it is called on the event loop."""

    def hear(self, member: int, note: bytes) -> None:
        """Notes may be lost, but come in order."""

    def origin_of(self, member: int) -> int | None:
        """The origin that its latest note gave."""

    def received(self, origin: int) -> int:
        """The number of the last record that is applied or waits to be."""

    def has_room(self, origin: int) -> bool:
        """While it has none, fetch no more of that origin."""

    def receive(self, origin: int, number: int, record: bytes) -> None:
        """Any but the one after `received` is ignored."""

    def gaps(self) -> Sequence[Gap]:
        """The origins of which peers that are heard have announced more than `received`."""

    def read(self, origin: int, after: int, most_bytes: int) -> list[bytes] | None:
        """Committed records in order, up to the one that reaches `most_bytes`. None if the first has been trimmed."""

    async def write_snapshot(self, file: Path) -> None: ...

    async def merge_snapshot(self, file: Path) -> None:
        """Returns once it is committed. Raises GatewayError if it cannot be used."""
