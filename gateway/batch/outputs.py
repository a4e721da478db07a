"""`--output`: which rows of the scratch database go where."""

import os
import sqlite3
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from gzip import GzipFile
from pathlib import Path
from typing import BinaryIO, cast

from gateway.batch.formats import TEXT_FORMATS, Rows, write_parquet
from gateway.core.site import Site
from gateway.core.tables import BUILT_IN
from gateway.errors import ConfigError, GatewayError, located, suggest
from gateway.store.files import sync_folder
from gateway.values import Columns, Kind, quoted

_ROWS_PER_FETCH = 4_096
_WAVEFORM_ROWS_PER_FETCH = 64
_ENDINGS = [*(ending + packing for ending in TEXT_FORMATS for packing in ("", ".gz")), ".parquet"]


@dataclass(frozen=True)
class Output:
    table: str
    columns: Columns
    order: str
    # Whether rows are only ever added, in the order of `_seq`, so that they can be written as they come.
    is_log: bool
    # None for standard output.
    path: Path | None
    ending: str


def plan_outputs(site: Site, arguments: Sequence[str], inputs: Collection[Path]) -> list[Output]:
    with located("--output"):
        outputs = [_plan(site, argument) for argument in arguments]
        paths = [output.path and output.path.resolve() for output in outputs]
        for output, path in zip(outputs, paths, strict=True):
            if paths.count(path) > 1:
                raise ConfigError(f"two outputs go to {output.path or 'standard output'}", "Give each its own PATH.")
            if path and path.is_dir():
                raise ConfigError(f"{output.path} is a folder", "Name a file.")
            if path and path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
                raise ConfigError(f"{output.path} is also an input", "Write to another place.")
    return outputs


def _plan(site: Site, argument: str) -> Output:
    name, has_path, text = argument.partition("=")
    columns, order, is_log = _rows_of(site, name)
    if not has_path or text == "-":
        return Output(name, columns, order, is_log, None, ".jsonl")
    ending = next((ending for ending in _ENDINGS if text.lower().endswith(ending)), None)
    if ending is None:
        raise ConfigError(f'the name "{text}" does not tell its format', "End it in .jsonl, .csv, .tsv or .parquet.")
    return Output(name, columns, order, is_log, Path(text).expanduser(), ending)


def _rows_of(site: Site, name: str) -> tuple[Columns, str, bool]:
    if pipeline := site.pipelines.get(name):
        if (groups := pipeline.query.groups) and pipeline.query.keeps_current_rows:
            keys = [f"json_extract(_key, '$[{place}]')" for place in range(len(groups.keys))]
            return pipeline.columns, ", ".join([*keys, "_key"]), False
        return pipeline.columns, "_seq, _n" if pipeline.log.has_many_rows else "_seq", True
    if name in site.streams:
        return site.streams[name].columns, "_seq", True
    if name in site.tables:
        return site.catalog[name], "", False
    if name in ("alarms", "rejects", "_late"):
        return {n: kind for n, kind in BUILT_IN[name].items() if n not in ("_peer", "_id")}, "_seq", name == "rejects"
    known = [*site.pipelines, *site.streams, *site.tables, "alarms", "rejects", "_late"]
    raise ConfigError(f"there is no pipeline, table or stream `{name}`", suggest(name, known))


class Writer:
    def __init__(self, output: Output, db: sqlite3.Connection, file: BinaryIO) -> None:
        self._output, self._db, self._file = output, db, file
        self._written_seq = 0
        self._encode = TEXT_FORMATS.get(output.ending.removesuffix(".gz"))
        self._is_first = True

    def catch_up(self, last_seq: int) -> None:
        if self._output.is_log and self._encode and last_seq > self._written_seq:
            self._write(self._fetch(f"WHERE _seq > {self._written_seq}"))
            self._written_seq = last_seq

    def finish(self) -> None:
        if self._encode is None:
            # Parquet fixes each column's type first, and only all the values tell what an expression gave.
            with _writing(self._output.path):
                write_parquet(self._file, self._stored_kinds(), self._fetch())
        elif not self._output.is_log:
            self._write(self._fetch())
        if self._is_first:
            self._write(iter([[]]))

    def _write(self, blocks: Iterator[Rows]) -> None:
        if self._encode:
            with _writing(self._output.path):
                for rows in blocks:
                    self._file.write(self._encode(self._output.columns, rows, self._is_first))
                    self._is_first = False
                if self._output.path is None:
                    self._file.flush()

    def _fetch(self, condition: str = "") -> Iterator[Rows]:
        output, table = self._output, quoted(self._output.table)
        order = output.order or self._primary_key()
        columns = ", ".join(map(quoted, output.columns))
        cursor = self._db.execute(f"SELECT {columns} FROM {table} {condition} ORDER BY {order}")
        at_once = _WAVEFORM_ROWS_PER_FETCH if "floats" in output.columns.values() else _ROWS_PER_FETCH
        while rows := cursor.fetchmany(at_once):
            yield rows

    def _primary_key(self) -> str:
        info = self._db.execute(f"PRAGMA table_info({quoted(self._output.table)})")
        return ", ".join(quoted(name) for _, name in sorted((row[5], row[1]) for row in info if row[5])) or "rowid"

    def _stored_kinds(self) -> Columns:
        columns = self._output.columns
        surveys = ", ".join(f"group_concat(DISTINCT typeof({quoted(name)}))" for name in columns)
        found = self._db.execute(f"SELECT {surveys} FROM {quoted(self._output.table)}").fetchone()
        return {name: _widened(kind, types or "") for (name, kind), types in zip(columns.items(), found, strict=True)}


def _widened(kind: Kind, stored_types: str) -> Kind:
    if kind == "floats" and set(stored_types.split(",")) <= {"blob", "null", ""}:
        return kind
    if "text" in stored_types or "blob" in stored_types:
        return "text"
    if "real" in stored_types and kind != "time":
        return "float"
    if kind == "any":
        return "int" if "integer" in stored_types else "text"
    return kind


@contextmanager
def opened(output: Output, db: sqlite3.Connection) -> Iterator[Writer]:
    """The file takes its name only when it is whole."""
    if output.path is None:
        yield Writer(output, db, sys.stdout.buffer)
        return
    path = output.path.resolve()
    with _writing(output.path):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".tmp", f".{path.name[:100]}.", path.parent)
    try:
        with _writing(output.path), os.fdopen(descriptor, "wb") as file:
            if output.ending.endswith(".gz"):
                with GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed:
                    yield Writer(output, db, cast(BinaryIO, packed))
            else:
                yield Writer(output, db, file)
            file.flush()
            os.fchmod(descriptor, _mode_for(path))
            os.fsync(descriptor)
            Path(name).replace(path)
            sync_folder(path.parent)
    finally:
        Path(name).unlink(missing_ok=True)


def _mode_for(path: Path) -> int:
    if path.exists():
        return path.stat().st_mode & 0o777
    os.umask(mask := os.umask(0o077))
    return 0o666 & ~mask


@contextmanager
def _writing(path: Path | None) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise GatewayError(f"cannot write to {path or 'standard output'}: {error.strerror or error}") from None
