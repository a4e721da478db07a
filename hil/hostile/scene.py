"""One kind of bad input: its sockets, what the gateway must count, and the times."""

import random
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import reduce
from operator import getitem
from threading import Event

from hil.failure import require
from hil.harness import wait_until
from hil.hostile import clients
from hil.hostile.box import PASSWORD, Box
from hil.hostile.clients import PATIENCE_SECONDS, Door, Mqtt
from hil.hostile.device import Device, Times

# Well within the port's backlog, beyond which the kernel makes a connection wait a second.
_CONNECTIONS_AT_ONCE = 200


class Scene(ExitStack):
    def __init__(self, box: Box, device: Device, draw: random.Random) -> None:
        super().__init__()
        self.box, self._device, self.draw = box, device, draw
        # The device's, and `refusal`.
        self.times: Times = defaultdict(list)
        self._before = box.status()

    def device_reconnects(self, user: str = "device") -> None:
        with self._device_reconnecting(user):
            pass

    @contextmanager
    def _device_reconnecting(self, user: str = "device") -> Iterator[None]:
        self._device.reconnect(user)
        yield
        for name, seconds in self._device.report().items():
            self.times[name] += seconds

    def growth(self, *counters: str) -> int:
        """Of these together, such as `mqtt.protocol_errors`, since the scene began."""
        now, paths = self.box.status(), [each.split(".") for each in counters]
        return sum(int(reduce(getitem, path, now) - reduce(getitem, path, self._before)) for path in paths)

    def counted(self, least: int, *counters: str) -> None:
        what = f"{' and '.join(counters)} to grow by {least:,}"
        wait_until(lambda: self.growth(*counters) >= least, what, PATIENCE_SECONDS, pause=0.05)

    @contextmanager
    def refusal(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.times["refusal"].append(time.monotonic() - began)

    def open(self, door: Door, is_deaf: bool = False) -> socket.socket:
        return self.enter_context(door.open(is_deaf=is_deaf))

    def rogue(self, is_deaf: bool = False) -> Mqtt:
        """A client that has a right password."""
        client = Mqtt(self.open(self.box.mqtt, is_deaf))
        require(client.log_in(clients.connect("rogue", PASSWORD)) == 0, "a right password was refused")
        return client

    def crowd(self, door: Door, size: int, openings: Sequence[bytes]) -> list[socket.socket]:
        """Connections that send one of the openings, and no more. The device reconnects in the midst of them."""
        members: list[socket.socket] = []
        while len(members) < size:
            with self._device_reconnecting():
                for _ in range(min(_CONNECTIONS_AT_ONCE, size - len(members))):
                    members.append(self.enter_context(door.knock()))
                    clients.push(members[-1], self.draw.choice(openings))
                with door.knock() as probe, self.refusal():
                    clients.push(probe, b"\xff" * 8 + b"\r\n\r\n")
                    clients.read_to_end(probe)
        return members

    @contextmanager
    def repeating(self, act: Callable[[], None], threads: int = 1) -> Iterator[None]:
        ending = Event()

        def repeat() -> None:
            act()
            while not ending.is_set():
                act()

        with ThreadPoolExecutor(threads) as pool:
            running = [pool.submit(repeat) for _ in range(threads)]
            try:
                yield
            finally:
                ending.set()
            for each in running:
                each.result()
