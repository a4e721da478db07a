"""`format = "csv"`: an event on each line. A message may begin with a header."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence, Set
from functools import partial

from gateway.config.streams import Stream
from gateway.decode.formats.value import plain_number
from gateway.decode.parts import Part, as_text, check_spread
from gateway.errors import EventError

_NUMBER = re.compile(r"\s*+[+-]?\s*+[\d.,]++(?:[eE][+-]?\d++)?\s*+", re.ASCII)


def plain_name(name: str) -> str:
    """Equal for "Flow Rate", "flow_rate" and "FlowRate "."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


class Delimited:
    def __init__(self, config: Stream, columns: Mapping[str, int | str | None], numbers: Set[str]) -> None:
        """`columns` has each field's `column`, in the order of the fields."""
        self._delimiter, self._decimal, self._numbers = config.delimiter or ",", config.decimal, numbers
        self._may_have_header = config.header
        self._numbered = {name: column - 1 for name, column in columns.items() if isinstance(column, int)}
        self._titles = {plain_name(str(c or name)): name for name, c in columns.items() if name not in self._numbered}
        self._needs_header = next((name for name, column in columns.items() if isinstance(column, str)), None)
        self._places = {name: self._numbered.get(name, place) for place, name in enumerate(columns)}

    def split(self, payload: bytes, arrived: int, most_events: int) -> list[Part]:
        rows = self._rows(as_text(payload))
        if not rows:
            raise EventError("the message is empty")
        header = rows.pop(0) if self._may_have_header and self._is_header(rows[0]) else None
        check_spread(len(rows), most_events, sum(map(len, header or ())))
        if header is None and self._needs_header:
            raise EventError(f"field `{self._needs_header}` names its column, and the message has no header")
        places = self._places if header is None else self._places_in(header)
        if header and not rows and not self._needs_header and not places.items() <= self._places.items():
            raise EventError("this header has its columns in another order than the fields; set each field's `column`")
        width = len(header) if header else None if self._numbered else len(places)
        parts = [self._part(cells, places, width) for cells in rows]
        for part, cells in zip(parts, rows, strict=True) if len(rows) > 1 else ():
            part.alone = partial(self._written, [header, cells] if header else [cells])
        return parts

    def _rows(self, text: str) -> list[list[str]]:
        if self._delimiter != " " and not ('"' in text or "\n" in text or "\r" in text):
            return [text.split(self._delimiter)] if text.strip() else []
        lines = io.StringIO(text.strip(" ") if self._delimiter == " " else text, newline="")
        try:
            rows = list(csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise EventError(f"not CSV: {error}") from None
        return [cells for cells in rows if len(cells) > 1 or (cells and cells[0].strip())]

    def _is_header(self, cells: Sequence[str]) -> bool:
        if any(map(_NUMBER.fullmatch, cells)):
            return False
        named = {self._titles.get(title, title) for title in map(plain_name, cells)}
        # Where all is text, a reading may happen to hold one field's name.
        return bool(named & self._numbers or named & {*map(plain_name, self._numbers)}) or named >= self._places.keys()

    def _places_in(self, header: Sequence[str]) -> dict[str, int]:
        places = dict(self._numbered)
        for place, cell in enumerate(header):
            if (name := self._titles.get(plain_name(cell))) and places.setdefault(name, place) != place:
                raise EventError(f"columns {places[name] + 1} and {place + 1} could both be `{name}`")
        return places

    def _part(self, cells: list[str], places: Mapping[str, int], width: int | None) -> Part:
        """A line that is short or long may be a piece of one, or two that have run together."""
        body, found = {}, len(cells)
        for name, place in places.items():
            if place < found and (cell := cells[place].strip()):
                body[name] = plain_number(cell, self._decimal) if name in self._numbers else cell
        least = max(places.values(), default=0) + 1 if width is None else width
        if found < least or (width is not None and found > width + (not cells[-1].strip())):
            return Part(body, fault=f"the line has {found} column{'s' * (found > 1)}, and should have {least}")
        return Part(body)

    def _written(self, rows: Sequence[Sequence[str]]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter).writerows(rows)
        return text.getvalue().removesuffix("\r\n").encode()
