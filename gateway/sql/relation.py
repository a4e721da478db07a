"""A pipeline's FROM: the streams and pipelines that drive it, and whatever they are joined to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sqlglot import exp

from gateway.errors import ConfigError, suggest
from gateway.sql.calls import is_aggregate
from gateway.sql.kinds import lookup
from gateway.sql.syntax import Statement
from gateway.values import quoted


@dataclass(frozen=True)
class Log:
    """A stream or a pipeline, as a source of rows."""

    # The table that has each of its rows, in order.
    table: str
    # Whether an event can give it several rows, which `_n` then tells apart.
    has_many_rows: bool = False
    event_time: str | None = None
    # Whether each row replaces its key's last.
    is_current: bool = False
    # Columns to be computed along with what the SELECT asks for.
    marks: tuple[str, ...] = ()


@dataclass
class Relation:
    sources: list[str] = field(default_factory=list)
    # Plain: one source with one row an event, and no join. Then the batch's own columns can be used.
    is_plain: bool = True
    has_many_rows: bool = False
    # The tables in the tree that are drivers, and the SELECTs between them and the top.
    drivers: list[exp.Table] = field(default_factory=list)
    branches: list[exp.Select] = field(default_factory=list)
    # Expressions for a row's `_seq`, its order within the event, and its `_time`.
    seq: str = ""
    order: str = ""
    time: str = ""
    marks: dict[str, str] = field(default_factory=dict)


def read_relation(statement: Statement, logs: Mapping[str, Log]) -> Relation:
    """Rewrites each driver to give only the rows between `:_from` and `:_to`."""
    relation = Relation()
    relation.seq, relation.order, relation.time = _follow(statement.tree, statement, logs, relation)
    relation.is_plain = not relation.has_many_rows and not relation.branches and not relation.marks
    return relation


def _follow(
    select: exp.Expr, statement: Statement, logs: Mapping[str, Log], relation: Relation
) -> tuple[str, str, str]:
    if not select.args.get("from_"):
        raise ConfigError("FROM must name a stream or another pipeline", "For a query on a timer, set `every`.")
    for join in select.args.get("joins") or []:
        relation.has_many_rows = True
        if join.side in ("RIGHT", "FULL"):
            raise ConfigError(f"{join.side} JOIN is not supported", "Put the stream first, and use LEFT JOIN.")
    source = select.args["from_"].this
    prefix = f"{quoted(source.alias_or_name)}." if source.alias_or_name else ""
    if inner := _inner_query(source, statement):
        for branch in _branches(inner):
            seq, order, time = _follow(branch, statement, logs, relation)
            rank = f"{len(relation.branches) << 32} + {order}"
            marks = f"{seq} AS _in_seq, {rank} AS _in_order, {time} AS _in_time, "
            statement.wrap(branch.expressions[0].unalias(), marks, "")
            relation.branches.append(branch)
        return f"{prefix}_in_seq", f"{prefix}_in_order", f"{prefix}_in_time"
    name = lookup(logs, source.name) if isinstance(source, exp.Table) else None
    if name is None:
        fix = suggest(source.name, logs) + (
            " Follow a table with changes(NAME), roll it up with GROUP BY and no time window, join it to a stream,"
            " or read it on a timer with `every`."
        )
        raise ConfigError(f"`{source.name or source.sql()}` is not a stream or a pipeline", fix)
    log = logs[name]
    relation.has_many_rows |= log.has_many_rows or name in relation.sources
    relation.sources += [name] * (name not in relation.sources)
    relation.drivers.append(source)
    relation.marks |= {mark: prefix + mark for mark in log.marks}
    # NOT INDEXED keeps the planner on `_seq`, whatever indexes the joins have asked for.
    rows = f"(SELECT * FROM {quoted(log.table)} NOT INDEXED WHERE _seq BETWEEN :_from AND :_to)"
    source.this.meta["span"] = (source.this.meta["start"], source.this.meta["end"] + 1)
    statement.replace(source.this, rows if source.alias else f"{rows} AS {quoted(source.name)}")
    return f"{prefix}_seq", f"{prefix}_n" if log.has_many_rows else "0 + 0", f"{prefix}_time"


def _inner_query(source: exp.Expr, statement: Statement) -> exp.Expr | None:
    if isinstance(source, exp.Subquery):
        return source.unnest()
    for named in statement.tree.find_all(exp.CTE):
        if named.alias.lower() == source.name.lower():
            uses = sum(table.name.lower() == source.name.lower() for table in statement.tree.find_all(exp.Table))
            if uses > 1 or named.alias_column_names:
                fix = "Use it once, and name its columns with AS."
                raise ConfigError(f"`{named.alias}` holds the events that drive this pipeline", fix)
            query: exp.Expr = named.this.unnest()
            return query
    return None


def _branches(query: exp.Expr) -> list[exp.Select]:
    if isinstance(query, exp.Union) and not any(query.args.get(key) for key in ("distinct", "order", "limit")):
        return _branches(query.this) + _branches(query.expression)
    if not isinstance(query, exp.Select):
        raise ConfigError("streams can be combined only by UNION ALL")
    clauses = {clause for clause, value in query.args.items() if value}
    own = (node for item in query.expressions for node in item.walk(prune=lambda n: isinstance(n, exp.Select)))
    if clauses - {"expressions", "from_", "joins", "where", "with_"} or any(map(is_aggregate, own)):
        fix = "Make it a pipeline of its own, and read that."
        raise ConfigError("a SELECT inside FROM can only choose, join and filter rows", fix)
    return [query]
