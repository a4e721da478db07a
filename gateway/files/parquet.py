"""Reading Parquet. pyarrow is heavy, so it is imported only once such a file is met."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC
from gzip import GzipFile
from pathlib import Path
from typing import Any

from gateway.decode.fields import Field
from gateway.decode.paths import follow, place
from gateway.decode.stream import Stream
from gateway.errors import GatewayError
from gateway.files.columns import SettingNeeded, check_header, find_places
from gateway.files.routine import reads_as_microseconds
from gateway.files.text import open_bytes
from gateway.times import format_time

_ROWS_PER_BLOCK = 1_024
_WAVEFORM_ROWS_PER_BLOCK = 32
_BUFFER_BYTES = 256 * 1024


def is_parquet(path: Path) -> bool:
    with open_bytes(path) as file:
        start = file.read(5)
    # A CSV file may begin with a column named PAR1, but not with a control character after that.
    return start[:4] == b"PAR1" and start[4:] not in (b"\t", b"\r", b"\n") and start[4:] < b" "


class ParquetFile:
    """Gives each row's number and its fields' values."""

    def __init__(self, path: Path, stream: Stream, given: Collection[str], advance: Callable[[float], None]) -> None:
        self._path, self._advance = path, advance
        with open_parquet(self._path) as file:
            header = file.schema_arrow.names
        fields = [field for field in stream.fields if field.name not in given]
        has_waveforms = any(field.kind == "floats" for field in fields)
        self._rows_per_block = _WAVEFORM_ROWS_PER_BLOCK if has_waveforms else _ROWS_PER_BLOCK
        places = find_places(stream, fields, header)
        # A field with a `path` may lie inside a column of structs or lists.
        self._nested = [field for field in fields if field.name not in places and field.path[0] in header]
        self._flat = [(field, header[places[field.name]]) for field in fields if field.name in places]
        if not self._flat and not self._nested:
            cause = f"{path}: no column names a field of `{stream.name}`: {', '.join(header)[:300]}"
            raise SettingNeeded(cause, "Give each field its `column`.")
        fields = [field for field in fields if field not in self._nested]
        check_header(stream, fields, header, str(path))
        self.missing = [field.name for field in fields if field.name not in places]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        paths = [field.path for field, _ in self._flat] + [field.path for field in self._nested]
        keys = [path[0] for path in paths]
        is_flat = all(len(path) == 1 and isinstance(path[0], str) for path in paths)
        wanted = list({name for _, name in self._flat} | {str(field.path[0]) for field in self._nested})
        with open_parquet(self._path) as file:
            done = 0
            for block in file.iter_batches(self._rows_per_block, columns=wanted, use_threads=False):
                columns = [column_values(block[name], field) for field, name in self._flat]
                for field in self._nested:
                    columns.append([follow(each, field.path[1:]) for each in block[field.path[0]].to_pylist()])
                for row in zip(*columns, strict=True):
                    done += 1
                    body: Any = dict(zip(keys, row, strict=True)) if is_flat else None
                    for path, value in () if is_flat else zip(paths, row, strict=True):
                        body = place(body, path, value)
                    yield done, body
                self._advance(done / max(1, file.metadata.num_rows))


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        source: Any = stack.enter_context(open_bytes(path))
        if isinstance(source, GzipFile):
            # Parquet is read by seeking, which gzip can do only by starting over.
            packed, source = source, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, source)
        try:
            yield pyarrow.parquet.ParquetFile(
                source, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise GatewayError(f"{path} cannot be read as Parquet: {error}") from None


def column_values(column: Any, field: Field) -> list[Any]:
    """As JSON would hold them."""
    import pyarrow
    from pyarrow import types

    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if types.is_timestamp(kind) or (types.is_date(kind) and field.kind == "time"):
        zone = getattr(kind, "tz", None)
        counts = column.cast(pyarrow.timestamp("us", zone), safe=False).cast(pyarrow.int64()).to_pylist()
        return _times(counts, field, has_zone=zone is not None)
    if types.is_list(kind) and types.is_float32(kind.value_type):
        from gateway.waveforms.samples import as_list

        waveforms = (each.values.to_numpy(zero_copy_only=False) if each.is_valid else None for each in column)
        return [None if samples is None else as_list(samples.tobytes()) for samples in waveforms]
    if types.is_float32(kind):
        # By way of text, so that 0.1 stays 0.1.
        column = column.cast(pyarrow.string()).cast(pyarrow.float64())
    elif types.is_decimal(kind) or types.is_date(kind) or types.is_time(kind):
        column = column.cast(pyarrow.string())
    elif types.is_duration(kind):
        column = column.cast(pyarrow.duration("us"), safe=False).cast(pyarrow.int64())
    values: list[Any] = column.to_pylist()
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return [None if value is None else value.decode(errors="backslashreplace") for value in values]
    return values


def _times(counts: list[int | None], field: Field, has_zone: bool) -> list[Any]:
    known = [count for count in counts if count is not None]
    is_utc = has_zone or field.zone is UTC
    if known and field.kind == "time" and is_utc and reads_as_microseconds(field, min(known), max(known)):
        return counts
    # Without its Z, a time is read in the field's zone.
    return [
        None if count is None else str(format_time(count)).removesuffix("" if has_zone else "Z") for count in counts
    ]
