"""Fetches a device's description, a piece at a time."""

from zlib import crc32

from gateway.bridge import messages
from gateway.bridge.description import MAX_DESCRIPTION_SIZE, Description, Unfit, parse_description
from gateway.bridge.retry import Retry


class Introduction:
    """It ends with a description or a problem."""

    def __init__(self, size: int, crc: int) -> None:
        self.size, self.crc = size, crc
        self.description: Description | None = None
        self.problem: str | None = None
        self.retry = Retry(100_000, 900_000)
        self._data = b""
        if not 0 < size <= MAX_DESCRIPTION_SIZE:
            self.problem = f"its description has {size:,} bytes, outside 1 to {MAX_DESCRIPTION_SIZE:,}"

    @property
    def is_over(self) -> bool:
        return bool(self.description or self.problem)

    def take(self, offset: int, piece: bytes) -> None:
        if self.is_over or offset != len(self._data) or not piece:
            return
        self._data += piece
        self.retry.restart()
        if len(self._data) < self.size:
            return
        try:
            if len(self._data) > self.size or crc32(self._data) != self.crc:
                raise Unfit("it does not match the size and CRC that the device announced")
            self.description = parse_description(self._data)
        except Unfit as error:
            self.problem = f"its description cannot be used: {error}"

    def outgoing(self, now: int, boot: int) -> bytes:
        return messages.describe(boot, len(self._data)) if not self.is_over and self.retry.take(now) else b""
