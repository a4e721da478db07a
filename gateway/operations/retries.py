"""Feeding rejects to the engine again. Each leaves `rejects` in the transaction that decides it."""

import asyncio
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.core.engine import Engine
from gateway.core.following import FROM_A_PEER
from gateway.core.log import NOT_WHOLE, Effects, Event, Instant, Origin
from gateway.daemon.runner import Runner
from gateway.errors import ConfigError, GatewayError, suggest
from gateway.operations.holding import Holding
from gateway.operations.stored import SLICE_BYTES, SLICE_EVENTS, TOPIC_UNFIT, origin_again, take_slice

_WHY_NOT_WHOLE = f"""CASE
  WHEN reason LIKE 'the payload has % bytes; limits.event_size is %' THEN 'its payload was cut off at limits.event_size'
  WHEN reason LIKE '{NOT_WHOLE}%' THEN 'it is not a whole message'
END"""
_NEXT_ROWS = f"""
SELECT _seq, _time, stream, topic, {_WHY_NOT_WHOLE}, payload FROM rejects
WHERE _seq > :after AND _seq <= :last AND (:stream IS NULL OR stream = :stream) {{chosen}}
ORDER BY _seq LIMIT {SLICE_EVENTS}
"""
_CHOSEN = "AND _seq IN (SELECT value FROM json_each(:seqs))"


@dataclass
class _Retry:
    stream: str | None
    # A JSON list, or None for all.
    seqs: str | None
    # One that fails again gets a later `_seq` than this, so the retry ends.
    last: int
    done: asyncio.Future[None]
    after: int = 0
    passed: int = 0
    failed: int = 0
    # Those that cannot be retried, by reason.
    left: Counter[str] = field(default_factory=Counter)


class Retries:
    """A `Port`."""

    def __init__(self, runner: Runner, holding: Holding) -> None:
        self._runner, self._holding = runner, holding
        self._waiting: deque[_Retry] = deque()
        self._places = range(0)

    async def retry(self, seqs: list[int], stream: str | None) -> dict[str, Any]:
        def begin() -> _Retry:
            engine, chosen = self._runner.engine, msgspec.json.encode(seqs).decode() if seqs else None
            names = [*engine.site.streams, *engine.site.pipelines]
            if stream is not None and stream not in names:
                raise ConfigError(f"there is no stream `{stream[:100]}`", suggest(stream[:100], engine.site.streams))
            absent = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT _seq FROM rejects) LIMIT 1"
            if missing := engine.db.execute(absent, (chosen or "[]",)).fetchone():
                raise GatewayError(f"there is no reject {missing[0]}\n  `gateway rejects list` shows their `_seq`.")
            self._waiting.append(_Retry(stream, chosen, engine.last_seq, asyncio.get_running_loop().create_future()))
            return self._waiting[-1]

        retry = await self._runner.between_batches(begin)
        await self._runner.outcome(retry.done)
        return {"passed": retry.passed, "failed": retry.failed, "not_retried": dict(retry.left)}

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        if not self._waiting:
            return
        retry, engine, first = self._waiting[0], self._runner.engine, len(events)
        query = _NEXT_ROWS.format(chosen=_CHOSEN if retry.seqs else "")
        bounds = {"after": retry.after, "last": retry.last, "stream": retry.stream, "seqs": retry.seqs}
        rows, leaving = take_slice(engine.db.execute(query, bounds), SLICE_BYTES), []
        for seq, arrived, stream, topic, why_not_whole, payload in rows:
            origin = why_not_whole or self._origin(stream, topic, arrived)
            if isinstance(origin, str):
                retry.left[origin] += 1
            else:
                events.append((msgspec.structs.replace(origin, is_retry=True), payload))
                leaving.append(seq)
        engine.rejects.leaving = leaving
        retry.after, self._places = rows[-1][0] if rows else retry.last, range(first, len(events))

    def write(self, engine: Engine, effects: Effects) -> None:
        engine.rejects.delete_leaving()

    def release(self, effects: Effects) -> None:
        if not self._waiting:
            return
        each_ones_seqs = (effects.seqs(range(at, at + 1)) for at in self._places)
        retry, failed = self._waiting[0], sum(not effects.rejects.keys().isdisjoint(seqs) for seqs in each_ones_seqs)
        retry.passed, retry.failed = retry.passed + len(self._places) - failed, retry.failed + failed
        if retry.after >= retry.last:
            self._waiting.popleft().done.set_result(None)
        if self._waiting:
            self._runner.wake()

    def _origin(self, name: str, topic: str | None, arrived: int) -> Origin | str:
        """Or why it cannot be retried."""
        site = self._runner.engine.site
        if name in site.pipelines:
            return f"it is a row that pipeline `{name}` set aside, not an event"
        if name == FROM_A_PEER:
            return "it is a copy of an event that a peer has decided"
        if name not in site.streams:
            return f"`{name}` is no longer configured"
        if self._holding.status(name)["paused"]:
            return f"stream `{name}` is paused"
        return origin_again(site.streams[name], topic, arrived) or TOPIC_UNFIT
