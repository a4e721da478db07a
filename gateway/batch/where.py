"""`--where`: which files are opened, and which of their rows are taken."""

import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from sqlglot import exp

from gateway.decode.paths import follow
from gateway.decode.stream import Stream
from gateway.errors import ConfigError, EventError, GatewayError, located, suggest
from gateway.files.recordings import Record, Recording
from gateway.sql.functions import Faults, add_functions
from gateway.sql.kinds import lookup
from gateway.sql.procedure import RowSql, compile_conditions
from gateway.sql.sandbox import Sandbox
from gateway.sql.syntax import Statement
from gateway.values import SQL_TYPES, Columns, quoted

_WHOLE = re.compile(r"-?\d{1,18}", re.ASCII).fullmatch


class Where:
    """It applies to each stream that has all the columns that it names."""

    def __init__(self, text: str, recordings: Sequence[Recording], now: int, warn: Callable[[str], None]) -> None:
        self._sandbox = Sandbox()
        # The sandbox's own connection keeps no statement compiled.
        self._db = sqlite3.connect(":memory:")
        self._faults = Faults()
        add_functions(self._db, self._faults)
        self._db.create_function("now", 0, lambda: now)
        streams = dict.fromkeys(recording.stream for recording in recordings)
        # By the streams' names, since files that a drain wrote are later given a stream of their own.
        self._columns = {stream.name: _columns(stream, recordings) for stream in streams}
        self._for_files: dict[tuple[Stream, frozenset[str]], RowSql] = {}
        self._for_rows: dict[str, RowSql] = {}
        self._fields_of = cache(lambda stream: {field.name: field for field in stream.fields})
        with located("--where"):
            self._statement = Statement(f"SELECT ({text}\n)")
            if not text.strip() or [type(each) for each in self._statement.tree.expressions] != [exp.Paren]:
                raise ConfigError("it is not one condition", "Write what follows WHERE, such as amount > 0.")
            self._condition = self._statement.tree.expressions[0]
            lacking = {stream: self._unknown(self._condition, self._columns[stream.name]) for stream in streams}
            if streams and all(lacking.values()):
                name = min(lacking.values(), key=len)[0]
                known = [column for columns in self._columns.values() for column in columns]
                if lookup(dict.fromkeys(known), name):
                    raise ConfigError("no one input has all the columns that it names")
                raise ConfigError(f"`{name}` is neither a field nor a partition key", suggest(name, known))
            for stream, names in lacking.items():
                if names:
                    warn(f"--where takes every row of `{stream.name}`, which has no `{names[0]}`")
                else:
                    self._for_rows[stream.name] = self._compile(self._statement.written(self._condition), stream)

    def may_match(self, recording: Recording) -> bool:
        """Judged by its path alone."""
        stream = recording.stream
        if stream.name not in self._for_rows:
            return True
        known = frozenset(self._columns[stream.name].keys() - stream.columns.keys() | recording.given.keys())
        if (stream, known) not in self._for_files:
            self._for_files[stream, known] = self._compile(self._at_best(self._condition, known, True), stream)
        sql, fields = self._for_files[stream, known], self._fields_of(stream)
        try:
            values = [
                fields[name].convert(recording.given[name]) if name in fields else recording.partition.get(name)
                for name in sql.inputs
            ]
        except EventError:
            return True
        return self._holds(sql, values, str(recording.path))

    def matching(self, records: Iterable[Record]) -> Iterator[Record]:
        """A row that cannot be judged is let through, to be rejected with its reason."""
        for record in records:
            recording = record.recording
            sql, fields = self._for_rows.get(recording.stream.name), self._fields_of(recording.stream)
            if sql and not record.fault:
                try:
                    values = [
                        field.convert(follow(record.body, field.path))
                        if (field := fields.get(name))
                        else recording.partition.get(name)
                        for name in sql.inputs
                    ]
                    if not self._holds(sql, values, record):
                        continue
                except EventError as error:
                    record.fault = str(error)
            yield record

    def _holds(self, sql: RowSql, values: Sequence[Any], subject: Record | str) -> bool:
        try:
            return bool(self._db.execute(sql.text, values).fetchone()[0])
        except sqlite3.Error as error:
            place = subject if isinstance(subject, str) else f"{subject.recording.path}, line {subject.line}"
            raise GatewayError(f"{place}: --where fails: {self._faults.explain(error)}") from None

    def _compile(self, text: str, stream: Stream) -> RowSql:
        """Each column is cast, so that it compares as in a table: `month = 5` and `month = '05'` both hold."""
        columns, statement = self._columns[stream.name], Statement(f"SELECT {text}\n")
        for column in statement.tree.find_all(exp.Column):
            name = lookup(columns, column.name) or column.name
            if columns[name] in ("int", "float", "text"):
                statement.replace(column, f"CAST({quoted(name)} AS {SQL_TYPES[columns[name]]})")
        return compile_conditions([statement.text().removeprefix("SELECT ")], columns, self._sandbox)

    def _at_best(self, node: exp.Expr, known: Iterable[str], wanted: bool) -> str:
        """The condition, with each comparison that needs a row taken to come out as `wanted`."""
        if "span" in node.meta and not self._unknown(node, known) and not _is_random(node):
            return f"({self._statement.written(node)}\n)"
        if isinstance(node, exp.Paren):
            return self._at_best(node.this, known, wanted)
        if isinstance(node, exp.Not):
            return f"(NOT {self._at_best(node.this, known, not wanted)})"
        if isinstance(node, exp.And | exp.Or):
            left, right = (self._at_best(side, known, wanted) for side in (node.this, node.expression))
            return f"({left} {node.key} {right})"
        return str(int(wanted))

    @staticmethod
    def _unknown(node: exp.Expr, known: Iterable[str]) -> list[str]:
        names = {name.lower() for name in known}
        return [column.name for column in node.find_all(exp.Column) if column.name.lower() not in names]


def _is_random(node: exp.Expr) -> bool:
    return any(call.name.lower().startswith("random") for call in node.find_all(exp.Anonymous))


def _columns(stream: Stream, recordings: Sequence[Recording]) -> Columns:
    """Its fields, and the other partition keys. Those are whole numbers if all their values are, and else text."""
    keys: Columns = {}
    for recording in (each for each in recordings if each.stream is stream):
        for key, value in recording.partition.items():
            keys[key] = "int" if keys.get(key) != "text" and (value is None or _WHOLE(value)) else "text"
    return keys | stream.columns
