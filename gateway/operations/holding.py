"""Paused streams: their events wait in `_held`, and are fed to the engine in order once they resume."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant, Origin
from gateway.core.meta import read_meta, write_meta
from gateway.core.retention import REJECT_OVERHEAD
from gateway.daemon.runner import Runner
from gateway.errors import ConfigError, GatewayError, suggest
from gateway.operations.stored import SLICE_BYTES, SLICE_EVENTS, TOPIC_UNFIT, origin_again, take_slice

log = logging.getLogger(__name__)

# As in `rejects`, so that an event has the same size in both.
_SIZE = f"length(payload) + coalesce(length(topic), 0) + {REJECT_OVERHEAD}"


@dataclass
class _Backlog:
    events: int = 0
    size: int = 0

    def add(self, topic: str | None, payload: bytes) -> None:
        self.events += 1
        self.size += _size_of(topic, payload)


@dataclass
class _Slice:
    """The oldest of a stream's held events, which leave with the batch in hand."""

    last_id: int
    taken: _Backlog = field(default_factory=_Backlog)


class Holding:
    """A `Port`. It goes first, so that a backlog is ahead of new events, and others see what it rejects."""

    def __init__(self, runner: Runner) -> None:
        self._runner, db = runner, runner.engine.db
        self._paused = msgspec.json.decode(read_meta(db, "paused") or "[]", type=set[str])
        totals = db.execute(f"SELECT stream, count(*), sum({_SIZE}) FROM _held GROUP BY stream")
        self._backlogs = {stream: _Backlog(events, size) for stream, events, size in totals}
        # How many events are still to be skipped, and who waits for that.
        self._to_skip: Counter[str] = Counter()
        self._skipped: dict[str, asyncio.Future[None]] = {}
        self._slices: dict[str, _Slice] = {}
        self._stored: dict[str, _Backlog] = {}
        # Held events that go to `rejects`: their place in the batch, to the reason and their arrival time.
        self._refused: dict[int, tuple[str, int]] = {}
        self.hold_streams()

    def hold_streams(self) -> None:
        """Tell a new engine."""
        engine = self._runner.engine
        for stream in self._paused | self._backlogs.keys():
            engine.hold(stream, True, self._runner.age())
        for stream in self._backlogs.keys() - engine.site.streams.keys():
            log.warning("stream %s is not configured, but has held events: configure it again, or skip them", stream)

    def status(self, stream: str) -> dict[str, Any]:
        return {"paused": stream in self._paused, "held": self._backlogs.get(stream, _Backlog()).events}

    async def set_paused(self, stream: str, is_paused: bool) -> dict[str, Any]:
        def change() -> dict[str, Any]:
            engine, age = self._runner.engine, self._runner.age()
            self._check_name(stream)
            paused = self._paused | {stream} if is_paused else self._paused - {stream}
            write_meta(engine.db, "paused", msgspec.json.encode(sorted(paused)).decode())
            self._paused = paused
            # Timers are put off by the pause now, so that those which the backlog sets are not.
            engine.hold(stream, False, age)
            engine.hold(stream, True, age)
            return {"stream": stream} | self.status(stream)

        return await self._runner.between_batches(change)

    async def skip(self, stream: str, count: int | None) -> dict[str, Any]:
        def begin() -> tuple[int, asyncio.Future[None]]:
            engine, held = self._runner.engine, self.status(stream)["held"]
            if not held:
                self._check_name(stream)
            if stream in self._skipped:
                raise GatewayError(f"events of `{stream}` are being skipped already")
            wanted, limit = held if count is None else min(count, held), engine.site.settings.limits.rejects_size
            oldest = f"SELECT {_SIZE} AS size FROM _held WHERE stream = ? ORDER BY id LIMIT ?"
            (size,) = engine.db.execute(f"SELECT total(size) FROM ({oldest})", (stream, wanted)).fetchone()
            if size > limit:
                raise GatewayError(
                    f"these events take {size:,.0f} bytes, and limits.rejects_size is {limit:,}, so some would be lost"
                    "\n  Raise it and reload, or skip fewer with --count."
                )
            done = self._skipped[stream] = asyncio.get_running_loop().create_future()
            self._to_skip[stream] = wanted
            return wanted, done

        skipped, done = await self._runner.between_batches(begin)
        await self._runner.outcome(done)
        return {"stream": stream, "skipped": skipped} | self.status(stream)

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        engine = self._runner.engine
        for stream in list(engine.holding):
            if self._to_skip[stream]:
                self._feed(stream, events, min(self._to_skip[stream], SLICE_EVENTS), SLICE_BYTES)
            elif self._is_draining(stream):
                # Twice what the last batch added, so that it drains however fast events come.
                added, sent = self._stored.get(stream, _Backlog()), len(events)
                refused = len(self._refused)
                self._feed(stream, events, SLICE_EVENTS + 2 * added.events, SLICE_BYTES + 2 * added.size)
                # New events follow the last slice in its own batch. Otherwise a busy stream would never be free.
                if len(events) - sent == self.status(stream)["held"] and len(self._refused) == refused:
                    engine.hold(stream, False, now.age)

    def write(self, engine: Engine, effects: Effects) -> None:
        self._stored = {}
        for stream, each in self._slices.items():
            engine.db.execute("DELETE FROM _held WHERE stream = ? AND id <= ?", (stream, each.last_id))
        if effects.held:
            self._store(engine, effects)

    def release(self, effects: Effects) -> None:
        for stream, added in self._stored.items():
            backlog = self._backlogs.setdefault(stream, _Backlog())
            backlog.events, backlog.size = backlog.events + added.events, backlog.size + added.size
        for stream, each in self._slices.items():
            backlog = self._backlogs[stream]
            backlog.events, backlog.size = backlog.events - each.taken.events, backlog.size - each.taken.size
            if not backlog.events:
                del self._backlogs[stream]
            if self._to_skip[stream]:
                self._to_skip[stream] -= each.taken.events
        self._slices, self._refused = {}, {}
        for stream in [stream for stream in self._skipped if not self._to_skip[stream]]:
            self._skipped.pop(stream).set_result(None)
        if self._skipped or any(map(self._is_draining, self._runner.engine.holding)):
            self._runner.wake()

    def _is_draining(self, stream: str) -> bool:
        return stream not in self._paused and stream in self._runner.engine.site.streams

    def _check_name(self, stream: str) -> None:
        if stream not in (streams := self._runner.engine.site.streams):
            raise ConfigError(f"there is no stream `{stream[:100]}`", suggest(stream[:100], streams))

    def _feed(self, stream: str, events: list[Event], most_events: int, most_bytes: int) -> None:
        engine, is_skipping = self._runner.engine, self._to_skip[stream] > 0
        oldest = "SELECT id, topic, arrived, payload FROM _held WHERE stream = ? ORDER BY id LIMIT ?"
        if not (rows := take_slice(engine.db.execute(oldest, (stream, most_events)), most_bytes)):
            return
        taken = self._slices.setdefault(stream, _Slice(rows[-1][0])).taken
        for _, topic, arrived, payload in rows:
            origin = None if is_skipping else origin_again(engine.site.streams[stream], topic, arrived)
            if origin is None:
                # It passes through the engine as held, to get the `_seq` that a reject needs.
                self._refused[len(events)] = (
                    "skipped while its stream was held" if is_skipping else TOPIC_UNFIT,
                    arrived,
                )
            events.append((origin or Origin(stream, topic), payload))
            taken.add(topic, payload)

    def _store(self, engine: Engine, effects: Effects) -> None:
        limit, wall = engine.site.settings.limits.held_size, effects.now.wall
        room = limit - sum(each.size for each in self._backlogs.values())
        room += sum(each.taken.size for each in self._slices.values())
        rows, refusals = [], {}
        refused = {effects.seqs(range(at, at + 1)).start: refusal for at, refusal in self._refused.items()}
        for seq in sorted(effects.held):
            origin, payload = effects.events[seq - effects.first_seq]
            if refusal := refused.get(seq):
                refusals[seq] = refusal
            elif (size := _size_of(origin.topic, payload)) > room:
                refusals[seq] = (f"its stream is held, and limits.held_size, {limit:,} bytes, is reached", wall)
            else:
                room -= size
                rows.append((origin.stream, origin.topic, payload, origin.arrival(effects.now)))
                self._stored.setdefault(origin.stream, _Backlog()).add(origin.topic, payload)
        engine.db.executemany("INSERT INTO _held (stream, topic, payload, arrived) VALUES (?, ?, ?, ?)", rows)
        if refusals:
            engine.rejects.refuse_held(effects, refusals)


def _size_of(topic: str | None, payload: bytes) -> int:
    return len(payload) + len(topic or "") + REJECT_OVERHEAD
