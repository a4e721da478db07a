"""The well-behaved device. It has a process of its own, so that making floods does not add to its times."""

import http.client
import itertools
import json
import multiprocessing
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

from hil.failure import Failure, require
from hil.hostile import clients
from hil.hostile.box import PASSWORD, TOKEN
from hil.hostile.clients import PATIENCE_SECONDS, Door, Mqtt

_SECONDS_BETWEEN_READINGS = 0.01

# Seconds, under `mqtt`, `http` and `reconnect`.
Times = dict[str, list[float]]


class Device:
    def __init__(self, mqtt: Door, http: Door) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_live, args=(mqtt, http, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def reconnect(self, user: str = "device") -> None:
        """It begins to open new connections, and to get a decision on each."""
        with suppress(ConnectionError):  # `report` says why it has ended
            self._pipe.send(user)

    def report(self) -> Times:
        """Waits until it has reconnected. Gives its times since the last report."""
        require(self._pipe.poll(3 * PATIENCE_SECONDS), "the device hangs")
        answer: Times | str = self._pipe.recv()
        if isinstance(answer, str):
            raise Failure(f"the well-behaved device failed: {answer}")
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


class _Sender:
    """It retries nothing, and checks every decision."""

    def __init__(self, mqtt: Door, http: Door) -> None:
        self._doors, self._numbers = (mqtt, http), itertools.count(1)
        self._sockets: list[socket.socket] = []
        self.times: Times = defaultdict(list)

    def connect(self, user: str) -> None:
        while self._sockets:
            self._sockets.pop().close()
        with self._timed("reconnect"):
            self._mqtt = Mqtt(self._doors[0].open(is_hostile=False))
            reason = self._mqtt.log_in(clients.connect(user, PASSWORD, "good"))
            require(reason == 0, f"its login was refused with {reason:#x}")
            require(self._mqtt.subscribe(["out/good"]) == [1], "its subscription was refused")
            self._http = self._doors[1].open(is_hostile=False)
            self._sockets = [self._mqtt.socket, self._http]
            self.send()

    def send(self) -> None:
        n = next(self._numbers)
        with self._timed("http"):
            body = b'{"device":"good-http","n":%d}' % n
            self._http.sendall(clients.request("POST", "/v1/streams/readings", TOKEN, body))
            status, answer = clients.response(self._http)
        expected = {"device": "good-http", "n": n, "recent": min(n, 10)}
        require(status == 200 and json.loads(answer) == {"decisions": [expected]}, f"it got {status}, {answer!r}")
        with self._timed("mqtt"):
            self._mqtt.socket.sendall(clients.publish("in/good", b'{"n":%d}' % n))
            packets = {each[0] >> 4: each[1] for each in (self._mqtt.read(), self._mqtt.read()) if each}
        require(packets.get(clients.PUBACK) == b"\0\1" and clients.PUBLISH in packets, f"it got {packets}")
        rest = packets[clients.PUBLISH].removeprefix(clients.sized("out/good"))
        require(json.loads(rest[3:]) == expected | {"device": "good"}, f"reading {n} got {rest!r}")
        self._mqtt.socket.sendall(b"\x40\2" + rest[:2])

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.times[name].append(time.monotonic() - began)


def _live(mqtt_door: Door, http_door: Door, pipe: Connection) -> None:
    sender = _Sender(mqtt_door, http_door)
    try:
        while user := pipe.recv():
            sender.connect(user)
            pipe.send(dict(sender.times))
            sender.times.clear()
            while not pipe.poll(_SECONDS_BETWEEN_READINGS):
                sender.send()
    except (Failure, OSError, http.client.HTTPException) as failure:
        pipe.send(f"{type(failure).__name__}: {failure}")
