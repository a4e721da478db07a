"""Built-in alarms, which follow the health of sources, models, peers, drains and the disk."""

import sqlite3
from collections.abc import Callable, Collection, Mapping

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant, Publication
from gateway.core.steps.alarm import RAISE_ALARM, RETURNING_ALARM, alarm_message

_IS_OPEN = "name = :name AND cleared_at IS NULL AND _peer IS NULL"
_CLEAR = f"UPDATE alarms SET cleared_at = max(raised_at, :now) WHERE {_IS_OPEN} AND key = :key {RETURNING_ALARM}"


class HealthAlarm:
    """A `Port`. It goes before the built-in broker, which carries its messages."""

    def __init__(
        self,
        name: str,
        db: sqlite3.Connection,
        health: Callable[[], Mapping[str, str | None]],
        keys: Callable[[], Collection[str]],
        critical: Collection[str] = (),
    ) -> None:
        """`health` has each key's trouble, or None, once that is known. `keys` are all that it may come to have."""
        self._name, self._db, self._health, self._keys = name, db, health, keys
        self._critical, self._raised = critical, self._stored()
        self._changing: list[str] = []

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        if tick:
            self._raised = self._stored()  # a restored gateway gets its own alarms back from its peers
        health = self._health().items()
        self._changing = [key for key, trouble in health if (trouble is not None) != (key in self._raised)]
        if tick and self._raised:
            self._changing += sorted(self._raised.difference(self._keys(), self._changing))

    def write(self, engine: Engine, effects: Effects) -> None:
        wall = effects.now.wall
        for key in self._changing:
            if key in self._raised:
                state, rows = "cleared", engine.db.execute(_CLEAR, {"name": self._name, "key": key, "now": wall})
            else:
                severity = "critical" if key in self._critical else "warning"
                state, rows = (
                    "raised",
                    engine.db.execute(RAISE_ALARM, (engine.last_seq, self._name, key, severity, wall)),
                )
            messages = [alarm_message(state, row) for row in rows.fetchall()]
            effects.publications.append(Publication(None, [engine.last_seq] * len(messages), messages))

    def release(self, effects: Effects) -> None:
        self._raised.symmetric_difference_update(self._changing)
        self._changing = []

    def _stored(self) -> set[str]:
        return {key for (key,) in self._db.execute(f"SELECT key FROM alarms WHERE {_IS_OPEN}", {"name": self._name})}
