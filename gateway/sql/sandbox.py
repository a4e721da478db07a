"""An empty copy of the site's tables, in which SQLite checks users' SQL and tells what it touches."""

import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

from gateway.errors import ConfigError, suggest
from gateway.sql.functions import add_functions
from gateway.sql.kinds import Catalog, lookup
from gateway.sql.syntax import positional, words
from gateway.values import Columns, quoted

_WRITES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)
_HARMLESS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE)
_FIRST_WORDS = ("SELECT", "INSERT", "REPLACE", "UPDATE", "DELETE", "WITH")
_TABLE_FUNCTIONS = ("json_each", "json_tree")


@dataclass
class Access:
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)

    def add(self, other: "Access") -> None:
        self.reads |= other.reads
        self.writes |= other.writes
        self.functions |= other.functions


class Sandbox:
    def __init__(self) -> None:
        self.catalog: dict[str, Columns] = {}
        self.writable: set[str] = set()
        self.db = sqlite3.connect(":memory:", isolation_level=None, cached_statements=0, check_same_thread=False)
        self.db.execute("PRAGMA foreign_keys = ON")
        add_functions(self.db)
        self.db.create_function("abort", 1, lambda _: None)
        self.db.create_function("now", 0, lambda: None)
        for name in _TABLE_FUNCTIONS:
            self.db.execute(f"SELECT * FROM {name}('[]')")  # the first use writes to the schema

    def add_table(self, name: str, definition: str, columns: Columns) -> None:
        self.db.execute(f"CREATE TABLE {quoted(name)} {definition}")
        if not name.startswith("_"):
            self.catalog[name] = columns

    def primary_key(self, table: str) -> list[str]:
        columns = self.db.execute(f"PRAGMA table_info({quoted(table)})")
        return [row[1] for row in sorted(columns, key=lambda row: row[5]) if row[5]]

    def check_query(self, sql: str, parameters: set[str]) -> Access:
        """As `check`, for the parts of a pipeline's `sql`."""
        access = self.check(sql)
        if "abort" in access.functions:
            raise ConfigError("abort() belongs in a procedure", "Use WHERE to leave events out.")
        for name in set(positional(sql)[1]) - parameters:
            raise ConfigError(f"`:{name}` is how a procedure names a column", f"Here, write `{name}`.")
        return access

    def check(self, sql: str, may_write: bool = False, parameters: int = 0) -> Access:
        """Compile the statement without running it. `parameters` counts its `?` marks."""
        access, refusals = Access(), []
        fix = "Use SELECT, INSERT, UPDATE and DELETE. The gateway begins and commits by itself."
        not_allowed = ConfigError(f"`{' '.join(sql.split()[:3])}…` is not allowed", fix)
        if words(sql)[0] not in _FIRST_WORDS:
            raise not_allowed

        def authorise(action: int, first: str | None, second: str | None, *_: str | None) -> int:
            table = lookup(self.catalog, first or "")
            if action == sqlite3.SQLITE_FUNCTION:
                access.functions.add(second or "")
            elif action == sqlite3.SQLITE_READ and table:
                access.reads.add(table)
            elif action in _WRITES and may_write and table in self.writable:
                access.writes.add(table or "")
            elif action in _WRITES and table:
                refusals.append(ConfigError(f"writes to `{table}`", "Only tables under [tables] can be written."))
            elif action == sqlite3.SQLITE_READ and (first or "").startswith(("sqlite_", "pragma_")):
                refusals.append(ConfigError(f"reads `{first}`", "Read streams, pipelines and tables only."))
            elif action not in (*_HARMLESS, sqlite3.SQLITE_READ):
                refusals.append(not_allowed)
            return sqlite3.SQLITE_DENY if refusals else sqlite3.SQLITE_OK

        text, names = positional(sql)
        self.db.set_authorizer(authorise)
        try:
            self.db.execute(f"EXPLAIN {text}", [None] * (len(names) + parameters))
        except (sqlite3.Error, sqlite3.Warning) as error:
            raise (refusals[0] if refusals else explain_refusal(str(error), sql, self.catalog)) from None
        finally:
            self.db.set_authorizer(None)
        return access


def explain_refusal(message: str, sql: str, catalog: Catalog) -> ConfigError:
    """SQLite's complaint about a statement, with the likely fix."""
    kind, _, name = message.partition(": ")
    if kind == "no such table":
        return ConfigError(message, suggest(name, catalog))
    if kind == "no such column" or " has no column named " in message:
        named = [table for table in catalog if re.search(rf"\b{table}\b", sql, re.IGNORECASE)]
        columns = [column for table in named for column in catalog[table]]
        return ConfigError(message, suggest(re.split(r"[. ]", message)[-1], columns) if columns else "")
    if name in ("_months", "tumble", "hop", "session"):
        cause = (
            "months vary in length, so only tumble and hop take them"
            if name == "_months"
            else f"{name}() is out of place"
        )
        return ConfigError(cause, "Time windows go in a pipeline's GROUP BY, and give window_start and window_end.")
    if kind == "no such function":
        with closing(sqlite3.connect(":memory:")) as db:
            add_functions(db)
            fix = suggest(name, ["now", *(row[0] for row in db.execute("PRAGMA function_list"))])
        return ConfigError(
            message, fix if fix.startswith("Did") else "The functions are SQLite's, and those in the manual."
        )
    if "Incorrect number of bindings" in message:
        return ConfigError("holds a parameter that nothing fills", "In a procedure, write a row's column as :name.")
    return ConfigError(f"SQLite refuses this: {message}", "It must be one valid statement in SQLite's dialect.")
