"""Listing alarms, and acknowledging them."""

import asyncio
from dataclasses import dataclass

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant, Publication
from gateway.core.steps.alarm import ALARM_FIELDS, BUILT_IN_ALARMS, RETURNING_ALARM, alarm_message
from gateway.daemon.runner import Runner
from gateway.errors import ConfigError, suggest
from gateway.values import INT_MAX

_ACKNOWLEDGE = f"""
UPDATE alarms SET acknowledged_at = :now
WHERE name = :name AND (:key IS NULL OR CAST(key AS TEXT) = :key) AND acknowledged_at IS NULL {RETURNING_ALARM}
"""


def alarms_query(with_cleared: bool) -> str:
    where = "" if with_cleared else "WHERE cleared_at IS NULL"
    return f"SELECT {', '.join(ALARM_FIELDS)}, _peer AS peer FROM alarms {where} ORDER BY rowid"


@dataclass
class _Acknowledgement:
    name: str
    key: str | None
    done: asyncio.Future[None]
    count: int = 0


class Acknowledgements:
    """A `Port`. It goes before those that carry its messages."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._waiting: list[_Acknowledgement] = []

    async def acknowledge(self, name: str, key: str | None) -> int:
        """Gives how many alarms that was."""

        def begin() -> _Acknowledgement:
            engine = self._runner.engine
            names = {plan.name for plan in engine.site.alarms} | {*BUILT_IN_ALARMS}
            if name not in names and not engine.db.execute("SELECT 1 FROM alarms WHERE name = ?", (name,)).fetchone():
                raise ConfigError(f"there is no alarm `{name[:100]}`", suggest(name[:100], names))
            self._waiting.append(_Acknowledgement(name, key, asyncio.get_running_loop().create_future()))
            return self._waiting[-1]

        acknowledgement = await self._runner.between_batches(begin)
        await self._runner.outcome(acknowledgement.done)
        return acknowledgement.count

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        """It brings no events."""

    def write(self, engine: Engine, effects: Effects) -> None:
        for each in self._waiting:
            values = {"now": effects.now.wall, "name": each.name, "key": each.key}
            rows = engine.db.execute(_ACKNOWLEDGE, values).fetchall()
            each.count, messages = len(rows), [alarm_message("acknowledged", row) for row in rows]
            brokers = {plan.name: plan.to for plan in engine.site.alarms} | dict.fromkeys(BUILT_IN_ALARMS)
            if each.name in brokers:
                # After all else, since this very batch may have raised one of them.
                effects.publications.append(Publication(brokers[each.name], [INT_MAX] * len(messages), messages))

    def release(self, effects: Effects) -> None:
        while self._waiting:
            self._waiting.pop().done.set_result(None)
