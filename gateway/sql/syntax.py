"""Parsing that remembers where each expression stands, so that users' text is spliced, never regenerated.

Printing a parsed tree back as SQL can change its meaning. Here the tree only says what to replace.
"""

import logging
import re
import sqlite3
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from sqlglot import exp
from sqlglot.dialects.sqlite import SQLite
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.parsers.sqlite import SQLiteParser
from sqlglot.tokenizer_core import Token, TokenType

from gateway.errors import ConfigError
from gateway.times import SPANS, parse_duration

Span = tuple[int, int]
Node = TypeVar("Node", bound=exp.Expr)

logging.getLogger("sqlglot").setLevel(logging.ERROR)
_DIALECT = SQLite()
# Keywords in other dialects, or only in one place, that SQLite lets users have as names.
_PLAIN_NAMES = {
    TokenType[name]
    for name in ("WINDOW", "OFFSET", "LOCK", "CUBE", "ROLLUP", "FETCH", "GRANT", "REVOKE", "XOR", "LATERAL", "ILIKE")
}
_NOT_WORDS = (TokenType.STRING, TokenType.IDENTIFIER)


class _Parser(SQLiteParser):
    # Every call stays a name and its arguments, as in SQLite, and is not read as another dialect's.
    FUNCTIONS = {}  # noqa: RUF012
    FUNC_TOKENS = SQLiteParser.FUNC_TOKENS | {TokenType.SESSION}
    LAMBDAS = {}  # noqa: RUF012
    FUNCTION_PARSERS = {"CAST": SQLiteParser.FUNCTION_PARSERS["CAST"]}  # noqa: RUF012
    NO_PAREN_FUNCTION_PARSERS = {"CASE": SQLiteParser.NO_PAREN_FUNCTION_PARSERS["CASE"]}  # noqa: RUF012

    def _spanned(self, parse: Callable[[], Node | None]) -> Node | None:
        first = self._curr
        node = parse()
        if node is not None:
            node.meta["span"] = (first.start, self._prev.end + 1)
        return node

    def _parse_atom(self) -> exp.Expr | None:
        return self._spanned(super()._parse_atom)

    def _parse_from(self, *args: Any, **kwargs: Any) -> exp.From | None:
        return self._spanned(partial(super()._parse_from, *args, **kwargs))

    def _parse_join(self, *args: Any, **kwargs: Any) -> exp.Join | None:
        return self._spanned(partial(super()._parse_join, *args, **kwargs))

    def _parse_with(self, *args: Any, **kwargs: Any) -> exp.With | None:
        return self._spanned(partial(super()._parse_with, *args, **kwargs))

    def _parse_unary(self) -> exp.Expr | None:
        return self._spanned(super()._parse_unary)

    def _parse_bitwise(self) -> exp.Expr | None:
        return self._spanned(super()._parse_bitwise)

    def _parse_equality(self, parse_is: bool = True) -> exp.Expr | None:
        return self._spanned(partial(super()._parse_equality, parse_is))

    def _parse_disjunction(self) -> exp.Expr | None:
        return self._spanned(super()._parse_disjunction)


class Statement:
    """One statement: its text, its tree, and the replacements to be made in the text."""

    def __init__(self, text: str) -> None:
        self.source = fold_intervals(text)
        try:
            trees = [
                tree
                for tree in _Parser(dialect=_DIALECT).parse(tokenize(self.source), self.source)
                if tree and not isinstance(tree, exp.Semicolon)
            ]
        except ParseError as error:
            where = error.errors[0]
            near = f"{where['start_context'][-30:]}{where['highlight']}".strip()
            raise ConfigError(
                f"SQL syntax error in line {where['line']}, at `{' '.join(near.split())}`",
                "Look for a missing comma, bracket or quote just before there.",
            ) from None
        except RecursionError:
            raise ConfigError("the SQL is nested too deeply") from None
        if len(trees) != 1:
            raise ConfigError(f"holds {len(trees)} SQL statements", "Write exactly one.")
        self.tree = trees[0]
        for node in reversed(list(self.tree.find_all(exp.Binary))):
            left, right = node.left.meta.get("span"), node.right.meta.get("span") if node.right else None
            if left and right and "span" not in node.meta:
                node.meta["span"] = (left[0], right[1])
        self._replaced: dict[Span, str] = {}
        self._wrapped: dict[Span, tuple[str, str]] = {}

    def replace(self, node: exp.Expr, text: str) -> None:
        self._replaced[_span(node)] = text

    def rename(self, call: exp.Anonymous, name: str) -> None:
        """Call another function, in the tree as well as in the text."""
        written = call.this if isinstance(call.this, exp.Identifier) else call
        self._replaced[written.meta["start"], written.meta["end"] + 1] = name
        call.set("this", name)

    def wrap(self, node: exp.Expr, before: str, after: str) -> None:
        """Put text around a node, for whatever holds it. The node's own text stays as it is."""
        self._wrapped[_span(node)] = (before, after)

    def tables(self) -> set[str]:
        """The tables that it names, in lower case."""
        return {table.name.lower() for table in self.tree.find_all(exp.Table)}

    def written(self, node: exp.Expr) -> str:
        start, end = _span(node)
        return self.source[start:end]

    def text(self, node: exp.Expr | None = None) -> str:
        """The text of a node, or of the whole, with the replacements made."""
        return self._text(_span(node) if node else (0, len(self.source)))

    def _text(self, whole: Span) -> str:
        if whole in self._replaced:
            return self._replaced[whole]
        (at, end), parts = whole, []
        for span in sorted({*self._replaced, *self._wrapped} - {whole}, key=lambda span: (span[0], -span[1])):
            if at <= span[0] and span[1] <= end:
                before, after = self._wrapped.get(span, ("", ""))
                parts += [self.source[at : span[0]], before, self._text(span), after]
                at = span[1]
        return "".join([*parts, self.source[at:end]])


