"""Simulated MQTT devices. Their readings follow from their numbers, so a long run takes hardly more memory."""

import json
import select
import threading
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Self

from hil.failure import require
from hil.wire import Connection, publication

MACHINES, READINGS_PER_SECOND = 50, 100
_TICK_SECONDS, _MOST_IN_FLIGHT = 0.4, 5_000


def reading(sender: str, n: int) -> tuple[str, int]:
    """Its machine and its `x`. Every machine reports to every gateway."""
    hashed = zlib.crc32(f"{sender} {n}".encode())
    return f"m{hashed % MACHINES}", 1 + hashed // MACHINES % 9


class Sender:
    """One gateway's publisher, which sends again what was not acknowledged, and its persistent subscriber."""

    def __init__(self, name: str) -> None:
        self.name, self._lock = name, threading.Lock()
        # Readings are numbered from 0, and acknowledged in order.
        self.made = self.acknowledged = self.resent = 0
        # For each reading, whether its score has come.
        self._scored = bytearray()
        self._connections: tuple[Connection, Connection] | None = None
        self._is_deaf = False

    @property
    def is_settled(self) -> bool:
        return self.acknowledged == self.made and all(self._scored)

    def attach(self, port: int) -> None:
        subscriber = Connection(port, "display", "plant/+/score", is_persistent=True)
        require(subscriber.found_session or not self.made, f"{self.name} has lost its subscriber's session")
        publisher = Connection(port, "machines")
        with self._lock:
            publisher.unsent += b"".join(map(self._packet, range(self.acknowledged, self.made)))
            self.resent += self.made - self.acknowledged
            self._connections, self._is_deaf = (publisher, subscriber), False

    def lose_acknowledgements(self) -> None:
        """Until it is attached again. At this load, a kill would seldom fall between a commit and its answer."""
        with self._lock:
            self._is_deaf = True

    def hang_up(self) -> None:
        """Whatever the gateway has sent by now counts as a promise."""
        with self._lock:
            self._listen()
            for connection in self._connections or ():
                connection.close()
            self._connections = None

    def exchange(self, new: int) -> None:
        """Readings are made while the gateway is dead too, and wait."""
        with self._lock:
            self._listen()
            first, self.made = self.made, min(self.made + new, self.acknowledged + _MOST_IN_FLIGHT)
            self._scored += bytes(self.made - first)
            if self._connections:
                publisher = self._connections[0]
                publisher.unsent += b"".join(map(self._packet, range(first, self.made)))
                publisher.flush()

    def _listen(self) -> None:
        if not self._connections:
            return
        publisher, subscriber = self._connections
        for packet_id in () if self._is_deaf else publisher.acknowledgements():
            require(packet_id == _packet_id(self.acknowledged), f"{self.name} acknowledged out of order")
            self.acknowledged += 1
        while subscriber.is_open and select.select([subscriber], [], [], 0)[0]:
            for score in map(json.loads, subscriber.payloads()):
                require(score["sender"] == self.name, f"{self.name} published a peer's score: {score}")
                self._scored[score["n"]] = True

    def _packet(self, n: int) -> bytes:
        machine, x = reading(self.name, n)
        payload = json.dumps({"sender": self.name, "n": n, "x": x}).encode()
        return publication(f"plant/{machine}/reading", _packet_id(n), payload)


def _packet_id(n: int) -> int:
    return n % 65_535 + 1


class Devices(ExitStack):
    """They run on a thread, so that the load goes on through whatever the rig waits for."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.senders = {name: Sender(name) for name in names}
        self.is_making, self._ending = False, threading.Event()

    def __enter__(self) -> Self:
        for sender in self.senders.values():
            self.callback(sender.hang_up)
        self._work = self.enter_context(ThreadPoolExecutor(1)).submit(self._run)
        self.callback(self._ending.set)
        return self

    def check(self) -> None:
        if self._work.done():
            self._work.result()

    def _run(self) -> None:
        due = time.monotonic()
        while True:
            for sender in self.senders.values():
                due += _TICK_SECONDS / len(self.senders)
                if self._ending.wait(due - time.monotonic()):
                    return
                sender.exchange(round(READINGS_PER_SECOND * _TICK_SECONDS) if self.is_making else 0)
