"""Compiling a pipeline's SELECT."""

import re
from collections.abc import Iterator, Mapping

from sqlglot import exp

from gateway.errors import ConfigError, suggest
from gateway.sql.calls import DECORATIONS, WrittenCall, is_aggregate
from gateway.sql.changes import is_change_column, with_changes_named
from gateway.sql.group import Groups, is_time_window, read_timing
from gateway.sql.indexes import find_lookups
from gateway.sql.kinds import Catalog, Kinds, lookup, qualified
from gateway.sql.over import WindowCalls
from gateway.sql.query import Query, changed_table
from gateway.sql.relation import Log, read_relation
from gateway.sql.sandbox import Sandbox
from gateway.sql.syntax import Statement, normalised, positional, split_statements
from gateway.sql.waveforms import settle_waveforms
from gateway.values import SQL_TYPES, Kind

_CLAUSES = {"with_", "expressions", "from_", "joins", "where", "group", "having", "windows", "qualify"}
_UNSUPPORTED = {"distinct": "DISTINCT", "order": "ORDER BY outside a window", "limit": "LIMIT"}
_VOLATILE = re.compile(r"\b(random|randomblob|current_\w+|changes|last_insert_rowid)\b|'now'|\( \)", re.IGNORECASE)
_BOUNDS = {"window_start": "_time", "window_end": "_end"}
_SQLITE_AGGREGATES = ("group_concat", "json_group_array", "json_group_object")


def parse_select(text: str, on_a_timer: bool) -> Statement:
    statement = with_changes_named(Statement(text))
    if not isinstance(statement.tree, exp.Select | exp.SetOperation):
        raise ConfigError("is not a SELECT", "Write SELECT … FROM a stream or another pipeline.")
    if on_a_timer and any(map(changed_table, statement.tables())):
        raise ConfigError("a timer reads tables as they are, not their changes", "Remove `every`, or changes().")
    if on_a_timer:
        return statement
    if isinstance(statement.tree, exp.SetOperation):
        return Statement(f"SELECT * FROM ({next(split_statements(statement.source)).removesuffix(';')}\n)")
    for clause in (clause for clause, value in statement.tree.args.items() if value and clause not in _CLAUSES):
        fix = "A stream has no end to wait for. Use GROUP BY, QUALIFY, or `every` to query on a timer."
        raise ConfigError(f"{_UNSUPPORTED.get(clause, clause.upper())} is not supported", fix)
    return statement


def compile_timer(statement: Statement, sandbox: Sandbox) -> Query:
    """SQLite runs all of it, over the tables as they are."""
    kinds, query = Kinds(statement, sandbox.catalog), Query(has_many_rows=True)
    settle_waveforms(statement, kinds)
    kinds.rewrite()
    query.before = next(split_statements(statement.text()))
    query.access = sandbox.check_query(query.before, parameters=set())
    query.lookups = find_lookups(statement, kinds)
    for name, kind in kinds.outputs(statement.tree):
        query.computed.append(f"={len(query.computed)}")
        if not name.startswith("_"):
            _add_column(query, name, kind, query.computed[-1])
    if len(query.computed) != len(
        sandbox.db.execute(f"SELECT * FROM ({query.before.rstrip('; ')}\n) LIMIT 0").description
    ):
        raise ConfigError("its columns cannot be told from *", "List them, each with a name.")
    return query


def compile_select(statement: Statement, logs: Mapping[str, Log], sandbox: Sandbox, catalog: Catalog) -> Query:
    return _Compiler(statement, logs, sandbox, catalog).compile()


def _ancestors(node: exp.Expr) -> Iterator[exp.Expr]:
    while node.parent is not None:
        yield (node := node.parent)


