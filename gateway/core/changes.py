"""Logs of what happens to tables and alarms, for those that drains take. Temporary triggers write them.

Each change has a `_seq` of its own, which says nothing of the events'.
"""

import sqlite3
from collections.abc import Iterator

from gateway.core.tables import ALARMS, CHANGES_PREFIX, PEER_COLUMN, change_columns, changes_table
from gateway.core.triggers import add_trigger
from gateway.sql.changes import OLD_PREFIX
from gateway.sql.merging import Merging
from gateway.values import Columns, quoted

# The drain that a row is for, unless it is for all; and whether the change is a peer's.
ONLY_FOR, IS_MERGED = "_only_for", "_is_merged"
# The `_seq` of the last event before the change's batch, by which its age is compared with events'.
AFTER_EVENT = "_after_event"
# now() is the time of the latest batch, and there may not have been one.
_NOW = "coalesce(nullif(now(), 0), unixepoch() * 1000000)"
_OF_EVERY_CHANGE = {"_seq": "_next_change()", "_time": _NOW, IS_MERGED: "_is_merging()", AFTER_EVENT: "_last_event()"}
_ALARM_STATES = {"raised": "raised_at", "acknowledged": "acknowledged_at", "cleared": "cleared_at"}


def change_logs(db: sqlite3.Connection) -> list[str]:
    query = f"SELECT name FROM sqlite_schema WHERE type = 'table' AND name GLOB '{CHANGES_PREFIX}*'"
    return [name for (name,) in db.execute(query)]


class ChangeLog:
    def __init__(self, db: sqlite3.Connection, table: str, columns: Columns) -> None:
        self._db, self._table, self._log = db, table, quoted(changes_table(table))
        self.columns = change_columns(table, columns)
        self._own = [name for name in columns if name in self.columns and name != "_seq"]

    def open(self, merging: Merging | None, with_peers: bool) -> None:
        db = self._db
        db.execute(f"CREATE TABLE IF NOT EXISTS {self._log} (_seq INTEGER PRIMARY KEY) STRICT")
        stored = {row[1].lower() for row in db.execute(f"PRAGMA table_info({self._log})")}
        for name in (name for name in [ONLY_FOR, IS_MERGED, AFTER_EVENT, *self.columns] if name.lower() not in stored):
            db.execute(f"ALTER TABLE {self._log} ADD COLUMN {quoted(name)} ANY")
        triggers = self._of_alarms() if self._table == ALARMS else self._of_rows(merging)
        for moment, when, statements in triggers:
            add_trigger(db, self._table, moment, when if with_peers else f"({when}) AND NOT _is_merging()", statements)

    def add_reset(self, drain: str) -> None:
        """Tells upstream to forget the changes before it."""
        self._db.execute(self._insertion(_OF_EVERY_CHANGE | {"_op": "'reset'", ONLY_FOR: "?"}), (drain,))

    def add_present_rows(self, drain: str) -> None:
        """So that upstream need not have seen the table's whole past."""
        values = self._values("_row") | {ONLY_FOR: "?"}
        if self._table == ALARMS:
            latest = list(reversed(_ALARM_STATES.items()))
            cases = " ".join(f"WHEN {column} NOT NULL THEN '{state}'" for state, column in latest)
            values |= {"state": f"CASE {cases} END", "_time": f"coalesce({', '.join(each[1] for each in latest)})"}
            values[IS_MERGED] = f"{PEER_COLUMN} NOT NULL"
        else:
            values["_op"] = "'snapshot'"
        self._db.execute(f"{self._insertion(values)} FROM {quoted(self._table)} _row", (drain,))

    def _of_alarms(self) -> Iterator[tuple[str, str, list[str]]]:
        def entry(state: str, column: str) -> str:
            values = self._values("NEW") | {"state": f"'{state}'", "_time": f"NEW.{column}"}
            return f"{self._insertion(values)} WHERE NEW.{column} NOT NULL"

        yield "AFTER INSERT", "1", [entry(*each) for each in _ALARM_STATES.items()]
        for state, column in list(_ALARM_STATES.items())[1:]:
            yield f"AFTER UPDATE OF {column}", f"OLD.{column} IS NULL", [entry(state, column)]

    def _of_rows(self, merging: Merging | None) -> Iterator[tuple[str, str, list[str]]]:
        old = {OLD_PREFIX + name: f"OLD.{quoted(name)}" for name in self._own}
        yield "AFTER INSERT", "1", [self._insertion(self._values("NEW") | {"_op": "'insert'"})]
        yield "AFTER DELETE", "1", [self._insertion(self._values("OLD") | old | {"_op": "'delete'"})]
        update = self._insertion(self._values("NEW") | old | {"_op": "'update'"})
        if merging and {"max", "min"} & {*merging.rules.values()}:
            # Another trigger may have taken the write back by now.
            this_row = " AND ".join(f"_row.{key} = NEW.{key}" for key in map(quoted, merging.keys))
            update = self._insertion(self._values("_row") | old | {"_op": "'update'"})
            update += f" FROM {quoted(self._table)} _row WHERE {this_row}"
        before, after = (", ".join(f"{row}.{quoted(n)} COLLATE BINARY" for n in self._own) for row in ("OLD", "NEW"))
        yield "AFTER UPDATE", f"({before}) IS NOT ({after})", [update]

    def _values(self, row: str) -> dict[str, str]:
        own = {name: f"{row}.{quoted(name)}" for name in self._own}
        return own | _OF_EVERY_CHANGE

    def _insertion(self, values: dict[str, str]) -> str:
        return f"INSERT INTO {self._log} ({', '.join(map(quoted, values))}) SELECT {', '.join(values.values())}"
