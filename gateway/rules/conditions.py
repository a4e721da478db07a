"""From a form's conditions to SQL, and back where the SQL is simple enough."""

import math
import re
from contextlib import suppress

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from gateway.errors import ConfigError, suggest
from gateway.rules.rule import LONGEST_VALUE, MOST_CONDITIONS, Clause, Condition, Operator, Value
from gateway.sql.kinds import lookup
from gateway.sql.syntax import Statement, tokenize
from gateway.times import format_time, parse_time
from gateway.values import Columns, Kind, quoted

_COMPARISONS: dict[type[exp.Expr], Operator] = {
    exp.GT: ">",
    exp.GTE: ">=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.EQ: "=",
    exp.NEQ: "!=",
}
_TRUTHS = {"true": "TRUE", "1": "TRUE", "false": "FALSE", "0": "FALSE"}
_EXPECTED = {"bool": "true or false", "time": "a time such as 2024-05-08T14:30:00Z"}


def as_sql(clause: Clause, row: Columns) -> str:
    return (" AND " if clause.match == "all" else " OR ").join(_test(each, row) for each in clause.conditions)


def as_clause(sql: str, row: Columns) -> Clause | None:
    """None if a form cannot show it."""
    node = Statement(f"SELECT ({sql}\n)").tree.expressions[0].unnest()
    parts = list(node.flatten()) if isinstance(node, exp.And | exp.Or) else [node]
    conditions = [each for part in parts if (each := _condition(part.unnest(), row))]
    if len(conditions) < len(parts) or len(parts) > MOST_CONDITIONS:
        return None
    return Clause(conditions, "any" if isinstance(node, exp.Or) else "all")


def _test(condition: Condition, row: Columns) -> str:
    name, op, value = condition.column, condition.op, condition.value
    if name not in row:
        raise ConfigError(f"the pipeline has no column `{name}`", suggest(name, row))
    if row[name] == "floats" or not re.fullmatch(r"\w+", name):
        raise ConfigError(f"`{name}` cannot be compared", "Give it a plain name and value in the pipeline's `sql`.")
    column = name if [each.token_type for each in tokenize(name)] == [TokenType.VAR] else quoted(name)
    if op in ("missing", "present"):
        return f"{column} IS NULL" if op == "missing" else f"{column} IS NOT NULL"
    if value is None:
        raise ConfigError(f"`{name}` {op} needs a value", "To test for no value, use `missing`.")
    if op == "contains":
        if row[name] not in ("text", "any"):
            raise ConfigError(f"`contains` is for text, and `{name}` is of type {row[name]}")
        return f"instr({column}, {_text(value)}) > 0"
    try:
        return f"{column} {op} {_literal(value, row[name], op)}"
    except (ValueError, KeyError, OverflowError):
        expected = _EXPECTED.get(row[name], "a number")
        raise ConfigError(f"`{name}` must be compared with {expected}, not {str(value)[:60]!r}") from None


def _literal(value: Value, kind: Kind, op: Operator) -> str:
    if kind == "bool" or (kind == "any" and isinstance(value, bool)):
        return _TRUTHS[str(value).strip().lower()]
    if kind == "time":
        return f"'{format_time(parse_time(value))}'"
    if kind == "any" and isinstance(value, str):
        # A form's fields give text, and in SQLite every number is less than any text.
        with suppress(ValueError):
            return _text(value) if op in ("=", "!=") else repr(_number(value))
    return _text(value) if kind == "text" or (kind == "any" and isinstance(value, str)) else repr(_number(value))


def _number(value: Value) -> int | float:
    text = str(value).strip()
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return int(text) if re.fullmatch(r"[+-]?\d+", text) else number


def _text(value: Value) -> str:
    """SQL's text ends at a NUL, so that is spelled out."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    literal = "'" + text.replace("'", "''") + "'"
    return f"CAST(x'{text.encode().hex()}' AS TEXT)" if "\0" in text else literal


def _condition(node: exp.Expr, row: Columns) -> Condition | None:
    is_negated = isinstance(node, exp.Not)
    node = node.this.unnest() if is_negated else node
    if (name := _column(node, row)) and row[name] == "bool":
        return Condition(name, "=", not is_negated)
    if isinstance(node, exp.Is) and isinstance(node.expression, exp.Null) and (name := _column(node.this, row)):
        return Condition(name, "present" if is_negated != bool(node.args.get("negate")) else "missing")
    if is_negated or type(node) not in _COMPARISONS:
        return None
    left, right, op = node.this.unnest(), node.expression.unnest(), _COMPARISONS[type(node)]
    if isinstance(left, exp.Anonymous) and left.name.lower() == "instr" and (op, _value(right, "int")) == (">", 0):
        (left, right), op = left.expressions, "contains"
        if not (right.is_string and row.get(_column(left, row) or "") in ("text", "any")):
            return None
    if not (name := _column(left, row)) or (value := _value(right, row[name])) is None:
        return None
    is_ambiguous = row[name] == "any" and isinstance(value, str) and op not in ("=", "!=", "contains")
    return None if is_ambiguous else Condition(name, op, value)


def _column(node: exp.Expr, row: Columns) -> str | None:
    return lookup(row, node.name) if isinstance(node, exp.Column) else None


def _value(node: exp.Expr, kind: Kind) -> Value:
    """None unless it is a constant of the column's own kind."""
    if node.is_string:
        return node.name if kind in ("text", "time", "any") and len(node.name) <= LONGEST_VALUE else None
    sign, node = ("-", node.this) if isinstance(node, exp.Neg) else ("", node)
    if isinstance(node, exp.Boolean) and not sign:
        return bool(node.this) if kind == "bool" else None
    if isinstance(node, exp.Literal) and not node.is_string:
        with suppress(ValueError):
            number = _number(sign + node.name)
            if kind == "bool":
                return bool(number) if number in (0, 1) else None
            return number if kind in ("int", "float", "any") else None
    return None
