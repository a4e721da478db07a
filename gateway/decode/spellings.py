"""Numbers and dates as people and spreadsheets write them, turned into the forms that a payload has.

What cannot be read is left as it is, to be rejected with its reason. What could be read two ways is
settled by other cells of the file, or else by the user: never by a guess.
"""

import re
from collections.abc import Iterable

_MONTHS = ["january", "february", "march", "april", "may", "june", "july", "august", "september", "october"]
_MONTHS += ["november", "december"]
_NOTHING = {"na", "n/a", "#n/a", "null", "none", "-", "\\n"}
_SPACES = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2212": "-", "\u2019": "'"})
_SPACES |= {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
# Accountants' negatives: (20.25) and 20.25-.
_OWED = re.compile(r"^\((\d[\d.,' ]*)\)$|^(\d[\d.,' ]*)-$", re.ASCII)
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(?:([, '])\d{2,3})*([, '])\d{3}(\.\d*)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '])\d{3}(?:\1\d{3})*(,\d*)?", re.ASCII),
}
_PLAIN = {mark: re.compile(rf"[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?", re.ASCII) for mark in ".,"}
_CLOCK = (
    r"(?:(?:T|,? +| at )(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? *([AP])?\.?M?\.? *(Z|UTC|GMT|[+-]\d\d:?(?:\d\d)?)?)?"
)
_DATE = re.compile(
    r"(?:[A-Z]{3,9},? (?=\w+\W+\w+\W+\d+))??(\w+)([-/. ])\s*(\w+)[-/., ]+(\d+)" + _CLOCK, re.ASCII | re.IGNORECASE
)


class Ambiguous(Exception):
    def __init__(self, cause: str, setting: str) -> None:
        super().__init__(cause)
        self.setting = setting


def tidy(cell: str) -> str:
    """A cell that is not text, without padding or a spreadsheet's word for nothing."""
    cell = cell.translate(_SPACES).strip()
    return "" if cell.lower() in _NOTHING else cell


def _as_number(cell: str, decimal: str) -> str | None:
    if _PLAIN[decimal].fullmatch(cell):
        return cell.replace(",", ".")
    if _GROUPED[decimal].fullmatch(cell):
        return re.sub(rf"[^\d+\-{decimal}]", "", cell).replace(",", ".")
    return None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that can be read in only one way."""
    for cell in map(tidy, cells):
        readable = [mark for mark in ".," if _as_number(cell, mark)]
        if len(readable) == 1:
            return readable[0]
    return None


def number(cell: str, decimal: str | None) -> str:
    cell = _OWED.sub(lambda found: "-" + (found[1] or found[2]), tidy(cell))
    if decimal is None and "," in cell and _as_number(cell, ".") and _as_number(cell, ","):
        cause = f'"{cell}" could be {_as_number(cell, ",")} or {_as_number(cell, ".")}'
        raise Ambiguous(cause, 'decimal = "," or decimal = "."')
    return _as_number(cell, decimal or ".") or cell


def samples(cell: str, decimal: str | None) -> str:
    """A list of numbers, in which commas are decimal marks only if something else parts the numbers."""
    cell = tidy(cell)
    return cell.replace(",", ".") if decimal == "," and ";" in cell else cell


def date_order(cells: Iterable[str]) -> str | None:
    """The order of the first date whose day is past the 12th."""
    for cell in cells:
        found = _DATE.fullmatch(tidy(cell))
        if found and found[1].isdigit() and found[3].isdigit() and len(found[1]) <= 2:
            first, second = int(found[1]), int(found[3])
            if (first > 12) != (second > 12):
                return "dmy" if first > 12 else "mdy"
    return None


def is_open_date(cell: str) -> bool:
    """Whether its day and month are both numbers, before the year."""
    found = _DATE.fullmatch(tidy(cell))
    return bool(found and len(found[1]) <= 2 and found[1].isdigit() and found[3].isdigit())


def time(cell: str, order: str | None) -> str:
    """ISO 8601, if the cell is a date."""
    cell = tidy(cell)
    if not (found := _DATE.fullmatch(cell)):
        return cell
    first, separator, second, last, hour, minute, seconds, fraction, half, zone = found.groups()
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, last
    else:
        order = (
            "mdy" if first.isalpha() else "dmy" if second.isalpha() else order or ("dmy" if separator == "." else None)
        )
        if order is None and first.isdigit() and second.isdigit() and int(first) != int(second):
            raise Ambiguous(
                f'"{cell}" could have its day or its month first', 'date_order = "dmy" or date_order = "mdy"'
            )
        year, (month, day) = last, (first, second) if order == "mdy" else (second, first)
    if month.isalpha() and len(month) >= 3:
        month = next((str(n) for n, name in enumerate(_MONTHS, 1) if name.startswith(month.lower())), month)
    day = re.sub(r"(st|nd|rd|th)$", "", day)
    if not (month.isdigit() and day.isdigit() and len(year) in (2, 4)):
        return cell
    if len(year) == 2:
        year = ("20" if int(year) < 69 else "19") + year  # as POSIX has it
    hours = int(hour or 0) if not half else int(hour) % 12 + 12 * (half.upper() == "P")
    clock = f"{hours:02}:{minute or '00'}:{seconds or '00'}" + (f".{fraction}" if fraction else "")
    return f"{year}-{int(month):02}-{int(day):02}T{clock}{'Z' if zone and zone.isalpha() else zone or ''}"
