"""Which request an RTU answer belongs to. It does no I/O.

An answer names its unit, its function and its size, but not its address, so a late one can look just like the next.
A unit answers in order, though, if at all. So each answer is booked to the oldest open request that it fits, and
closes all before that. A request is sent only when no open one has its shape. Until then a marker is sent: a read of
another size, whose values are thrown away, and whose answer shows that the older ones will never come.
"""

from collections import defaultdict
from itertools import count
from typing import NamedTuple

from pymodbus.framer import FramerRTU

from gateway.decode.registers import Span
from gateway.sources.modbus.protocol import EXCEPTION_BIT, function_of

# Forgetting bounds the books, and lets a unit that ignores markers be read again.
SECONDS_REMEMBERED = 60.0
_HEAD, _CRC = 3, 2


class _Open(NamedTuple):
    shape: tuple[int, int]
    sent_at: float


def _shape(span: Span) -> tuple[int, int]:
    return function_of(span), span.size


def fits(answer: bytes, span: Span) -> bool:
    return _fits(answer, _shape(span))


def _fits(answer: bytes, shape: tuple[int, int]) -> bool:
    return answer[0] == shape[0] | EXCEPTION_BIT or (answer[0], answer[1]) == shape


class Ledger:
    def __init__(self) -> None:
        self._open: defaultdict[int, list[_Open]] = defaultdict(list)
        self._unread = b""

    def marker_before(self, unit: int, span: Span, now: float) -> Span | None:
        """None if the request itself may go."""
        self._open[unit] = [each for each in self._open[unit] if now - each.sent_at < SECONDS_REMEMBERED]
        shapes = [each.shape for each in self._open[unit]]
        if _shape(span) not in shapes:
            return None
        taken = set(shapes[: shapes.index(_shape(span)) + 1])
        markers = (span._replace(length=length) for length in count(1))
        return next(marker for marker in markers if _shape(marker) not in taken)

    def sent(self, unit: int, span: Span, now: float) -> None:
        self._unread = b""
        self._open[unit].append(_Open(_shape(span), now))

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """Whole answers to open requests, each with its unit. Noise and the echo of a request are passed over."""
        data, at, answers = self._unread + data, 0, []
        while at + _HEAD <= len(data):
            unit, head = data[at], data[at + 1 : at + _HEAD]
            requests = self._open.get(unit, [])
            if (oldest := next((n for n, each in enumerate(requests) if _fits(head, each.shape)), None)) is not None:
                end = at + _HEAD + (0 if head[0] & EXCEPTION_BIT else head[1])
                if end + _CRC > len(data):
                    break
                if FramerRTU.check_CRC(data[at:end], int.from_bytes(data[end : end + _CRC])):
                    del requests[: oldest + 1]
                    answers.append((unit, data[at + 1 : end]))
                    at = end + _CRC
                    continue
            at += 1
        self._unread = data[at:]
        return answers
