"""What a pipeline watches: the tables and current rows whose changes drive it, checked through and compiled."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gateway.core.tables import PIPELINE_COLUMNS
from gateway.errors import ConfigError, suggest
from gateway.sql.changes import (
    FROM_PEER,
    OLD_PREFIX,
    OPERATION,
    check_roll_up,
    check_roll_up_reads,
    columns_named,
    grouped_source,
    is_change_column,
)
from gateway.sql.kinds import lookup
from gateway.sql.query import Query, changed_table
from gateway.sql.relation import Log
from gateway.sql.sandbox import Sandbox
from gateway.sql.select import compile_select
from gateway.sql.syntax import Statement, normalised
from gateway.values import SQL_TYPES, Columns, quoted

# No name of a user's has a space, so these cannot meet another pipeline's.
QUEUE_PREFIX, LOG_PREFIX = "_pending ", "_seen "
# In a queue: what made the change, and, for a roll-up, whether the row comes (1) or goes (-1).
CAUSE, SIGN = "_cause", "_sign"


@dataclass(frozen=True)
class WatchPlan:
    """Triggers put the source's changes in a queue of this pipeline's own. `changes()` reads them from a log."""

    pipeline: str
    source: str
    is_roll_up: bool
    # For each of the source's columns that it takes, the type and collation that make it compare as it does there.
    types: dict[str, str]

    @property
    def queue(self) -> str:
        return f"{QUEUE_PREFIX}{self.pipeline} {self.source}".lower()

    @property
    def log(self) -> str:
        return f"{LOG_PREFIX}{self.pipeline} {self.source}".lower()

    @property
    def carried(self) -> dict[str, str]:
        """The columns that say what the change was."""
        if self.is_roll_up:
            return self.types | {FROM_PEER: "INTEGER", SIGN: "INTEGER"}
        old = {OLD_PREFIX + name: declared for name, declared in self.types.items()}
        return {OPERATION: "TEXT", **self.types, **old, FROM_PEER: "INTEGER"}

    @property
    def queue_definition(self) -> str:
        return f"(_seq INTEGER PRIMARY KEY, {CAUSE} INTEGER, _time INTEGER, {self._declared()})"

    @property
    def log_definition(self) -> str:
        return f"(_seq INTEGER, _n INTEGER, _time INTEGER, {self._declared()}, PRIMARY KEY (_seq, _n)) WITHOUT ROWID"

    def _declared(self) -> str:
        return ", ".join(f"{quoted(name)} {declared}" for name, declared in self.carried.items())


def compile_watching(
    pipeline: str, statement: Statement, logs: Mapping[str, Log], sandbox: Sandbox
) -> tuple[Query, list[WatchPlan]]:
    """Compiles any SELECT that is not on a timer."""
    states = dict.fromkeys([*sorted(sandbox.writable), *(name for name, log in logs.items() if log.is_current)])
    if source := lookup(states, grouped_source(statement) or ""):
        return _roll_up(pipeline, source, statement, sandbox)
    logs, catalog, plans = dict(logs), dict(sandbox.catalog), {}
    for name, table in sorted((name, table) for name in statement.tables() if (table := changed_table(name))):
        if not (source := lookup(states, table)):
            fix = "Its rows are only ever added, so read it with FROM and its name alone."
            cause = f"`{table}` is not a table under [tables], or a pipeline with current rows"
            raise ConfigError(cause, fix if lookup(logs, table) else suggest(table, states))
        columns = {column: kind for column, kind in catalog[source].items() if not column.startswith("_")}
        plans[name] = plan = WatchPlan(pipeline, source, False, _types(source, columns, sandbox))
        old = {OLD_PREFIX + column: kind for column, kind in columns.items()}
        catalog[name] = {**PIPELINE_COLUMNS, OPERATION: "text", **columns, **old, FROM_PEER: "bool"}
        logs[name] = Log(plan.log, has_many_rows=True)
        sandbox.add_table(plan.log, plan.log_definition, {})
    return compile_select(statement, logs, sandbox, catalog), list(plans.values())


def _roll_up(pipeline: str, source: str, statement: Statement, sandbox: Sandbox) -> tuple[Query, list[WatchPlan]]:
    check_roll_up_reads(statement)
    columns = {
        name: kind
        for name, kind in sandbox.catalog[source].items()
        if not name.startswith("_") or (is_change_column(name) and name != FROM_PEER)
    }
    used = {name: kind for name, kind in columns.items() if name.lower() in columns_named(statement)}
    plan = WatchPlan(pipeline, source, True, _types(source, used, sandbox))
    sandbox.add_table(plan.queue, plan.queue_definition, {})
    log = Log(plan.queue, marks=(CAUSE, FROM_PEER, SIGN))
    query = compile_select(statement, {source: log}, sandbox, {source: columns})
    alias = quoted(statement.tree.args["from_"].this.alias_or_name)
    collated = (name for name, declared in plan.types.items() if "COLLATE" in declared)
    check_roll_up(statement, query, {"=" + normalised(f"{alias}.{quoted(name)}") for name in collated})
    return replace(query, has_many_rows=True), [plan]


def _types(source: str, columns: Columns, sandbox: Sandbox) -> dict[str, str]:
    types = dict.fromkeys(columns, "")
    for name, kind in columns.items() if source in sandbox.writable else ():
        # SQLite tells a column's collation only by applying it.
        query = f"SELECT {quoted(name)} FROM {quoted(source)} UNION VALUES ('a'), ('A'), ('a '), ('a  ')"
        collation = {4: "", 3: " COLLATE NOCASE", 2: " COLLATE RTRIM"}[len(sandbox.db.execute(query).fetchall())]
        types[name] = ("" if kind == "any" else SQL_TYPES[kind]) + collation
    return types
