"""The rows that must be upstream, by a plain computation over the load's record."""

from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from hil.drains.load import RECENT_ROWS, Reading

TABLE_AND_ALARM = """
[tables.totals]
columns = "sensor TEXT PRIMARY KEY, serial INTEGER NOT NULL, total INTEGER NOT NULL"

[pipelines.tally]
sql = "SELECT serial, sensor, value FROM readings"
procedure = '''
INSERT INTO totals VALUES (:sensor, :serial, :value)
ON CONFLICT DO UPDATE SET serial = excluded.serial, total = total + excluded.total;
DELETE FROM totals WHERE sensor = :sensor AND :value < -800
'''
alarm = { name = "high", key = "sensor", when = "value > 900" }
"""
_DELETES_BELOW, _RAISES_ABOVE = -800, 900

# Of each source, the columns that are computed. No two rows agree in all of them.
COLUMNS = {
    "readings": (*Reading._fields, "_time"),
    "means": ("serial", "sensor", "mean", "_time"),
    "totals": ("_op", "sensor", "serial", "total", "_old_serial", "_old_total"),
    "alarms": ("state", "name", "key", "raised_at", "cleared_at", "_time"),
}
DIGITS = 6


@dataclass
class _State:
    recent: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    # For each sensor, its serial and its total.
    totals: dict[str, tuple[int, int]] = field(default_factory=dict)
    raised_at: dict[str, int] = field(default_factory=dict)


class Expected:
    def __init__(self) -> None:
        self.rows: dict[str, list[tuple[Any, ...]]] = {source: [] for source in COLUMNS}
        self._state = self._backup = _State()

    @property
    def table(self) -> set[tuple[Any, ...]]:
        return {(sensor, *row) for sensor, row in self._state.totals.items()}

    def take(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            recent = self._state.recent[reading.sensor]
            recent[:] = [*recent, reading.value][-RECENT_ROWS:]
            mean = round(sum(recent) / len(recent), DIGITS)
            self.rows["readings"].append((*reading, reading.ts))
            self.rows["means"].append((reading.serial, reading.sensor, mean, reading.ts))
            self._change_table(reading)
            self._change_alarm(reading)

    def back_up(self) -> None:
        self._backup = deepcopy(self._state)

    def restore(self) -> None:
        """Windows, the table and alarms forget what came since the backup. Upstream keeps it."""
        self._state = deepcopy(self._backup)
        self.rows["totals"] += [("reset", *[None] * 5)]
        self.rows["totals"] += [("snapshot", *row, None, None) for row in self.table]

    def _change_table(self, reading: Reading) -> None:
        totals, changes, sensor = self._state.totals, self.rows["totals"], reading.sensor
        old = totals.get(sensor)
        new = totals[sensor] = reading.serial, reading.value + (old[1] if old else 0)
        changes.append(("update", sensor, *new, *old) if old else ("insert", sensor, *new, None, None))
        if reading.value < _DELETES_BELOW:
            changes.append(("delete", sensor, *new, *totals.pop(sensor)))

    def _change_alarm(self, reading: Reading) -> None:
        raised_at, sensor, now = self._state.raised_at, reading.sensor, reading.ts
        if reading.value > _RAISES_ABOVE and sensor not in raised_at:
            raised_at[sensor] = now
            self.rows["alarms"].append(("raised", "high", sensor, now, None, now))
        elif reading.value <= _RAISES_ABOVE and sensor in raised_at:
            self.rows["alarms"].append(("cleared", "high", sensor, raised_at.pop(sensor), now, now))
