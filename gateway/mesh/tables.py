"""A replicated table as SQL sees it, and the way between that and its merge state."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec

from gateway.core.triggers import column_types
from gateway.core.usersql import UserSql, is_event_fault
from gateway.mesh.defaults import fixed_defaults
from gateway.mesh.draft import Draft
from gateway.mesh.records import NO_LIFE, THIS_RECORD, Change, Misfit, Shape, encode
from gateway.mesh.rows import (
    LEAVES_GHOST,
    UPDATED,
    Cells,
    Row,
    balance,
    is_beyond,
    living,
    shown_cells,
    shown_values,
    wrapped,
)
from gateway.mesh.state import Rows, State, decode_row
from gateway.sql.merging import Merging
from gateway.values import quoted

Key = tuple[Any, ...]
_KEYS_PER_READ = (64, 8, 1)
_decode_key = msgspec.msgpack.Decoder(Key).decode


def key_bytes(key: Key) -> bytes:
    """1 and 1.0 are one key."""
    if float in map(type, key):
        key = tuple(int(p) if type(p) is float and p.is_integer() and -(2**63) <= p < 2**63 else p for p in key)
    return encode(key)


def _lower(name: str) -> str:
    """To SQLite, only ASCII letters have two cases."""
    return name.encode().lower().decode()


class Table:
    def __init__(self, sql: UserSql, state: State, name: str, merging: Merging) -> None:
        self._sql, self._db, self._state = sql, sql.db, state
        self.sql_name, self.name, self.merging = name, name.lower(), merging
        self.rules = {_lower(column): rule for column, rule in merging.rules.items()}
        self.shape = Shape(list(map(_lower, merging.keys)), self.rules)
        # The keys that local SQL may have written. One of a single column is its bare value.
        self.touched: dict[Any, None] = {}
        self._flags = LEAVES_GHOST * ("escrow" in self.rules.values())
        self._keys = list(map(quoted, merging.keys))
        self._is_this_row = " AND ".join(f"{key} = ?" for key in self._keys)
        self._select = f"SELECT {', '.join([*self._keys, *self._selected()])} FROM {quoted(name)}"
        self._defaults: dict[str, Any] = {}
        # The columns whose declared default may not be shown; and those in which 1 and 1.0 are different values.
        self._nulled: list[str] = []
        self._untyped: set[str] = set()

    @property
    def rows(self) -> Rows:
        return self._state.tables[self.name]

    def open(self) -> None:
        self._state.learn(self.name, self.shape)
        self._defaults = {_lower(name): value for name, value in fixed_defaults(self._db, self.sql_name).items()}
        self._nulled = [name for name, value in self._defaults.items() if value is None and name in self.rules]
        self._untyped = {_lower(name) for name, kind in column_types(self._db, self.sql_name).items() if kind == "ANY"}

    def take_touched(self) -> list[Key]:
        keys = list(zip(self.touched)) if len(self._keys) == 1 else list(self.touched)
        self.touched.clear()
        return keys

    def own_keys(self) -> list[Key]:
        return self._db.execute(f"SELECT {', '.join(self._keys)} FROM {quoted(self.sql_name)}").fetchall()

    def is_known(self, key: Key) -> bool:
        return shown_cells(self.rows[key_bytes(key)], self.rows.shape.rules) is not None

    def all_keys(self) -> list[Key]:
        return list(dict.fromkeys([*self.own_keys(), *(_decode_key(key) for key, _ in self.rows.stored())]))

    def draft_changes(self, keys: Sequence[Key], draft: Draft, as_new: bool = False) -> None:
        """Whatever makes the state agree with the table. `as_new` adds the table's rows to those that it has."""
        rows, width, current = self.rows, len(self._keys), self._read(keys)
        returning = {}
        for key in keys:
            row, found = rows[stored := key_bytes(key)], current.get(key)
            if found is None:
                change = self._deletion(stored, row, draft.member)
            elif as_new or not row.lives:
                change = self._insertion(stored, Row() if as_new else row, found[width:], draft.member)
            else:
                change = self._update(stored, row, found[width:], draft.member)
            if change:
                if (change.shares or change.ends) and (ghost := self._late_ghost(row, change)):
                    draft.add(rows, row, ghost)
                draft.add(rows, row, change)
            if found is None and row.shares and shown_cells(row, rows.shape.rules) is not None:
                returning[stored] = row  # it has a balance in a column that this gateway lacks
        if returning:
            self.show(returning)

    def show(self, rows: Mapping[bytes, Row]) -> None:
        """Make the table agree with these rows' state. Raises Misfit if it cannot hold one."""
        gone, by_columns = [], defaultdict(list)
        rules = self.rows.shape.rules
        for key, row in rows.items():
            if (values := shown_values(row, rules, self.rules)) is None:
                gone.append(_decode_key(key))
            else:
                self._complete(values)
                by_columns[tuple(values)].append((*_decode_key(key), *values.values()))
        self._sql.is_merging = True
        try:
            self._write(f"DELETE FROM {quoted(self.sql_name)} WHERE {self._is_this_row}", gone)
            for names, listed in by_columns.items():
                self._write(self._upsert(names), listed)
        finally:
            self._sql.is_merging = False
            self.touched.clear()

    def show_all(self) -> None:
        extra, after = set(map(key_bytes, self.own_keys())), b""
        while page := self.rows.page(after):
            self.show({key: decode_row(state) for key, state in page})
            extra.difference_update(key for key, _ in page)
            after = page[-1][0]
        self.show(dict.fromkeys(extra, Row()))

    def _selected(self) -> Iterable[str]:
        """An expression for each column that has a rule."""
        return map(quoted, self.rules)

    def _complete(self, values: dict[str, Any]) -> None:
        """Make them the columns to write."""
        for name in self._nulled:
            values.setdefault(name, None)

    def _upsert(self, names: Sequence[str]) -> str:
        columns = [*self._keys, *map(quoted, names)]
        updates = ", ".join(f"{name} = excluded.{name}" for name in map(quoted, self._updated()))
        marks, action = ", ".join("?" * len(columns)), f"UPDATE SET {updates}" if updates else "NOTHING"
        # The alias is for a table that is named `excluded`.
        target = f"{quoted(self.sql_name)} AS _row ({', '.join(columns)})"
        return f"INSERT OR ABORT INTO {target} VALUES ({marks}) ON CONFLICT DO {action}"

    def _updated(self) -> Collection[str]:
        return self.rules

    def _write(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        try:
            try:
                self._db.executemany(statement, rows)
            except sqlite3.IntegrityError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_CONSTRAINT_CHECK:
                    raise
                # What a peer has committed stands, whatever our CHECK says.
                self._db.execute("PRAGMA ignore_check_constraints = ON")
                try:
                    self._db.executemany(statement, rows)
                finally:
                    self._db.execute("PRAGMA ignore_check_constraints = OFF")
        except sqlite3.Error as error:
            if not is_event_fault(error):
                raise
            raise Misfit(f"a row does not fit `{self.sql_name}`: {error}") from None

    def _read(self, keys: Sequence[Key]) -> dict[Key, tuple[Any, ...]]:
        width = len(self._keys)
        return {row[:width]: row for row in chain.from_iterable(self._queries(keys))}

    def _queries(self, keys: Sequence[Key]) -> Iterator[sqlite3.Cursor]:
        if len(self._keys) > 1:
            yield from (self._db.execute(f"{self._select} WHERE {self._is_this_row}", key) for key in keys)
            return
        values, at = [key[0] for key in keys], 0
        for size in _KEYS_PER_READ:
            query = f"{self._select} WHERE {self._keys[0]} IN ({','.join('?' * size)})"
            while at + size <= len(values):
                yield self._db.execute(query, values[at : (at := at + size)])

    def _late_ghost(self, row: Row, change: Change) -> Change | None:
        """A life from before its table had a balance leaves no ghost by itself, so the row could not return."""
        if not row.lives or row.lives[0].flags & LEAVES_GHOST or change.life == THIS_RECORD:
            return None
        if (row.ghost and not change.ends) or not self.rows.escrows:
            return None
        rules = self.rows.shape.rules
        kept = {name: cell for name, cell in (shown_cells(row, rules) or {}).items() if rules[name] != "counter"}
        cells = {name: (cell[2], cell[0]) if rules[name] == "lww" else cell for name, cell in kept.items()}
        return Change(change.key, NO_LIFE, cells, LEAVES_GHOST) if cells else None

    def _deletion(self, key: bytes, row: Row, member: int) -> Change | None:
        spent = {
            name: {member: -amount} for name in row.shares if name in self.rules and (amount := balance(row, name))
        }
        ends = [(life.origin, life.number) for life in row.lives] if living(row) else []
        return Change(key, shares=spent, ends=ends) if ends or spent else None

    def _insertion(self, key: bytes, row: Row, values: Sequence[Any], member: int) -> Change | None:
        ghost = None if living(row) else shown_values(row, self.rows.shape.rules, self.rules)
        if ghost and [ghost.get(name, self._defaults.get(name)) for name in self.rules] == list(values):
            return None
        change = Change(key, THIS_RECORD, {}, self._flags, {}, [(life.origin, life.number) for life in living(row)])
        for (name, rule), value in zip(self.rules.items(), values, strict=True):
            if rule != "escrow":
                change.cells[name] = (value, 0) if rule == "lww" else value
            elif gain := value - balance(row, name):
                change.shares[name] = {member: gain}
        return change

    def _update(self, key: bytes, row: Row, values: Sequence[Any], member: int) -> Change | None:
        if not (lives := living(row)):
            return self._insertion(key, row, values, member)
        life, shares = lives[0], {}
        cells: Cells = {}
        was: Cells = life.cells if len(lives) == 1 else shown_cells(row, self.rows.shape.rules) or {}
        for (name, rule), value in zip(self.rules.items(), values, strict=True):
            if rule == "lww":
                clock, _, old = was.get(name) or (0, 0, self._defaults.get(name))
                if value != old or (name in self._untyped and repr(value) != repr(old)):
                    cells[name] = (value, clock)
            elif rule == "counter":
                if delta := value - sum(was[name].values()) if name in was else value:
                    cells[name] = wrapped(delta)
            elif rule == "escrow":
                if gain := value - balance(row, name):
                    shares[name] = {member: gain}
            elif value != (old := was.get(name, self._defaults.get(name))) or (
                name in self._untyped and type(value) is not type(old)
            ):
                if name in was and not is_beyond(rule, value, was[name]):
                    return self._insertion(key, row, values, member)  # only deleting the row can have set it back
                cells[name] = value
        if not cells and not shares:
            return None
        return Change(key, (life.origin, life.number), cells, UPDATED | life.flags & LEAVES_GHOST, shares)