def _add_column(query: Query, name: str, kind: Kind, working: str, is_copied: bool = False) -> None:
    if lookup(query.columns, name):
        raise ConfigError(f"two columns are named `{name}`", "Rename one with AS.")
    is_ours = (name == working and name in ("_seq", "_time")) or (is_copied and is_change_column(name))
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not is_ours:
        fix = "Give it a name of letters, digits and _ with AS. Only the gateway's columns begin with _."
        raise ConfigError(f"`{name}` cannot name a column", fix)
    query.columns[name], query.outputs[name] = kind, working


class _Compiler:
    def __init__(self, statement: Statement, logs: Mapping[str, Log], sandbox: Sandbox, catalog: Catalog) -> None:
        self._statement, self._select, self._sandbox, self._logs = statement, statement.tree, sandbox, logs
        self._kinds = Kinds(statement, catalog)
        settle_waveforms(statement, self._kinds)
        self._relation = relation = read_relation(statement, logs)
        for table in statement.tree.find_all(exp.Table):
            if changed_table(table.name) and not any(table is driver for driver in relation.drivers):
                fix = "Put it first in FROM, and join the rest to it."
                raise ConfigError(f"`{table.name}` can only drive a pipeline", fix)
        self._query = Query(
            {name: logs[name].table for name in relation.sources}, relation.is_plain, relation.has_many_rows
        )
        self._calls = WindowCalls(statement, self._kinds, self._provide, self._provide_time)
        self._aliases = {item.alias: item.this for item in self._select.expressions if isinstance(item, exp.Alias)}
        self._before = {} if relation.is_plain else {"_time": relation.time, **relation.marks}
        self._after: dict[str, str] = {}
        self._parameters: dict[str, str] = {}
        # For each GROUP BY key, by what it is when computed, the working column that has it afterwards.
        self._keys: dict[str, str] = {}

    def compile(self) -> Query:
        query, select, statement = self._query, self._select, self._statement
        self._check_names()
        self._kinds.rewrite()
        query.lookups = find_lookups(statement, self._kinds, self._relation.drivers)
        clauses = [clause for clause in [select.args["from_"], *(select.args.get("joins") or [])] if clause]
        where = self._condition(select.args["where"].this) if select.args.get("where") else ""
        own_aggregates = [call for item in select.expressions for call in self._aggregates(item)]
        if select.args.get("group") or (own_aggregates and not any(self._own(select, exp.Window))):
            self._group()
        for item in select.expressions:
            self._add_output(item)
        filters = [
            self._finished(select.args[clause].this) for clause in ("having", "qualify") if select.args.get(clause)
        ]
        query.windows = self._calls.groups

        named = f"{statement.text(select.args['with_'])} " if select.args.get("with_") else ""
        rows = " ".join(map(statement.text, clauses)) + (f" WHERE {where}\n" if where else "")
        query.rows_read = normalised(f"{next(iter(query.sources))} {where}" if query.is_plain else named + rows)
        query.source_columns = list(self._sandbox.catalog[next(iter(query.sources))]) if query.is_plain else []
        query.computed, query.derived = list(self._before), list(self._after)
        if self._before or where:
            items, relation = ", ".join([self._relation.seq, *self._before.values()]), self._relation
            order = f"{relation.seq}, {relation.order}" if relation.has_many_rows else relation.seq
            query.before = f"{named}SELECT {items} {rows} ORDER BY {order}"
            query.access.add(self._sandbox.check_query(query.before, {"_from", "_to"}))
        if self._after or filters:
            kept = f" WHERE {' AND '.join(f'({each})' for each in filters)}" if filters else ""
            after = f"{named}SELECT {', '.join([*self._after.values(), '1'])}{kept}"
            query.access.add(self._sandbox.check_query(after, {*self._parameters, *self._results(), "_from", "_to"}))
            query.after, names = positional(after)
            query.after_inputs = [
                "_seq" if name in ("_from", "_to") else self._parameters.get(name, name) for name in names
            ]
        others = {t.name.lower() for t in select.find_all(exp.Table) if not any(t is d for d in self._relation.drivers)}
        query.access.reads -= {name for name in query.sources if name.lower() not in others}
        query.repeatable = not query.access.reads and not _VOLATILE.search(" ".join([query.rows_read, *self._before]))
        return query

    def _results(self) -> set[str]:
        groups = self._query.groups
        names = {name for calls in self._query.windows.values() for name in calls.values()}
        return names | ({*groups.aggregates.values(), *self._keys.values(), *_BOUNDS.values()} if groups else set())

    def _own(self, root: exp.Expr, kind: type[exp.Expr]) -> list[exp.Expr]:
        """The nodes that belong to the pipeline's SELECT itself, and not to a subquery."""
        return [node for node in root.find_all(kind) if node.find_ancestor(exp.Select) is self._select]

    def _aggregates(self, root: exp.Expr) -> Iterator[exp.Expr]:
        """The aggregate calls that have no OVER, each with its FILTER."""
        for call in filter(is_aggregate, self._own(root, exp.Anonymous)):
            while isinstance(call.parent, DECORATIONS) and call.arg_key == "this":
                call = call.parent
            if not (isinstance(call.parent, exp.Window) and call.arg_key == "this"):
                yield call

    def _alias_meant(self, node: exp.Expr) -> exp.Expr | None:
        if not isinstance(node, exp.Column) or node.table:
            return None
        # HAVING and QUALIFY speak of results, so there a name from the SELECT hides a column of the source.
        place = node.find_ancestor(exp.Having, exp.Qualify, exp.Select, exp.Window, exp.Filter)
        is_input = any(is_aggregate(each) for each in _ancestors(node))
        if self._kinds.resolve(node) and (is_input or not isinstance(place, exp.Having | exp.Qualify)):
            return None
        meaning = self._aliases.get(lookup(self._aliases, node.name) or "")
        return None if meaning is None or any(each is node for each in meaning.walk()) else meaning

    def _check_names(self) -> None:
        is_grouped = (
            any(map(is_time_window, self._select.args["group"].expressions))
            if self._select.args.get("group")
            else False
        )
        for column in self._own(self._select, exp.Column):
            assert isinstance(column, exp.Column)
            name = column.name.lower()
            if column.is_star or self._kinds.resolve(column) or column.arg_key == "field":
                continue
            if name in ("_seq", "_time"):
                self._statement.replace(column, self._relation.seq if name == "_seq" else self._relation.time)
            elif self._alias_meant(column):
                if not column.find_ancestor(exp.Where, exp.Group, exp.Having, exp.Qualify):
                    fix = "Repeat its expression, or use it in a second pipeline that reads this one."
                    raise ConfigError(f"`{column.name}` is made by this SELECT, so cannot be used in it", fix)
            elif not (is_grouped and name in _BOUNDS):
                sources = list(self._kinds.sources(self._select))
                fix = suggest(column.name, [known for _, columns in sources for known in columns])
                holder = (
                    f"`{column.table or sources[0][0].name or 'FROM'}`" if len(sources) == 1 or column.table else "FROM"
                )
                raise ConfigError(
                    f"{holder} has no column `{column.name}`",
                    fix + " Text goes in 'single quotes'." * column.this.quoted,
                )
        for call in self._own(self._select, exp.Anonymous):
            if call.name.lower() in _SQLITE_AGGREGATES:
                raise ConfigError(
                    f"{call.name}() cannot be kept up event by event", "Use it in a subquery, or with `every`."
                )
            if call.name.lower() == "sample" and len(call.expressions) == 1:
                self._statement.wrap(call.expressions[0], "", f", {self._relation.seq}")

    def _condition(self, condition: exp.Expr) -> str:
        """WHERE may use the SELECT's names, as in SQLite."""
        named = [
            (column, meaning) for column in self._own(condition, exp.Column) if (meaning := self._alias_meant(column))
        ]
        for part in [condition, *(meaning for _, meaning in named)]:
            if self._own(part, exp.Window) or any(self._aggregates(part)):
                fix = "Use QUALIFY after OVER windows, and HAVING after GROUP BY."
                raise ConfigError("WHERE comes before the windows, so cannot use their results", fix)
        for column, meaning in named:
            self._statement.replace(column, f"({self._statement.text(meaning)})")
        return self._statement.text(condition)

    def _identify(self, expression: exp.Expr) -> tuple[str, str]:
        """The working column for an expression, and the SQL that computes it unless the batch has it."""
        if isinstance(expression, exp.Column):
            found, name = self._kinds.resolve(expression), expression.name.lower()
            if name in ("_seq", "_time") and (found is None or found.source is self._select.args["from_"].this):
                return name, ""
            if found:
                return self._identify_column(found.source, found.name)
        text = self._statement.text(expression)
        return "=" + normalised(text), text

    def _identify_column(self, source: exp.Expr, name: str) -> tuple[str, str]:
        text = qualified(source, name)
        return (name, "") if self._relation.is_plain else ("=" + normalised(text), text)

    def _provide(self, expression: exp.Expr | str | tuple[str, str]) -> str:
        if isinstance(expression, exp.Expr) and (
            self._own(expression, exp.Window) or any(self._aggregates(expression))
        ):
            fix = "Compute it in one pipeline, and use it in a second that reads that one."
            raise ConfigError(f"`{self._statement.written(expression)}` is itself a window's result", fix)
        if isinstance(expression, str):
            expression = ("=" + normalised(expression), expression)
        name, text = self._identify(expression) if isinstance(expression, exp.Expr) else expression
        if text:
            self._before.setdefault(name, text)
        return name

    def _provide_time(self, expression: exp.Expr) -> str:
        """A stream's `time` field means `_time`, which is never NULL."""
        found = self._kinds.resolve(expression) if isinstance(expression, exp.Column) else None
        if found and any(found.source is driver for driver in self._relation.drivers):
            event_time = self._logs[self._relation.sources[0]].event_time
            return "_time" if found.name == event_time else self._provide(expression)
        return self._provide(expression)

    def _group(self) -> None:
        if self._own(self._select, exp.Window):
            raise ConfigError("OVER cannot stand beside GROUP BY", "Put it in a second pipeline that reads this one.")
        if any(self._logs[source].is_current for source in self._query.sources):
            fix = "To roll them up, name it alone in FROM, with no time window. To group its updates, use changes()."
            raise ConfigError("its source keeps current rows, so each update of one would count as another row", fix)
        if (group := self._select.args.get("group")) and any(v for k, v in group.args.items() if k != "expressions"):
            raise ConfigError("GROUP BY takes a plain list of keys")
        self._query.groups = groups = Groups()
        items = self._select.expressions
        for term in self._select.args["group"].expressions if self._select.args.get("group") else []:
            if term.is_int and 1 <= int(term.name) <= len(items):
                term = items[int(term.name) - 1].unalias()
            term = self._alias_meant(term) or term
            if self._kinds.of(term) == "floats":
                raise ConfigError(f"`{self._statement.written(term)}` is a waveform, so cannot be a key")
            if isinstance(term, exp.Column) and term.name.lower() in _BOUNDS and not self._kinds.resolve(term):
                continue
            if not is_time_window(term):
                groups.keys.append(self._provide(term))
                self._keys[groups.keys[-1]] = f"_k{len(groups.keys) - 1}"
            elif groups.timing or not term.expressions or self._kinds.of(term.expressions[0]) != "time":
                raise ConfigError("GROUP BY takes one time window, and its first argument must be a time")
            else:
                groups.timing, groups.time = read_timing(term), self._provide_time(term.expressions[0])
                self._query.has_many_rows = True

    def _add_output(self, item: exp.Expr) -> None:
        if isinstance(item, exp.Star) or (isinstance(item, exp.Column) and item.is_star):
            self._add_all(item)
            return
        expression = item.unalias()
        if not isinstance(item, exp.Alias | exp.Column):
            raise ConfigError(f"`{self._statement.written(item)}` has no name", "Add AS and a name after it.")
        found = self._kinds.resolve(item) if isinstance(item, exp.Column) else None
        kind = self._kinds.of(expression)
        if self._query.groups or self._own(expression, exp.Window) or any(self._aggregates(expression)):
            text = self._finished(expression)
            if bare := re.fullmatch(r":(_\w+)|CAST\(:(_\w+) AS \w+\)", text):
                working = bare[1] or bare[2]
            else:
                working = f"_d{len(self._after)}"
                self._after[working] = text
        else:
            working = self._provide(expression)
        _add_column(self._query, found.name if found else item.alias_or_name, kind, working, found is not None)

    def _add_all(self, star: exp.Expr) -> None:
        if self._query.groups:
            raise ConfigError("* cannot stand beside GROUP BY", "List the keys and the aggregates.")
        for source, name, kind in self._kinds.starred(self._select, star):
            if not name.startswith("_") or is_change_column(name):
                _add_column(self._query, name, kind, self._provide(self._identify_column(source, name)), True)

    def _finished(self, expression: exp.Expr) -> str:
        """An expression over one row of results, with a parameter for each value that it needs."""
        done: list[exp.Expr] = []
        aggregates = list(self._aggregates(expression))
        for node in expression.walk(prune=lambda node: bool(done) and done[-1] is node):
            if "span" in node.meta and (text := self._stand_in(node, any(node is each for each in aggregates))):
                done.append(node)
                self._statement.replace(node, text)
        return self._statement.text(expression)

    def _stand_in(self, node: exp.Expr, is_aggregate_call: bool) -> str | None:
        groups = self._query.groups
        found = self._kinds.resolve(node) if isinstance(node, exp.Column) else None
        if (found and found.scope is not self._select) or node.arg_key == "field":
            return None
        if isinstance(node, exp.Window) and node.find_ancestor(exp.Select) is self._select:
            return self._calls.add(node, self._as_parameter)
        if is_aggregate_call:
            call = WrittenCall(node, self._statement, self._kinds, self._provide)
            if groups is None or call.name in ("lag", "latest", "row_number"):
                raise ConfigError(f"{call.name}() has no window", "Add OVER (PARTITION BY key ROWS 31 PRECEDING), say.")
            return ":" + groups.aggregates.setdefault(call.aggregate(), f"_a{len(groups.aggregates)}")
        if meaning := self._alias_meant(node):
            name = next(name for name, each in self._aliases.items() if each is meaning)
            working = self._query.outputs[name]
            return (
                f"({self._after[working]})"
                if working in self._after
                else self._parameter(working, self._query.columns[name])
            )
        if (
            groups
            and groups.timing
            and isinstance(node, exp.Column)
            and not node.table
            and node.name.lower() in _BOUNDS
        ):
            return self._parameter(_BOUNDS[node.name.lower()], "time")
        if groups and (key := self._keys.get(self._identify(node)[0])):
            return self._parameter(key, self._kinds.of(node))
        if isinstance(node, exp.Column) and not node.is_star:
            if groups:
                fix = f"Add it to GROUP BY, or write last({node.name})."
                raise ConfigError(f"`{node.name}` is neither a key nor inside an aggregate", fix)
            return self._as_parameter(node)
        return None

    def _as_parameter(self, expression: exp.Expr) -> str:
        return self._parameter(self._provide(expression), self._kinds.of(expression))

    def _parameter(self, working: str, kind: Kind) -> str:
        """The cast changes no value. It makes comparisons convert as they do with a column."""
        name = working if working in self._results() else f"_p{len(self._parameters)}"
        self._parameters[name] = working
        return f"CAST(:{name} AS {SQL_TYPES[kind]})" if kind in ("text", "float") else f":{name}"
