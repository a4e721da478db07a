"""What a replicated table's rules mean for local SQL. They hold with peers or without, so that results are the same.

Triggers are temporary: they belong to the writer's connection, not to the file.
"""

import sqlite3
from collections.abc import Iterator, Mapping

from gateway.sql.merging import Merging
from gateway.values import quoted

# So that no number of gateways adding at once can overflow.
LARGEST_SUM = 2**56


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
        for moment, when, statement in _guards(table, merging):
            add_trigger(db, table, moment, f"({when}) AND NOT _is_merging()", [statement])


def _guards(table: str, merging: Merging) -> Iterator[tuple[str, str, str]]:
    keys = list(map(quoted, merging.keys))
    if merging.is_rowid:
        reason = f"`{merging.keys[0]}` must be given: two gateways would make up the same one"
        yield "BEFORE INSERT", f"NEW.{keys[0]} = -1", refusal(reason)
    for name, rule in merging.rules.items():
        column = quoted(name)
        new, old, on_update = f"NEW.{column}", f"OLD.{column}", f"AFTER UPDATE OF {column}"
        if rule in ("max", "min"):
            this_row = " AND ".join(f"{key} = NEW.{key}" for key in keys)
            goes_back = f"{new} {'<' if rule == 'max' else '>'} {old} OR ({new} IS NULL AND {old} NOT NULL)"
            yield on_update, goes_back, f"UPDATE {quoted(table)} SET {column} = {old} WHERE {this_row}"
        elif rule != "lww":
            least = 0 if rule == "escrow" else -LARGEST_SUM
            too_low = "insufficient funds" if rule == "escrow" else f"`{name}` is out of range"
            verdict = f"{refusal(too_low, f'{new} < {least}')}; {refusal(f'`{name}` is out of range')}"
            yield "AFTER INSERT", f"{new} NOT BETWEEN {least} AND {LARGEST_SUM}", verdict
            yield on_update, f"{new} NOT BETWEEN min({old}, {least}) AND max({old}, {LARGEST_SUM})", verdict
