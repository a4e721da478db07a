"""SQL that follows state: `FROM changes(table)`, and roll-ups, which group a table's current rows."""

from collections.abc import Iterator

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from gateway.errors import ConfigError
from gateway.sql.calls import is_aggregate
from gateway.sql.functions import VARYING_FUNCTIONS
from gateway.sql.group import is_time_window
from gateway.sql.query import Query
from gateway.sql.syntax import Statement, tokenize
from gateway.values import quoted

OPERATION, FROM_PEER, OLD_PREFIX = "_op", "_from_peer", "_old_"
_NEED_AN_ORDER = {"first_value": "first", "last_value": "last"} | {n: n for n in ("ewma", "baseline", "increase")}
_COMPARE_VALUES = ("min", "max", "count_distinct")
# With no more than this many arguments, they read the clock.
_CLOCK_READERS = {"date": 0, "time": 0, "datetime": 0, "julianday": 0, "unixepoch": 0, "strftime": 1}


def is_change_column(name: str) -> bool:
    return name in (OPERATION, FROM_PEER) or name.startswith(OLD_PREFIX)


def with_changes_named(statement: Statement) -> Statement:
    """Each `changes(t)` becomes a table of that very name. Unless it has an alias, it also goes by `t`."""
    text, tokens = statement.source, tokenize(statement.source)
    calls = {
        table.this.meta["start"]: table
        for table in statement.tree.find_all(exp.Table)
        if isinstance(table.this, exp.Anonymous) and table.this.name.lower() == "changes" and "start" in table.this.meta
    }
    for at in reversed([at for at, token in enumerate(tokens) if token.start in calls]):
        if [token.token_type for token in tokens[at + 3 : at + 4]] != [TokenType.R_PAREN]:
            raise ConfigError("changes() takes one name", "Write changes(NAME), for a table or current rows.")
        name, start = tokens[at + 2].text, tokens[at].start
        alias = "" if calls[start].alias else f" AS {quoted(name)}"
        text = f"{text[:start]}{quoted(f'changes({name.lower()})')}{alias} {text[tokens[at + 3].end + 1 :]}"
    return Statement(text) if calls else statement


def grouped_source(statement: Statement) -> str | None:
    """What comes first in FROM, if the SELECT groups it with no time window."""
    select = statement.tree
    source = select.args["from_"].this if select.args.get("from_") else None
    own_names = {named.alias.lower() for named in select.find_all(exp.CTE)}
    if not isinstance(source, exp.Table) or source.name.lower() in own_names:
        return None
    if group := select.args.get("group"):
        return None if any(map(is_time_window, group.expressions)) else source.name
    nodes = [node for item in select.expressions for node in item.walk(prune=lambda n: isinstance(n, exp.Select))]
    is_total = any(map(is_aggregate, nodes)) and not any(isinstance(node, exp.Window) for node in nodes)
    return source.name if is_total else None


def columns_named(statement: Statement) -> set[str]:
    return {column.name.lower() for column in statement.tree.find_all(exp.Column)}


def check_roll_up_reads(statement: Statement) -> None:
    select = statement.tree
    others = [table for table in select.find_all(exp.Table) if not isinstance(table.this, exp.Anonymous)][1:]
    if select.args.get("joins") or others or any(each.arg_key == "field" for each in select.find_all(exp.Column)):
        fix = "Put the column that it needs into that table, join in a pipeline that reads this one, or use `every`."
        raise ConfigError("a roll-up reads one table, with no join: it would go stale when the other changed", fix)
    for name in sorted(columns_named(statement) & {"_seq", "_time"}):
        fix = f"In a pipeline that it groups, select max({name}) with AS and a name, say."
        raise ConfigError(f"a roll-up cannot use `{name}`", fix)


def check_roll_up(statement: Statement, query: Query, collated: set[str]) -> None:
    """`collated` are the working columns whose text is not compared byte by byte."""
    assert query.groups
    compared = list(query.groups.keys)
    for aggregate in query.groups.aggregates:
        if name := _NEED_AN_ORDER.get(aggregate.function):
            fix = "Use min() or max(), add the column to GROUP BY, or read changes() for the order of changes."
            raise ConfigError(f"{name}() needs an order, and current rows have none", fix)
        compared += aggregate.inputs * (aggregate.function in _COMPARE_VALUES)
    if collated.intersection(compared) or any(group.find(exp.Collate) for group in statement.tree.find_all(exp.Group)):
        raise ConfigError(
            "a roll-up does not apply COLLATE to keys and aggregates", "Use lower() on the value instead."
        )
    for name in sorted({*(query.access.functions & VARYING_FUNCTIONS), *_varying_calls(statement)}):
        fix = "Use the row's columns alone, or query on a timer, with `every`."
        raise ConfigError(f"{name}() varies by itself, but a roll-up is worked out only when a row changes", fix)


def _varying_calls(statement: Statement) -> Iterator[str]:
    for call in statement.tree.find_all(exp.Anonymous):
        name, arguments = call.name.lower(), call.expressions
        says_now = any(each.is_string and each.name.lower() == "now" for each in arguments)
        reads_clock = name in _CLOCK_READERS and (says_now or len(arguments) <= _CLOCK_READERS[name])
        if reads_clock or (name == "sample" and len(arguments) == 1):
            yield name
