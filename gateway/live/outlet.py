"""One connection's subscriptions. A message is made only once the last has been taken, so nothing queues up."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress

import msgspec

from gateway.errors import ConfigError, GatewayError
from gateway.live.hub import Hub
from gateway.live.subscription import Message, Subscription
from gateway.live.wanted import Wanted

# It is handed a message, and that message as JSON.
Send = Callable[[Message, bytes], Awaitable[None]]

_encode = msgspec.json.Encoder().encode


class Outlet:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._has_work = hub, asyncio.Event()
        # By the client's names for them, in the order of their next turns.
        self._subscriptions: dict[str | None, Subscription] = {}

    def subscribe(self, name: str | None, wanted: Wanted) -> None:
        """It replaces one of the same name. Raises GatewayError."""
        self.unsubscribe(name)
        if self._hub.subscriptions >= (limit := self._hub.limits.subscriptions):
            raise ConfigError(f"the gateway has limits.subscriptions, {limit:,}, subscriptions")
        self._subscriptions[name] = Subscription(self._hub, wanted, self._has_work.set)
        self._hub.subscriptions += 1
        self._has_work.set()

    def unsubscribe(self, name: str | None) -> None:
        if subscription := self._subscriptions.pop(name, None):
            subscription.close()
            self._hub.subscriptions -= 1

    def close(self) -> None:
        for name in list(self._subscriptions):
            self.unsubscribe(name)

    async def run(self, send: Send) -> None:
        """Until it is cancelled, or `send` fails."""
        while True:
            name, subscription = await self._next()
            turns = self._hub.light_turns if subscription.is_light else self._hub.heavy_turns
            async with self._hub.urgent_turns.take() if subscription.is_urgent else turns.take():
                if self._subscriptions.get(name) is not subscription or not subscription.has_work:
                    continue
                try:
                    message = subscription.step()
                except GatewayError as error:
                    self.unsubscribe(name)
                    message = {"type": "error", "error": str(error)}
                if message is None:
                    continue
                text = _encode(message if name is None else {"id": name} | message)
                subscription.sent(message, len(text))
            self._hub.bytes_sent += len(text)
            await send(message, text)

    async def _next(self) -> tuple[str | None, Subscription]:
        while True:
            self._has_work.clear()
            now, waiting = time.monotonic(), [pair for pair in self._subscriptions.items() if pair[1].has_work]
            if due := [pair for pair in waiting if pair[1].due_at <= now]:
                name, subscription = next((pair for pair in due if pair[1].is_urgent), due[0])
                self._subscriptions[name] = self._subscriptions.pop(name)
                return name, subscription
            with suppress(TimeoutError):
                async with asyncio.timeout(min(each.due_at for _, each in waiting) - now) if waiting else nullcontext():
                    await self._has_work.wait()
