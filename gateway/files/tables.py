"""Filling a table under [tables] from a file."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gateway.config import streams
from gateway.core.meta import JUNIOR, mark_unreplicated, read_meta, write_meta
from gateway.core.site import Site
from gateway.core.usersql import is_event_fault
from gateway.decode.stream import Stream
from gateway.errors import ConfigError, EventError, GatewayError, suggest
from gateway.files.columns import SettingNeeded
from gateway.files.recordings import Recording, bodies, reading
from gateway.values import quoted

Row = tuple[Any, ...]


def table_rows(site: Site, name: str, path: Path) -> tuple[list[str], Iterator[Row]]:
    """The table's columns that the file has, and its rows in those columns' types."""
    if name not in site.tables:
        raise ConfigError(f"there is no [tables.{name}]", suggest(name, site.tables))
    kinds = site.catalog[name]
    fields = {
        column: streams.StreamField.model_construct(type="text" if kind == "any" else kind)
        for column, kind in kinds.items()
    }
    recording = Recording(Stream(name, streams.Stream.model_construct(fields=fields)), path, {})
    # Lines of JSON need not all have the same keys, so only the whole file tells.
    present = {key for _, body in _objects(recording) for key in body if key in kinds}
    chosen = [field for field in recording.stream.fields if field.name in present]

    def rows() -> Iterator[Row]:
        for line, body in _objects(recording):
            if not body.keys() & present:
                raise GatewayError(f"{path}, line {line}: it has none of the columns {', '.join(kinds)}")
            values = ((field, body.get(field.name)) for field in chosen)
            try:
                yield tuple(
                    value if kinds[field.name] == "any" and type(value) in (int, float) else field.convert(value)
                    for field, value in values
                )
            except EventError as error:
                raise GatewayError(f"{path}, line {line}: {error}") from None

    return [field.name for field in chosen], rows()


def insert_missing(
    db: sqlite3.Connection, name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]], may_append: bool = False
) -> int:
    """Insert the rows whose key is missing, all or none, inside a transaction or not. Returns how many."""
    key = [row[1] for row in db.execute(f"PRAGMA table_info({quoted(name)})") if row[5]]
    key_places = [columns.index(column) for column in key] if set(key) <= set(columns) else []
    # Without the primary key, whatever is UNIQUE tells which rows are there already.
    target = f"({', '.join(map(quoted, key))})" if key_places else ""
    statement = (
        f"INSERT INTO {quoted(name)} ({', '.join(map(quoted, columns))}) VALUES ({', '.join('?' * len(columns))})"
        f" ON CONFLICT {target} DO NOTHING"
    )

    has_unique_key = key_places or any(index[2] for index in db.execute(f"PRAGMA index_list({quoted(name)})"))
    if not has_unique_key and not may_append and db.execute(f"SELECT 1 FROM {quoted(name)} LIMIT 1").fetchone():
        raise GatewayError(
            f"`{name}` has rows, and no key by which to tell them from the file's\n  Give it a PRIMARY KEY."
        )

    def refusal(number: int, row: Sequence[Any], cause: object) -> GatewayError:
        shown = ", ".join(f"{column} = {value!r}" for column, value in zip(columns, row, strict=False))
        return GatewayError(f"row {number} ({shown[:200]}) does not fit `{name}`: {cause}\n  Nothing was loaded.")

    inserted = 0
    db.execute("SAVEPOINT load")
    try:
        for number, row in enumerate(rows, 1):
            if any(row[place] is None for place in key_places):
                raise refusal(number, row, "its key is empty")
            try:
                inserted += db.execute(statement, row).rowcount
            except sqlite3.Error as error:
                if not is_event_fault(error):
                    raise
                raise refusal(number, row, error) from None
        mark_unreplicated(db)
    except BaseException:
        if db.in_transaction:
            db.execute("ROLLBACK TO load")
        raise
    finally:
        if db.in_transaction:
            db.execute("RELEASE load")
    return inserted


def load_initial_tables(
    site: Site, db: sqlite3.Connection, instead: Mapping[str, Sequence[Path]] | None = None
) -> None:
    """Each table's `load` file is read once, so that a row that was deleted since does not come back.
    Of a site's gateways, only one reads that of a replicated table.

    `instead` gives some tables other files.
    """
    for name, table in site.settings.tables.items():
        if instead and name in instead:
            _load_once(site, db, name, instead[name])
        elif table.load:
            try:
                _load_once(site, db, name, [table.load])
            except GatewayError as error:
                raise ConfigError(str(error), key=f"tables.{name}.load", file=str(site.settings.file)) from None


def _load_once(site: Site, db: sqlite3.Connection, name: str, paths: Sequence[Path]) -> None:
    mark = f"loaded {name.lower()}"
    if read_meta(db, mark):
        return
    db.execute("BEGIN IMMEDIATE")
    try:
        for path in () if name in site.merging and read_meta(db, JUNIOR) else paths:
            insert_missing(db, name, *table_rows(site, name, path), may_append=True)
        write_meta(db, mark, 1)
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


def _objects(recording: Recording) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        with reading(recording.path):
            for line, body in bodies(recording, lambda _: None):
                if not isinstance(body, dict):
                    cause = body[1] if isinstance(body, tuple) else "it is not a JSON object"
                    raise GatewayError(f"{recording.path}, line {line}: {cause}")
                yield line, body
    except SettingNeeded as error:
        # Tables have none of the settings that would settle it for a stream.
        fix = "Head each column once with its name, and write numbers as 1234.5 and dates as 2024-05-09."
        raise GatewayError(f"{error.cause}\n  {fix}") from None
