"""Events that came over HTTP, whose senders wait for the decision."""

import asyncio
from collections.abc import Callable, Sequence

from gateway.core.answers import Answer
from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant, Origin
from gateway.daemon.runner import Unavailable

MOST_EVENTS_PER_REQUEST = 10_000
WAITING_EVENTS = 20_000
WAITING_BYTES = 32 * 2**20


class Requests:
    """A `Port`."""

    def __init__(self, wake: Callable[[], None], why_not: Callable[[], str | None]) -> None:
        self._wake, self._why_not = wake, why_not
        # Events that were turned away for want of room.
        self.refused = 0
        self._waiting: list[tuple[Origin, Sequence[bytes], asyncio.Future[list[Answer | str]]]] = []
        self._events = self._bytes = 0
        self._deciding: list[tuple[range, asyncio.Future[list[Answer | str]]]] = []
        self._answers: list[list[Answer | str]] = []
        self._is_closed = False

    async def submit(self, origin: Origin, payloads: Sequence[bytes]) -> list[Answer | str]:
        """After the commit: for each event its rows by pipeline, or HELD, or the reason for rejecting it."""
        if self._is_closed:
            raise Unavailable("the gateway is stopping")
        if self._events >= WAITING_EVENTS or self._bytes >= WAITING_BYTES:
            raise Unavailable("too many events are waiting")
        self._events += len(payloads)
        self._bytes += sum(map(len, payloads))
        answers: asyncio.Future[list[Answer | str]] = asyncio.get_running_loop().create_future()
        self._waiting.append((origin, payloads, answers))
        self._wake()
        return await answers

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        for origin, payloads, answers in self._waiting:
            if not now.has_room:
                self.refused += len(payloads)
                if not answers.done():
                    answers.set_exception(Unavailable(f"no event is taken now: {self._why_not()}"))
                continue
            self._deciding.append((range(len(events), len(events) + len(payloads)), answers))
            events += [(origin, payload) for payload in payloads]
        self._waiting, self._events, self._bytes = [], 0, 0

    def write(self, engine: Engine, effects: Effects) -> None:
        self._answers = [[engine.answer(range(at, at + 1), effects) for at in places] for places, _ in self._deciding]

    def release(self, effects: Effects) -> None:
        for (_, future), answers in zip(self._deciding, self._answers, strict=True):
            if not future.done():
                future.set_result(answers)
        self._deciding, self._answers = [], []

    def close(self) -> None:
        self._is_closed = True
        for future in [each[2] for each in self._waiting] + [each[1] for each in self._deciding]:
            if not future.done():
                future.set_exception(Unavailable("the gateway is stopping"))
