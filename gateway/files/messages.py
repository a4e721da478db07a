"""Files of messages as a device sent them, one a line, for streams whose messages are not simply their rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from gateway.decode.fields import ABSENT
from gateway.decode.formats.delimited import plain_name
from gateway.decode.json_format import parse_json
from gateway.decode.parts import Part
from gateway.decode.paths import follow
from gateway.decode.stream import Stream
from gateway.errors import EventError, GatewayError
from gateway.files.columns import declared_column
from gateway.files.text import open_text
from gateway.values import Columns, for_json

_MOST_EVENTS = 1_000_000
_SPANS_LINES = re.compile(r"[\[{]\s*\n|\[\s*\{[^\n\]]*\n")
_JSON_LINE = re.compile(r'\s*(\{\s*("|\}|$)|\[\s*(\{|\]|$))')
_LINES_LOOKED_AT = 50
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet"}


def holds_messages(stream: Stream, path: Path, start: str) -> bool:
    """Otherwise it is a table, or JSON Lines, of the fields' final values. `start` is how its text begins."""
    config, lines = stream.config, list(filter(str.strip, start.splitlines()))[:_LINES_LOOKED_AT]
    # A comment, or the piece of a line with which a capture begins, may come first.
    json_starts = [line.lstrip()[0] for line in lines if _JSON_LINE.match(line)]
    if config.format == "json":
        return bool(json_starts) or start.startswith(("{", "["))
    if config.format == "senml":
        return json_starts[:1] == ["["]
    is_text = config.format != "sparkplug" and (config.format != "binary" or config.encoding not in (None, "raw"))
    if _JSON_LINE.match(lines[0]) or (json_starts and not any(_is_event(stream, line) for line in lines)):
        return False
    if config.format == "csv" or _TABLE_SUFFIXES.intersection(path.suffixes):
        if not is_text or _names_a_field(stream, lines[0]):
            return False
        may_have_title = any(_names_a_field(stream, line) for line in lines)
        return any(_is_event(stream, line) for line in lines[: 1 if may_have_title else None])
    if not is_text:
        raise GatewayError(f"{path}: lines cannot hold {config.format} messages\n  Give a table of the fields' values.")
    return True


def _names_a_field(stream: Stream, line: str) -> bool:
    names = {plain_name(str(declared_column(stream, field) or "")) for field in stream.fields}
    names = {name for name in names | set(map(plain_name, stream.columns)) if name and not name.isdecimal()}
    return not names.isdisjoint(map(plain_name, re.split(f"[,;\t|{re.escape(stream.config.delimiter or '')}]", line)))


def _is_event(stream: Stream, line: str) -> bool:
    parts = stream.split(line.encode(), 0, _MOST_EVENTS)
    try:
        for part in parts:
            for field in stream.fields:
                field.convert(follow(part.body, field.path, ABSENT))
    except EventError:
        return False
    return bool(parts) and not any(part.fault for part in parts)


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
            # Padding stays, as a `regex` may count on it.
            yield from ((number, line.rstrip("\r\n").encode()) for number, line in enumerate(file, 1) if line.strip())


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
    """A CSV file for a stream of that format is what its device sent, so it is filtered, scaled and given defaults."""
    scaled = [field for field in stream.fields if field.scaling]
    defaulted = {field.name for field in stream.fields if field.default is not None}
    for line, row in rows:
        if type(row) is not dict:
            yield line, row
        elif stream.wanted([Part(row)]):
            for name in defaulted:
                if row.get(name, ABSENT) in (None, ""):
                    del row[name]
            try:
                values = {f.name: for_json(f.kind, [f.convert(row[f.name])])[0] for f in scaled if f.name in row}
                yield line, row | values
            except EventError as error:
                yield line, (msgspec.json.encode(row).decode(), str(error))
