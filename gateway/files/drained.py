"""Parquet files that a drain wrote. They hold the fields' final values under their names, in the order of arrival."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gateway.config import streams
from gateway.decode.paths import place
from gateway.decode.stream import Stream
from gateway.errors import GatewayError
from gateway.files.label import LABEL_KEY, Label
from gateway.files.parquet import column_values, is_parquet, open_parquet

# Small, because all the partitions of one span are open at once.
_ROWS_PER_BLOCK = 512
_WAVEFORM_ROWS_PER_BLOCK = 16


class Drained(NamedTuple):
    label: Label
    first_seq: int
    first_arrived: int


class DrainedRow(NamedTuple):
    seq: int
    time: int
    arrived: int
    body: Any


def recognise(path: Path) -> Drained | None:
    if not is_parquet(path):
        return None
    with open_parquet(path) as file:
        try:
            label = msgspec.json.decode((file.metadata.metadata or {})[LABEL_KEY], type=Label)
        except (KeyError, ValueError):
            return None
        names = file.schema_arrow.names
        # Tools that copy some columns of a file may copy its label too.
        if not {"_seq", "_time"} <= {*names}:
            return None
        for block in file.iter_batches(1, columns=_own_columns(names), use_threads=False):
            seqs, _, arrivals = _counts(block)
            return Drained(label, seqs[0], arrivals[0])
    return None


def as_stored(stream: Stream) -> Stream:
    """Reads the fields' final values under their own names."""
    fields = {
        name: {"type": kind, "path": name, "unit": "us" if kind == "time" else None}
        for name, kind in stream.columns.items()
    }
    config = streams.Stream.model_validate({"fields": fields, "time": stream.config.time, "id": stream.config.id})
    return Stream(stream.name, config, is_stamped=stream.has_timestamps)


def drained_rows(
    path: Path,
    stream: Stream,
    given: Collection[str],
    advance: Callable[[float], None],
    warn: Callable[[list[str]], None],
) -> Iterator[DrainedRow]:
    """Each body is what `stream` decodes to the stored values. `warn` is told of the fields that have no column."""
    fields = [field for field in stream.fields if field.name not in given]
    paths = [field.path for field in fields] + [("_time",)] * stream.has_timestamps
    keys = [path[0] for path in paths if len(path) == 1 and isinstance(path[0], str)]
    size = _WAVEFORM_ROWS_PER_BLOCK if "floats" in stream.columns.values() else _ROWS_PER_BLOCK
    with open_parquet(path) as file:
        header, done = file.schema_arrow.names, 0
        lowered = {name.lower(): name for name in header}
        names = {field.name: lowered[field.name.lower()] for field in fields if field.name.lower() in lowered}
        if not names:
            raise GatewayError(f"{path}: no column names a field of `{stream.name}`: {', '.join(header)[:300]}")
        warn([field.name for field in fields if field.name not in names])
        for block in file.iter_batches(size, columns=[*_own_columns(header), *names.values()], use_threads=False):
            seqs, times, arrivals = _counts(block)
            # An explicit NULL, since a field's default would fill one that is absent.
            columns = [
                column_values(block[names[field.name]], field) if field.name in names else [None] * len(block)
                for field in fields
            ]
            rows = zip(*columns, *[times] * stream.has_timestamps, strict=True)
            for seq, time, arrived, row in zip(seqs, times, arrivals, rows, strict=True):
                body: Any = dict(zip(keys, row, strict=True)) if len(keys) == len(paths) else None
                for own_path, value in () if body else zip(paths, row, strict=True):
                    body = place(body, own_path, value)
                yield DrainedRow(seq, time, arrived, body)
            advance((done := done + len(block)) / file.metadata.num_rows)


def _own_columns(header: list[str]) -> list[str]:
    return [name for name in ("_seq", "_time", "_arrived") if name in header]


def _counts(block: Any) -> list[list[int]]:
    """Only a stream's rows have `_arrived`."""
    names = ("_seq", "_time", "_arrived" if "_arrived" in block.schema.names else "_time")
    return [block[name].cast("int64").fill_null(0).to_pylist() for name in names]
