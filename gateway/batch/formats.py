"""Stored rows as JSON Lines, CSV or Parquet."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, BinaryIO

import msgspec

from gateway.values import Columns, Kind, for_json, is_waveform
from gateway.waveforms.samples import unpack

Rows = Sequence[Sequence[Any]]

# A spreadsheet would run a cell that begins with one of these as a formula.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
# Whichever delimiter the spreadsheet splits at, it finds no formula inside a cell.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]').search
_ROWS_PER_GROUP = 65_536
_BYTES_PER_GROUP = 64 * 2**20


def _as_text(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if type(value) is bytes else value


def _shown(columns: Columns, rows: Rows) -> list[Sequence[Any]]:
    return [
        list(map(_as_text, values)) if kind == "any" else for_json(kind, values)
        for kind, values in zip(columns.values(), zip(*rows, strict=True), strict=False)
    ]


def _json_lines(columns: Columns, rows: Rows, is_first: bool) -> bytes:
    names = list(columns)
    shown = zip(*_shown(columns, rows), strict=True)
    return msgspec.json.Encoder().encode_lines([dict(zip(names, row, strict=True)) for row in shown])


def _as_cell(value: Any) -> str:
    if isinstance(value, list):
        return f'"{msgspec.json.encode(value).decode()}"'
    if not isinstance(value, str | bytes):
        return msgspec.json.encode(value).decode().replace("null", "")
    text: str = _as_text(value)
    if text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES(text) else text


def _as_cells(values: Sequence[Any]) -> Iterable[str]:
    if set(map(type, values)) <= {int, float, bool, type(None)}:
        # Several times as fast as printing each number.
        return msgspec.json.encode(values)[1:-1].decode().replace("null", "").split(",")
    return map(_as_cell, values)


def _delimited(delimiter: str, columns: Columns, rows: Rows, is_first: bool) -> bytes:
    head = delimited_rows(delimiter, [list(columns)]) if is_first else b""
    return head + _joined(delimiter, _shown(columns, rows))


def delimited_rows(delimiter: str, rows: Rows) -> bytes:
    """Of values that are already as JSON shows them."""
    return _joined(delimiter, zip(*rows, strict=True))


def _joined(delimiter: str, columns: Iterable[Sequence[Any]]) -> bytes:
    lines = map(delimiter.join, zip(*map(_as_cells, columns), strict=True))
    # A lone empty cell would be taken for a blank line.
    return "".join([(line or '""') + "\r\n" for line in lines]).encode()


# Each is given the columns, some rows, and whether those are the first.
TEXT_FORMATS: dict[str, Callable[[Columns, Rows, bool], bytes]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_lines,
    ".csv": partial(_delimited, ","),
    ".tsv": partial(_delimited, "\t"),
}


def write_parquet(file: BinaryIO, columns: Columns, blocks: Iterable[Rows]) -> None:
    import pyarrow
    import pyarrow.parquet

    types = {
        "int": pyarrow.int64(),
        "float": pyarrow.float64(),
        "text": pyarrow.string(),
        "bool": pyarrow.bool_(),
        "time": pyarrow.timestamp("us", "UTC"),
        "floats": pyarrow.list_(pyarrow.float32()),
    }
    schema = pyarrow.schema([(name, types[kind]) for name, kind in columns.items()])
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        group = []
        for rows in blocks:
            typed = list(map(_typed, columns.values(), zip(*rows, strict=True)))
            group.append(pyarrow.record_batch(typed, schema=schema))
            if sum(map(len, group)) >= _ROWS_PER_GROUP or _waveform_bytes(group, columns) >= _BYTES_PER_GROUP:
                writer.write_table(pyarrow.Table.from_batches(group))
                group = []
        if group:
            writer.write_table(pyarrow.Table.from_batches(group))


def _waveform_bytes(batches: Sequence[Any], columns: Columns) -> int:
    return sum(batch[name].nbytes for name, kind in columns.items() if kind == "floats" for batch in batches)


def _typed(kind: Kind, values: Sequence[Any]) -> Any:
    if kind == "floats":
        import pyarrow

        # As in pandas, NaN becomes null.
        samples = [unpack(value) if is_waveform(value) else None for value in values]
        return pyarrow.array(samples, pyarrow.list_(pyarrow.float32()), from_pandas=True)
    converters: dict[Kind, Callable[[Any], Any]] = {"float": float, "bool": bool, "int": int, "time": round}
    convert: Callable[[Any], Any] = converters.get(kind, lambda value: str(_as_text(value)))
    return [None if value is None else convert(value) for value in values]
