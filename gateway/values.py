"""The kinds of value that a column holds, and how each is stored and shown."""

from collections.abc import Sequence
from typing import Any, Literal, TypeGuard

from gateway.times import format_time

Kind = Literal["int", "float", "text", "bool", "time", "floats", "any"]
Columns = dict[str, Kind]

NUMERIC: frozenset[Kind] = frozenset({"int", "float", "bool", "time"})
SQL_TYPES: dict[Kind, str] = {
    "int": "INTEGER",
    "float": "REAL",
    "text": "TEXT",
    "bool": "INTEGER",
    "time": "INTEGER",
    "floats": "BLOB",
    "any": "ANY",
}
INT_MIN, INT_MAX = -(2**63), 2**63 - 1


def for_json(kind: Kind, values: Sequence[Any]) -> Sequence[Any]:
    """Stored values as JSON shows them: times as RFC 3339 text, a bool as false or true, and a waveform as a list."""
    if kind == "time":
        return [format_time(value) if type(value) is int else value for value in values]
    if kind == "bool":
        return [bool(value) if value in (0, 1) else value for value in values]
    if kind == "floats":
        from gateway.waveforms.samples import as_list  # numpy is loaded only by sites that need it

        return [as_list(value) if is_waveform(value) else value for value in values]
    return values


def readable(values: Sequence[Any]) -> list[Any]:
    """For people: a BLOB as the text that it most likely is."""
    return [value.decode(errors="backslashreplace") if type(value) is bytes else value for value in values]


def is_waveform(value: Any) -> TypeGuard[bytes]:
    return type(value) is bytes and len(value) % 4 == 0


def quoted(name: str) -> str:
    """A name as an SQL identifier. Backticks, because SQLite reads an unknown "name" as a string."""
    return "`" + name.replace("`", "``") + "`"
