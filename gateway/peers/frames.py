"""Packs records into frames of bounded size, and puts them together again. Free of I/O."""

from collections.abc import Iterable, Iterator

from gateway.peers.host import Host
from gateway.peers.wire import PIECE_BYTES, Frame, Position

MOST_RECORD_BYTES = 1 << 30
_PART_HEADER_BYTES = 3


def cut(origin: int, start: Position, records: Iterable[bytes]) -> Iterator[Frame]:
    number, offset = start
    parts: list[bytes] = []
    room = PIECE_BYTES
    for record in records:
        while len(record) - offset > room:
            yield Frame(origin, *start, [*parts, record[offset : offset + room]], is_cut=True)
            offset += room
            start, parts, room = (number, offset), [], PIECE_BYTES
        parts.append(record[offset:])
        room -= len(parts[-1]) + _PART_HEADER_BYTES
        number, offset = number + 1, 0
        if room <= 0:
            yield Frame(origin, *start, parts)
            start, parts, room = (number, 0), [], PIECE_BYTES
    if parts:
        yield Frame(origin, *start, parts)


class Assembler:
    """Hands whole records to the host. Half a record is kept, so that any path or holder can supply the rest."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._begun: dict[int, tuple[int, bytearray]] = {}

    def position(self, origin: int) -> Position:
        """Of the first byte that is wanted."""
        number = self._host.received(origin) + 1
        if begun := self._begun.get(origin):
            if begun[0] == number:
                return number, len(begun[1])
            del self._begun[origin]
        return number, 0

    def feed(self, frame: Frame) -> bool:
        """False if something before the frame is missing. Repeats are ignored."""
        origin, offset = frame.origin, frame.offset
        wanted, size = self.position(origin)
        if (frame.number, offset) > (wanted, size) or offset < 0:
            return False
        cut_number = frame.number + len(frame.parts) - 1 if frame.is_cut else None
        for number, part in enumerate(frame.parts, frame.number):
            if number >= wanted:
                if size or number == cut_number:
                    begun = self._begun.setdefault(origin, (number, bytearray()))[1]
                    begun += part[size - offset :]
                    if len(begun) > MOST_RECORD_BYTES:
                        del self._begun[origin]
                        return False
                    if number == cut_number:
                        break
                    part, size = bytes(self._begun.pop(origin)[1]), 0
                self._host.receive(origin, number, part)
            offset = 0
        return True

    def tidy(self) -> None:
        """Drops halves of records that a snapshot has overtaken."""
        for origin in list(self._begun):
            self.position(origin)
