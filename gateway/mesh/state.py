"""The merge state of every replicated row, whether or not this gateway's configuration has its table."""

import sqlite3
from collections.abc import Iterator

import msgspec

from gateway.mesh.records import Misfit, Shape, encode
from gateway.mesh.rows import Row

CACHED_BYTES = 2 * 2**20
_ROW_OVERHEAD = 50
_ROWS_PER_READ = 500

decode_row = msgspec.msgpack.Decoder(Row).decode


class Rows:
    """Of one table. Change a row in place, and put it in `changed`."""

    def __init__(self, db: sqlite3.Connection, name: str, shape: Shape) -> None:
        self._db, self.name, self.shape = db, name, shape
        self.changed: dict[bytes, Row] = {}
        # Changed by other means than SQL on the table itself, which therefore lags behind.
        self.unshown: dict[bytes, Row] = {}
        self._cache: dict[bytes, Row] = {}
        self._cached_bytes = 0
        self._uncommitted: set[bytes] = set()

    @property
    def escrows(self) -> list[str]:
        return [name for name, rule in self.shape.rules.items() if rule == "escrow"]

    def __getitem__(self, key: bytes) -> Row:
        if (row := self._cache.get(key)) is None:
            query = "SELECT state FROM _mesh_rows WHERE name = ? AND key = ?"
            found = self._db.execute(query, (self.name, key)).fetchone()
            row = self._cache[key] = decode_row(found[0]) if found else Row()
            self._cached_bytes += _ROW_OVERHEAD + len(key) + (len(found[0]) if found else 0)
        return row

    def replace(self, key: bytes, row: Row) -> None:
        self._cache[key] = self.changed[key] = self.unshown[key] = row

    def page(self, after: bytes) -> list[tuple[bytes, bytes]]:
        query = "SELECT key, state FROM _mesh_rows WHERE name = ? AND key > ? ORDER BY key LIMIT ?"
        return self._db.execute(query, (self.name, after, _ROWS_PER_READ)).fetchall()

    def stored(self) -> Iterator[tuple[bytes, bytes]]:
        after = b""
        while page := self.page(after):
            yield from page
            after = page[-1][0]

    def save(self) -> None:
        if not self.changed:
            return
        name, changed = self.name, self.changed
        self._uncommitted.update(changed)
        kept = [(name, key, encode(row)) for key, row in changed.items() if row.lives or row.shares or row.ghost]
        self._db.executemany(
            "INSERT INTO _mesh_rows VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET state = excluded.state", kept
        )
        if len(kept) < len(changed):
            gone = [(name, key) for key in changed.keys() - {key for _, key, _ in kept}]
            self._db.executemany("DELETE FROM _mesh_rows WHERE name = ? AND key = ?", gone)
        # Rows that grow in the cache are counted a little at a time.
        self._cached_bytes += sum(len(state) for _, _, state in kept) // 64
        self.changed = {}

    def shrink(self) -> None:
        """Call it when nothing is changed."""
        if self._cached_bytes > CACHED_BYTES:
            self._cache, self._cached_bytes = {}, 0

    def committed(self) -> None:
        self._uncommitted.clear()
        self.shrink()

    def rolled_back(self) -> None:
        for key in [*self._uncommitted, *self.changed]:
            self._cache.pop(key, None)
        self.changed, self.unshown, self._uncommitted = {}, {}, set()


class State:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._load()

    def learn(self, name: str, shape: Shape) -> Rows:
        """A table gains columns, but its key and a column's rule never change."""
        rows = self.tables.get(name)
        if rows and rows.shape.keys == shape.keys and shape.rules.items() <= rows.shape.rules.items():
            return rows
        rows = rows or Rows(self._db, name, Shape(shape.keys, {}))
        known = rows.shape
        if known.keys != shape.keys:
            keys = [", ".join(each.keys) for each in (known, shape)]
            raise Misfit(f"the key of `{name}` is ({keys[0]}) so far, and cannot become ({keys[1]})")
        for column, rule in shape.rules.items():
            if known.rules.get(column, rule) != rule:
                raise Misfit(f"`{name}.{column}` merges by {known.rules[column]} so far, and cannot merge by {rule}")
        self.tables[name], self._has_learnt = rows, True
        known.rules.update(shape.rules)
        self._db.execute(
            "INSERT INTO _mesh_tables VALUES (?, ?, NULL) ON CONFLICT DO UPDATE SET shape = excluded.shape",
            (name, encode(known)),
        )
        return rows

    def save(self) -> None:
        for rows in self.tables.values():
            rows.save()

    def committed(self) -> None:
        self._has_learnt = False
        for rows in self.tables.values():
            rows.committed()

    def rolled_back(self) -> None:
        if self._has_learnt:
            self._load()
        for rows in self.tables.values():
            rows.rolled_back()

    def _load(self) -> None:
        stored = self._db.execute("SELECT name, shape FROM _mesh_tables").fetchall()
        self.tables = {name: Rows(self._db, name, msgspec.msgpack.decode(shape, type=Shape)) for name, shape in stored}
        self._has_learnt = False
