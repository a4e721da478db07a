"""`label` and `where`: SQL over a pipeline's finished run, which may look ahead as no feature can."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from sqlglot import exp

from gateway.core.pipeline import Pipeline
from gateway.core.site import Site
from gateway.errors import ConfigError, GatewayError, located
from gateway.sql.functions import Faults, add_functions
from gateway.sql.indexes import find_lookups
from gateway.sql.kinds import Kinds, lookup
from gateway.sql.sandbox import Sandbox
from gateway.sql.syntax import Statement
from gateway.sql.waveforms import settle_waveforms
from gateway.values import Kind, quoted

_ROWS_PER_FETCH = 4_096


class Expression:
    """One value for each of the pipeline's rows. `origin` is the key or the option in which it was written."""

    def __init__(self, text: str, origin: str, site: Site, pipeline: Pipeline) -> None:
        sandbox = Sandbox()
        for name, columns in (site.catalog | {pipeline.name: pipeline.log_columns | pipeline.row}).items():
            sandbox.add_table(name, f"({', '.join(map(quoted, columns))})", columns)
        with located(origin):
            statement = Statement(f"SELECT ({text}\n) FROM {quoted(pipeline.name)}")
            items = statement.tree.expressions
            if not text.strip() or [type(each) for each in items] not in ([exp.Paren], [exp.Subquery]):
                raise ConfigError("it is not one SQL expression")
            kinds = Kinds(statement, sandbox.catalog)
            settle_waveforms(statement, kinds)
            kinds.rewrite()
            self.tables = sandbox.check_query(statement.text(), set()).reads
            self.sql = statement.text().removeprefix("SELECT ").removesuffix(f" FROM {quoted(pipeline.name)}")
            # An aggregate with no OVER would make one row of them all.
            if sandbox.db.execute(statement.text()).fetchone():
                raise ConfigError("it gives one value for all the rows", "Add OVER (PARTITION BY …) to its aggregate.")
        self.kind: Kind = kinds.of(items[0])
        self.lookups = find_lookups(statement, kinds)

        found = ((each.name, kinds.resolve(each)) for each in statement.tree.find_all(exp.Column))
        names = (name for name, at in found if not at or at.source.name.lower() == pipeline.name.lower())
        self.columns = {column for name in names if (column := lookup(pipeline.row, name))}


class Selection:
    """The rows for which all `conditions` hold, in the order in which they were made."""

    def __init__(
        self, pipeline: Pipeline, columns: Sequence[str], label: Expression | None, conditions: Sequence[Expression]
    ) -> None:
        self.pipeline, self.label, self._conditions = pipeline, label, conditions
        self.columns = list(dict.fromkeys(["_time", *columns]))
        self._expressions = [*conditions, *([label] if label else [])]
        # Of the pipeline's own columns, and of the other tables, all that it reads.
        self.needed = {*self.columns}.union(*(each.columns for each in self._expressions))
        self.tables = set[str]().union(*(each.tables for each in self._expressions)) - {pipeline.name}

    def run(self, db: sqlite3.Connection, now: int) -> Iterator[list[tuple[Any, ...]]]:
        """A few rows at a time, each of `columns` and then its label."""
        add_functions(db, faults := Faults())
        db.create_function("now", 0, lambda: now, deterministic=True)
        db.set_progress_handler(None, 0)
        db.execute("PRAGMA temp_store = FILE")
        self._make_indexes(db)
        try:
            cursor = db.execute(self._query())
            while rows := cursor.fetchmany(_ROWS_PER_FETCH):
                yield rows
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise
            raise GatewayError(f"`label` or `where` fails: {faults.explain(error)}") from None

    def _query(self) -> str:
        name, log = quoted(self.pipeline.name), self.pipeline.log
        every_row = f"WITH {name} AS (SELECT * FROM {quoted(log.table)}) " * (log.table != self.pipeline.name)
        columns = ", ".join(map(quoted, self.columns))
        order = "_seq, _n" if log.has_many_rows else "_seq"
        wanted = " AND ".join(each.sql for each in self._conditions) or "1"
        # In two steps, so that a window in the label sees the rows that `where` leaves out.
        inner = f"SELECT *, {self.label.sql if self.label else 'NULL'} AS _label, {wanted} AS _wanted FROM {name}"
        return f"{every_row}SELECT {columns}, _label FROM ({inner}) WHERE _wanted ORDER BY {order}"

    def _make_indexes(self, db: sqlite3.Connection) -> None:
        lookups = {(each.table, each.columns) for expression in self._expressions for each in expression.lookups}
        for number, (table, columns) in enumerate(sorted(each for each in lookups if each[1])):
            stored = self.pipeline.log.table if table == self.pipeline.name else table
            db.execute(f"CREATE INDEX _training_{number} ON {quoted(stored)} ({', '.join(map(quoted, columns))})")
