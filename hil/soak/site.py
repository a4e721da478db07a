"""The soak's configuration, and a gateway of its site."""

import os
import random
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hil.drains.box import Box
from hil.failure import Failure
from hil.mesh.network import Host
from hil.mesh.node import Node
from hil.model_steps import bundle, signed

KEEP_SECONDS = 20
# Below the range from which connections take theirs, so that none takes a port while its gateway is dead.
_PORTS = range(20_000, 30_000)


def site(name: str, serial_port: str, lake: Path) -> str:
    return f"""
[streams.readings]
topic = "plant/{{machine}}/reading"
id = ["sender", "n"]
replicate = true
keep = "{KEEP_SECONDS}s"
fields = {{ sender = "text", n = "int", x = "int" }}

[sources.board]
kind = "serial"
framing = "bridge"
port = "{serial_port}"

[streams.temperatures]
source = "board"
topic = "bench/small"
keep = "{KEEP_SECONDS}s"
fields = {{ n = "int", degrees = "float" }}

[tables.totals]
columns = "machine TEXT PRIMARY KEY, readings INTEGER NOT NULL, total INTEGER NOT NULL, highest INTEGER"
replicate = {{ readings = "counter", total = "counter", highest = "max" }}

[models.m]
path = "m.bundle"
updates = {{ keep = 2, probation = "10s", max_latency = "1s" }}

[pipelines.scores]
sql = '''
SELECT sender, n, machine, x, avg(x) OVER (PARTITION BY machine ROWS 15 PRECEDING) AS mean,
       max(x) OVER (PARTITION BY machine ORDER BY _time RANGE INTERVAL '10' SECOND PRECEDING) AS peak
FROM readings
'''
model = "m"
procedure = '''
INSERT INTO totals VALUES (:machine, 1, :x, :n)
ON CONFLICT DO UPDATE SET readings = readings + 1, total = total + :x, highest = max(highest, :n)
'''
alarm = {{ name = "high", key = "machine", when = "mean > 7", clear = "mean < 5" }}
publish = "plant/{{machine}}/score"

[pipelines.heard]
sql = "SELECT sender, count(*) AS readings FROM readings GROUP BY sender"

[pipelines.warmest]
sql = "SELECT window_end, max(degrees) AS degrees FROM temperatures GROUP BY tumble(_time, INTERVAL '5' SECOND)"

[drains.lake]
from = ["readings", "scores", "temperatures", "totals", "alarms"]
url = "file://{lake}"
gateway = "{name}"
every = "5s"
"""


def unused_ports(count: int) -> list[int]:
    ports: list[int] = []
    for port in random.sample(_PORTS, len(_PORTS)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise Failure(f"fewer than {count} ports are free")


class _Loopback(Host):
    """In place of a network namespace, which would need root."""

    def __init__(self, port: int) -> None:
        self.address = f"127.0.0.1:{port}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        yield


class Member(Node, Box):
    def __init__(self, folder: Path, config: str, ports: list[int]) -> None:
        super().__init__(folder, config, _Loopback(ports[0]))
        self.mqtt_port, self.http_port = ports[1:]
        # Of its model.
        self.version = 1
        (folder / "m.bundle").write_bytes(bundle(self.version).to_bytes())

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def push_model(self) -> None:
        """Every other version goes through shadow."""
        self.version += 1
        stage = "shadow" if self.version % 2 else "live"
        self.call(f"/v1/models/m?stage={stage}", signed(bundle(self.version), self))
        if stage == "shadow":
            self.call("/v1/models/m/promote", {})

    def has_scored_with_latest(self) -> bool:
        return bool(self.sql(f"SELECT 1 FROM scores WHERE sender = '{self.name}' AND y = x * {self.version} LIMIT 1"))

    def kill_server(self) -> bool:
        if pid := self.server_pid:
            os.kill(pid, signal.SIGKILL)
        return bool(pid)
