"""Upstream's tables: their names, and what must be made or changed before rows fit."""

import hashlib
import re
from typing import NamedTuple

from gateway.drains.destination import GATEWAY, ROW_ID, Outage, Setup
from gateway.drains.destinations.access import wrong
from gateway.drains.destinations.postgresql_session import Session
from gateway.values import Columns, Kind

TYPES: dict[Kind, str] = {
    "int": "bigint",
    "float": "double precision",
    "text": "text",
    "bool": "boolean",
    "time": "timestamp with time zone",
    "floats": "real[]",
}
_WHOLE_NUMBERS = ("smallint", "integer", "bigint")
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_NEVER_NULL = {ROW_ID, GATEWAY, "_seq", "_time"}
_LONGEST_NAME = 63
# Two IF NOT EXISTS at once can still collide, so gateways take turns.
_TAKE_TURNS = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'edge-gw')})"
# A type has no length here: a cast to varchar(5) would cut text short, where storing it raises an error.
_DESCRIBE = """
SELECT relpersistence = 'p',
  (SELECT json_object_agg(attname, json_build_array(format_type(atttypid, -1), typcategory = 'S'))
   FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
  (SELECT json_agg(ARRAY(SELECT attname FROM pg_attribute
                         WHERE attrelid = c.oid AND attnum = ANY((indkey::int2[])[0:indnkeyatts - 1])))
   FROM pg_index WHERE indrelid = c.oid
     AND indisunique AND indisvalid AND indimmediate AND indpred IS NULL AND indexprs IS NULL)
FROM pg_class c WHERE oid = to_regclass(%s)
"""


class Table(NamedTuple):
    name: str
    # For each column of the parcel: upstream's name, and the cast from text that it needs.
    columns: list[tuple[str, str]]
    # The columns of the unique index that knows a repeat.
    key: list[str]


class TableNames:
    def __init__(self, setup: Setup) -> None:
        template, self._gateway = setup.config.table, setup.gateway
        self._parts = template.split(".")
        is_plain = template.isprintable() and not re.search(r'[{}"]', re.sub(r"\{(from|gateway)\}", "", template))
        if len(self._parts) > 2 or not all(self._parts) or not is_plain:
            fix = 'Write TABLE or SCHEMA.TABLE without quotes, as in "edge.{from}". {gateway} can stand in it too.'
            raise wrong(setup, "table", "not such a name", fix)

    def of(self, source: str) -> list[str]:
        return [_fitted(part.format_map({"from": source, "gateway": self._gateway})) for part in self._parts]


def identifier(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def prepare_table(session: Session, names: list[str], columns: Columns, limits: str) -> Table:
    """It runs no DDL unless that is needed, since even IF NOT EXISTS takes the right to."""
    table, changes = identifier(*names), list[str]()
    # A table may have to be made, and then extended because another gateway made it first.
    for _ in range(4):
        session.pay_for(_DESCRIBE, *changes)
        if changes:
            session.run("; ".join(["BEGIN", limits, _TAKE_TURNS, *changes, "COMMIT"]))
        if not (found := session.run(_DESCRIBE, [table])):
            changes = _creation(session, names, columns)
            continue
        is_logged, theirs, indexes = found[0]
        keys = [key for key in indexes or [] if ROW_ID in key and set(key) <= _NEVER_NULL]
        if not keys:
            fix = f"add a unique index on {ROW_ID}, or on {ROW_ID} and _time"
            raise Outage(f"{table} could not tell a repeated row from a new one; {fix}")
        if not is_logged:
            raise Outage(f"{table} is unlogged, so a crash would empty it; use ALTER TABLE … SET LOGGED")
        types = {name: type_name for name, (type_name, _) in theirs.items()}
        places = {_place(name, kind, types): kind for name, kind in columns.items()}
        if len(places) < len(columns):
            raise Outage(f"two columns would have the same name in {table}; rename one")
        changes = [f"ALTER TABLE {table} {each}" for place in places if (each := _change(place, places[place], types))]
        if not changes:
            casts = [(place, "" if theirs[place][1] else f"::{types[place]}") for place in places]
            return Table(table, casts, min(keys, key=len))
    raise Outage(f"{table} keeps changing")


def _creation(session: Session, names: list[str], columns: Columns) -> list[str]:
    parts = [
        f"{identifier(_place(name, kind, {}))} {TYPES[kind]}{' NOT NULL' * (name in _NEVER_NULL)}"
        for name, kind in columns.items()
    ]
    changes = [f"CREATE TABLE IF NOT EXISTS {identifier(*names)} ({', '.join(parts)}, PRIMARY KEY ({ROW_ID}))"]
    if len(names) > 1 and not session.run("SELECT 1 FROM pg_namespace WHERE nspname = %s", names[:1]):
        changes.insert(0, f"CREATE SCHEMA IF NOT EXISTS {identifier(names[0])}")
    return changes


def _place(name: str, kind: Kind, types: dict[str, str]) -> str:
    """The column for these values. If the one of their name cannot hold them, they get another beside it."""
    place = _fitted(name)
    # SQL without quotes makes names in lower case, and to SQLite those are the same.
    if place not in types and place.lower() in types:
        place = place.lower()
    theirs = types.get(place, "text")
    are_numbers = kind in ("int", "float") and theirs in (TYPES["int"], TYPES["float"])
    fits = are_numbers or theirs in ("text", TYPES[kind]) or theirs not in TYPES.values()
    return place if fits and place not in _SYSTEM_COLUMNS else _fitted(f"{name}__{kind}")


def _change(place: str, kind: Kind, types: dict[str, str]) -> str | None:
    if place not in types:
        return f"ADD COLUMN IF NOT EXISTS {identifier(place)} {TYPES[kind]}"
    if kind == "float" and types[place] in _WHOLE_NUMBERS:
        return f"ALTER COLUMN {identifier(place)} TYPE {TYPES[kind]}"
    return None


def _fitted(name: str) -> str:
    """PostgreSQL would cut long names short, and so make two the same."""
    whole = name.encode()
    if len(whole) <= _LONGEST_NAME:
        return name
    mark = "_" + hashlib.sha256(whole).hexdigest()[:8]
    return whole[: _LONGEST_NAME - len(mark)].decode(errors="ignore") + mark
