"""One connection's subscriptions. A message is made only once its lane's last has been taken, so nothing queues up."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import msgspec

from gateway.errors import ConfigError, GatewayError
from gateway.live.hub import Hub
from gateway.live.subscription import Message, Subscription
from gateway.live.turns import Turns
from gateway.live.wanted import Wanted

# It is handed a message, and that message as JSON.
Send = Callable[[Message, bytes], Awaitable[None]]

_encode = msgspec.json.Encoder().encode


class _Lane:
    """The subscriptions that wait for one kind of turn, so that no alarm stands behind a table."""

    def __init__(self, turns: Turns) -> None:
        self.turns, self._has_work = turns, asyncio.Event()
        # By the client's names for them, in the order of their next turns.
        self.waiting: dict[str | None, Subscription] = {}

    def add(self, name: str | None, subscription: Subscription) -> None:
        self.waiting[name] = subscription
        self._has_work.set()

    async def next(self) -> tuple[str | None, Subscription]:
        while True:
            self._has_work.clear()
            now = time.monotonic()
            if due := next((pair for pair in self.waiting.items() if pair[1].due_at <= now), None):
                if self.waiting.pop(due[0]).has_work:
                    return due
                continue
            soonest = min((each.due_at for each in self.waiting.values()), default=None)
            with suppress(TimeoutError):
                async with nullcontext() if soonest is None else asyncio.timeout(soonest - now):
                    await self._has_work.wait()


class Outlet:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._subscriptions: dict[str | None, Subscription] = {}
        self._urgent, self._light, self._heavy = map(_Lane, (hub.urgent_turns, hub.light_turns, hub.heavy_turns))

    def subscribe(self, name: str | None, wanted: Wanted) -> None:
        """It replaces one of the same name. Raises GatewayError."""
        self.unsubscribe(name)
        if self._hub.subscriptions >= (limit := self._hub.limits.subscriptions):
            raise ConfigError(f"the gateway has limits.subscriptions, {limit:,}, subscriptions")
        self._subscriptions[name] = Subscription(self._hub, wanted, partial(self._line_up, name))
        self._hub.subscriptions += 1
        self._line_up(name)

    def unsubscribe(self, name: str | None) -> None:
        if subscription := self._subscriptions.pop(name, None):
            subscription.close()
            self._hub.subscriptions -= 1
            for lane in (self._urgent, self._light, self._heavy):
                lane.waiting.pop(name, None)

    def close(self) -> None:
        for name in list(self._subscriptions):
            self.unsubscribe(name)

    def works(self, send: Send) -> list[Coroutine[Any, Any, None]]:
        """To be run side by side. Each goes on until it is cancelled, or `send` fails."""
        return [self._serve(lane, send) for lane in (self._urgent, self._light, self._heavy)]

    def _line_up(self, name: str | None) -> None:
        if each := self._subscriptions.get(name):
            (self._urgent if each.is_urgent else self._light if each.is_light else self._heavy).add(name, each)

    async def _serve(self, lane: _Lane, send: Send) -> None:
        while True:
            name, subscription = await lane.next()
            async with lane.turns.take():
                if self._subscriptions.get(name) is not subscription or not subscription.has_work:
                    continue
                try:
                    message = subscription.step()
                except GatewayError as error:
                    self.unsubscribe(name)
                    message = {"type": "error", "error": str(error)}
                if subscription.has_work:
                    self._line_up(name)
                if message is None:
                    continue
                text = _encode(message if name is None else {"id": name} | message)
                subscription.sent(message, len(text))
            self._hub.bytes_sent += len(text)
            await send(message, text)
