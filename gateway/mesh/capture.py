"""Triggers that tell what local SQL does to a replicated table, and stop it from spending others' shares.

Which rows were touched is noted in Python, where too many do no harm. What each event added to them is noted in
temporary tables, which a procedure's failure rolls back.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import add
from typing import Any

from gateway.core.triggers import add_trigger, refusal
from gateway.mesh.draft import Draft
from gateway.mesh.escrow import Escrow
from gateway.mesh.records import Undo
from gateway.mesh.rows import living
from gateway.mesh.tables import Key, Table, key_bytes
from gateway.values import quoted


class Capture:
    def __init__(self, db: sqlite3.Connection, table: Table, escrow: Escrow, is_claimed: bool) -> None:
        """`is_claimed`: whether events that may have to be reversed write it."""
        self._db, self.table, self._escrow, self._is_claimed = db, table, escrow, is_claimed
        self._sums = [name for name, rule in table.rules.items() if rule in ("counter", "escrow")]
        self._escrows = [name for name in self._sums if table.rules[name] == "escrow"]
        self._keys = [f"k{place}" for place in range(len(table.shape.keys))]
        self._added = quoted(f"_added {table.name}")

    def install(self) -> None:
        table, width = self.table, len(self._keys)
        touch: Callable[..., Any] = (
            table.touched.setdefault if width == 1 else lambda *key: table.touched.setdefault(key)
        )
        self._db.create_function(f"_touch_{table.name}", width, touch)
        self._db.create_function(f"_lacks_share_{table.name}", 4 + width, self._lacks_share)

    def open(self) -> None:
        db, name, keys = self._db, self.table.sql_name, ", ".join(self._keys)
        if self._is_claimed:
            sums = "".join(f", s{place}" for place in range(len(self._sums)))
            db.execute(f"CREATE TEMP TABLE {self._added} (event, {keys}, inserts{sums})")
            for column in self._escrows:
                db.execute(f"CREATE TEMP TABLE {self._credits(column)} ({keys}, earlier, event, own, UNIQUE ({keys}))")
        same_key = " AND ".join(f"NEW.{key} IS OLD.{key}" for key in map(quoted, self.table.merging.keys))
        # Asking costs as much as a needless touch, so it is left out where there is nothing else to spare.
        is_local = "NOT _is_merging()" if self._is_claimed or self._escrows else "1"
        add_trigger(db, name, "AFTER INSERT", is_local, [*self._steps(None, "NEW")])
        add_trigger(db, name, "AFTER DELETE", is_local, [*self._steps("OLD", None)])
        add_trigger(db, name, "AFTER UPDATE", f"{same_key} AND {is_local}", [*self._steps("OLD", "NEW")])
        add_trigger(
            db,
            name,
            "AFTER UPDATE",
            f"NOT ({same_key}) AND {is_local}",
            [*self._steps("OLD", None), *self._steps(None, "NEW")],
        )

    def undo_by_event(self, draft: Draft) -> dict[int, list[Undo]]:
        """Call it once the changes are drafted. Each event that wrote the table has an entry, if only an empty one."""
        if not self._is_claimed or not (added := self._db.execute(f"SELECT * FROM {self._added}").fetchall()):
            return {}
        self.forget()
        width = 1 + len(self._keys)
        by_key: dict[Key, dict[int, Sequence[int]]] = defaultdict(dict)
        for row in added:
            events, sums = by_key[row[1:width]], row[width:]
            events[row[0]] = list(map(add, events[row[0]], sums)) if row[0] in events else sums
        undos: dict[int, list[Undo]] = defaultdict(list)
        rows = self.table.rows
        for key, events in by_key.items():
            lives = living(rows[stored := key_bytes(key)])
            life = (lives[0].origin, lives[0].number) if lives else None
            is_new = len(events) == len(lives) == 1 and life == draft.stamp[:2]
            for event, (inserts, *amounts) in events.items():
                deltas = {name: amount for name, amount in zip(self._sums, amounts, strict=True) if amount}
                own = undos[event]
                if event and (deltas or (inserts and is_new)):
                    own.append(Undo(self.table.name, stored, life, deltas, bool(inserts) and is_new))
        if any(undos.values()):
            draft.describe(rows, self._sums)
        return undos

    def forget(self) -> None:
        for table in [self._added, *map(self._credits, self._escrows)] * self._is_claimed:
            self._db.execute(f"DELETE FROM {table}")

    def _credits(self, column: str) -> str:
        """By key: what earlier reversible events of the batch have added, and what the latest has."""
        return quoted(f"_credits {self.table.name} {column}")

    def _steps(self, old: str | None, new: str | None) -> Iterator[str]:
        key = [f"{new or old}.{name}" for name in map(quoted, self.table.merging.keys)]
        listed = ", ".join(key)
        yield f"SELECT _touch_{self.table.name}({listed})"
        amounts = {name: [f"{row}.{quoted(name)}" if row else "0" for row in (old, new)] for name in self._sums}
        for place, column in enumerate(self._escrows):
            (before, after), credits, locked = amounts[column], self._credits(column), "0"
            if self._is_claimed:
                this_row = " AND ".join(f"{ours} = {its}" for ours, its in zip(self._keys, key, strict=True))
                of_others = "earlier + max(own, 0) * (event != _claim())"
                locked = f"coalesce((SELECT {of_others} FROM {credits} WHERE {this_row}), 0)"
            lacks = f"_lacks_share_{self.table.name}({place}, {before}, {after}, {locked}, {listed})"
            yield refusal("no local share", f"{after} BETWEEN 0 AND {before} - 1 AND {lacks}")
            if self._is_claimed:
                yield (
                    f"INSERT INTO {credits} SELECT {listed}, 0, _claim(), {after} - {before}"
                    f" WHERE {after} != {before} AND _claim() ON CONFLICT DO UPDATE"
                    " SET earlier = earlier + max(own, 0) * (event != excluded.event),"
                    " own = own * (event = excluded.event) + excluded.own, event = excluded.event"
                )
        if self._is_claimed:
            deltas = "".join(f", {after} - {before}" for before, after in amounts.values())
            yield f"INSERT INTO {self._added} SELECT _claim(), {listed}, {int(old is None)}{deltas}"

    def _lacks_share(self, place: int, before: int, after: int, locked: int, *key: Any) -> bool:
        cell = (self.table.name, key_bytes(key), self._escrows[place])
        return self._escrow.lacks_share(cell, before - after, after - locked)
