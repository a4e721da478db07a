"""What a device has sent and the next commit will store."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.bridge.boots import Boot

MAX_WAITING = 8_192
MAX_WAITING_BYTES = 4 * 2**20


class Note(NamedTuple):
    """A row of `_bridge_log`, without its source."""

    time: int
    device: str
    firmware: str
    boot: int
    seq: int
    what: str
    entries: int


@dataclass
class Inbox:
    # Topic, payload, and why the payload is the device's own bytes rather than JSON.
    readings: list[tuple[bytes, bytes, str | None]] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    # For each boot, its first entry that is neither here nor in an earlier inbox.
    cursors: dict[Boot, int] = field(default_factory=dict)
    size: int = 0

    @property
    def room(self) -> int:
        """In entries."""
        return 0 if self.size >= MAX_WAITING_BYTES else max(0, MAX_WAITING - len(self.readings) - len(self.notes))
