"""`STREAM=PATH` arguments: the files that they name, read as events in order of time."""

import re
import resource
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from pathlib import Path
from time import time_ns
from typing import Any

import msgspec

from gateway.decode.formats.delimited import plain_name
from gateway.decode.json_format import parse_json
from gateway.decode.paths import JsonPath, follow, place
from gateway.decode.stream import Stream
from gateway.errors import ConfigError, EventError, GatewayError, suggest
from gateway.files.drained import Drained, drained_rows, recognise
from gateway.files.merging import merged
from gateway.files.messages import holds_messages, read_messages, rows_of_csv, rows_of_message
from gateway.files.parquet import ParquetFile, is_parquet
from gateway.files.patterns import captured_names, find_files, partition_of
from gateway.files.routine import MICROSECONDS_UNMISTAKABLE
from gateway.files.tabular import TabularFile
from gateway.files.text import open_text, share_read
from gateway.times import DAY, EARLIEST, LATEST, parse_duration

_LINES_BETWEEN_REPORTS = 1_000


@dataclass(eq=False)
class Recording:
    stream: Stream
    path: Path
    # Fields whose values come from the path.
    given: Mapping[str, str | None]
    delay: int = 0
    # All the `key=value` folders that it lies in, fields or not.
    partition: Mapping[str, str | None] = field(default_factory=dict)
    # The stream as it is configured, if `stream` is its `table`.
    configured: Stream | None = None
    # Those of `given` that the pattern names.
    captured: Mapping[str, str] = field(default_factory=dict)
    drained: Drained | None = None
    share_read: float = 0.0

    def advance(self, share: float) -> None:
        self.share_read = share


class Record(msgspec.Struct, gc=False):
    """`body` is None for a line that is no event. Then `fault` says why, and `payload` is the line."""

    recording: Recording
    line: int
    arrival: int
    body: Any
    payload: bytes
    fault: str | None = None
    # If the file has messages that are not simply rows: on the first row of each, the message; on the others, nothing.
    message: bytes | None = None
    # If a drain wrote it: its `_seq` and `_arrived` in that gateway.
    seq: int = 0
    arrived: int | None = None


def find_recordings(streams: Mapping[str, Stream], arguments: Sequence[str], delays: Sequence[str]) -> list[Recording]:
    return recognised(name_recordings(streams, arguments, delays))


def name_recordings(streams: Mapping[str, Stream], arguments: Sequence[str], delays: Sequence[str]) -> list[Recording]:
    """No file is opened, so those that are kept have yet to be `recognised`."""
    postponed = {}
    for stream, duration in (_split(streams, argument, "7d") for argument in delays):
        try:
            postponed[stream.name] = parse_duration(duration)
        except ValueError as error:
            raise ConfigError(str(error), key="--delay") from None
    return [
        recording
        for stream, pattern in (_split(streams, argument, "readings.csv") for argument in arguments)
        for recording in _expand(stream, pattern, postponed.get(stream.name, 0))
    ]


def allow_many_open_files() -> None:
    """Files whose times overlap are all open at once, and there may be one for each device."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def recognised(recordings: Sequence[Recording]) -> list[Recording]:
    """Notes which files a drain wrote. Of a lake that has other sources too, only the stream's own files are kept."""
    sources = defaultdict[str, set[str]](set)
    for recording in recordings:
        with reading(recording.path):
            recording.drained = recognise(recording.path)
        if recording.drained:
            recording.given = recording.captured
            sources[recording.stream.name].add(recording.drained.label.source.lower())
    for name, found in sources.items():
        if len(found) > 1 and name.lower() not in found:
            cause = f"the files for `{name}` were drained from several sources: {', '.join(sorted(found))}"
            raise ConfigError(cause, "Name the folder of one.")
    return [
        each
        for each in recordings
        if not each.drained
        or len(sources[each.stream.name]) == 1
        or each.drained.label.source.lower() == each.stream.name.lower()
    ]


