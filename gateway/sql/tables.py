"""The tables that users declare."""

import sqlite3

from sqlglot.tokenizer_core import TokenType

from gateway.errors import ConfigError
from gateway.sql.sandbox import Sandbox
from gateway.sql.syntax import tokenize, words
from gateway.values import SQL_TYPES, Columns, Kind, quoted

_STRICT_KINDS: dict[str, Kind] = {"INT": "int", "INTEGER": "int", "REAL": "float", "TEXT": "text"}
# The types of streams' fields are welcome too. SQLite's STRICT tables do not know them.
_OUR_KINDS: dict[str, Kind] = {"TIME": "time", "BOOL": "bool", "BOOLEAN": "bool", "FLOAT": "float", "FLOATS": "floats"}


def refuse_unsafe_clauses(sql: str) -> None:
    """These end or half-finish the transaction that a whole batch of events shares."""
    found = words(sql)
    for pair in zip(found, found[1:], strict=False):  # noqa: RUF007
        if pair[0] in ("OR", "CONFLICT") and pair[1] in ("ROLLBACK", "FAIL"):
            raise ConfigError(f"{pair[1]} on conflict is not allowed", "Leave it out: a conflict undoes its event.")
        if pair == ("INITIALLY", "DEFERRED"):
            raise ConfigError("deferred constraints are not allowed", "Leave out DEFERRABLE INITIALLY DEFERRED.")


def declare_table(name: str, columns: str, sandbox: Sandbox) -> str:
    """Make the table in the sandbox. Returns what follows its name in CREATE TABLE."""
    refuse_unsafe_clauses(columns)
    text, ours = _with_strict_types(columns)
    definition = f"({text}\n) STRICT"
    try:
        sandbox.add_table(name, definition, {})
    except (sqlite3.Error, sqlite3.Warning) as error:
        fix = "Write what goes in CREATE TABLE's brackets. Types: INTEGER, REAL, TEXT, BLOB, ANY, TIME, BOOL, FLOATS."
        raise ConfigError(f"SQLite refuses this: {error}", fix) from None
    for _, column, declared, *_ in sandbox.db.execute(f"PRAGMA table_xinfo({quoted(name)})"):
        if column.startswith("_"):
            raise ConfigError(f"`{column}` begins with _, as only the gateway's own columns do", "Rename it.")
        sandbox.catalog[name][column] = ours.get(column) or _STRICT_KINDS.get(declared.upper(), "any")
    sandbox.writable.add(name)
    return definition


def _with_strict_types(text: str) -> tuple[str, Columns]:
    tokens, depth, starts = tokenize(text), 0, [0]
    for at, token in enumerate(tokens):
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        if depth < 0:
            raise ConfigError("has a closing bracket too many", "Leave out the brackets around the columns.")
        if token.token_type == TokenType.COMMA and not depth:
            starts.append(at + 1)
    kinds: Columns = {}
    for at in reversed([at for at in starts if at + 1 < len(tokens)]):
        name, declared = tokens[at : at + 2]
        if kind := _OUR_KINDS.get(declared.text.upper()):
            kinds[name.text] = kind
            whole_samples = f" CHECK (length({quoted(name.text)}) % 4 = 0)" if kind == "floats" else ""
            text = text[: declared.start] + SQL_TYPES[kind] + whole_samples + text[declared.end + 1 :]
    return text, kinds
