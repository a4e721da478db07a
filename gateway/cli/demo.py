"""`gateway demo`: a real daemon, and simulated devices that talk to it over MQTT."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from paho.mqtt.client import MQTTMessage

from gateway.cli.client import running_daemon
from gateway.cli.output import as_cell
from gateway.cli.publisher import Credentials, Publisher
from gateway.config.load import load_settings
from gateway.config.settings import Settings
from gateway.daemon.contact import Contact, find_daemon
from gateway.errors import ConfigError, GatewayError
from gateway.examples.catalog import Devices, copy_example, devices_of, example_folder
from gateway.topics import TopicPattern, without_overlaps


def run_demo(example: str, seconds: float | None) -> None:
    devices = devices_of(example)
    _stop_as_on_ctrl_c()
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="gateway-demo-") as folder:
        copy_example(example, Path(folder))
        # An override that is meant for a real site must not point simulated devices at its data.
        for variable in [name for name in os.environ if name.startswith("GATEWAY_") and not name.endswith("__PORT")]:
            del os.environ[variable]
        settings = load_settings(Path(folder) / "gateway.toml")
        with _daemon(settings) as contact:
            _play(settings, contact, devices, seconds)


def run_devices(example: str, settings: Settings, seconds: float | None) -> None:
    """Against a gateway that is already running, whose site began as this example."""
    devices = devices_of(example)
    topics = {stream.topic for stream in settings.streams.values()}
    for stream in load_settings(example_folder(example) / "gateway.toml").streams.values():
        if stream.topic not in topics:
            raise ConfigError(
                f"{settings.file} has no stream on `{stream.topic}`, where the devices of `{example}` publish",
                "Give --example the name that `gateway init` was given.",
            )
    _stop_as_on_ctrl_c()
    with suppress(KeyboardInterrupt):
        _play(settings, running_daemon(settings), devices, seconds)


def _stop_as_on_ctrl_c() -> None:
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)


@contextmanager
def _daemon(settings: Settings) -> Iterator[Contact]:
    wanted = {"GATEWAY_MQTT__PORT": settings.mqtt.port, "GATEWAY_HTTP__PORT": settings.http.port}
    ports = {variable: str(port if _is_free(port) else 0) for variable, port in wanted.items()}
    command = [sys.executable, "-m", "gateway", "run", "-c", str(settings.file)]
    # In a process group of its own, so that Ctrl-C stops the devices first.
    process = subprocess.Popen(command, env=os.environ | ports, process_group=0)
    try:
        while not (contact := find_daemon(settings)):
            if process.poll() is not None:
                raise GatewayError("the demo's gateway did not start")
            time.sleep(0.05)
        yield contact
    finally:
        process.terminate()
        process.wait()


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _narrate_alarm(_: str, alarm: dict[str, Any]) -> str:
    return f"ALARM `{alarm['name']}` {alarm['state']} for {alarm['key']} ({alarm['severity']})"


def _play(settings: Settings, contact: Contact, devices: Devices, seconds: float | None) -> None:
    topics = [each.topic for pipeline in settings.pipelines.values() for each in pipeline.publish]
    published = [TopicPattern(topic) for topic in topics if topic]
    alarms = ["alarms/#"] if any(pipeline.alarm for pipeline in settings.pipelines.values()) else []
    filters = without_overlaps([pattern.filter for pattern in published] + alarms)
    print(f"\n{devices.STORY}\nCtrl-C stops it. Meanwhile, in another terminal:\n")
    print(f"  mosquitto_sub -p {contact.mqtt_port} -v" + "".join(f" -t '{each}'" for each in filters))
    print(f'  {Path(sys.argv[0]).absolute()} sql -c {settings.file} "{devices.QUERY}"\n', flush=True)

    def show(_: Any, __: Any, message: MQTTMessage) -> None:
        narrate = _narrate_alarm if message.topic.startswith("alarms/") else devices.narrate
        try:
            line = narrate(message.topic, msgspec.json.decode(message.payload))
        except (KeyError, TypeError, ValueError):  # the site was edited, or the user sent an event of their own
            line = f"{message.topic} {message.payload.decode(errors='replace')}"
        if line:
            with suppress(BrokenPipeError):
                print(as_cell(line), flush=True)

    with Publisher(settings, None, Credentials()) as publisher:
        publisher.client.on_message = show
        publisher.client.subscribe([(each, 1) for each in filters])
        began = time.monotonic()
        for reading in devices.simulate(start_ms=int(time.time()) * 1_000, seed=0):
            if seconds is not None and reading.seconds > seconds:
                break
            time.sleep(max(0.0, began + reading.seconds - time.monotonic()))
            publisher.publish(reading.topic, msgspec.json.encode(reading.body))
    print(f"\n{publisher.acknowledged:,} events were decided, committed and acknowledged.")
