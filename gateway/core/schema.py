"""Keeping the site's tables in line with its configuration, without losing a row."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import msgspec

from gateway.core.ids import Ids, ids_table
from gateway.core.site import Site
from gateway.core.tables import PIPELINE_COLUMNS, change_columns, changes_table, log_definition, stream_columns
from gateway.core.triggers import drop_triggers, guard_rules
from gateway.core.usersql import is_event_fault
from gateway.errors import ConfigError, located
from gateway.sql.kinds import lookup
from gateway.sql.syntax import normalised
from gateway.store.runs import note_kinds
from gateway.values import SQL_TYPES, Columns, Kind, quoted


class Entry(msgspec.Struct):
    """What `_catalog` remembers of a table."""

    kind: Literal["stream", "pipeline", "table"]
    # For a stream or a pipeline, every column that it ever had.
    columns: Columns
    definition: str
    id: list[str] = []


def read_catalog(db: sqlite3.Connection) -> dict[str, Entry]:
    rows = db.execute("SELECT name, entry FROM _catalog").fetchall()
    return {name: msgspec.json.decode(entry, type=Entry) for name, entry in rows}


def check_schema(db: sqlite3.Connection, site: Site) -> None:
    """Raise what `apply_schema` would, as far as reading can tell."""
    for name, old, new in _changes(db, site):
        if old and _has_rows(db, name):
            _check_change(site, name, old, new)


@contextmanager
def apply_schema(db: sqlite3.Connection, site: Site, ids: Mapping[str, Ids]) -> Iterator[None]:
    """Change the tables, in a transaction that commits only if the block succeeds too."""
    # A table is changed by copying it, which must not set off its foreign keys' actions.
    db.execute("PRAGMA foreign_keys = OFF")
    db.execute("BEGIN IMMEDIATE")
    try:
        drop_triggers(db)
        check_schema(db, site)
        changes = list(_changes(db, site))
        for name, old, new in changes:
            with located(f"{new.kind}s.{name.removeprefix('_log_')}", str(site.settings.file)):
                if old:
                    _note_kinds(db, name, old, new)
                _change(db, name, old, new, ids.get(name))
        for name in (name for name, _, new in changes if new.kind == "table"):
            if orphan := db.execute(f"PRAGMA foreign_key_check({quoted(name)})").fetchone():
                cause, fix = f"it has rows that refer to nothing in `{orphan[2]}`", "Leave that foreign key out."
                raise ConfigError(cause, fix, f"tables.{name}.columns", str(site.settings.file))
        _make_indexes(db, site)
        guard_rules(db, site.merging)
        with located(file=str(site.settings.file)):
            yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")
        db.execute("PRAGMA foreign_keys = ON")


def _changes(db: sqlite3.Connection, site: Site) -> Iterator[tuple[str, Entry | None, Entry]]:
    wanted: dict[str, Entry] = {}
    for name, stream in site.streams.items():
        definition = repr([stream.config.format, *map(repr, sorted(stream.fields, key=lambda field: field.name))])
        wanted[name] = Entry("stream", stream_columns(stream), definition, sorted(stream.config.id))
    for name, definition in site.tables.items():
        wanted[name] = Entry("table", site.catalog[name], definition)
    for name, pipeline in site.pipelines.items():
        wanted[pipeline.log.table] = Entry("pipeline", pipeline.log_columns, "")
        if (groups := pipeline.query.groups) and pipeline.query.keeps_current_rows:
            # A roll-up can be built again, whatever its keys.
            keys = "a roll-up's groups" if pipeline.is_roll_up else repr(groups.keys)
            wanted[name] = Entry("pipeline", pipeline.current_columns, keys)
    catalog = read_catalog(db)
    for name, new in wanted.items():
        old = catalog.get(lookup(catalog, name) or "")
        same_columns = old is not None and new.columns.items() <= old.columns.items()
        if not (old and same_columns and (old.kind, old.definition, old.id) == (new.kind, new.definition, new.id)):
            yield name, old, new


def _has_rows(db: sqlite3.Connection, name: str) -> bool:
    return db.execute(f"SELECT 1 FROM {quoted(name)} LIMIT 1").fetchone() is not None


def _check_change(site: Site, name: str, old: Entry, new: Entry) -> None:
    with located(f"{new.kind}s.{name.removeprefix('_log_')}", str(site.settings.file)):
        if old.kind != new.kind:
            raise ConfigError(f"the database has rows of a {old.kind} by this name", "Choose another name.")
        if new.kind == "pipeline" and _shape(old) != _shape(new) and not _gains_rows(old, new):
            cause = f"it has stored {_shape(old)}, and would now give {_shape(new)}"
            raise ConfigError(cause, "Give the changed pipeline a new name. The old rows stay under this one.")
        for column, was in old.columns.items():
            now = new.columns.get(lookup(new.columns, column) or "")
            if now is None and new.kind == "table":
                raise ConfigError(f"removing `{column}` would lose its stored values", "Put the column back.")
            if now is not None and not _can_become(new.kind, was, now):
                fix = f"Keep it {was}, or give the {now} column a new name"
                fix += f' with path = "{column}".' if new.kind == "stream" else "."
                raise ConfigError(f"`{column}` has stored values of type {was}, so cannot become {now}", fix)


def _gains_rows(old: Entry, new: Entry) -> bool:
    return "_n" in new.columns and not {"_n", "_key"} & old.columns.keys()


def _shape(entry: Entry) -> str:
    if "_key" in entry.columns:
        return f"a current row for each of {entry.definition}"
    return "any number of rows an event" if "_n" in entry.columns else "one row an event"


def _make_indexes(db: sqlite3.Connection, site: Site) -> None:
    """One for each lookup that no key of the table serves. Those that nothing needs any more are dropped."""
    ours = "SELECT name FROM sqlite_schema WHERE type = 'index' AND name GLOB '_for *'"
    unused = {name for (name,) in db.execute(ours)}
    for table, columns in sorted(
        {(each.table, each.columns) for each in site.lookups()}, key=lambda pair: -len(pair[1])
    ):
        name = f"_for {table}({', '.join(columns)})"
        keys = [[row[1] for row in db.execute(f"PRAGMA table_info({quoted(table)})") if row[5]]]
        for _, index, is_unique, _, is_partial in db.execute(f"PRAGMA index_list({quoted(table)})").fetchall():
            indexed = [row[2] for row in db.execute(f"PRAGMA index_info({quoted(index)})")]
            if index not in unused and not is_partial:
                keys.append(indexed if is_unique else indexed[: len(columns)] * (len(indexed) >= len(columns)))
        if columns and not any(
            key and (set(key) <= set(columns) or tuple(key[: len(columns)]) == columns) for key in keys
        ):
            db.execute(
                f"CREATE INDEX IF NOT EXISTS {quoted(name)} ON {quoted(table)} ({', '.join(map(quoted, columns))})"
            )
            unused.discard(name)
    for name in unused:
        db.execute(f"DROP INDEX {quoted(name)}")


def _can_become(table_kind: str, was: Kind, now: Kind) -> bool:
    if table_kind == "pipeline":
        return (was == "time") == (now == "time")
    return was == now or (table_kind == "table" and (now == "any" or (was, now) in [("int", "float"), ("int", "time")]))


def _note_kinds(db: sqlite3.Connection, name: str, old: Entry, new: Entry) -> None:
    """Rows that wait for a drain go with the types that they were written with."""
    if new.kind == "table":
        note_kinds(db, changes_table(name), change_columns(name, old.columns), change_columns(name, new.columns))
    else:
        note_kinds(db, name, old.columns, new.columns)


def _change(db: sqlite3.Connection, name: str, old: Entry | None, new: Entry, ids: Ids | None) -> None:
    table = quoted(name)
    if old is None or not _has_rows(db, name):
        db.execute(f"DROP TABLE IF EXISTS {table}")
        definition = new.definition if new.kind == "table" else log_definition(new.columns, new.kind == "stream")
        db.execute(f"CREATE TABLE {table} {definition}")
    elif new.kind != "table":
        if _gains_rows(old, new):
            old.columns["_n"] = "int"
            db.execute(f"ALTER TABLE {table} ADD COLUMN _n INTEGER DEFAULT 0")
            _copy_into_new_shape(db, name, old, log_definition(old.columns, typed=False))
        for column, kind in new.columns.items():
            if not lookup(old.columns, column):
                typed = new.kind == "stream" or column in PIPELINE_COLUMNS
                db.execute(f"ALTER TABLE {table} ADD COLUMN {quoted(column)} {SQL_TYPES[kind] if typed else 'ANY'}")
        kept = {lookup(new.columns, column) or column: kind for column, kind in old.columns.items()}
        new.columns = kept | new.columns
    elif normalised(old.definition) != normalised(new.definition):
        _copy_into_new_shape(db, name, old, new.definition)
    if ids:
        columns = "_seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, digest BLOB"
        db.execute(f"CREATE TABLE IF NOT EXISTS {quoted(ids_table(name))} ({columns}) STRICT")
        if old is None or old.id != new.id:
            ids.rebuild()
        elif old.definition != new.definition:
            ids.forget_contents()
    else:
        db.execute(f"DROP TABLE IF EXISTS {quoted(ids_table(name))}")
    db.execute("INSERT OR REPLACE INTO _catalog VALUES (?, ?)", (name, msgspec.json.encode(new).decode()))


def _copy_into_new_shape(db: sqlite3.Connection, name: str, old: Entry, definition: str) -> None:
    table = quoted(name)
    db.execute("PRAGMA legacy_alter_table = ON")  # so that other tables' foreign keys go on naming this one
    db.execute(f"ALTER TABLE {table} RENAME TO _previous")
    db.execute("PRAGMA legacy_alter_table = OFF")
    db.execute(f"CREATE TABLE {table} {definition}")
    # table_info leaves out generated columns, which cannot be written.
    writable = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
    columns = ", ".join(quoted(column) for column in writable if lookup(old.columns, column))
    try:
        db.execute(f"INSERT OR ABORT INTO {table} ({columns}) SELECT {columns} FROM _previous")
    except sqlite3.Error as error:
        if not is_event_fault(error):
            raise
        fix = "Give a new NOT NULL column a DEFAULT, or loosen the constraint."
        raise ConfigError(f"its stored rows do not fit the new columns: {error}", fix) from None
    db.execute("DROP TABLE _previous")
