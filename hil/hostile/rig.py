"""Under a cap on its memory, the gateway refuses bad input while a well-behaved device goes on getting decisions."""

import http.client
import random
import resource
import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path

from hil.failure import Failure, require
from hil.harness import wait_until
from hil.hostile import clients, over_http, over_mqtt
from hil.hostile.box import CAP, HTTP_CONNECTIONS, MIB, PASSWORD, Box
from hil.hostile.device import Device, Times
from hil.hostile.scene import Scene
from hil.sampling import sampled

Scenes = dict[str, Callable[[Scene], None]]

PLAIN: Scenes = {
    "nothing": lambda scene: scene.counted(40, "streams.readings.rows"),
    "MQTT oversized": over_mqtt.oversized,
    "MQTT nested": over_mqtt.nested,
    "MQTT endless keys": over_mqtt.endless_keys,
    "MQTT endless retained": over_mqtt.endless_retained,
    "MQTT endless sessions": over_mqtt.endless_sessions,
    "MQTT endless filters": over_mqtt.endless_filters,
    "MQTT idle": over_mqtt.idle,
    "MQTT unfinished": over_mqtt.unfinished,
    "MQTT never reading": over_mqtt.never_reading,
    "MQTT wrong passwords": over_mqtt.wrong_passwords,
    "HTTP oversized": over_http.oversized,
    "HTTP nested": over_http.nested,
    "HTTP expanding": over_http.expanding,
    "HTTP endless keys": over_http.endless_keys,
    "HTTP bad frames": over_http.bad_frames,
    "HTTP idle": over_http.idle,
    "HTTP unfinished": over_http.unfinished,
    "HTTP never reading": over_http.never_reading,
    "HTTP wrong tokens": over_http.wrong_tokens,
}
WITH_TLS: Scenes = {
    "MQTT half handshakes": over_mqtt.half_handshakes,
    "HTTP half handshakes": over_http.half_handshakes,
}
# uvloop sets 256 KiB aside for each HTTPS connection, and a handshake in a flood takes its time.
_FOR_TLS = {
    "GATEWAY_HTTP__MAX_CONNECTIONS": str(HTTP_CONNECTIONS // 2),
    "GATEWAY_HTTP__HEADER_TIMEOUT": "10s",
    "GATEWAY_MQTT__CONNECT_TIMEOUT": "10s",
}
_OPEN_FILES, _LONGEST_LOG = 4_000, 64 * 1_024


def run(folder: Path, seed: int) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    require(most >= _OPEN_FILES, f"the rig needs {_OPEN_FILES:,} open files, and may have {most:,}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _control(folder / "control")
    print(f"  {'ms: median/worst':22}{'refusal':>12}{'MQTT':>12}{'HTTP':>12}{'reconnect':>12}{'MiB':>6}")
    play(Box(folder / "plain"), PLAIN, seed)
    play(Box(folder / "tls", has_tls=True, env=_FOR_TLS), WITH_TLS, seed)


def play(box: Box, scenes: Scenes, seed: int) -> None:
    """One process goes through them all, so what one scene leaves behind weighs on the next."""
    times: Times = defaultdict(list)
    with box, closing(Device(box.mqtt, box.http)) as device:
        device.reconnect()
        device.report()
        for name, act in scenes.items():
            try:
                with _data_sampled(box) as sizes, Scene(box, device, random.Random(seed)) as scene:
                    act(scene)
                    scene.device_reconnects()
            except (Failure, OSError, http.client.HTTPException) as failure:
                raise Failure(f"{name}: {failure}") from None
            spans = (_span(scene.times[each]) for each in ("refusal", "mqtt", "http", "reconnect"))
            print(f"  {name:22}{''.join(f'{each:>12}' for each in spans)}{max(sizes) / MIB:6.0f}")
            require("Traceback" not in box.log and "MemoryError" not in box.log, f"{name}: the log holds a traceback")
            for kind, seconds in scene.times.items():
                times[kind] += seconds
        decided, peak = times["mqtt"] + times["http"], box.memory("VmHWM")
        require(box.stop() == 0, "it did not stop well")
    print(
        f"  the device got all {len(decided):,} decisions, in {_span(decided)} ms, and reconnected "
        f"{len(times['reconnect'])} times; at most {peak / MIB:.0f} MiB resident; {len(box.log.splitlines())} log lines"
    )
    require(len(box.log) <= _LONGEST_LOG, f"the log has grown to {len(box.log):,} characters")


def _control(folder: Path) -> None:
    """With the limit on buffers out of the way, unfinished packets must run into the cap."""
    with Box(folder, env={"GATEWAY_MQTT__MAX_TOTAL_QUEUE_SIZE": "8GiB"}) as box, ExitStack() as sockets:

        def has_run_out() -> bool:
            return "MemoryError" in box.log or bool(box.process and box.process.poll() is not None)

        with suppress(Failure, OSError):
            for _ in range(CAP // MIB):
                client = clients.Mqtt(sockets.enter_context(box.mqtt.open()))
                client.log_in(clients.connect("rogue", PASSWORD))
                clients.push(client.socket, over_mqtt.UNFINISHED)
                if has_run_out():
                    break
        wait_until(has_run_out, "the control to run out of memory")
    print(f"  control: without its limit on buffers, it runs out of memory at the cap of {CAP // MIB} MiB")


def _span(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1e3:.1f}/{max(seconds) * 1e3:.0f}" if seconds else ""


def _data_sampled(box: Box) -> AbstractContextManager[list[int]]:
    """The memory that counts against the cap."""
    return sampled(lambda: box.memory("VmData"), pause=0.01)
