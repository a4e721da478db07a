"""The queues in which triggers put a table's changes for the pipelines that watch it.

A queue is in the database, so a rollback takes its changes back, and those of a load outlive a crash. It is empty
whenever an event begins.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from gateway.core.triggers import add_trigger
from gateway.core.watching import CAUSE, LOG_PREFIX, QUEUE_PREFIX, SIGN, WatchPlan
from gateway.sql.changes import FROM_PEER, OLD_PREFIX, OPERATION
from gateway.values import quoted

_MARKS = {CAUSE: "_cause()", "_time": "_cause_time()", FROM_PEER: "_is_from_peer()"}
Row = tuple[Any, ...]


def open_queues(db: sqlite3.Connection, plans: Sequence[WatchPlan]) -> None:
    """Before anything else that the opening of an engine writes to the tables."""
    wanted = {plan.queue: plan.queue_definition for plan in plans}
    wanted |= {plan.log: plan.log_definition for plan in plans if not plan.is_roll_up}
    stored = _tables(db, QUEUE_PREFIX) | _tables(db, LOG_PREFIX)
    for name in stored.keys() - wanted.keys():
        db.execute(f"DROP TABLE {quoted(name)}")
    for name, definition in wanted.items():
        if name not in stored:
            db.execute(f"CREATE TABLE {quoted(name)} {definition}")
        elif not stored[name].endswith(definition):
            _reshape(db, name, definition)
    for plan in plans:
        _add_triggers(db, plan)


def ask_for_rebuild(db: sqlite3.Connection, queue: str) -> None:
    db.execute(f"INSERT INTO {quoted(queue)} ({SIGN}) VALUES (0)")


def note_emptying(db: sqlite3.Connection, table: str) -> None:
    """For a table whose rows are about to be deleted while it has no triggers."""
    for queue in (name for name in _tables(db, QUEUE_PREFIX) if name.endswith(f" {table.lower()}")):
        if SIGN in (columns := _columns(db, queue)):
            ask_for_rebuild(db, queue)
            continue
        values = {CAUSE: "0", FROM_PEER: "1", OPERATION: "'delete'"}
        for name in (name.removeprefix(OLD_PREFIX) for name in columns if name.startswith(OLD_PREFIX)):
            values |= dict.fromkeys([name, OLD_PREFIX + name], quoted(name))
        db.execute(f"{_insertion(queue, values)} FROM {quoted(table)}")


def net_changes(db: sqlite3.Connection, plan: WatchPlan, key: Sequence[str]) -> None:
    """Leave one change for each cause and row. That hides the writes which the table's own triggers took back."""
    queue, width, places = quoted(plan.queue), len(plan.types), [list(plan.types).index(name) for name in key]
    names = [CAUSE, "_time", *plan.carried]
    balances: dict[Row, Counter[Row]] = defaultdict(Counter)
    listed = ", ".join(map(quoted, names))
    for cause, time, operation, *values, from_peer in db.execute(f"SELECT {listed} FROM {queue} ORDER BY _seq"):
        for row, sign, lacking in ((values[:width], 1, "delete"), (values[width:], -1, "insert")):
            if operation != lacking:
                balances[cause, time, from_peer, *(row[place] for place in places)][tuple(row)] += sign
    db.execute(f"DELETE FROM {queue}")
    for (cause, time, from_peer, *_), balance in balances.items():
        new, old = next(iter(+balance), None), next(iter(-balance), None)
        if shown := new or old:
            operation = "update" if new and old else "insert" if new else "delete"
            change = (cause, time, operation, *shown, *(old or [None] * width), from_peer)
            db.execute(f"INSERT INTO {queue} ({listed}) VALUES ({', '.join('?' * len(names))})", change)


def _add_triggers(db: sqlite3.Connection, plan: WatchPlan) -> None:
    def values(row: str, prefix: str = "") -> dict[str, str]:
        return {prefix + name: f"{row}.{quoted(name)}" for name in plan.types}

    if plan.is_roll_up:
        comes, goes = values("NEW") | {SIGN: "1"}, values("OLD") | {SIGN: "-1"}
        entries = {"INSERT": [comes], "DELETE": [goes], "UPDATE": [goes, comes]}
    else:
        old = values("OLD", OLD_PREFIX)
        rows = {"INSERT": values("NEW"), "DELETE": values("OLD") | old, "UPDATE": values("NEW") | old}
        entries = {moment: [row | {OPERATION: f"'{moment.lower()}'"}] for moment, row in rows.items()}
    differences = [f"OLD.{name} IS NOT NEW.{name} COLLATE BINARY" for name in map(quoted, plan.types)]
    # A column of no type can go from 1 to 1.0.
    untyped = (quoted(name) for name, declared in plan.types.items() if declared.partition(" ")[0] == "")
    differences += [f"typeof(OLD.{name}) != typeof(NEW.{name})" for name in untyped]
    for moment, own in entries.items():
        when = (" OR ".join(differences) or "0") if moment == "UPDATE" else "1"
        add_trigger(db, plan.source, f"AFTER {moment}", when, [_insertion(plan.queue, row | _MARKS) for row in own])


def _insertion(queue: str, values: dict[str, str]) -> str:
    return f"INSERT INTO {quoted(queue)} ({', '.join(map(quoted, values))}) SELECT {', '.join(values.values())}"


def _reshape(db: sqlite3.Connection, name: str, definition: str) -> None:
    db.execute(f"CREATE TABLE _reshaped {definition}")
    before, after = ({column.lower() for column in _columns(db, table)} for table in (name, "_reshaped"))
    # A roll-up's queue and one of changes have nothing to give each other.
    if (SIGN in before) == (SIGN in after):
        shared = ", ".join(map(quoted, before & after))
        db.execute(f"INSERT INTO _reshaped ({shared}) SELECT {shared} FROM {quoted(name)}")
    db.execute(f"DROP TABLE {quoted(name)}")
    db.execute(f"ALTER TABLE _reshaped RENAME TO {quoted(name)}")


def _tables(db: sqlite3.Connection, prefix: str) -> dict[str, str]:
    return dict(db.execute("SELECT name, sql FROM sqlite_schema WHERE type = 'table' AND name GLOB ?", (f"{prefix}*",)))


def _columns(db: sqlite3.Connection, table: str) -> list[str]:
    return [row[1] for row in db.execute(f"PRAGMA table_info({quoted(table)})")]
