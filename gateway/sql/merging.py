"""How a replicated table's columns merge.

A peer's record must never fail to apply. So a constraint is allowed only if, holding at each gateway, it holds for
their merge too.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from gateway.config.peers import Rule
from gateway.errors import ConfigError, located, suggest
from gateway.sql.functions import VARYING_FUNCTIONS
from gateway.sql.kinds import lookup
from gateway.sql.sandbox import Sandbox
from gateway.sql.syntax import Statement, tokenize, words
from gateway.values import quoted

SUMMED: tuple[Rule, ...] = ("counter", "escrow")
# With the column as x, and without spaces or brackets.
_NOT_NEGATIVE = ("x>=0", "0<=x", "x>-1", "-1<x", "NOTx<0", "NOT0>x")
_IN_THE_PROCEDURE = "Leave it out, and test it in the procedure with abort()."


@dataclass(frozen=True)
class Merging:
    # The primary key's columns, in its order.
    keys: list[str]
    # For every other column that is stored rather than generated, spelled as the table spells it.
    rules: dict[str, Rule]
    # Whether the key is an INTEGER PRIMARY KEY, which SQLite makes up when it is left out.
    is_rowid: bool = False

    @property
    def summed(self) -> list[str]:
        """The columns to which a change made twice adds twice."""
        return [column for column, rule in self.rules.items() if rule in SUMMED]


def compile_merging(name: str, definition: str, chosen: Mapping[str, Rule], sandbox: Sandbox) -> Merging:
    """`definition` is what follows the name in CREATE TABLE. Every table must be in the sandbox by now."""
    table = _Table(name, definition, sandbox)
    with located(f"tables.{name}.columns"):
        table.check_key()
        table.check_links()
    rules = table.rules(chosen)
    with located(f"tables.{name}.columns"):
        for check in table.checks:
            table.check_constraint(check, rules)
        table.check_generated(rules)
    return Merging(table.keys, rules, is_rowid="pk" not in table.indexes.values())


class _Table:
    def __init__(self, name: str, definition: str, sandbox: Sandbox) -> None:
        self._name, self._definition, self._sandbox, self._db = name, definition, sandbox, sandbox.db
        self._kinds = sandbox.catalog[name]
        columns = self._pragma("table_xinfo", name)
        self.keys = [row[1] for row in sorted(columns, key=lambda row: row[5]) if row[5]]
        self._not_null = {row[1] for row in columns if row[3]}
        # What made each: "pk", or "u" for UNIQUE.
        self.indexes = {row[1]: row[3] for row in self._pragma("index_list", name)}
        clauses = list(_bracketed(definition))
        self.checks = [text for _, keyword, text in clauses if keyword == "CHECK"]
        self._generated = {columns[place][1]: text for place, keyword, text in clauses if keyword == "AS"}

    def check_key(self) -> None:
        if not self.keys:
            cause = "a replicated table needs a PRIMARY KEY, by which gateways tell that two rows are the same"
            raise ConfigError(cause, "Add one that means the same everywhere, such as a card's number.")
        if "AUTOINCREMENT" in words(self._definition):
            cause = "with AUTOINCREMENT, two gateways would give different rows the same key"
            raise ConfigError(cause, "Take the key from the event, such as its terminal and its number there.")
        indexed = [pair for index, origin in self.indexes.items() if origin == "pk" for pair in self._indexed(index)]
        for column, collation in indexed + [(key, self._collation(key)) for key in self.keys]:
            if collation != "BINARY":
                cause = f"the key `{column}` has COLLATE {collation}, but gateways match rows by their exact keys"
                raise ConfigError(cause, "Leave out COLLATE, and store one spelling, with lower() or trim().")
        for index in (index for index, origin in self.indexes.items() if origin == "u"):
            if not {(key, "BINARY") for key in self.keys} <= set(unique := self._indexed(index)):
                named = ", ".join(column for column, _ in unique)
                cause = f"UNIQUE ({named}) cannot be kept: two gateways may each give the same value to another row"
                raise ConfigError(cause, "Leave it out, or make it the PRIMARY KEY.")

    def check_links(self) -> None:
        for child in sorted(self._sandbox.writable):
            for row in self._pragma("foreign_key_list", child):
                if self._name.lower() in (child.lower(), row[2].lower()):
                    cause = (
                        f"the foreign key to `{row[2]}` cannot be kept, because `{self._name}` is replicated: "
                        "one gateway may delete a row while another refers to it"
                    )
                    raise ConfigError(cause, _IN_THE_PROCEDURE, f"tables.{child}.columns")

    def rules(self, chosen: Mapping[str, Rule]) -> dict[str, Rule]:
        rules: dict[str, Rule] = {name: "lww" for name in self._kinds if name not in (*self.keys, *self._generated)}
        named: set[str] = set()
        for written, rule in chosen.items():
            with located(f"tables.{self._name}.replicate.{written}"):
                if (column := lookup(self._kinds, written)) is None:
                    raise ConfigError(f"the table has no column `{written}`", suggest(written, rules))
                if column in named:
                    raise ConfigError(f"`{column}` has two rules", "Remove one: SQL ignores case.")
                if column not in rules:
                    what = "part of the key" if column in self.keys else "generated, at each gateway"
                    raise ConfigError(f"`{column}` is {what}, so is never merged", "Remove its rule.")
                self._check_rule(column, rule)
                rules[column] = rule
                named.add(column)
        return rules

    def _check_rule(self, column: str, rule: Rule) -> None:
        kind = self._kinds[column]
        if rule in SUMMED and kind == "float":
            cause = f"`{rule}` needs an integer: floats added in another order give another sum, and never converge"
            raise ConfigError(cause, f"Count cents, or another small unit, in `{column} INTEGER NOT NULL`.")
        if rule in SUMMED and (kind != "int" or column not in self._not_null):
            cause = f"`{rule}` adds up changes, so the column must always hold an integer"
            raise ConfigError(cause, f"Declare it as `{column} INTEGER NOT NULL DEFAULT 0`.")
        if rule in ("max", "min") and kind == "floats":
            raise ConfigError(f"`{column}` is a waveform, and those have no order", 'Use "lww".')
        if rule in ("max", "min") and (collation := self._collation(column)) != "BINARY":
            cause = f"under COLLATE {collation} different values can tie, and gateways would each keep their own"
            raise ConfigError(cause, 'Leave out COLLATE, or use "lww".')

    def check_constraint(self, check: str, rules: Mapping[str, Rule]) -> None:
        columns, functions = self._used_by(check)
        shown = f"CHECK ({' '.join(check.split())})"
        if varying := (functions & VARYING_FUNCTIONS) | (columns - self._kinds.keys()):
            raise ConfigError(f"{shown} uses {min(varying)}, which differs between gateways", _IN_THE_PROCEDURE)
        if columns <= set(self.keys):
            return
        column = min(columns)
        if len(columns) > 1:
            cause = f"{shown} names several columns; they merge one by one, so two valid rows may make an invalid one"
            raise ConfigError(cause, "Give each column a CHECK of its own, or test it in the procedure with abort().")
        if column in self._generated:
            raise ConfigError(f"{shown} names a generated column, which a merge may change", _IN_THE_PROCEDURE)
        if rules[column] == "counter":
            cause = f"{shown} cannot be kept on a counter: changes that each pass it may add up to one that does not"
            raise ConfigError(cause, f'To keep it from going below 0, use {column} = "escrow". Or leave the CHECK out.')
        if rules[column] == "escrow" and not _says_not_negative(check):
            cause = f"{shown} cannot be kept: escrow promises only that `{column}` is never below 0"
            raise ConfigError(cause, f"Write CHECK ({column} >= 0). For another limit, store the room that is left.")

    def check_generated(self, rules: Mapping[str, Rule]) -> None:
        """A value that comes from one chosen column was computed, and passed, where that column was written."""
        for column in (column for column in self._generated if column in self._not_null):
            merged = [rules[source] for source in self._sources(column) if source in rules]
            if len(merged) > 1 or any(rule in SUMMED for rule in merged):
                cause = f"`{column}` is generated from values that no gateway has checked once they are merged"
                raise ConfigError(f"{cause}, so NOT NULL could fail", "Leave out its NOT NULL.")

    def _sources(self, column: str) -> set[str]:
        if column not in self._generated:
            return {column}
        return {source for used in self._used_by(self._generated[column])[0] for source in self._sources(used)}

    def _used_by(self, expression: str) -> tuple[set[str], set[str]]:
        """Its columns and its functions, as SQLite resolves them."""
        columns: set[str] = set()
        functions: set[str] = set()

        def note(action: int, first: str | None, second: str | None, *_: str | None) -> int:
            if second and action in (sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION):
                (columns if action == sqlite3.SQLITE_READ else functions).add(second)
            return sqlite3.SQLITE_OK

        self._db.set_authorizer(note)
        try:
            self._db.execute(f"EXPLAIN SELECT ({expression}\n) FROM {quoted(self._name)}").close()
        finally:
            self._db.set_authorizer(None)
        return columns, functions

    def _collation(self, column: str) -> str:
        """No pragma tells a column's, but an index inherits it."""
        self._db.execute(f"CREATE INDEX _probe ON {quoted(self._name)} ({quoted(column)})")
        [(_, collation)] = self._indexed("_probe")
        self._db.execute("DROP INDEX _probe")
        return collation

    def _indexed(self, index: str) -> list[tuple[str, str]]:
        return [(row[2], row[4].upper()) for row in self._pragma("index_xinfo", index) if row[5]]

    def _pragma(self, pragma: str, name: str) -> list[sqlite3.Row]:
        return self._db.execute(f"PRAGMA {pragma}({quoted(name)})").fetchall()


def _bracketed(definition: str) -> Iterator[tuple[int, str, str]]:
    """For each pair of brackets in a definition: which item has it, the word before it, and the text inside."""
    tokens, depth, place, opened = tokenize(definition), 0, 0, 0
    for at, token in enumerate(tokens):
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        if token.token_type == TokenType.COMMA and depth == 1:
            place += 1
        elif token.token_type == TokenType.L_PAREN and depth == 2:
            opened = at
        elif token.token_type == TokenType.R_PAREN and depth == 1:
            before = tokens[opened - 1]
            yield (
                place,
                definition[before.start : before.end + 1].upper(),
                definition[tokens[opened].end + 1 : token.start],
            )


def _says_not_negative(check: str) -> bool:
    try:
        statement = Statement(f"SELECT {check}\n")
        for column in statement.tree.find_all(exp.Column):
            statement.replace(column, "x")
    except ConfigError:
        return False
    spelling = "".join(word for word in words(statement.text())[1:] if word not in ("(", ")"))
    return spelling in map(str.upper, _NOT_NEGATIVE)
