"""Files of messages as a device sent them, one a line, for streams whose messages are not simply their rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from gateway.decode.json_format import parse_json
from gateway.decode.parts import Part
from gateway.decode.stream import Stream
from gateway.errors import EventError, GatewayError
from gateway.files.text import open_text
from gateway.values import Columns, for_json

_MOST_EVENTS = 1_000_000
_SPANS_LINES = re.compile(r"[\[{]\s*\n|\[\s*\{[^\n\]]*\n")
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet"}


def holds_messages(stream: Stream, path: Path, start: str) -> bool:
    """Otherwise it is a table, or JSON Lines, of the fields' final values. `start` is how its text begins."""
    config, is_json = stream.config, start.startswith(("{", "["))
    if config.format == "json":
        return is_json
    if config.format == "senml":
        return start.startswith("[")
    if config.format == "csv" or is_json or _TABLE_SUFFIXES.intersection(path.suffixes):
        return False
    if config.format == "sparkplug" or (config.format == "binary" and config.encoding in (None, "raw")):
        raise GatewayError(f"{path}: lines cannot hold {config.format} messages\n  Give a table of the fields' values.")
    return True


def read_messages(stream: Stream, path: Path, start: str) -> Iterator[tuple[int, bytes]]:
    with open_text(path) as file:
        if start.startswith("[") and not stream.takes_lists:
            try:
                yield from enumerate(map(msgspec.json.encode, parse_json(file.read().encode())), 1)
            except EventError as error:
                raise GatewayError(f"{path}: {error}") from None
        elif stream.config.format in ("json", "senml") and _SPANS_LINES.match(start):
            yield 1, file.read().encode()
        else:
            yield from ((number, text.encode()) for number, line in enumerate(file, 1) if (text := line.strip()))


def rows_of_message(stream: Stream, message: bytes, given: Mapping[str, Any], now: int) -> Iterator[Any]:
    """For each event its fields' final values, or else its text and what is wrong with it."""
    parts = stream.split(message, now, _MOST_EVENTS)
    captured = {field.path[0]: given[field.name] for field in stream.fields if field.name in given and field.path}
    for part in (part for part in parts if type(part.body) is dict):
        part.body = part.body | captured
    columns, faults = stream.decode_parts(None, parts)
    kinds: Columns = stream.columns | ({"_time": "time"} if stream.has_timestamps else {})
    for at, (part, *values) in enumerate(zip(parts, *map(for_json, kinds.values(), columns), strict=True)):
        if at in faults:
            yield (part.alone() if part.alone else message).decode(errors="replace"), faults[at]
        else:
            yield dict(zip(kinds, values, strict=True))


def rows_of_csv(stream: Stream, rows: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """A CSV file for a stream of that format is what its device sent, so it is filtered and scaled."""
    scaled = [field for field in stream.fields if field.scaling]
    for line, row in rows:
        if type(row) is not dict:
            yield line, row
        elif stream.wanted([Part(row)]):
            try:
                yield (
                    line,
                    row | {f.name: for_json(f.kind, [f.convert(row[f.name])])[0] for f in scaled if f.name in row},
                )
            except EventError as error:
                yield line, (msgspec.json.encode(row).decode(), str(error))
