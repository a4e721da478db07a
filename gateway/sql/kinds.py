"""What kind of value an expression gives, and the rewriting that makes times work in SQLite."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sqlglot import exp

from gateway.config.types import checked_zone
from gateway.errors import ConfigError
from gateway.sql.syntax import Statement
from gateway.times import parse_time
from gateway.values import Columns, Kind, quoted
from gateway.waveforms.functions import FUNCTIONS as WAVEFORM_FUNCTIONS

Catalog = Mapping[str, Columns]

_LIKE_FIRST_ARGUMENT = {"lag", "lead", "first_value", "last_value", "nth_value", "nullif", "first", "last", "latest"}
_IMPLICIT: Columns = {"window_start": "time", "window_end": "time", "_time": "time", "_seq": "int"}
_LIKE_ALL_ARGUMENTS = {"min", "max", "coalesce", "ifnull"}
_DATE_FUNCTIONS = {"date": 0, "time": 0, "datetime": 0, "julianday": 0, "unixepoch": 0, "strftime": 1}
_RESULTS: dict[Kind, str] = {
    "int": "count length instr unicode unixepoch random sign row_number rank dense_rank",
    "float": "avg total round sqrt ln log log2 log10 exp pow power sin cos tan atan atan2 pi julianday "
    "stddev stddev_pop stddev_samp var var_pop var_samp variance regr_slope kurtosis kurtosis_samp "
    "median quantile percentile_cont ewma baseline",
    "time": "now",
    "bool": "sample",
    "floats": "floats",
    "text": "date time datetime strftime local lower upper trim ltrim rtrim substr substring replace printf "
    "format hex quote typeof char group_concat",
}
_FUNCTION_KINDS = {name: kind for kind, names in _RESULTS.items() for name in names.split()}
_FUNCTION_KINDS |= {name: function.gives for name, function in WAVEFORM_FUNCTIONS.items()}
_COMPARISONS = (exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.NullSafeEQ, exp.NullSafeNEQ)
_WRAPPERS = (exp.Paren, exp.Alias, exp.Window, exp.Filter, exp.IgnoreNulls, exp.RespectNulls, exp.Collate)


def lookup(columns: Mapping[str, object], name: str) -> str | None:
    """The name as it was declared. SQL ignores case."""
    return next((declared for declared in columns if declared.lower() == name.lower()), None)


def qualified(source: exp.Expr, column: str) -> str:
    return f"{quoted(source.alias_or_name)}.{quoted(column)}" if source.alias_or_name else quoted(column)


class Found(NamedTuple):
    scope: exp.Expr
    source: exp.Expr
    name: str
    kind: Kind


class Kinds:
    """Works out kinds from the catalog. Where it cannot be sure, the kind is "any"."""

    def __init__(self, statement: Statement, catalog: Catalog, parameters: Columns | None = None) -> None:
        self._statement, self.catalog, self._parameters = statement, catalog, parameters or {}
        self._visiting: set[int] = set()

    def of(self, node: exp.Expr) -> Kind:
        if isinstance(node, _WRAPPERS):
            return self.of(node.this)
        if isinstance(node, exp.Column):
            return self._of_column(node)
        if isinstance(node, exp.Placeholder):
            return self._parameters.get(lookup(self._parameters, node.name) or "", "any")
        if isinstance(node, exp.Literal):
            return "text" if node.is_string else "int" if node.name.isdigit() else "float"
        if isinstance(node, exp.Boolean | exp.Predicate | exp.Connector | exp.Not):
            return "bool"
        if isinstance(node, exp.Anonymous):
            return self._of_call(node.name.lower(), node.expressions)
        if isinstance(node, exp.Case):
            return self._common([*(branch.args["true"] for branch in node.args["ifs"]), node.args.get("default")])
        if isinstance(node, exp.Subquery):
            return next((kind for _, kind in self.outputs(node.this)), "any")
        if isinstance(node, exp.Cast):
            return _cast_kind(self._statement.written(node) if "span" in node.meta else "")
        if isinstance(node, exp.Add | exp.Sub | exp.Mul | exp.Div | exp.Mod):
            return self._of_arithmetic(node)
        if isinstance(node, exp.Neg):
            return kind if (kind := self.of(node.this)) in ("int", "float") else "any"
        return "text" if isinstance(node, exp.DPipe | exp.CurrentTimestamp | exp.CurrentDate) else "any"

    def outputs(self, query: exp.Expr) -> list[tuple[str, Kind]]:
        """The columns of a query, in order."""
        if isinstance(query, exp.Subquery):
            return self.outputs(query.this)
        if isinstance(query, exp.SetOperation):
            return self._of_union(query)
        if id(query) in self._visiting:
            return []
        self._visiting.add(id(query))
        found: list[tuple[str, Kind]] = []
        returning = query.args.get("returning")
        for item in query.expressions if isinstance(query, exp.Select) else returning.expressions if returning else []:
            if isinstance(item, exp.Star) or (isinstance(item, exp.Column) and item.is_star):
                found += [(name, kind) for _, name, kind in self.starred(query, item)]
            else:
                found.append((item.alias_or_name, self.of(item)))
        self._visiting.remove(id(query))
        return found

    def starred(self, query: exp.Expr, star: exp.Expr) -> Iterator[tuple[exp.Expr, str, Kind]]:
        """What `*` or `table.*` stands for."""
        table = star.text("table").lower()
        for source, columns in self.sources(query):
            shared = {name.name.lower() for name in (source.parent and source.parent.args.get("using")) or []}
            for name, kind in columns.items() if table in ("", source.alias_or_name.lower()) else ():
                if table or name.lower() not in shared:
                    yield source, name, kind

    def rewrite(self) -> None:
        """Rewrite times, and spell out each `*`: a stored table may have more columns, in another order."""
        self.rewrite_times()
        for select in self._statement.tree.find_all(exp.Select):
            for item in (item for item in select.expressions if item.is_star and not isinstance(item, exp.Subquery)):
                sources = list(self.sources(select))
                names = [qualified(source, name) for source, name, _ in self.starred(select, item)]
                is_natural = any(join.method for join in select.args.get("joins") or [])
                if names and not is_natural and all(columns and "" not in columns for _, columns in sources):
                    self._statement.replace(item, ", ".join(names))

    def rewrite_times(self) -> None:
        """Read text that is compared with a time as a time, and let the date functions take times."""
        for node in self._statement.tree.walk():
            if isinstance(node, exp.Anonymous) and node.name.lower() in _DATE_FUNCTIONS:
                for argument in node.expressions[_DATE_FUNCTIONS[node.name.lower()] :][:1]:
                    if self.of(argument) == "time":
                        # Cut to milliseconds, or SQLite would round 23:59:59.9996 into the next day.
                        self._statement.wrap(argument, "(", ") / 1000 / 1000.0, 'unixepoch'")
            elif isinstance(node, exp.Anonymous) and node.name.lower() == "local" and node.expressions[1:]:
                _check_zone(node.expressions[1])
            elif operands := _compared(node):
                kinds = [self.of(operand) for operand in operands]
                for operand, kind in zip(operands, kinds, strict=True):
                    if kind in ("text", "any") and "time" in kinds and not isinstance(operand, exp.Null):
                        self._as_time(operand)

    def _as_time(self, node: exp.Expr) -> None:
        if not node.is_string:
            if "span" in node.meta:
                self._statement.wrap(node, "_as_time(", ")")
            return
        try:
            self._statement.replace(node, f"({parse_time(node.name)})")
        except ValueError:
            fix = "Write it as '2024-05-08' or '2024-05-08T14:30:00Z'."
            raise ConfigError(f"'{node.name}' is compared with a time, but is not one", fix) from None

    def _of_union(self, union: exp.SetOperation) -> list[tuple[str, Kind]]:
        """The first branch names the columns. A NULL takes the kind of the other branches."""
        branches: list[exp.Expr] = [union]
        while isinstance(branches[0], exp.SetOperation):
            branches[:1] = [branches[0].this, branches[0].expression]
        outputs = [self.outputs(branch) for branch in branches]
        found: list[tuple[str, Kind]] = []
        for place, (name, _) in enumerate(outputs[0]):
            kinds = {
                columns[place][1]
                for branch, columns in zip(branches, outputs, strict=True)
                if place < len(columns)
                and not (
                    len(branch.expressions) == len(columns)
                    and isinstance(branch.expressions[place].unalias(), exp.Null)
                )
            }
            found.append((name, kinds.pop() if len(kinds) == 1 else "any"))
        return found

    def _of_call(self, name: str, arguments: list[exp.Expr]) -> Kind:
        if name == "iif":
            return self._common(list(arguments[1:]))
        if name == "lag":
            return self._common([*arguments[:1], *arguments[2:]])
        if name in _LIKE_ALL_ARGUMENTS:
            return self._common(list(arguments))
        if arguments and name in _LIKE_FIRST_ARGUMENT:
            return self.of(arguments[0])
        if arguments and name in ("sum", "abs", "increase"):
            kind = self.of(arguments[0])
            return "float" if kind == "float" else "int" if kind in ("int", "bool") else "any"
        return _FUNCTION_KINDS.get(name, "any")

    def _common(self, nodes: list[exp.Expr | None]) -> Kind:
        present = [node for node in nodes if node is not None and not isinstance(node, exp.Null)]
        kinds = {self.of(node) for node in present}
        if kinds == {"time", "int"}:
            return "time"
        if kinds == {"floats", "any"}:
            return "floats"
        return kinds.pop() if len(kinds) == 1 else "any"

    def _of_arithmetic(self, node: exp.Binary) -> Kind:
        left, right = self.of(node.left), self.of(node.right)
        if "float" in (left, right):
            return "float"
        if isinstance(node, exp.Add | exp.Sub) and left == "time" and right == "int":
            return "time"
        if isinstance(node, exp.Add) and left == "int" and right == "time":
            return "time"
        return "int" if {left, right} <= {"int", "bool", "time"} else "any"

    def resolve(self, column: exp.Column) -> Found | None:
        """The nearest table or subquery that has the column."""
        below: exp.Expr = column
        while (scope := below.parent) is not None:
            # A WITH, or a subquery in FROM, cannot see the query that it serves.
            if isinstance(scope, exp.Select | exp.Update | exp.Delete | exp.Insert) and below.arg_key not in (
                "with_",
                "from_",
            ):
                for source, columns in self.sources(scope):
                    name = lookup(columns, column.name)
                    if name and column.table.lower() in ("", source.alias_or_name.lower(), "excluded"):
                        return Found(scope, source, name, columns[name])
            below = scope
        return None

    def sources(self, scope: exp.Expr) -> Iterator[tuple[exp.Expr, Columns]]:
        sources = [clause.this for clause in (scope.args.get("from_"), *(scope.args.get("joins") or [])) if clause]
        if not isinstance(scope, exp.Select):
            sources.insert(0, scope.this.this if isinstance(scope.this, exp.Schema) else scope.this)
        for source in sources:
            yield source, self._columns_of(source)

    def _of_column(self, column: exp.Column) -> Kind:
        if found := self.resolve(column):
            return found.kind
        select = column.find_ancestor(exp.Select)
        if select and not column.table and (name := lookup(named := dict(self.outputs(select)), column.name)):
            return named[name]
        return _IMPLICIT.get(column.name.lower(), "any")

    def _columns_of(self, source: exp.Expr) -> Columns:
        if isinstance(source.this, exp.Anonymous):
            return dict.fromkeys(
                ("key", "value", "type", "atom", "id", "parent", "fullkey", "path"), "any"
            )  # json_each
        if isinstance(source, exp.Subquery):
            return dict(self.outputs(source))
        for table in self._statement.tree.find_all(exp.CTE):
            if table.alias.lower() == source.name.lower():
                outputs = self.outputs(table.this)
                names = table.alias_column_names or [name for name, _ in outputs]
                return {name: kind for name, (_, kind) in zip(names, outputs, strict=False)}
        return self.catalog.get(lookup(self.catalog, source.name) or "", {})


def _check_zone(zone: exp.Expr) -> None:
    try:
        checked_zone(zone.name if zone.is_string else "UTC")
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _compared(node: exp.Expr) -> list[exp.Expr]:
    if isinstance(node, _COMPARISONS):
        # The `=` of an UPDATE's SET is parsed as a comparison, but its left side must stay a name.
        assigns = node.arg_key == "expressions" and isinstance(node.parent, exp.Update | exp.OnConflict)
        return [] if assigns else [node.this, node.expression]
    if isinstance(node, exp.Between):
        return [node.this, node.args["low"], node.args["high"]]
    return [node.this, *node.expressions] if isinstance(node, exp.In) else []


def _cast_kind(text: str) -> Kind:
    """SQLite's own rule: it looks for these letters in the name of the type."""
    target = text.upper().rpartition("AS")[2]
    rules: list[tuple[str, Kind]] = [("INT", "int"), ("CHAR", "text"), ("TEXT", "text")]
    rules += [("REAL", "float"), ("FLOA", "float"), ("DOUB", "float")]
    return next((kind for letters, kind in rules if letters in target), "any")
