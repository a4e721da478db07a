"""Built-in alarms, which follow the health of sources and models."""

import sqlite3
from collections.abc import Callable, Collection, Mapping

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant, Publication
from gateway.core.steps.alarm import RETURNING_ALARM, alarm_message

_RAISE = f"INSERT INTO alarms VALUES (:seq, :name, :key, 'warning', :now, NULL, NULL) {RETURNING_ALARM}"
_CLEAR = f"""
UPDATE alarms SET cleared_at = max(raised_at, :now) WHERE name = :name AND key = :key AND cleared_at IS NULL
{RETURNING_ALARM}
"""


class HealthAlarm:
    """A `Port`. It goes before the built-in broker, which carries its messages."""

    def __init__(
        self,
        name: str,
        db: sqlite3.Connection,
        health: Callable[[], Mapping[str, str | None]],
        keys: Callable[[], Collection[str]],
    ) -> None:
        """`health` has each key's trouble, or None, once that is known. `keys` are all that it may come to have."""
        self._name, self._health, self._keys = name, health, keys
        raised = db.execute("SELECT key FROM alarms WHERE name = ? AND cleared_at IS NULL", (name,))
        self._raised: set[str] = {key for (key,) in raised}
        self._changing: list[str] = []

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        health = self._health().items()
        self._changing = [key for key, trouble in health if (trouble is not None) != (key in self._raised)]
        if tick and self._raised:
            self._changing += sorted(self._raised.difference(self._keys(), self._changing))

    def write(self, engine: Engine, effects: Effects) -> None:
        for key in self._changing:
            state, statement = ("cleared", _CLEAR) if key in self._raised else ("raised", _RAISE)
            values = {"seq": engine.last_seq, "name": self._name, "key": key, "now": effects.now.wall}
            messages = [alarm_message(state, row) for row in engine.db.execute(statement, values).fetchall()]
            effects.publications.append(Publication(None, [engine.last_seq] * len(messages), messages))

    def release(self, effects: Effects) -> None:
        self._raised.symmetric_difference_update(self._changing)
        self._changing = []
