"""Printing for people and for programs."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SAMPLES_SHOWN = 6


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def as_cell(value: Any) -> str:
    """A device's text must not be able to steer the terminal."""
    if isinstance(value, str):
        return _CONTROL.sub(lambda found: repr(found[0])[1:-1], value)
    if isinstance(value, list) and len(value) > _SAMPLES_SHOWN:
        return f"{as_cell(value[:_SAMPLES_SHOWN])[:-1]},…] ({len(value):,} samples)"
    return "NULL" if value is None else msgspec.json.encode(value).decode()


class Table:
    """Aligned columns, printed as rows arrive. The first rows set the widths."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = [as_cell(column) for column in columns]
        self._widths: list[int] | None = None
        self._is_number = [False] * len(columns)

    def print(self, rows: Sequence[Sequence[Any]]) -> None:
        cells = [[as_cell(value) for value in row] for row in rows]
        if self._widths is None:
            self._widths = [max(map(len, column)) for column in zip(self._columns, *cells, strict=True)]
            self._is_number = [any(type(row[at]) in (int, float) for row in rows) for at in range(len(self._columns))]
            cells[:0] = [self._columns, ["-" * width for width in self._widths]]
        for row in cells:
            print("  ".join(self._padded(row, self._widths)).rstrip())

    def _padded(self, row: Sequence[str], widths: Sequence[int]) -> Iterable[str]:
        for cell, width, is_number in zip(row, widths, self._is_number, strict=True):
            yield cell.rjust(width) if is_number else cell.ljust(width)


def discard_output() -> None:
    """Else Python tries the rest of the buffer again as it exits, and ends with a status of its own."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
