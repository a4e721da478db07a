"""Cutting bytes into lines, without I/O. A piece of a line is never taken for one, nor joined to another piece."""

import re
from typing import NamedTuple

from gateway.core.log import NOT_WHOLE

_KEPT_OF_AN_ENDLESS_LINE = 256


class Line(NamedTuple):
    text: bytes
    # Why it is not to be trusted.
    fault: str | None = None
    # Whether that is only because its start was not seen.
    is_first: bool = False


class LineSplitter:
    """With no terminator, a line ends at CR, LF or both. Empty lines are passed over."""

    def __init__(self, terminator: bytes | None, longest: int) -> None:
        self._split = re.compile(re.escape(terminator) if terminator else rb"[\r\n]").split
        self._overlap, self._longest = len(terminator or b"\n") - 1, longest
        self._strips_return = terminator == b"\n"
        self._pending = bytearray()
        self._has_seen_start = self._is_skipping = False

    @property
    def is_mid_line(self) -> bool:
        """A line break after the terminator begins no line."""
        return bool(self._pending.strip(b"\r\n")) or self._is_skipping

    def feed(self, data: bytes) -> list[Line]:
        # A terminator of several bytes may have begun in the last data.
        carried = self._pending[max(0, len(self._pending) - self._overlap) :]
        del self._pending[len(self._pending) - len(carried) :]
        *ended, rest = self._split(bytes(carried) + data)
        lines: list[Line] = []
        for text in ended:
            if self._pending:
                text, self._pending = bytes(self._pending) + text, bytearray()
            if self._is_skipping:
                self._is_skipping = False
            elif len(text) > self._longest:
                lines.append(self._endless(text))
            elif text := text.removesuffix(b"\r") if self._strips_return else text:
                lines.append(Line(text) if self._has_seen_start else Line(text, _FIRST, is_first=True))
            self._has_seen_start = True
        self._pending += rest
        if len(self._pending) > self._longest + self._overlap and not self._is_skipping:
            lines.append(self._endless(bytes(self._pending)))
            self._is_skipping = True
        if self._is_skipping:
            del self._pending[: max(0, len(self._pending) - self._overlap)]
        return lines

    def interrupt(self, reason: str) -> list[Line]:
        """Bytes are missing here."""
        text, self._pending = b"" if self._is_skipping else bytes(self._pending), bytearray()
        self._has_seen_start = self._is_skipping = False
        return [Line(text, f"{NOT_WHOLE}: {reason} before this line had ended")] if text else []

    def take_as_start(self) -> None:
        """The next byte is known to begin a line, unless one is under way."""
        self._has_seen_start |= not self.is_mid_line

    def _endless(self, text: bytes) -> Line:
        fault = f"{NOT_WHOLE}: the line is over max_line_size, {self._longest:,} bytes; check `baud` and `terminator`"
        return Line(text[: min(self._longest, _KEPT_OF_AN_ENDLESS_LINE)], fault)


_FIRST = f"{NOT_WHOLE}, perhaps: the start of this line may have come before the port was read"
