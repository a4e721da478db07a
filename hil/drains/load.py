"""Simulated sensors that remember what they offered, and what came of it."""

import random
import select
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from typing import NamedTuple

import msgspec

from hil.failure import require
from hil.harness import Gateway, wait_until
from hil.wire import Connection, publication

SITE = """
[streams.readings]
topic = "sensors/{sensor}"
id = "serial"
time = "ts"
fields = { serial = "int", ts = "time", value = "int", level = "float", warm = "bool", note = "text", wave = "floats" }

[pipelines.means]
sql = "SELECT serial, sensor, avg(value) OVER (PARTITION BY sensor ROWS 7 PRECEDING) AS mean FROM readings"
"""
RECENT_ROWS = 8
WAYS = MQTT, HTTP = "mqtt", "http"

_SENSORS_PER_WAY, _MOST_IN_FLIGHT = 40, 400
# A minute apart, so that they fall into several days' partitions.
_FIRST_MICROSECOND, _MICROSECONDS_APART = 1_735_689_600_000_000, 60_000_000
_AWKWARD_TEXT = "é'\"\\\t,;%"


class Reading(NamedTuple):
    serial: int
    sensor: str
    ts: int
    value: int
    level: float | None
    warm: bool
    note: str
    wave: tuple[float, ...]


class Sensors:
    """Each uses one way, and MQTT one connection, so a sensor's readings are decided in the order of their serials."""

    def __init__(self, seed: int, note_size: int = 0) -> None:
        self._dice, self._making = random.Random(seed), threading.Lock()
        self._notes = [_AWKWARD_TEXT + self._dice.randbytes(4 + note_size // 2).hex() for _ in range(101)]
        self._packet_ids = (at % 65_535 + 1 for at in count())
        # A reading's serial is its place here.
        self.readings: list[Reading] = []
        self.acknowledged: set[int] = set()
        self.turned_away: set[int] = set()
        # The serial for each packet id, oldest first.
        self.in_flight: dict[int, int] = {}
        self.offered_bytes = self.resent = 0

    @contextmanager
    def publishing(self, gateway: Gateway, rate: int) -> Iterator[None]:
        """From a thread, beginning with what was not acknowledged. It stops if the gateway dies."""
        ending = threading.Event()
        with closing(Connection(gateway.mqtt_port, "sensors")) as connection, ThreadPoolExecutor(1) as pool:
            for packet_id, serial in self.in_flight.items():
                connection.unsent += _publication(packet_id, self.readings[serial])
            self.resent += len(self.in_flight)
            work = pool.submit(self._publish, connection, rate, ending)
            try:
                yield
                ending.set()
                wait_until(lambda: work.done() or not self.in_flight, "the last readings to be acknowledged")
            finally:
                ending.set()
                connection.is_open = False
            work.result()

    def post(self, gateway: Gateway, how_many: int) -> bool:
        """In one request, which is not sent again. Says whether they were taken."""
        readings = [self._make(HTTP) for _ in range(how_many)]
        body = b"[%b]" % b",".join(map(_payload, readings))
        with self._making:
            self.offered_bytes += len(body)
        status, answer = gateway.request("/v1/streams/readings", body)
        require(status in (200, 503), f"the gateway answers {status}: {answer[:200]!r}")
        (self.acknowledged if status == 200 else self.turned_away).update(each.serial for each in readings)
        return status == 200

    def _publish(self, connection: Connection, rate: int, ending: threading.Event) -> None:
        began, offered = time.monotonic(), 0
        while connection.is_open:
            due, before = int((time.monotonic() - began) * rate), len(connection.unsent)
            for _ in range(0 if ending.is_set() else min(due - offered, _MOST_IN_FLIGHT - len(self.in_flight))):
                packet_id, reading = next(self._packet_ids), self._make(MQTT)
                self.in_flight[packet_id] = reading.serial
                connection.unsent += _publication(packet_id, reading)
            with self._making:
                offered, self.offered_bytes = due, self.offered_bytes + len(connection.unsent) - before
            connection.flush()
            if select.select([connection], [connection] * bool(connection.unsent), [], 0.005)[0]:
                for packet_id in connection.acknowledgements():
                    self.acknowledged.add(self.in_flight[packet_id])
                    del self.in_flight[packet_id]
            if ending.is_set() and not self.in_flight:
                return

    def _make(self, way: str) -> Reading:
        with self._making:
            serial, value = len(self.readings), self._dice.randrange(-1_000, 1_000)
            sensor, ts = f"{way}-{self._dice.randrange(_SENSORS_PER_WAY)}", _MICROSECONDS_APART * serial
            level, note = value / 8 if value % 10 else None, self._notes[serial % len(self._notes)]
            reading = Reading(serial, sensor, _FIRST_MICROSECOND + ts, value, level, value > 0, note, (value / 4, 0.5))
            self.readings.append(reading)
            return reading


def _payload(reading: Reading) -> bytes:
    return msgspec.json.encode(reading._asdict() | {"ts": reading.ts // 1_000_000})


def _publication(packet_id: int, reading: Reading) -> bytes:
    return publication(f"sensors/{reading.sensor}", packet_id, _payload(reading))
