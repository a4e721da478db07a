"""What the rig's user adds to the installed site, and how they talk to it."""

import json
import shutil
from pathlib import Path
from typing import Any

from gateway.bundles import keys
from hil import model_steps
from hil.failure import require
from hil.firmware.suite import SHIPPED
from hil.package.container import SCRATCH, Container

CONFIG = "/etc/edge-gateway/gateway.toml"
PORT = "/dev/ttyACM0"
# The uplink is down for as long as this folder's parent is missing.
LAKE = "/srv/uplink/lake"
# Mosquitto has the usual one.
MQTT_PORT = 1884
BROKER = f"-h 127.0.0.1 -p {MQTT_PORT}"

_MOTOR = SHIPPED.with_name("site")
_SITE = """
[streams.samples]
topic = "samples"
id = "serial"
fields = {{ serial = "int", x = "float" }}

[models.m]
path = "m.bundle"
updates = {{ trusted_keys = ["{key}"], max_latency = "1s" }}

[pipelines.scores]
sql = "SELECT serial, x FROM samples"
model = "m"
procedure = "INSERT INTO tally VALUES ('all', 1) ON CONFLICT DO UPDATE SET events = events + 1"
publish = {{ topic = "scores", retain = true }}

[streams.jams]
topic = "jam"
fields = {{ why = "text" }}

[pipelines.jam]
sql = "SELECT why FROM jams"
procedure = "jam.py:jam"

[drains.lake]
from = "scores"
url = "file://{lake}"
"""
# A deadlock in C, which the time limit cannot interrupt, and which leaves other threads running.
_JAM = """
import ctypes

def jam(row, db):
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
"""
TALLY = """
[tables.tally]
columns = "name TEXT PRIMARY KEY, events INTEGER NOT NULL"
replicate = { events = "counter" }
"""


class Site:
    def __init__(self, box: Container, folder: Path) -> None:
        self.box, self.sent, self._fleet_key = box, 0, folder / "fleet.key"
        self._fleet_key.write_bytes(keys.new_private_key())

    def add_pipelines(self) -> None:
        folder = self.box.path(CONFIG).parent
        (folder / "m.bundle").write_bytes(self.bundle(1))
        (folder / "jam.py").write_text(_JAM)
        self.append(TALLY + _SITE.format(key=keys.public_key(self._fleet_key), lake=LAKE))

    def add_motor(self) -> None:
        shutil.copy(_MOTOR / "bearing.onnx", self.box.path(CONFIG).parent)
        self.append((_MOTOR / "gateway.toml").read_text().replace("/dev/serial/by-id/usb-Arduino*", PORT))

    def append(self, text: str) -> None:
        with self.box.path(CONFIG).open("a") as file:
            file.write(text)

    def bundle(self, version: int) -> bytes:
        return keys.signed(model_steps.bundle(version), self._fleet_key).to_bytes()

    def publish(self, count: int) -> None:
        """Returns once all are acknowledged."""
        events = (json.dumps({"serial": self.sent + each, "x": 3}) for each in range(1, count + 1))
        self.box.path(f"{SCRATCH}/events").write_text("".join(f"{event}\n" for event in events))
        self.box.run(f"mosquitto_pub {BROKER} -q 1 -t samples -l < {SCRATCH}/events")
        self.sent += count

    def require_score(self, version: int) -> None:
        self.publish(1)
        (decision,) = self.box.records(f"mosquitto_sub {BROKER} -t scores -C 1 -W 30")
        require((decision["serial"], decision["y"]) == (self.sent, 3 * version), f"the decision is {decision}")

    def value(self, query: str) -> Any:
        (row,) = self.box.records(f'gateway sql --json "SELECT ({query}) AS value"')
        return row["value"]

    def require_all_kept(self) -> None:
        kept = self.value("SELECT count(*) FROM scores"), self.value("SELECT events FROM tally")
        require(kept == (self.sent, self.sent), f"{self.sent} were acknowledged, and the rows and tally are {kept}")
