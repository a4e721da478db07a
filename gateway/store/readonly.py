"""A connection that can read only what users may see. It imports little, since query processes start with it."""

import re
import sqlite3
import time
from collections.abc import Iterable
from typing import Any

LARGEST_VALUE = 4 * 2**20

_SCHEMA = ("sqlite_master", "sqlite_schema")
_PRAGMAS = ("table_info", "table_xinfo", "table_list", "integrity_check", "quick_check")
_TABLE_FUNCTIONS = {
    "json_each": "('[]')",
    "json_tree": "('[]')",
    "pragma_table_info": "('rejects')",
    "pragma_table_xinfo": "('rejects')",
    "pragma_table_list": "",
}
# SQLite's own, of any release, that only compute. Those that begin with `json` count too.
_FUNCTIONS = """
    -> ->> abs acos acosh asin asinh atan atan2 atanh avg ceil ceiling char coalesce concat concat_ws cos cosh count
    cume_dist current_date current_time current_timestamp date datetime degrees dense_rank exp first_value floor format
    glob group_concat hex if ifnull iif instr julianday lag last_value lead length like likelihood likely ln log log10
    log2 lower ltrim max min mod nth_value ntile nullif octet_length percent_rank pi pow power printf quote radians
    random randomblob rank replace round row_number rtrim sign sin sinh soundex sqlite_version sqrt strftime string_agg
    substr substring sum tan tanh time timediff total trim trunc typeof unhex unicode unistr unixepoch unlikely upper
    zeroblob
"""
_READS_NO_ROWS = re.compile(r"(?>\s|--[^\n]*|/\*.*?\*/)*(explain|pragma)\b", re.IGNORECASE | re.DOTALL | re.ASCII)
_SEEKS = ("OpenRead", "ReopenIdx")


class Forbidden(sqlite3.DatabaseError):
    """Its text names what may not be used."""


class ReadOnly(sqlite3.Connection):
    """mode=ro alone would still allow ATTACH and VACUUM INTO. It sees one snapshot, until it is closed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._functions = set(_FUNCTIONS.split())
        self._refused_function = ""
        # A procedure can store text that is not UTF-8, and a query is how to find it.
        self.text_factory = lambda text: text.decode(errors="backslashreplace")
        self.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LARGEST_VALUE)
        self.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        self.create_function("now", 0, lambda: time.time_ns() // 1_000, deterministic=True)
        # Nothing could limit temporary files, which would share a disk with the events.
        self.execute("PRAGMA temp_store = MEMORY")
        self.execute("BEGIN")
        self._tables_by_page: dict[int, str] = dict(self.execute("SELECT rootpage, tbl_name FROM sqlite_schema"))
        self._tables_by_page[1] = _SCHEMA[0]
        # This is also their first use, which counts as a write to the schema.
        calls = ", ".join(name + arguments for name, arguments in _TABLE_FUNCTIONS.items())
        self._table_functions = {
            step[5] for step in self.execute(f"EXPLAIN SELECT 1 FROM {calls}") if step[1] == "VOpen"
        }
        self.set_authorizer(self._authorise)

    def create_function(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._functions.add(name)
        super().create_function(name, *args, **kwargs)

    def create_aggregate(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._functions.add(name)
        super().create_aggregate(name, *args, **kwargs)

    def select(self, sql: str, parameters: Any, tables: Iterable[str]) -> sqlite3.Cursor:
        """Runs a statement that opens none but these tables."""
        try:
            if not _READS_NO_ROWS.match(sql):
                self._check_program(sql, parameters, {*_SCHEMA, *map(str.lower, tables)})
            return self.execute(sql, parameters)
        except sqlite3.Error:
            name, self._refused_function = self._refused_function, ""
            if name:
                raise Forbidden(f"the function {name}()") from None
            raise

    def _check_program(self, sql: str, parameters: Any, tables: set[str]) -> None:
        """The authoriser would not do: it is not asked about the columns of a USING or NATURAL join."""
        program = self.execute(f"EXPLAIN {sql}", parameters)
        if program.description[1][0] != "opcode":
            raise sqlite3.OperationalError('near "QUERY": syntax error')  # only our EXPLAIN made it a statement
        for _, operation, _, page, _, virtual_table, *_ in program.fetchall():
            if operation in _SEEKS and (table := self._tables_by_page.get(page, "")).lower() not in tables:
                raise Forbidden(f"the gateway's own table `{table}`")
            if operation == "VOpen" and virtual_table not in self._table_functions:
                raise Forbidden("this virtual table")

    def _authorise(self, action: int, first: str | None, second: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_FUNCTION:
            name = (second or "").lower()
            if not (is_allowed := name in self._functions or name.startswith("json")):
                self._refused_function = name
        elif action == sqlite3.SQLITE_PRAGMA:
            is_allowed = (first or "").lower() in _PRAGMAS
        else:
            is_allowed = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
        return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY
