"""Those who wait, by their network address, so that a flood from one address costs only that address."""

from itertools import islice
from typing import Generic, TypeVar

Member = TypeVar("Member")


class Crowd(Generic[Member]):
    def __init__(self) -> None:
        # Both are in order of turn.
        self._lines: dict[str, dict[Member, None]] = {}
        self._addresses: dict[Member, str] = {}

    def __len__(self) -> int:
        return len(self._addresses)

    def add(self, member: Member, address: str) -> None:
        self._addresses[member] = address
        self._lines.setdefault(address, {})[member] = None

    def discard(self, member: Member) -> None:
        if (address := self._addresses.pop(member, None)) is not None:
            del self._lines[address][member]
            if not self._lines[address]:
                del self._lines[address]

    def longest_line(self) -> dict[Member, None]:
        """Of the address that has most, oldest first."""
        return max(self._lines.values(), key=len)

    def middle(self) -> Member:
        """Of the longest line, or of all if no address has two: the older half is left alone, however many come."""
        line = self.longest_line()
        members = line if len(line) > 1 else self._addresses
        return next(islice(members, len(members) // 2, None))

    def take_next(self) -> Member:
        """Addresses take turns."""
        address = next(iter(self._lines))
        line = self._lines[address] = self._lines.pop(address)
        self.discard(member := next(iter(line)))
        return member
