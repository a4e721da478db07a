"""Upstream has a type for each column. SQLite has one for each value, and an expression may give any."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gateway.drains.destination import Page, Refusal
from gateway.values import INT_MAX, INT_MIN, Columns, Kind

_NULL = type(None)
_TYPES: dict[Kind, type] = {"int": int, "time": int, "bool": int, "float": float, "text": str, "floats": bytes}


def sent_kinds(columns: Columns) -> Columns:
    return {name: "text" if kind == "any" else kind for name, kind in columns.items()}


def conformed(columns: Columns, page: Page, refusals: list[Refusal], known: Mapping[str, type] | None = None) -> Page:
    """The page, with each value of its column's kind. A row for which that would lose something is refused.

    `known` has the columns whose values are sure to be of one type, or NULL.
    """
    faults: dict[int, str] = {}
    fitted = list(page)
    for place, (name, kind) in enumerate(columns.items()):
        if _fits(kind, page[place], known.get(name) if known else None):
            continue
        fitted[place] = values = list(page[place])
        for at, value in enumerate(values):
            try:
                values[at] = None if value is None else _as_kind(kind, value)
            except ValueError:
                faults.setdefault(at, f"`{name}` is of type {kind}, but holds {value!r:.100}")
    if not faults:
        return fitted
    refusals += [Refusal([column[at] for column in page], reason) for at, reason in sorted(faults.items())]
    return [[value for at, value in enumerate(column) if at not in faults] for column in fitted]


def _fits(kind: Kind, values: Sequence[Any], known: type | None) -> bool:
    if known is not _TYPES[kind] and not {*map(type, values)} <= {_TYPES[kind], _NULL}:
        return False
    if kind == "float":
        return math.isfinite(sum(filter(None, values)))
    if kind == "bool":
        return {*values} <= {0, 1, None}
    return kind != "floats" or not any(len(value) % 4 for value in filter(None, values))


def _as_kind(kind: Kind, value: Any) -> Any:
    is_number = type(value) in (int, float)
    if kind == "text":
        return value.hex() if type(value) is bytes else str(value)
    if kind == "floats" and type(value) is bytes and not len(value) % 4:
        return value
    if kind != "floats" and is_number:
        if not math.isfinite(value):
            return None  # as in JSON
        if kind == "float":
            return float(value)
        if kind == "bool":
            return int(value != 0)
        if INT_MIN <= value <= INT_MAX and (kind == "time" or value == int(value)):
            return round(value)
    raise ValueError