def merged_records(recordings: Sequence[Recording], warn: Callable[[str], None]) -> Iterator[Record]:
    """Each file in its own order, and the files interleaved by time. What one gateway drained counts as one file."""
    # Other files know nothing of when their rows arrived.
    by_arrival = all(each.drained and not each.delay for each in recordings)
    warn = cache(warn)
    gateways = defaultdict[tuple[str, int], list[Recording]](list)
    sequences = []
    for recording in recordings:
        if recording.drained:
            gateways[recording.drained.label.gateway, recording.delay].append(recording)
        elif first := next(_records(recording, warn), None):
            sequences.append((first.arrival, _without_spikes(_records(recording, lambda _: None))))
            recording.advance(0.0)
        else:
            warn(f"{recording.path} has no rows")
    sequences += [(EARLIEST, _without_spikes(_as_taken(files, by_arrival, warn))) for files in gateways.values()]
    yield from merged(sequences, attrgetter("arrival"))


def _as_taken(recordings: Sequence[Recording], by_arrival: bool, warn: Callable[[str], None]) -> Iterator[Record]:
    """One gateway's runs, one after another. After a restore, a run uses numbers that an earlier one had."""
    runs = defaultdict[str, list[tuple[Drained, Recording]]](list)
    for drained, recording in sorted(
        ((each.drained, each) for each in recordings if each.drained),
        key=lambda pair: (pair[0].first_seq, pair[0].first_arrived),
    ):
        runs[drained.label.origin].append((drained, recording))
    for files in runs.values():
        sequences = ((drained.first_seq, _drained_records(each, by_arrival, warn)) for drained, each in files)
        yield from merged(sequences, attrgetter("seq"))


def _drained_records(recording: Recording, by_arrival: bool, warn: Callable[[str], None]) -> Iterator[Record]:
    stream, encode = recording.stream, msgspec.json.Encoder().encode
    given = [(field.path, recording.given[field.name]) for field in stream.fields if field.name in recording.given]

    def warn_of(missing: list[str]) -> None:
        if missing:
            warn(f"some files of `{stream.name}` have no column for {', '.join(missing)}; they are NULL")

    with reading(recording.path):
        rows = drained_rows(recording.path, stream, recording.given, recording.advance, warn_of)
        for line, (seq, time, arrived, body) in enumerate(rows, 1):
            for path, value in given:
                body = place(body, path, value)
            arrival = min(max((arrived if by_arrival else time) + recording.delay, EARLIEST), LATEST)
            yield Record(recording, line, arrival, body, encode(body), None, None, seq, arrived)


def _without_spikes(records: Iterator[Record]) -> Iterator[Record]:
    """A row whose time is far ahead of both its neighbours' arrives with them, and does not hold up its file."""
    if (held := next(records, None)) is None:
        return
    before = held.arrival
    for following in records:
        if held.arrival - DAY > following.arrival and held.arrival - DAY > before:
            held.arrival = before
        yield held
        before, held = held.arrival, following
    yield held


def _split(streams: Mapping[str, Stream], argument: str, example: str) -> tuple[Stream, str]:
    name, has_equals, value = argument.partition("=")
    if not has_equals:
        raise ConfigError(
            f'"{argument}" does not name a stream', f"Write it as {next(iter(streams), 'STREAM')}={example}."
        )
    if name not in streams:
        raise ConfigError(f"there is no stream `{name}`", suggest(name, streams))
    return streams[name], value


