"""The built-in alarm for a port or a polled device that does not answer."""

import sqlite3
from collections.abc import Sequence

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant, Publication
from gateway.core.steps.alarm import RETURNING_ALARM, SOURCE_ALARM, alarm_message
from gateway.sources.catalog import Source

_RAISE = f"INSERT INTO alarms VALUES (:seq, :name, :key, 'warning', :now, NULL, NULL) {RETURNING_ALARM}"
_CLEAR = f"""
UPDATE alarms SET cleared_at = max(raised_at, :now) WHERE name = :name AND key = :key AND cleared_at IS NULL
{RETURNING_ALARM}
"""


class SourceAlarms:
    """A `Port`. It goes before the built-in broker, which carries its messages."""

    def __init__(self, sources: Sequence[Source], db: sqlite3.Connection) -> None:
        self._sources = sources
        raised = db.execute("SELECT key FROM alarms WHERE name = ? AND cleared_at IS NULL", (SOURCE_ALARM,))
        self._raised: set[str] = {key for (key,) in raised}
        self._changing: list[str] = []

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        health = [pair for source in self._sources for pair in source.health.items()]
        self._changing = [key for key, trouble in health if (trouble is not None) != (key in self._raised)]
        if tick and self._raised:
            watched = {key for source in self._sources for key in source.alarm_keys}
            self._changing += sorted(self._raised - watched - {*self._changing})

    def write(self, engine: Engine, effects: Effects) -> None:
        for key in self._changing:
            state, statement = ("cleared", _CLEAR) if key in self._raised else ("raised", _RAISE)
            values = {"seq": engine.last_seq, "name": SOURCE_ALARM, "key": key, "now": effects.now.wall}
            messages = [alarm_message(state, row) for row in engine.db.execute(statement, values).fetchall()]
            effects.publications.append(Publication(None, [engine.last_seq] * len(messages), messages))

    def release(self, effects: Effects) -> None:
        self._raised ^= set(self._changing)
        self._changing = []
