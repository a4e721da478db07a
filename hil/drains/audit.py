"""Holds what an upstream has against what it should."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from hil.drains.expected import COLUMNS, DIGITS, Expected
from hil.drains.upstreams import Database, Row, Upstream
from hil.failure import require

# As DuckDB and PostgreSQL name them.
_INT, _FLOAT, _TEXT = ("BIGINT", "bigint"), ("DOUBLE", "double precision"), ("VARCHAR", "text")
_TIME = ("TIMESTAMP WITH TIME ZONE", "timestamp with time zone")
_EVERY_ROW = {"_row_id": _TEXT, "_gateway": _TEXT, "_seq": _INT, "_time": _TIME}
_TYPES = {
    "readings": {"serial": _INT, "sensor": _TEXT, "ts": _TIME, "_arrived": _TIME, "level": _FLOAT, "note": _TEXT}
    | {"value": _INT, "warm": ("BOOLEAN", "boolean"), "wave": ("FLOAT[]", "real[]")},
    "means": {"serial": _INT, "sensor": _TEXT, "mean": _FLOAT},
    "totals": {"_op": _TEXT, "sensor": _TEXT, "serial": _INT, "total": _INT, "_old_total": _INT},
    "alarms": {"state": _TEXT, "name": _TEXT, "key": _TEXT, "raised_at": _TIME, "acknowledged_at": _TIME},
}


def audit(upstream: Upstream, expected: Expected) -> tuple[dict[str, set[str]], int]:
    """Gives each source's `_row_id`s, but for those of this drain's own snapshot; and how many rows were repeats."""
    ids, repeats = {}, 0
    for source, wanted in expected.rows.items():
        rows = distinct(arrived := upstream.rows(source))
        ids[source] = {row["_row_id"] for row in rows if row.get("_op") not in ("snapshot", "reset")}
        repeats += len(arrived) - len(rows)
        require(not (repeats and upstream.is_exactly_once), f"{repeats:,} rows of `{source}` are there twice")
        missing = missing_rows(source, rows, wanted)
        require(not missing, f"{len(missing):,} rows of `{source}` are missing, such as {missing[:1]}")
        if upstream.is_exactly_once:
            _check_types(upstream, source)
        if source == "readings":
            require(len({row["_seq"] for row in rows}) < len(rows), "the restored gateway used no number again")
        if source == "totals":
            require(_rebuilt(rows) == expected.table, "the table that its changes give is not the table")
    return ids, repeats


def distinct(rows: list[Row]) -> list[Row]:
    by_id: dict[str, Row] = {}
    for row in rows:
        if (first := by_id.setdefault(row["_row_id"], row)) != row:
            require(False, f"two rows have one `_row_id`: {first} and {row}")
    return list(by_id.values())


def missing_rows(source: str, rows: list[Row], wanted: Collection[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """It fails on a row that is not wanted, or is there under two `_row_id`s."""
    found = Counter(tuple(_rounded(row[name]) for name in COLUMNS[source]) for row in rows)
    strays = list(found - Counter(wanted))
    require(not strays, f"{len(strays):,} rows of `{source}` are wrong or doubled, such as {strays[:1]!s:.300}")
    return [row for row in wanted if row not in found]


def _rounded(value: Any) -> Any:
    return round(value, DIGITS) if type(value) is float else value


def _check_types(upstream: Upstream, source: str) -> None:
    is_database = isinstance(upstream, Database)
    wanted = {name: names[is_database] for name, names in (_EVERY_ROW | _TYPES[source]).items()}
    types = upstream.types(source)
    for name, kind in (wanted | ({} if is_database else {"event_date": "DATE"})).items():
        require(types.get(name) == kind, f"`{source}.{name}` is of type {types.get(name)}, and should be {kind}")


def _rebuilt(changes: list[Row]) -> set[tuple[Any, ...]]:
    """Since a restore uses numbers again, `_seq` gives the order only within a run."""

    def run_of(change: Row) -> str:
        return str(change["_row_id"].partition("-")[0])

    ends = {run_of(change): change["_time"] for change in sorted(changes, key=lambda change: change["_time"])}
    table: dict[str, tuple[Any, ...]] = {}
    for change in sorted(changes, key=lambda change: (ends[run_of(change)], change["_seq"])):
        if change["_op"] == "reset":
            table.clear()
            continue
        table[change["sensor"]] = (change["sensor"], change["serial"], change["total"])
        if change["_op"] == "delete":
            del table[change["sensor"]]
    return set(table.values())
