"""Which messages a stream reads, and the decoding of its events into columns."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from gateway.config import streams
from gateway.config.settings import AnySource
from gateway.decode.declaration import Declaration
from gateway.decode.fields import ABSENT, Field, convert_each
from gateway.decode.formats.arrays import whole
from gateway.decode.json_format import JsonFormat
from gateway.decode.parts import Part
from gateway.decode.paths import follow
from gateway.decode.sparkplug_topics import Address, Topics
from gateway.errors import EventError, located
from gateway.topics import TopicPattern
from gateway.values import Columns

Captures = tuple[str | None, ...]
# A column for each field, then the messages' own timestamps if they have any; and the reason for each bad event.
Decoded = tuple[list[Sequence[Any]], dict[int, str]]

_TIMESTAMP = Field("_time", "time", ("_time",), unit="us")
_KEYS_FOR_FILES = ("time", "delimiter", "header", "decimal", "date_order")


class Stream:
    def __init__(
        self, name: str, config: streams.Stream, source: AnySource | None = None, is_stamped: bool = False
    ) -> None:
        """`is_stamped` says that its JSON has the event's time under `_time`, as the bridge's does."""
        self.name, self.config = name, config
        declaration = Declaration(name, config, source)
        self.pattern, self.fields, self._filter = declaration.pattern, declaration.fields, declaration.filter
        self.filtered_paths = self._filter.paths if self._filter else []
        self.columns: Columns = {field.name: field.kind for field in self.fields}
        self.has_timestamps, self._declared = declaration.has_timestamps or is_stamped, declaration.declared
        self.has_clock = self.has_timestamps or config.time is not None
        self._splitter = declaration.splitter()
        self._ignored = [TopicPattern(text) for text in config.ignore]
        with located(f"streams.{name}.topic"):
            self.sparkplug = (
                Topics(self.pattern, self._ignored) if self.pattern and config.format == "sparkplug" else None
            )
        # What it subscribes to.
        self.read = self.sparkplug.read if self.sparkplug else self.pattern
        # Whether a message may give no event, or several.
        self.is_split = bool(self._splitter or self.sparkplug)
        captured = len(declaration.captures)
        self._captured, self._stamp = self.fields[:captured], [_TIMESTAMP] * (declaration.is_from_bridge or is_stamped)
        self._with_topic = JsonFormat(self.fields[captured:] + self._stamp)
        self._without_topic = JsonFormat(self.fields + self._stamp)

    @cached_property
    def table(self) -> "Stream":
        """For rows that have the fields' final values under their names, as a table in a file does."""
        if not self.is_split and not any(field.scaling or field.packed for field in self.fields):
            return self
        kept = {"type", "required", "default", "unit", "zone", "column"}
        fields = {name: field.model_dump(include=kept, exclude_none=True) for name, field in self._declared.items()}
        for field in fields.values():
            if self.config.format != "csv" and field["type"] == "time":
                field.pop("unit", None)
        options = {key: getattr(self.config, key) for key in _KEYS_FOR_FILES}
        config = streams.Stream.model_validate({"fields": fields, "id": self.config.id, **options})
        return Stream(self.name, config, is_stamped=self.has_timestamps)

    @property
    def clock(self) -> Field | None:
        """What gives a JSON payload's event time."""
        return next((field for field in self.fields + self._stamp if field.name in (self.config.time, "_time")), None)

    @property
    def takes_lists(self) -> bool:
        """Whether a JSON list is one message, and not several."""
        explode = self.config.explode or ""
        return self.config.format != "json" or explode == "$" or explode.startswith(("$[", "["))

    def route(self, topic: str) -> Captures | None:
        """None if the stream does not read the topic."""
        if self.sparkplug:
            return () if Address.of(topic) and self.sparkplug.read.match(topic) is not None else None
        if self._ignored and any(pattern.match(topic) is not None for pattern in self._ignored):
            return None
        return self.pattern.match(topic) if self.pattern else ()

    def split(self, payload: bytes, arrived: int, most_events: int) -> list[Part]:
        if self.sparkplug:
            return [Part(None, fault="a Sparkplug message needs its topic")]
        try:
            return self.wanted((self._splitter or whole)(payload, arrived, most_events))
        except EventError as error:
            return [Part(None, fault=str(error))]

    def wanted(self, parts: list[Part]) -> list[Part]:
        return list(filter(self._filter.passes, parts)) if self._filter else parts

    def decode(self, captures: Sequence[Captures] | None, payloads: Sequence[bytes]) -> Decoded:
        """For JSON with one event a message. Without a topic, captures are ordinary fields."""
        faults: dict[int, str] = {}
        columns = (self._without_topic if captures is None else self._with_topic).decode(payloads, faults)
        return self._finished(captures, columns, faults)

    def decode_parts(self, captures: Sequence[Captures] | None, parts: Sequence[Part]) -> Decoded:
        faults = {at: part.fault for at, part in enumerate(parts) if part.fault}
        columns = [
            convert_each(field, [follow(part.body, field.path, ABSENT) for part in parts], faults)
            for field in self.fields[0 if captures is None else len(self._captured) :] + self._stamp
        ]
        if self.has_timestamps and not self._stamp:
            columns.append([part.time for part in parts])
        return self._finished(captures, columns, faults)

    def _finished(
        self, captures: Sequence[Captures] | None, columns: list[Sequence[Any]], faults: dict[int, str]
    ) -> Decoded:
        if captures is not None:
            columns[:0] = [
                values if field.kind == "text" else convert_each(field, values, faults)
                for field, values in zip(self._captured, zip(*captures, strict=True), strict=True)
            ]
        for place, field in enumerate(self.fields):
            if self.has_timestamps and field.kind == "time" and self._declared[field.name].path is None:
                columns[place] = or_else(columns[place], columns[-1])
            if field.required and None in (values := columns[place]):
                for at in (at for at, value in enumerate(values) if value is None):
                    faults.setdefault(at, f"field `{field.name}` is missing or null, and is required")
        return columns, faults


def or_else(values: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    if None not in values:
        return values
    return [other if value is None else value for value, other in zip(values, others, strict=True)]
