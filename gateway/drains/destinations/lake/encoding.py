"""A parcel's rows as Parquet files in memory, one for each partition."""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from gateway.drains.destination import ROW_ID, Page
from gateway.drains.destinations.lake.partitions import ELSEWHERE, MOST_PARTITIONS, Grain, numbers_of
from gateway.values import Columns, Kind
from gateway.waveforms.samples import SAMPLE, unpack

_BYTES_PER_GROUP = 16 * 2**20
# Past 16,384 different numbers, a dictionary costs more than it saves.
_DICTIONARY_BYTES = 2**17
_TYPES = {
    "int": pyarrow.int64(),
    "float": pyarrow.float64(),
    "text": pyarrow.string(),
    "bool": pyarrow.bool_(),
    "time": pyarrow.timestamp("us", "UTC"),
    "floats": pyarrow.list_(pyarrow.float32()),
}


# Its own allocator holds on to tens of MiB between parcels.
pyarrow.set_memory_pool(pyarrow.system_memory_pool())


class _NoPandas:
    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "pandas":
            raise ImportError(name)


# For its first array pyarrow imports pandas, which is large, if that is installed. It remembers a failure.
sys.meta_path.insert(0, _finder := _NoPandas())
try:
    pyarrow.array([], pyarrow.int64())
finally:
    sys.meta_path.remove(_finder)


class Encoder:
    """For one parcel."""

    def __init__(self, columns: Columns, label: dict[bytes, bytes], compression: str) -> None:
        self._columns, self._compression = columns, compression
        self._schema = pyarrow.schema([(name, _TYPES[kind]) for name, kind in columns.items()], label)
        self._files: dict[int, tuple[Any, Any]] = {}

    def encode(self, pages: Iterable[Page], grain: Grain, allowed: Collection[int] | None) -> dict[int, memoryview]:
        """By partition. If `allowed` is None, partitions are taken as they come, until there are too many."""
        group, size = [], 0
        for page in pages:
            group.append(pyarrow.record_batch(list(map(_array, self._columns.values(), page)), schema=self._schema))
            if (size := size + group[-1].nbytes) >= _BYTES_PER_GROUP:
                self._share_out(group, grain, allowed)
                group, size = [], 0
        if group:
            self._share_out(group, grain, allowed)
        files = {}
        while self._files:
            number, (writer, sink) = self._files.popitem()
            writer.close()
            files[number] = memoryview(sink.getvalue()).cast("B")
        return files

    def _share_out(self, group: list[Any], grain: Grain, allowed: Collection[int] | None) -> None:
        table = pyarrow.Table.from_batches(group)
        times = np.concatenate([np.frombuffer(each["_time"].buffers()[1], np.int64, len(each)) for each in group])
        numbers = numbers_of(grain, times)
        found, counts = np.unique(numbers, return_counts=True)
        if allowed is None:
            # The fullest first, so that stray times do not crowd out true ones.
            new = [each for each in found[np.argsort(-counts, kind="stable")].tolist() if each not in self._files]
            allowed = [each for each in [*self._files, *new] if each != ELSEWHERE][:MOST_PARTITIONS]
        numbers[~np.isin(numbers, list(allowed))] = ELSEWHERE
        if (numbers[1:] < numbers[:-1]).any():
            order = np.argsort(numbers, kind="stable")
            table, numbers = table.combine_chunks().take(order), numbers[order]
        for number, start, count in zip(*np.unique(numbers, return_index=True, return_counts=True), strict=True):
            self._writer(int(number)).write_table(table.slice(start, count))

    def _writer(self, number: int) -> Any:
        if number not in self._files:
            rising = {name: "DELTA_BINARY_PACKED" for name, kind in self._columns.items() if kind == "time"}
            rising |= {"_seq": "DELTA_BINARY_PACKED", ROW_ID: "DELTA_BYTE_ARRAY"}
            repeating = [
                f"{name}.list.element" if kind == "floats" else name
                for name, kind in self._columns.items()
                if name not in rising
            ]
            sink = pyarrow.BufferOutputStream()
            writer = pyarrow.parquet.ParquetWriter(
                sink,
                self._schema,
                compression=self._compression,
                use_dictionary=repeating,
                column_encoding=rising,
                dictionary_pagesize_limit=_DICTIONARY_BYTES,
            )
            self._files[number] = writer, sink
        return self._files[number][0]


def _array(kind: Kind, values: Sequence[Any]) -> Any:
    if kind == "bool":
        return pyarrow.array([None if value is None else value != 0 for value in values], _TYPES[kind])
    if kind != "floats":
        return pyarrow.array(values, _TYPES[kind])
    samples = unpack(b"".join(filter(None, values)))
    offsets = np.cumsum([0, *(len(value or b"") // SAMPLE.itemsize for value in values)], dtype=np.int32)
    is_null = pyarrow.array([value is None for value in values], pyarrow.bool_())
    return pyarrow.ListArray.from_arrays(offsets, pyarrow.array(samples, mask=np.isnan(samples)), mask=is_null)
