"""The topic of each drained row."""

from functools import lru_cache
from typing import Any

import msgspec

from gateway.drains.destination import Page, Setup
from gateway.drains.destinations.access import wrong
from gateway.topics import MAX_TOPIC_BYTES, PLACEHOLDER, TopicPattern, as_level
from gateway.values import Columns, for_json

_LONGEST_VALUE = 200
_MOST_BYTES_OF_A_CHARACTER = len("%F4%8F%BF%BF")


class Topics:
    def __init__(self, setup: Setup) -> None:
        self._gateway, template = setup.gateway, setup.config.topic
        try:
            pattern = TopicPattern(template)
        except ValueError as error:
            raise wrong(setup, "topic", str(error)) from None
        if pattern.has_wildcards:
            raise wrong(setup, "topic", "a topic to publish to cannot hold + or #")
        self._names, self._literals = pattern.names, PLACEHOLDER.split(template)[::2]
        if len(template.encode()) + len(self._names) * _LONGEST_VALUE * _MOST_BYTES_OF_A_CHARACTER > MAX_TOPIC_BYTES:
            raise wrong(setup, "topic", f"it could come to more than {MAX_TOPIC_BYTES:,} bytes")
        self.has_columns = not set(self._names) <= {"gateway", "from"}
        self._filled = lru_cache(1_024, typed=True)(self._fill)

    def of(self, source: str, columns: Columns, page: Page) -> list[bytes]:
        """A column that the source lacks counts as NULL."""
        count, fixed = len(page[0]), {"gateway": self._gateway, "from": source}
        if not self.has_columns:
            return [self._filled(*map(fixed.get, self._names))] * count
        parts, spelled = [], {name.lower(): name for name in columns}
        for name in self._names:
            if name not in fixed and (column := spelled.get(name.lower())):
                shown = for_json(columns[column], page[list(columns).index(column)])
                parts.append([_text(value) for value in shown] if columns[column] == "floats" else shown)
            else:
                parts.append([fixed.get(name)] * count)
        return list(map(self._filled, *parts))

    def _fill(self, *values: Any) -> bytes:
        levels = [*(as_level(_text(value)[:_LONGEST_VALUE]) for value in values), ""]
        topic = "".join(part for pair in zip(self._literals, levels, strict=True) for part in pair)
        # Those that begin with $ are the broker's own.
        if topic.startswith("$") and not self._literals[0]:
            topic = "%24" + topic[1:]
        return (topic or "%00").encode()


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else msgspec.json.encode(value).decode()
