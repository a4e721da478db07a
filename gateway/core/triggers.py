"""What a replicated table's rules mean for local SQL. They hold with peers or without, so that results are the same.

Triggers are temporary: they belong to the writer's connection, not to the file.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping

from gateway.sql.merging import Merging
from gateway.values import Columns, quoted

# So that no number of gateways adding at once can overflow.
LARGEST_SUM = 2**56
# A row's merge state is one value of SQLite's, which must hold all its columns, from several gateways.
LARGEST_CELL = 4 * 2**20


def drop_triggers(db: sqlite3.Connection) -> None:
    for kind in ("trigger", "table"):
        for (name,) in db.execute("SELECT name FROM temp.sqlite_schema WHERE type = ?", (kind,)).fetchall():
            db.execute(f"DROP {kind} temp.{quoted(name)}")


def add_trigger(db: sqlite3.Connection, table: str, moment: str, when: str, statements: list[str]) -> None:
    (count,) = db.execute("SELECT count(*) FROM temp.sqlite_schema").fetchone()
    body = "".join(f"{statement};" for statement in statements)
    db.execute(f"CREATE TEMP TRIGGER _rule_{count} {moment} ON main.{quoted(table)} WHEN {when} BEGIN {body} END")


def refusal(reason: str, where: str = "1") -> str:
    return f"SELECT RAISE(ABORT, '{reason.replace(chr(39), chr(39) * 2)}') WHERE {where}"


def guard_rules(db: sqlite3.Connection, tables: Mapping[str, Merging]) -> None:
    # Otherwise the rows that REPLACE deletes would set off no trigger.
    db.execute("PRAGMA recursive_triggers = ON")
    for table, merging in tables.items():
        for moment, when, statement in [*_guards(table, merging), *_value_guards(db, table, merging)]:
            add_trigger(db, table, moment, f"({when}) AND NOT _is_merging()", [statement])


def corrects_writes(merging: Merging, columns: Columns) -> bool:
    """Whether these triggers may answer a write with another."""
    return bool({"max", "min"} & {*merging.rules.values()}) or any(columns[key] == "any" for key in merging.keys)


def unsendable(db: sqlite3.Connection, table: str, row: str) -> Iterator[tuple[str, str, str]]:
    """For the values that could not reach a peer: a column, a condition on `row`, and the reason."""
    for name, kind in column_types(db, table).items():
        if kind in ("TEXT", "BLOB", "ANY"):
            value = f"{row}.{quoted(name)}"
            too_large = f"`{name}` has more than {LARGEST_CELL // 2**20} MiB, the most that is replicated"
            yield name, f"length(CAST({value} AS BLOB)) > {LARGEST_CELL}", too_large
            is_broken = f"typeof({value}) = 'text' AND NOT _is_utf8(CAST({value} AS BLOB))"
            yield name, is_broken, f"`{name}` is not valid UTF-8"


def column_types(db: sqlite3.Connection, table: str) -> dict[str, str]:
    return {row[1]: row[2].upper() for row in db.execute(f"PRAGMA table_info({quoted(table)})")}


def _value_guards(db: sqlite3.Connection, table: str, merging: Merging) -> Iterator[tuple[str, str, str]]:
    actions: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, is_bad, reason in unsendable(db, table, "NEW"):
        for moment in ("AFTER INSERT", f"AFTER UPDATE OF {quoted(name)}"):
            actions[moment].append((is_bad, refusal(reason, is_bad)))
    # 1.0 and 1 are one key, which peers would show as 1.
    for key in (quoted(name) for name in merging.keys if column_types(db, table)[name] == "ANY"):
        is_whole = f"typeof(NEW.{key}) = 'real' AND NEW.{key} = CAST(NEW.{key} AS INTEGER)"
        update = f"UPDATE {quoted(table)} SET {key} = CAST({key} AS INTEGER) WHERE {_this_row(merging)} AND {is_whole}"
        for moment in ("AFTER INSERT", f"AFTER UPDATE OF {key}"):
            actions[moment].append((is_whole, update))
    for moment, pairs in actions.items():
        yield moment, " OR ".join(when for when, _ in pairs), "; ".join(statement for _, statement in pairs)


def _this_row(merging: Merging) -> str:
    return " AND ".join(f"{key} = NEW.{key}" for key in map(quoted, merging.keys))


def _guards(table: str, merging: Merging) -> Iterator[tuple[str, str, str]]:
    if merging.is_rowid:
        reason = f"`{merging.keys[0]}` must be given: two gateways would make up the same one"
        yield "BEFORE INSERT", f"NEW.{quoted(merging.keys[0])} = -1", refusal(reason)
    for name, rule in merging.rules.items():
        column = quoted(name)
        new, old, on_update = f"NEW.{column}", f"OLD.{column}", f"AFTER UPDATE OF {column}"
        if rule in ("max", "min"):
            # As in a merge, 1 comes before 1.0.
            goes_back = f"({new}, typeof({new})) {'<' if rule == 'max' else '>'} ({old}, typeof({old}))"
            goes_back += f" OR ({new} IS NULL AND {old} NOT NULL)"
            yield on_update, goes_back, f"UPDATE {quoted(table)} SET {column} = {old} WHERE {_this_row(merging)}"
        elif rule != "lww":
            least = 0 if rule == "escrow" else -LARGEST_SUM
            too_low = "insufficient funds" if rule == "escrow" else f"`{name}` is out of range"
            verdict = f"{refusal(too_low, f'{new} < {least}')}; {refusal(f'`{name}` is out of range')}"
            yield "AFTER INSERT", f"{new} NOT BETWEEN {least} AND {LARGEST_SUM}", verdict
            yield on_update, f"{new} NOT BETWEEN min({old}, {least}) AND max({old}, {LARGEST_SUM})", verdict
