"""The periods in which a key was in alarm, from which nothing may be learnt as healthy."""

import sqlite3
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from gateway.core.pipeline import Pipeline
from gateway.core.site import Site
from gateway.core.windows.machine import key_text
from gateway.training.sites import downstream
from gateway.values import INT_MAX


class Periods:
    """Of the alarms of a pipeline and of those downstream."""

    def __init__(self, site: Site, pipeline: Pipeline, margin: int) -> None:
        self._margin = margin
        self._plans = {plan.name: plan.config for each in downstream(site, pipeline) for plan in each.alarms}
        # An alarm whose key is not among the pipeline's columns has none here, and so covers every row.
        self._keys = {
            name: tuple(config.key) if {*config.key} <= pipeline.row.keys() else ()
            for name, config in self._plans.items()
        }
        self.columns = sorted({column for key in self._keys.values() for column in key})
        # By a key's columns and its value: starts and ends by turns, in order.
        self._edges: dict[tuple[str, ...], dict[str, list[int]]] = {}

    @property
    def exist(self) -> bool:
        return bool(self._plans)

    def read(self, db: sqlite3.Connection) -> None:
        found: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        alarms = db.execute("SELECT name, key, raised_at, cleared_at FROM alarms").fetchall()
        # The fault began a `hold` before its alarm was raised.
        periods = [
            (raised - self._plans[name].hold - self._margin, INT_MAX if cleared is None else cleared + 1, name, key)
            for name, key, raised, cleared in alarms
            if name in self._plans
        ]
        for start, end, name, key in sorted(periods, key=lambda period: period[0]):
            edges = found[self._keys[name]][_text(key) if self._keys[name] else ""]
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], end)
            else:
                edges += [start, end]
        self._edges = {columns: dict(by_value) for columns, by_value in found.items()}

    def cover(self, row: Sequence[Any], places: Mapping[str, int]) -> bool:
        for columns, by_value in self._edges.items():
            values = tuple(row[places[column]] for column in columns)
            key = key_text(values) if len(values) > 1 else _text(values[0]) if values else ""
            if bisect_right(by_value.get(key, ()), row[places["_time"]]) % 2:
                return True
        return False


def _text(value: Any) -> str:
    """A later pipeline may have cast the key."""
    return str(int(value) if type(value) is float and value.is_integer() else value)
