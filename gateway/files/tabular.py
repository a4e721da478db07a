"""CSV and its relatives: finding the delimiter, the header and each field's column."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from operator import length_hint
from pathlib import Path
from typing import Any, TextIO

from gateway.decode import spellings
from gateway.decode.fields import Field
from gateway.decode.stream import Stream
from gateway.errors import GatewayError
from gateway.files.columns import SettingNeeded, check_header, declared_column, find_places
from gateway.files.routine import typed_column
from gateway.files.text import open_text, share_read

_DELIMITERS = ",;\t| "
_LINES_SEARCHED_FOR_HEADER = 50
_ROWS_SAMPLED = 1_000
_ROWS_PER_BLOCK = 256
_ROUTINE_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.ASCII).fullmatch
_ROUTINE_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?Z?)?|\d+", re.ASCII).fullmatch
# Days since 1900, as a spreadsheet shows a date that has lost its format: from 1954 to 2119.
_SERIAL_DATE = re.compile(r"[2-7]\d{4}([.,]\d+)?", re.ASCII).fullmatch

csv.field_size_limit(16 * 2**20)


@dataclass
class Layout:
    delimiter: str
    # How many lines come before the data, and the last of them, if it is a header.
    skipped: int
    header: list[str]
    places: dict[str, int]


class TabularFile:
    """Gives each row's line number and either its fields' values, or its text and what is wrong with it."""

    def __init__(self, path: Path, stream: Stream, given: Collection[str], advance: Callable[[float], None]) -> None:
        """`given` are the fields that the file need not have, because its path holds them."""
        self._path, self._stream, self._config = path, stream, stream.config
        self._advance = advance
        self._fields = [field for field in stream.fields if field.name not in given]
        self._layout = self._find_layout()
        self.missing = [field.name for field in self._fields if field.name not in self._layout.places]
        self._fields = [field for field in self._fields if field.name in self._layout.places]
        self._decimal: str | None = self._config.decimal
        self._date_order: str | None = self._config.date_order
        self._settle_spellings()

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any] | tuple[str, str]]]:
        layout, names = self._layout, [field.name for field in self._fields]
        needed, width = 1 + max(layout.places.values()), len(layout.header)

        def fits(row: list[str]) -> bool:
            return len(row) >= needed and not (width and any(row[width:]))

        with open_text(self._path) as file:
            numbered = self._rows(file)
            while block := list(islice(numbered, _ROWS_PER_BLOCK)):
                self._advance(share_read(file))
                whole = [pair for pair in block if len(pair[1]) == width or fits(pair[1])]
                bodies = map(dict, map(zip, repeat(names), self._values(whole)))
                if len(whole) == len(block):
                    yield from zip([line for line, _ in block], bodies, strict=True)
                    continue
                for line, row in block:
                    fault = f"the row has {len(row)} cells, not {width or needed}"
                    yield line, next(bodies) if fits(row) else (layout.delimiter.join(row), fault)

    def _values(self, block: Sequence[tuple[int, list[str]]]) -> Iterator[tuple[Any, ...]]:
        columns = []
        for field in self._fields:
            place = self._layout.places[field.name]
            cells = [row[place] for _, row in block]
            if (column := typed_column(field, cells, self._decimal)) is None:
                column, read = [], self._reader(field)
                try:
                    for cell in cells:
                        column.append(read(cell))
                except spellings.Ambiguous as error:
                    fix = f"Set {error.setting} under [streams.{self._stream.name}]."
                    raise SettingNeeded(f"{self._path}, line {block[len(column)][0]}: {error}", fix) from None
            columns.append(column)
        return zip(*columns, strict=True)

    def _reader(self, field: Field) -> Callable[[str], Any]:
        decimal, order = self._decimal, self._date_order
        if field.kind == "time":
            return lambda cell: cell if _ROUTINE_TIME(cell) else spellings.time(spellings.number(cell, decimal), order)
        if field.kind == "floats":
            return lambda cell: spellings.samples(cell, decimal)
        if decimal == ",":
            return lambda cell: spellings.number(cell, decimal)
        return lambda cell: cell if _ROUTINE_NUMBER(cell) else spellings.number(cell, decimal)

    def _rows(self, file: TextIO) -> Iterator[tuple[int, list[str]]]:
        delimiter, skipped, header = self._layout.delimiter, self._layout.skipped, self._layout.header
        # The reader asks for a line beyond the last before giving a row only if it is inside a quote.
        beyond = iter([""])
        reader = csv.reader(
            chain(islice(file, skipped, None), beyond), delimiter=delimiter, skipinitialspace=delimiter != "\t"
        )
        line = skipped + 1
        try:
            for row in reader:
                if row and not length_hint(beyond):
                    raise csv.Error("a quote is opened and not closed")
                # Blank rows, the header again where files were joined, and DOS's end-of-file mark.
                if "".join(row).strip(" \t\x1a") and row != header:
                    yield line, row
                last = skipped + reader.line_num
                if last - line > _LINES_SEARCHED_FOR_HEADER:
                    raise csv.Error("a quote is opened and not closed")
                line = last + 1
        except csv.Error as error:
            raise GatewayError(f"{self._path}, line {line}: {error}") from None

    def _cells(self, *kinds: str) -> Iterator[list[str]]:
        if places := [self._layout.places[field.name] for field in self._fields if field.kind in kinds]:
            with open_text(self._path) as file:
                for _, row in self._rows(file):
                    yield [row[place] for place in places if place < len(row)]

    def _settle_spellings(self) -> None:
        """The first rows nearly always settle it. The rest are read only if those leave a real doubt."""
        numbers = list(chain.from_iterable(islice(self._cells("int", "float"), _ROWS_SAMPLED)))
        self._decimal = self._decimal or spellings.decimal_mark(numbers)
        if not self._decimal and (self._layout.delimiter != "," or any("," in cell for cell in numbers)):
            self._decimal = spellings.decimal_mark(chain.from_iterable(self._cells("int", "float")))
        times = [cell for cell in chain.from_iterable(islice(self._cells("time"), _ROWS_SAMPLED)) if cell.strip()]
        if not self._date_order and any(map(spellings.is_open_date, times)):
            self._date_order = spellings.date_order(chain.from_iterable(self._cells("time")))
        if times and all(map(_SERIAL_DATE, times)) and not any(field.unit for field in self._fields):
            raise SettingNeeded(
                f'{self._path}: the time "{times[0]}" could be a spreadsheet\'s day number, or seconds since 1970',
                'Format the column as a date, or give the field unit = "s".',
            )

    def _find_layout(self) -> Layout:
        with open_text(self._path) as file:
            lines = list(islice(file, _LINES_SEARCHED_FOR_HEADER))
        delimiters = self._config.delimiter or _DELIMITERS
        if not self._config.header:
            return self._without_header(lines, delimiters)
        candidates = [
            Layout(delimiter, number, cells, find_places(self._stream, self._fields, cells))
            for number, line in enumerate(lines, 1)
            for delimiter in delimiters
            if any(cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), []))
        ]
        # The first line that names the most fields. A title may name one too, but has fewer cells.
        best = max(candidates, key=lambda c: (len(c.places), c.delimiter != " ", len(c.header) > 1), default=None)
        if best is None or not best.places:
            raise SettingNeeded(
                f"{self._path}: no header names a field of `{self._stream.name}`: "
                f"{', '.join(field.name for field in self._fields)}",
                "Give each field its `column`, or set header = false.",
            )
        check_header(self._stream, self._fields, best.header, f"{self._path}, line {best.skipped}")
        return best

    def _without_header(self, lines: list[str], delimiters: str) -> Layout:
        first = next((line.strip() for line in lines if line.strip()), "")
        delimiter = next((each for each in "\t;|, " if each in delimiters and each in first), delimiters[0])
        places = {}
        for place, field in enumerate(self._fields):
            if isinstance(column := declared_column(self._stream, field), str):
                raise GatewayError(f"`{field.name}` has a column name, but header = false\n  Give it a number.")
            places[field.name] = place if column is None else column - 1
        return Layout(delimiter, 0, [], places)
