"""The SQL that a console rule may hold.

It runs for every row, in the middle of deciding, and comes from someone who may not edit the configuration. So it
must be one small expression that is quick and cannot fail, whatever the row holds: a failure would reject the event.
"""

import re

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from gateway.errors import ConfigError, suggest
from gateway.sql.kinds import lookup
from gateway.sql.syntax import Statement, fold_intervals, tokenize
from gateway.values import INT_MIN, Columns

LONGEST_SQL, MOST_TOKENS, DEEPEST_NESTING, LONGEST_PATTERN = 2_000, 200, 8, 64

# Each with the place of its time among its arguments.
_OF_TIMES = {"date": 0, "time": 0, "datetime": 0, "strftime": 1}
_FUNCTIONS = {
    *_OF_TIMES,
    *("abs", "round", "min", "max", "sign", "ceil", "floor", "sqrt", "pow", "exp", "ln", "log10"),
    *("coalesce", "ifnull", "nullif", "iif", "length", "lower", "upper", "substr", "instr", "local"),
}
_KEYWORDS = {
    *("AND", "OR", "NOT", "IS", "NULL", "TRUE", "FALSE", "IN", "BETWEEN", "LIKE"),
    *("CASE", "WHEN", "THEN", "ELSE", "END", "CAST", "AS", "INTEGER", "REAL", "TEXT"),
}
_SIGNS = {"(", ")", ",", ".", "+", "-", "*", "/", "%", "&", "|", "<", "<=", ">", ">=", "=", "==", "!=", "<>"}
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`""")
_FIX = "Anything else belongs in gateway.toml."


def harmless(sql: str, row: Columns) -> str:
    """The SQL as it is to be run. Raises ConfigError."""
    if len(sql) > LONGEST_SQL:
        raise ConfigError(f"the SQL has {len(sql):,} characters; a console rule may have {LONGEST_SQL:,}", _FIX)
    # So that SQLite and our parser cannot disagree on where anything ends.
    if "\0" in sql or re.search(r"--|/\*|[\[{#]", _QUOTED.sub(" ", sql)):
        raise ConfigError("a console rule's SQL cannot hold comments, square brackets or NUL", _FIX)
    _check_tokens(fold_intervals(sql), row)
    statement = Statement(f"SELECT ({sql}\n)")
    for call in statement.tree.find_all(exp.Anonymous):
        _check_call(name := call.name.lower(), call.expressions, row)
        if name == "abs":
            # The one integer whose absolute value is an error.
            statement.wrap(call.expressions[0], "nullif(", f", {INT_MIN})")
    return statement.text().removeprefix("SELECT ")


def _check_tokens(sql: str, row: Columns) -> None:
    tokens, depth = tokenize(sql), 0
    if len(tokens) > MOST_TOKENS:
        raise ConfigError(f"the SQL has {len(tokens):,} words and signs; a console rule may have {MOST_TOKENS}", _FIX)
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        kind, text = token.token_type, token.text
        depth += (kind == TokenType.L_PAREN) - (kind == TokenType.R_PAREN)
        if not 0 <= depth <= DEEPEST_NESTING:
            raise ConfigError(f"the brackets must pair up, and be at most {DEEPEST_NESTING} deep")
        if kind == TokenType.LIKE and not (
            following and following.token_type == TokenType.STRING and len(following.text) <= LONGEST_PATTERN
        ):
            raise ConfigError(f"LIKE takes a quoted pattern of up to {LONGEST_PATTERN} characters here", _FIX)
        is_word = kind != TokenType.IDENTIFIER and text.upper() in _KEYWORDS | _SIGNS
        if is_word or kind in (TokenType.STRING, TokenType.NUMBER):
            continue
        if following and following.token_type == TokenType.L_PAREN and text[:1].isalpha():
            if text.lower() not in _FUNCTIONS:
                fix = f"It may use {', '.join(sorted(_FUNCTIONS))}. {_FIX}"
                raise ConfigError(f"a console rule cannot use {text[:100]}()", fix)
        elif not lookup(row, text):
            if kind in (TokenType.VAR, TokenType.IDENTIFIER):
                raise ConfigError(f"the pipeline has no column `{text[:100]}`", suggest(text[:100], row))
            raise ConfigError(f"a console rule cannot use `{text[:100]}`", _FIX)


def _check_call(name: str, arguments: list[exp.Expr], row: Columns) -> None:
    if name not in _FUNCTIONS:
        raise ConfigError(f"a console rule cannot use {name[:100]}()", _FIX)
    if len(arguments) <= _OF_TIMES.get(name, 0):
        raise ConfigError(f"{name}() lacks an argument")
    if name in ("instr", "local") and not (len(arguments) == 2 and arguments[1].is_string):
        raise ConfigError(f"{name}() takes quoted text as its second argument here", _FIX)
    if name == "strftime" and not (arguments[0].is_string and len(arguments[0].name) <= LONGEST_PATTERN):
        raise ConfigError(f"strftime() takes a quoted format of up to {LONGEST_PATTERN} characters here", _FIX)
    first = arguments[_OF_TIMES.get(name, 0)]
    is_time = isinstance(first, exp.Column) and row.get(lookup(row, first.name) or "") == "time"
    is_local = isinstance(first, exp.Anonymous) and first.name.lower() == "local"
    if not is_time and (name == "local" or (name in _OF_TIMES and not is_local)):
        raise ConfigError(f"{name}() takes a column of type time here", _FIX)
