"""A roll-up's state: exact sums for each group, and counted values where an aggregate needs them in order.

All of it is in the database and written with each change, so a rollback or a restart has nothing to mend.
"""

import math
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from gateway.aggregates.catalog import Accumulators, Setup
from gateway.aggregates.sums import Row
from gateway.sql.group import Groups

_OF_VALUES = ("min", "max", "count_distinct", "quantile")
_STATE = ("_rollup_groups", "_rollup_values")
_THESE = "rollup = ? AND key = ? AND input = ?"


def register(db: sqlite3.Connection, pipeline: str, definition: str) -> tuple[int, bool]:
    """Gives the roll-up's number, and whether it is new or has changed."""
    changed = db.execute(
        "INSERT INTO _rollups (pipeline, definition) VALUES (?, ?)"
        " ON CONFLICT DO UPDATE SET definition = excluded.definition WHERE definition != excluded.definition",
        (pipeline, definition),
    ).rowcount
    return db.execute("SELECT id FROM _rollups WHERE pipeline = ?", (pipeline,)).fetchone()[0], bool(changed)


def drop_other_roll_ups(db: sqlite3.Connection, pipelines: Collection[str]) -> None:
    for number, pipeline in db.execute("SELECT id, pipeline FROM _rollups").fetchall():
        if pipeline.lower() not in map(str.lower, pipelines):
            _clear(db, number)
            db.execute("DELETE FROM _rollups WHERE id = ?", (number,))


def _clear(db: sqlite3.Connection, number: int) -> None:
    for table in _STATE:
        db.execute(f"DELETE FROM {table} WHERE rollup = ?", (number,))


class _Values:
    """Those of one input in one group. A quantile is found from where it lay before, which is never far."""

    _count: int
    _distinct: int
    # For each quantile's share: a value, and how many are below it.
    _marks: dict[float, list[Any]]

    def __init__(self, db: sqlite3.Connection, where: tuple[int, str, int], earlier: Any) -> None:
        self._db, self._where = db, where
        self._count, self._distinct, self._marks = earlier or (0, 0, {})
        self.unsaved: Counter[Any] = Counter()

    def save(self) -> None:
        upsert = "INSERT INTO _rollup_values VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET n = n + excluded.n"
        for value, change in self.unsaved.items():
            if value is None or not change:
                continue
            ((count,),) = self._db.execute(f"{upsert} RETURNING n", (*self._where, value, change))
            if not count:
                self._db.execute(f"DELETE FROM _rollup_values WHERE {_THESE} AND value = ?", (*self._where, value))
            self._count += change
            self._distinct += (count > 0) - (count > change)
            for mark in self._marks.values():
                mark[1] += change * (value < mark[0])
        self.unsaved.clear()

    def summary(self) -> Any:
        return self._count, self._distinct, self._marks

    def read(self, function: str, share: float) -> Any:
        if function == "count_distinct":
            return self._distinct
        if function != "quantile":
            query = f"SELECT {function}(value) FROM _rollup_values WHERE {_THESE} AND n > 0"
            return self._db.execute(query, self._where).fetchone()[0]
        if self._count <= 0:
            return None
        part, whole = math.modf(share * (self._count - 1))
        low = self._at(int(whole), share)
        high = self._at(int(whole) + 1, share) if part else low
        return float(low) if low == high else low * (1 - part) + high * part

    def _at(self, rank: int, share: float) -> Any:
        start, below = self._marks.get(share, (-math.inf, 0))
        rises = rank >= below
        way = "value >= ? ORDER BY value" if rises else "value < ? ORDER BY value DESC"
        query = f"SELECT value, n FROM _rollup_values WHERE {_THESE} AND {way}"
        for value, count in self._db.execute(query, (*self._where, start)):
            below -= 0 if rises else count
            if below <= rank < below + count:
                self._marks[share] = [value, below]
                return value
            below += count if rises else 0
        raise ValueError("the table was changed by another program")


class RolledGroup:
    """`shown` stands for the row that it last gave, and is None while it has none."""

    __slots__ = ("key", "rows", "shown", "sums", "values")

    def __init__(self, key: Row, rows: int, shown: bytes | None, sums: list[Any], values: dict[int, _Values]) -> None:
        self.key, self.rows, self.shown, self.sums, self.values = key, rows, shown, sums, values

    def take(self, row: Row, sign: int) -> None:
        self.rows += sign
        for accumulator in self.sums:
            (accumulator.add if sign > 0 else accumulator.remove)(row)
        for place, values in self.values.items():
            values.unsaved[row[place]] += sign


class RolledGroups:
    """Holds those that are in use until `save`. Their rows are (None, 1, the inputs…)."""

    def __init__(self, db: sqlite3.Connection, number: int, groups: Groups) -> None:
        self._db, self._number = db, number
        aggregates = sorted(groups.aggregates, key=repr)
        self.inputs = list(dict.fromkeys(name for aggregate in aggregates for name in aggregate.inputs))
        places = {name: place for place, name in enumerate(self.inputs, 2)}
        summed = [each for each in aggregates if each.function not in _OF_VALUES]
        self._sums = Accumulators([(a.function, Setup(tuple(map(places.__getitem__, a.inputs)))) for a in summed])
        self._of_sums: dict[str, tuple[int, Callable[[Any], Any]]] = {
            groups.aggregates[each]: reader for each, reader in zip(summed, self._sums.readers, strict=True)
        }
        self._of_values = {groups.aggregates[a]: (places[a.inputs[0]], a) for a in aggregates if a not in summed}
        self._held: dict[str, RolledGroup] = {}

    def get(self, text: str, key: Row = ()) -> RolledGroup:
        if not (group := self._held.get(text)):
            query = "SELECT shown, state FROM _rollup_groups WHERE rollup = ? AND key = ?"
            shown, state = self._db.execute(query, (self._number, text)).fetchone() or (None, None)
            key, rows, sums, counted = msgspec.msgpack.decode(state) if state else (key, 0, None, dict[int, Any]())
            values = {
                place: _Values(self._db, (self._number, text, place), counted.get(place))
                for place, _ in self._of_values.values()
            }
            group = self._held[text] = RolledGroup(key, rows, shown, self._sums.new(sums), values)
        return group

    def read(self, group: RolledGroup) -> dict[str, Any]:
        """Its keys and aggregates, by their working names."""
        results = {f"_k{place}": part for place, part in enumerate(group.key)}
        for name, (number, read) in self._of_sums.items():
            results[name] = read(group.sums[number])
        for name, (place, aggregate) in self._of_values.items():
            group.values[place].save()
            results[name] = group.values[place].read(aggregate.function, aggregate.parameter)
        return results

    def save(self) -> None:
        for text, group in self._held.items():
            for values in group.values.values():
                values.save()
            counted = {place: values.summary() for place, values in group.values.items()}
            state = msgspec.msgpack.encode((group.key, group.rows, [each.summary() for each in group.sums], counted))
            self._db.execute(
                "REPLACE INTO _rollup_groups VALUES (?, ?, ?, ?)", (self._number, text, group.shown, state)
            )
        self.let_go()

    def drop(self, text: str) -> None:
        del self._held[text]
        for table in _STATE:
            self._db.execute(f"DELETE FROM {table} WHERE rollup = ? AND key = ?", (self._number, text))

    def let_go(self) -> None:
        self._held = {}

    def clear(self) -> None:
        _clear(self._db, self._number)
