"""A message gives any number of events. Each is a part of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from gateway.decode.paths import JsonPath, follow
from gateway.errors import EventError

# What a message's events share is stored with each, so a small message could fill a disk.
MOST_REPEATED_BYTES = 16 * 2**20


class Part(msgspec.Struct):
    # What the fields' paths lead into. None if it could not be read at all.
    body: Any
    # Gives a message that has only this event, which is what `rejects` keeps. None if the whole one is that.
    alone: Callable[[], bytes] | None = None
    # The message's own timestamp.
    time: int | None = None
    fault: str | None = None
    # If it is not on the message's own topic.
    topic: str | None = None


# Takes a payload, the time of its arrival, and the most events that it may give. Raises EventError.
Splitter = Callable[[bytes, int, int], list[Part]]


def check_spread(events: int, most_events: int, shared_bytes: int = 0) -> None:
    if events > most_events:
        raise EventError(f"the message holds {events:,} events; limits.events_per_message is {most_events:,}")
    if shared_bytes * (events - 1) > MOST_REPEATED_BYTES:
        raise EventError(f"its {events:,} events would each repeat {shared_bytes:,} bytes; the limit is 16 MiB in all")


def as_text(payload: bytes) -> str:
    """Noise on a line seldom passes for text, so this is strict."""
    try:
        text = payload.decode().removeprefix("\ufeff").rstrip("\0")
    except UnicodeDecodeError as error:
        raise EventError(f"not UTF-8 text: byte {error.start + 1} is {payload[error.start]:#04x}") from None
    if "\0" in text:
        raise EventError("not text: it holds a zero byte")
    return text


class Filter:
    """A stream's `match` and `has`."""

    def __init__(self, match: Mapping[JsonPath, Sequence[Any]], has: Sequence[JsonPath]) -> None:
        self._match = [(path, set(map(_comparable, values))) for path, values in match.items()]
        self._has = has
        self.paths = [*match, *has]

    def passes(self, part: Part) -> bool:
        """A broken one passes, and so is rejected, unless what could be read of it shows that it is not wanted."""
        if part.body is None:
            return True
        found = ((_comparable(follow(part.body, path)), wanted) for path, wanted in self._match)
        is_matched = all(value in wanted or (value is None and part.fault) for value, wanted in found)
        return is_matched and all(follow(part.body, path) is not None for path in self._has)


def _comparable(value: Any) -> str | None:
    """So that 2, 2.0 and "2" are equal, as a line of text cannot tell them apart."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, str | int | float) else None
