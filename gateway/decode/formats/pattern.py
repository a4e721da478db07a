"""`format = "regex"`: each named group is a value."""

from collections.abc import Set

import regex

from gateway.decode.formats.value import plain_number
from gateway.decode.parts import Part, as_text
from gateway.errors import ConfigError, EventError

# Python's own `re` cannot be stopped, and an innocent pattern can take years over an odd line.
MATCH_SECONDS = 0.1


class Pattern:
    def __init__(self, text: str, numbers: Set[str], decimal: str | None) -> None:
        try:
            self._pattern = regex.compile(text)
        except (regex.error, ValueError, OverflowError, RecursionError) as error:
            raise ConfigError(f"not a regular expression: {error}", "Write it in 'single quotes'.") from None
        self.groups = list(self._pattern.groupindex)
        self._numbers, self._decimal = numbers, decimal

    def split(self, payload: bytes, arrived: int, most_events: int) -> list[Part]:
        text = as_text(payload).rstrip("\r\n")
        try:
            found = self._pattern.search(text, timeout=MATCH_SECONDS)
        except TimeoutError:
            raise EventError(f"the stream's `regex` took over {MATCH_SECONDS} s on it") from None
        if not found:
            raise EventError("it does not fit the stream's `regex`")
        groups = ((name, value) for name, value in found.groupdict().items() if value is not None)
        return [Part({name: plain_number(v, self._decimal) if name in self._numbers else v for name, v in groups})]
