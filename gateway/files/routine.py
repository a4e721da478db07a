"""Whole columns of plainly written cells, typed at once. The values are those that each cell would give alone."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from gateway.decode.fields import DECIMAL_COLUMN, WHOLE_COLUMN, Field
from gateway.times import COMPACT_DATE

# Counts that a field with no `unit` reads as microseconds: from 1973 to 5138.
MICROSECONDS_UNMISTAKABLE = range(10**14, 10**17)

_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
_ISO_TIME = re.compile(r"(?>(?:\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?Z?\n)*)", re.ASCII)


def typed_column(field: Field, cells: Sequence[str], decimal: str | None) -> list[Any] | None:
    """None if some cell needs a closer look."""
    if field.kind == "text":
        return [cell.strip() or None for cell in cells]
    if field.kind == "floats":
        return None
    joined = "\n".join(cells) + "\n"
    if joined.count("\n") != len(cells):
        return None
    if field.kind == "float":
        pattern = WHOLE_COLUMN if decimal == "," else DECIMAL_COLUMN
        return list(map(float, cells)) if pattern.fullmatch(joined) else None
    if WHOLE_COLUMN.fullmatch(joined) and not (field.kind == "time" and any(map(COMPACT_DATE.fullmatch, cells))):
        numbers = list(map(int, cells))
        return list(map(bool, numbers)) if field.kind == "bool" and set(numbers) <= {0, 1} else numbers
    if field.kind == "time" and field.zone is UTC and _ISO_TIME.fullmatch(joined):
        try:
            moments = map(datetime.fromisoformat, joined.replace("Z", "").splitlines())
            times = [(moment - _EPOCH) // _MICROSECOND for moment in moments]
        except ValueError:
            return None
        return times if reads_as_microseconds(field, min(times), max(times)) else None
    return None


def reads_as_microseconds(field: Field, least: int, most: int) -> bool:
    return field.unit in (None, "us") and least in MICROSECONDS_UNMISTAKABLE and most in MICROSECONDS_UNMISTAKABLE
