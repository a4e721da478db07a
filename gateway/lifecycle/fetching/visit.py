"""A connection to a broker that leaves no session behind, since only a topic's latest message matters."""

import asyncio
from collections.abc import Callable

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.reasoncodes import ReasonCode

from gateway.sources.mqtt.client import LeanClient
from gateway.sources.mqtt.handshake import Handshake
from gateway.sources.mqtt.link import Link, Login

_FIRST_FAILURE = 0x80


class CleanLink(Link):
    def _connect(self) -> None:
        host, port = self._config.address
        if self.client.speaks_v5:
            self.client.connect(host, port, self._keep_alive, clean_start=True)
        else:
            self.client._clean_session = True
            self.client.connect(host, port, self._keep_alive)


class Visit(Handshake):
    """Unlike a source, it asks for the retained message."""

    def __init__(self, login: Login, client: LeanClient, topics: list[str], after_read: Callable[[], None]) -> None:
        self._stirred = asyncio.Event()

        def on_read() -> None:
            after_read()
            self._stirred.set()

        super().__init__(CleanLink(login, client, on_read), topics, [])
        self.link.lost.add_done_callback(lambda _: self._stirred.set())

    async def wait(self, seconds: float) -> bool:
        """Until something is read or the link is lost. False if neither happens."""
        try:
            async with asyncio.timeout(seconds):
                await self._stirred.wait()
        except TimeoutError:
            return False
        self._stirred.clear()
        return True

    def retain(self, topic: str, payload: bytes) -> None:
        self.link.client.send_once(topic.encode(), payload, 1, True, None)
        self.link.flush()

    def answers(self) -> list[str | None]:
        """For each message that the broker has answered since the last call, why it was refused, or None."""
        confirmed = self.link.client.confirmed
        found = [_reason(code) if code >= _FIRST_FAILURE else None for _, code in confirmed]
        confirmed.clear()
        return found

    def leave(self) -> None:
        if not self.link.lost.done():
            self.link.client.unsent += bytes([PacketTypes.DISCONNECT << 4, 0])
            self.link.flush()
        self.link.close("it is no longer needed")

    def _subscribe(self) -> None:
        if self._filters:
            _, self._awaited = self.link.client.subscribe([(topic, 1) for topic in self._filters])
        else:
            self._subscribed()


def _reason(code: int) -> str:
    try:
        return str(ReasonCode(PacketTypes.PUBACK, identifier=code))
    except (KeyError, ValueError):
        return f"code {code}"
