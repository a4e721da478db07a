"""Follows an MQTT topic for a model's bundle, and reports beside it what came of that."""

import asyncio
import socket
import time
from contextlib import suppress
from typing import Any

import msgspec

from gateway.bundles.shelf import described
from gateway.errors import ConfigError, GatewayError
from gateway.lifecycle.fetching.catalog import broker_of, own_keys
from gateway.lifecycle.fetching.receiver import Receiver, Trouble, in_a_line
from gateway.lifecycle.fetching.visit import Visit
from gateway.lifecycle.keeper import Keeper
from gateway.sources.mqtt.client import LeanClient
from gateway.sources.mqtt.handshake import VersionChoice
from gateway.sources.mqtt.link import Login
from gateway.times import format_time

# Room in a packet for its topic and properties. What is beyond that and limits.model_size is thrown away as it comes.
_HEAD_BYTES = 2**20
_SECONDS_TO_SUBSCRIBE = 15
_LONGEST_RETRY_SECONDS = 60
_LONGEST_REASON = 1_000


class Follower:
    def __init__(self, keeper: Keeper, gateway_id: str) -> None:
        self._keeper, self._keys, self._gateway_id = keeper, keeper.config.updates, gateway_id
        keys, self._topic = self._keys, self._keys.followed_topic
        self._status_topic = f"{self._topic}/status/{gateway_id}" if keys.status_topic is None else keys.status_topic
        shown = f"{keys.as_mqtt_source().url}/{self._topic}" if keys.url else f"{self._topic} on source {keys.source}"
        self._receiver = Receiver(keeper, shown, shown)
        self._link_trouble, self._box_trouble = Trouble(self._receiver), Trouble(self._receiver)
        self._version: VersionChoice | None = None
        self._is_following = False
        self._status_refusal: str | None = None
        # The latest message that has not been dealt with.
        self._waiting: bytes | None = None
        self._has_news = asyncio.Event()

    @property
    def is_content(self) -> bool:
        return self._is_following and not (self._waiting or self._receiver.refusal)

    def status(self) -> str:
        receiver = self._receiver
        if problem := self._link_trouble.problem or self._box_trouble.problem:
            return f"{receiver.shown}: {problem}; trying again"
        words = f"refused: {receiver.refusal}" if receiver.refusal else "following"
        if self._status_refusal:
            words += f"; the broker refuses its status: {self._status_refusal}"
        return f"{receiver.shown}: {words if self._is_following else 'connecting'}"

    async def run(self) -> None:
        async with asyncio.TaskGroup() as both:
            both.create_task(self._hand_over())
            while True:
                if problem := await self._visit():
                    await asyncio.sleep(self._link_trouble.note(problem, _LONGEST_RETRY_SECONDS))

    async def _hand_over(self) -> None:
        pause: float | None = None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._has_news.wait()
            self._has_news.clear()
            pause = await self._offer(self._waiting)

    async def _offer(self, content: bytes | None) -> float | None:
        """Gives the seconds after which to try again."""
        try:
            if content:
                await self._receiver.take(content if len(content) <= self._receiver.size_limit else None, {})
        except GatewayError as error:
            return self._box_trouble.note(in_a_line(error), _LONGEST_RETRY_SECONDS)
        self._box_trouble.clear()
        if self._waiting is content:
            self._waiting = None
        return None

    async def _visit(self) -> str | None:
        """Gives why it ended, or None to go on at once in another version of MQTT."""
        name = self._keeper.name
        try:
            with own_keys(name):
                broker = broker_of(name, self._keeper.settings)
                login = await asyncio.to_thread(Login, self._keys.source or "", broker)
        except ConfigError as error:
            return in_a_line(error)
        version = self._version = self._version or VersionChoice(broker.version)
        # A source's name cannot hold a hyphen, so this is never a source's id.
        client_id = self._keys.client_id or f"{broker.client_id or f'gateway-{self._gateway_id}'}-model-{name}"
        client = LeanClient(client_id, version.speaks_v5, self._receiver.size_limit + _HEAD_BYTES)
        visit = Visit(login, client, [self._topic], lambda: self._keep_latest(client))
        try:
            await visit.link.open()
            await self._stay(visit)
        finally:
            self._is_following = False
            visit.leave()
        return None if version.falls_back_after(visit) else visit.link.lost.result()

    def _keep_latest(self, client: LeanClient) -> None:
        for message in client.received:
            client.ack(message.packet_id, message.qos)
            # An empty one, which deletes the retained message, withdraws what waits.
            self._waiting = message.payload
            self._has_news.set()
        client.received.clear()

    async def _stay(self, visit: Visit) -> None:
        link, told = visit.link, None
        began = heard_at = time.monotonic()
        while not link.lost.done():
            if visit.is_subscribed:
                self._is_following = True
                # A link that dies young is no success: each new one costs a download.
                self._link_trouble.clear(is_steady=time.monotonic() - began > _LONGEST_RETRY_SECONDS)
                if self._status_topic and (report := self._report()) != told:
                    told, now = report, format_time(time.time_ns() // 1_000)
                    visit.retain(self._status_topic, msgspec.json.encode(report | {"time": now}))
            elif time.monotonic() - heard_at > _SECONDS_TO_SUBSCRIBE:
                link.close("the broker does not answer")
            for refusal in visit.answers():
                self._status_refusal = refusal
            link.flush()
            if await visit.wait(min(1, link.keep_alive_seconds / 4)):
                heard_at = time.monotonic()
            link.keep_alive()

    def _report(self) -> dict[str, Any]:
        keeper, receiver = self._keeper, self._receiver
        state = described(keeper.name, msgspec.structs.replace(keeper.state, kept={}, history=()))
        trouble = self._box_trouble.problem or state["trouble"]
        return {
            "gateway": self._gateway_id,
            "host": socket.gethostname(),
            "model": keeper.name,
            **{key: state[key] for key in ("live", "candidate", "trial")},
            "refusal": receiver.refusal and receiver.refusal[:_LONGEST_REASON],
            "trouble": trouble and trouble[:_LONGEST_REASON],
        }