def _expand(stream: Stream, pattern: str, delay: int) -> Iterator[Recording]:
    for name in captured_names(pattern):
        if name not in stream.columns:
            raise ConfigError(
                f"`{name}`, in {pattern}, is not a field of `{stream.name}`", suggest(name, stream.columns)
            )
    fields = {plain_name(name): name for name in stream.columns}
    for path, captured in find_files(pattern):
        partition = {fields.get(plain_name(key), key): value for key, value in partition_of(path).items()}
        given = {name: value for name, value in partition.items() if name in stream.columns}
        configured = None if stream.table is stream else stream
        yield Recording(stream.table, path, given | captured, delay, partition, configured, captured)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise GatewayError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _records(recording: Recording, warn: Callable[[str], None]) -> Iterator[Record]:
    stream = recording.stream
    fields = {field.name: field for field in stream.fields}
    clock, arrival = stream.clock, EARLIEST
    given = [(fields[name].path, value) for name, value in recording.given.items()]
    is_as_stored = MICROSECONDS_UNMISTAKABLE if clock and clock.unit in (None, "us") else range(0)
    encode = msgspec.json.Encoder().encode
    with reading(recording.path):
        for line, body, message in _rows(recording, warn):
            if type(body) is tuple:
                yield Record(recording, line, arrival, None, body[0].encode(), body[1], message)
                continue
            for path, value in given:
                body = place(body, path, value)
            if clock:
                time = follow(body, clock.path)
                if type(time) is not int or time not in is_as_stored:
                    try:
                        time = clock.convert(time)
                    except EventError:
                        time = None
                arrival = arrival if time is None else time + recording.delay
            yield Record(recording, line, arrival, body, encode(body), None, message)
    recording.advance(1.0)


def _rows(recording: Recording, warn: Callable[[str], None]) -> Iterator[tuple[int, Any, bytes | None]]:
    stream, path, start = recording.configured, recording.path, ""
    if stream and not is_parquet(path):
        with open_text(path) as file:
            start = file.read(4_096).lstrip()
    if stream and start and holds_messages(stream, path, start):
        now = time_ns() // 1_000
        for line, message in read_messages(stream, path, start):
            for number, row in enumerate(rows_of_message(stream, message, recording.given, now)):
                yield line, row, b"" if number else message
        return
    rows = bodies(recording, warn)
    if stream and stream.config.format == "csv" and start and not start.startswith("{"):
        rows = rows_of_csv(stream, rows)
    for line, row in rows:
        yield line, row, None


def bodies(recording: Recording, warn: Callable[[str], None]) -> Iterator[tuple[int, Any]]:
    """Each row's line number, and either what a device would have sent, or its text and what is wrong with it."""
    if is_parquet(recording.path):
        parquet = ParquetFile(recording.path, recording.stream, recording.given, recording.advance)
        _warn_of_missing(recording, parquet.missing, warn)
        return iter(parquet)
    with open_text(recording.path) as file:
        start = file.read(4_096).lstrip()
    if not start:
        return iter(())
    is_list = bool(re.match(r"\[\s*[{\]]", start))
    if is_list or re.match(r"(?>(?:(?:#|//|```).*+\s++)*)\{", start):
        return _json_bodies(recording, is_list)
    table = TabularFile(recording.path, recording.stream, recording.given, recording.advance)
    _warn_of_missing(recording, table.missing, warn)
    paths = {field.name: field.path for field in recording.stream.fields}
    return iter(table) if all(path == (name,) for name, path in paths.items()) else _nested(table, paths)


def _warn_of_missing(recording: Recording, missing: Sequence[str], warn: Callable[[str], None]) -> None:
    if missing:
        warn(f"{recording.path} has no column for {', '.join(missing)}; they are NULL")


def _nested(table: TabularFile, paths: Mapping[str, JsonPath]) -> Iterator[tuple[int, Any]]:
    for line, row in table:
        body: Any = row
        if isinstance(row, dict):
            body = None
            for name, value in row.items():
                body = place(body, paths[name], value)
        yield line, body


def _json_bodies(recording: Recording, is_list: bool) -> Iterator[tuple[int, Any]]:
    path = recording.path
    with open_text(path) as file:
        if is_list:
            try:
                yield from enumerate(parse_json(file.read().encode()), 1)
            except EventError as error:
                raise GatewayError(f"{path}: {error}") from None
            return
        for line, text in enumerate(file, 1):
            if not line % _LINES_BETWEEN_REPORTS:
                recording.advance(share_read(file))
            if text := text.strip():
                try:
                    body = parse_json(text.encode())
                    yield line, body if isinstance(body, dict) else (text, "the line is not a JSON object")
                except EventError as error:
                    yield line, (text, str(error))