def _span(node: exp.Expr) -> Span:
    if "span" not in node.meta:
        raise ConfigError(f"`{node.sql()[:100]}` is not supported here")
    span: Span = node.meta["span"]
    return span


def tokenize(text: str) -> list[Token]:
    try:
        tokens = _DIALECT.tokenize(text)
    except SqlglotError:
        raise ConfigError("SQL syntax error: a quote or a comment is never closed") from None
    for at, token in enumerate(tokens):
        following = [each.token_type for each in tokens[at + 1 : at + 4]]
        is_clause = (
            token.token_type == TokenType.WINDOW and following[1:] == [TokenType.ALIAS, TokenType.L_PAREN]
        ) or (token.token_type == TokenType.OFFSET and any(each.token_type == TokenType.LIMIT for each in tokens[:at]))
        is_parameter = at and tokens[at - 1].token_type == TokenType.COLON and tokens[at - 1].end + 1 == token.start
        if (token.token_type in _PLAIN_NAMES or is_parameter) and token.text.isalpha() and not is_clause:
            token.token_type = TokenType.VAR
    return tokens


def words(text: str) -> list[str]:
    """The keywords, bare names and punctuation, in upper case; quoted text counts as an empty word."""
    return [
        word
        for token in tokenize(text)
        for word in ([""] if token.token_type in _NOT_WORDS else token.text.upper().split())
    ]


def normalised(text: str) -> str:
    """The text without comments, spacing or case: equal for two spellings of one expression."""
    return " ".join(repr(t.text) if t.token_type == TokenType.STRING else t.text.lower() for t in tokenize(text))


def split_statements(text: str) -> Iterator[str]:
    start = 0
    for end in [*(found.end() for found in re.finditer(";", text)), None]:
        piece = text[start:end]
        if end is None or sqlite3.complete_statement(piece):
            start = end or start
            if any(token.token_type != TokenType.SEMICOLON for token in tokenize(piece)):
                yield piece.strip()


def fold_intervals(text: str) -> str:
    """Turn INTERVAL '1' DAY, INTERVAL 5 MINUTES and INTERVAL '7 days' into microseconds."""
    tokens = tokenize(text)
    for at in reversed(range(len(tokens) - 1)):
        keyword, amount = tokens[at : at + 2]
        if keyword.token_type != TokenType.INTERVAL or amount.token_type not in (TokenType.STRING, TokenType.NUMBER):
            continue
        last, duration = amount, amount.text
        if re.fullmatch(r"\s*-?[\d.]+\s*", duration) and at + 2 < len(tokens):
            last = tokens[at + 2]
            duration += " " + last.text
        if months := re.fullmatch(r"\s*(\d{1,4})\s*(month|year)s?\s*", duration, re.IGNORECASE):
            count = int(months[1]) * (12 if months[2].lower() == "year" else 1)
            text = f"{text[: keyword.start]}_months({count}){text[last.end + 1 :]}"
            continue
        try:
            span = parse_duration(duration.strip().removeprefix("-"))
        except ValueError:
            fix = f"Write it as in INTERVAL '30' DAY. The units are {', '.join(SPANS)}."
            raise ConfigError(f"`{text[keyword.start : last.end + 1]}` is not an interval", fix) from None
        number = f"(-{span})" if duration.strip().startswith("-") else str(span)
        text = text[: keyword.start] + number + text[last.end + 1 :]
    return text


def positional(text: str) -> tuple[str, list[str]]:
    """The text with each `:name` turned into `?`, and the names in order. Binding by place is faster."""
    names: list[str] = []

    def mark(found: re.Match[str]) -> str:
        if found["name"] is None:
            return found[0]
        names.append(found["name"])
        return "?"

    return _QUOTED_OR_PARAMETER.sub(mark, text), names


def with_parameters(text: str, value: Callable[[str], str]) -> str:
    """The text with each `:name` turned into some other SQL."""
    return _QUOTED_OR_PARAMETER.sub(lambda found: value(found["name"]) if found["name"] else found[0], text)


_QUOTED_OR_PARAMETER = re.compile(
    r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/|:(?P<name>\w+)""", re.DOTALL
)
