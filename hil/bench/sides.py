"""The systems that take turns. Each starts empty, on its defaults."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from hil.bench.workload import CHANNELS, FEATURES, WINDOW
from hil.failure import require
from hil.harness import Gateway, wait_until
from hil.mosquitto import Mosquitto

# At Mosquitto's default of 20 messages in flight, the broker would be what is measured.
_BROKER_SETTINGS = "max_inflight_messages 4096"


class Running(NamedTuple):
    port: int
    pid: int
    broker_pid: int | None = None


def reference_site(model: Path, broker_port: int | None = None) -> str:
    channels = range(CHANNELS)
    fields = ", ".join(f'v{at} = "float"' for at in channels)
    features = ", ".join(
        f"v{at}, avg(v{at}) OVER recent AS mean{at}, stddev_pop(v{at}) OVER recent AS deviation{at}" for at in channels
    )
    source = f'source = "plant"\n[sources.plant]\nkind = "mqtt"\nurl = "mqtt://127.0.0.1:{broker_port}"'
    return f"""
[streams.readings]
topic = "bench/in/{{device}}"
time = "ts"
fields = {{ id = "int", ts = "time", {fields} }}
{source if broker_port else ""}

[tables.devices]
columns = "device TEXT PRIMARY KEY, readings INTEGER NOT NULL, score REAL"

[models.trees]
path = {json.dumps(str(model), ensure_ascii=False)}
inputs = {json.dumps(FEATURES)}
outputs = ["score"]

[pipelines.scores]
sql = "SELECT id, device, {features} FROM readings WINDOW recent AS (PARTITION BY device ROWS {WINDOW - 1} PRECEDING)"
model = "trees"
procedure = '''
INSERT INTO devices VALUES (:device, 1, :score) ON CONFLICT DO UPDATE SET readings = readings + 1, score = :score
'''
columns = ["id", "device", "score"]
publish = "bench/out/{{device}}"
"""


@contextmanager
def _gateway(folder: Path, model: Path, env: dict[str, str]) -> Iterator[Running]:
    with Gateway(folder, reference_site(model), env) as gateway:
        assert gateway.process
        yield Running(gateway.mqtt_port, gateway.process.pid)


@contextmanager
def _gateway_via_broker(folder: Path, model: Path, env: dict[str, str]) -> Iterator[Running]:
    with (
        Mosquitto(folder, _BROKER_SETTINGS) as broker,
        Gateway(folder, reference_site(model, broker.port), env) as gateway,
    ):
        assert gateway.process and broker.process
        wait_until(lambda: gateway.status()["sources"]["plant"]["connected"], "the gateway to subscribe")
        yield Running(broker.port, gateway.process.pid, broker.process.pid)


@contextmanager
def _paho_script(folder: Path, model: Path, env: dict[str, str]) -> Iterator[Running]:
    with Mosquitto(folder, _BROKER_SETTINGS) as broker:
        command = [sys.executable, "-m", "hil.bench.peer", str(broker.port), str(model), str(folder / "peer.db")]
        with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE) as script:
            try:
                assert script.stdout and broker.process
                require(script.stdout.readline(), "the script did not start")
                yield Running(broker.port, script.pid, broker.process.pid)
            finally:
                script.kill()


PEER = "paho-script"
SIDES = {"gateway": _gateway, "gateway-via-broker": _gateway_via_broker, PEER: _paho_script}
