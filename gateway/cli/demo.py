"""`gateway demo`: a real daemon, and simulated devices that talk to it over MQTT."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from paho.mqtt.client import MQTTMessage

from gateway.cli.client import operate, running_daemon
from gateway.cli.demo_gateways import DemoGateway, demo_folder, stop_as_on_ctrl_c
from gateway.cli.output import as_cell
from gateway.cli.publisher import Credentials, Publisher
from gateway.config import packaged
from gateway.config.load import load_settings
from gateway.config.settings import Settings
from gateway.errors import ConfigError
from gateway.examples.catalog import Devices, devices_of, example_folder
from gateway.topics import TopicPattern, without_overlaps

# The narration soon pushes a link off the screen.
_SECONDS_BETWEEN_LINKS = 6


def run_demo(example: str, seconds: float | None) -> None:
    devices = devices_of(example)
    with demo_folder() as folder, DemoGateway(example, folder) as gateway:
        gateway.wait_for_start()
        play({"": gateway.settings}, devices, seconds, console_links({"": gateway.settings}))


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
    stop_as_on_ctrl_c()
    with suppress(KeyboardInterrupt):
        play({"": settings}, devices, seconds)


def console_links(gateways: Mapping[str, Settings]) -> str:
    """They sign in as an admin, as often as needed, for as long as their gateways run."""
    links = {name: operate(each, "/v1/session/links", {"reusable": True})["url"] for name, each in gateways.items()}
    return "\n".join(f"Open the console{f' of {name}' if name else ''}: {link}" for name, link in links.items())


def play(gateways: Mapping[str, Settings], devices: Devices, seconds: float | None, links: str = "") -> None:
    """The gateways are by name. Devices are dealt out among them, as they first send."""
    settings = next(iter(gateways.values()))
    topics = [each.topic for pipeline in settings.pipelines.values() for each in pipeline.publish]
    published = [TopicPattern(topic) for topic in topics if topic]
    alarms = ["alarms/#"] if any(pipeline.alarm for pipeline in settings.pipelines.values()) else []
    filters = without_overlaps([pattern.filter for pattern in published] + alarms)
    port, program = running_daemon(settings).mqtt_port, _program()
    print(f"\n{devices.STORY}\nCtrl-C stops it. Meanwhile, in another terminal:\n")
    print(f"  mosquitto_sub -p {port} -v" + "".join(f" -t '{each}'" for each in filters))
    if len(gateways) > 1:
        print(f"  {program} peer list -c {settings.file}")
    print(f'  {program} sql -c {settings.file} "{devices.QUERY}"\n', flush=True)
    if links:
        print(f"{links}\n", flush=True)

    with ExitStack() as stack:
        publishers = [stack.enter_context(Publisher(each, None, Credentials())) for each in gateways.values()]
        for name, publisher in zip(gateways, publishers, strict=True):
            publisher.client.on_message = partial(_show, name, devices)
            publisher.client.subscribe([(each, 1) for each in filters])
        homes: dict[str, Publisher] = {}
        began = reminded = time.monotonic()
        for reading in devices.simulate(start_ms=int(time.time()) * 1_000, seed=0):
            if seconds is not None and reading.seconds > seconds:
                break
            time.sleep(max(0.0, began + reading.seconds - time.monotonic()))
            home = homes.setdefault(reading.topic.rpartition("/")[0], publishers[len(homes) % len(publishers)])
            home.publish(reading.topic, msgspec.json.encode(reading.body))
            if links and sys.stdout.isatty() and time.monotonic() - reminded > _SECONDS_BETWEEN_LINKS:
                reminded = time.monotonic()
                print(f"\n{links}\n\n", end="", flush=True)
    print(f"\n{sum(each.acknowledged for each in publishers):,} events were decided, committed and acknowledged.")


def _show(gateway: str, devices: Devices, _: Any, __: Any, message: MQTTMessage) -> None:
    narrate = _narrate_alarm if message.topic.startswith("alarms/") else devices.narrate
    try:
        line = narrate(message.topic, msgspec.json.decode(message.payload))
    except (KeyError, TypeError, ValueError):  # the site was edited, or the user sent an event of their own
        line = f"{message.topic} {message.payload.decode(errors='replace')}"
    if line:
        with suppress(BrokenPipeError):
            # In one write, since each gateway's lines come from a thread of their own.
            print(as_cell(f"{gateway}  {line}" if gateway else line) + "\n", end="", flush=True)


def _narrate_alarm(_: str, alarm: dict[str, Any]) -> str:
    return f"ALARM `{alarm['name']}` {alarm['state']} for {alarm['key']} ({alarm['severity']})"


def _program() -> str:
    """This command, as it can be typed in another terminal."""
    if Path(sys.executable) == packaged.PYTHON:
        return "sudo " * (os.geteuid() == 0) + "gateway"
    program = Path(sys.argv[0]).absolute()
    return f"{sys.executable} -m gateway" if program.name == "__main__.py" else str(program)
