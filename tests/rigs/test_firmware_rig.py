"""The rig as a test engineer uses it. Our own scenarios are played by `make hil`."""

import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest

from hil.firmware import build
from hil.firmware.emulators import CortexM3
from hil.firmware.vibration import simulated_signals

PROJECT = Path(__file__).parents[2]
PAGE = (PROJECT / "docs" / "firmware-rig.md").read_text()
RUNNING = "SELECT running FROM states ORDER BY _seq DESC LIMIT 1"
JUST_STARTED = "SELECT count(*) < 10 FROM vibration WHERE _seq > (SELECT max(_seq) FROM orders)"

DOOR_SKETCH = """
void setup() { Serial.begin(115200); pinMode(13, OUTPUT); }
void loop() {
  Serial.println(analogRead(A0));
  if (analogRead(A0) > 600) digitalWrite(13, HIGH);
  delay(50);
}
"""
DOOR_SITE = """
[sources.Door]
kind = "serial"
port = "no-such-port"

[streams.doors]
source = "Door"
format = "value"
fields = { value = "int" }
"""


def play(folder, *flags, **scenarios):
    """Gives the finished command, and for each target and scenario its verdict and message."""
    for name, text in scenarios.items():
        (folder / f"{name}.toml").write_text(text)
    junit = folder / "results" / "junit.xml"
    command = [sys.executable, "-m", "hil", "firmware", "--scenarios", folder, "--junit", junit, *flags]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    results = {}
    for suite in ElementTree.parse(junit).getroot() if junit.exists() else []:
        for case in suite:
            verdict = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
            ending = ("passed", "") if verdict is None else (verdict.tag, verdict.get("message"))
            results[suite.get("name"), case.get("name")] = ending
        assert int(suite.get("failures")) == len(suite.findall("*/failure"))
    return done, results


def test_a_wrong_expectation_fails_with_what_was_seen(tmp_path):
    done, results = play(
        tmp_path,
        "--board=cortex-m3",
        documented=re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1],
        elsewhere='targets = ["uno"]\n[[step]]\nexpect.pin = "high"',
        refused='[[step]]\nexpect = { sql = "SELECT * FROM nowhere", equals = 1 }',
        stays='[[step]]\nexpect.pin = "high"\n[[step]]\nexpect.pin = "low"\ndeadline = "100ms"',
        wrong=f'[[step]]\nexpect = {{ sql = "{RUNNING}", equals = false }}\ndeadline = "200ms"',
        lapses=f'[[step]]\nexpect = {{ sql = "{JUST_STARTED}", equals = true }}\ndeadline = "1s"\nhold = "2m"',
    )
    said = {name: message for (_, name), (_, message) in results.items()}
    assert done.returncode == 1
    assert {name: verdict for (_, name), (verdict, _) in results.items()} == {
        "documented": "passed",
        "elsewhere": "skipped",
        "refused": "error",
        "stays": "failure",
        "wrong": "failure",
        "lapses": "failure",
    }
    assert said["elsewhere"] == "its targets are uno"
    assert "no such table: nowhere" in said["refused"]
    assert said["stays"] == 'step 2: expected the pin to be "low" within 0.1 s, but saw "high"'
    assert said["wrong"] == f"step 1: expected `{RUNNING}` to give false within 0.2 s, but saw true"
    assert "but saw false" in said["lapses"]
    assert said["wrong"] in done.stdout


def test_ones_own_site_firmware_and_signal(tmp_path):
    (tmp_path / "door.ino").write_text(DOOR_SKETCH)
    firmware = build.for_uno(tmp_path / "door.ino", tmp_path / "build")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "gateway.toml").write_text(DOOR_SITE)
    (tmp_path / "slam.txt").write_text("300\n")
    rig = next(block for block in re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL) if "[[setup]]" in block)
    assert firmware == tmp_path / "build" / "door.elf"
    slam = """
    [[step]]
    expect.pin = "low"
    [[step]]
    stimulus = "slam"
    expect = { sql = "SELECT min(value), max(value) FROM doors", equals = [[512, 812]] }
    [[step]]
    expect.pin = "high"
    """
    done, results = play(tmp_path, rig=rig, slam=slam)
    assert results == {
        ("cortex-m3", "slam"): ("skipped", "rig.toml names no firmware for this board"),
        ("uno", "slam"): ("passed", ""),
    }
    assert done.returncode == 0
    assert not (tmp_path / "site" / "data").exists()


def test_a_physical_port_played_by_an_emulator(tmp_path, equipment):
    port, commands = equipment
    shipped = {"device-reset": (PROJECT / "hil/firmware/scenarios/device-reset.toml").read_text()}
    pin = '[[step]]\nexpect.pin = "high"\n[[step]]\nstimulus = "bearing-fault"\nexpect.pin = "low"'
    done, results = play(tmp_path, "--port", port, *commands, pin=pin, **shipped)
    assert results == {("port", name): ("passed", "") for name in ("pin", *shipped)}
    assert done.returncode == 0

    done, results = play(tmp_path, "--port", port)
    assert results["port", "pin"] == ("skipped", "on a physical port it needs --stimulus-command and --pin-command")
    assert results["port", "device-reset"][1].endswith("--stimulus-command and --reset-command")
    assert done.returncode == 1
    assert "every scenario was skipped" in done.stdout


def test_a_missing_port_and_a_failing_command_are_errors(tmp_path, equipment):
    scenario = f'[[step]]\nexpect = {{ sql = "{RUNNING}", equals = true }}'
    _, results = play(tmp_path, "--port", tmp_path / "gone", "--stimulus-command=true", mine=scenario)
    assert results["port", "mine"][0] == "error"
    assert f"cannot open {tmp_path}/gone" in results["port", "mine"][1]
    _, results = play(tmp_path, "--port", equipment[0], "--stimulus-command=sh -c 'echo jammed >&2; exit 3'")
    assert results["port", "mine"] == ("error", "setup 1: --stimulus-command ended with status 3: jammed")


def test_a_mistake_stops_the_rig_before_it_plays(tmp_path):
    done, results = play(tmp_path, good='[[step]]\nexpect.pin = "high"', typo='[[step]]\nexpekt.pin = "low"')
    assert (done.returncode, results) == (2, {})
    assert f"{tmp_path}/typo.toml: step 1.expekt: unknown key" in done.stderr


@pytest.fixture
def equipment(tmp_path_factory):
    """An emulated board's port, and commands that reach the rest of it through files, as if over wires."""
    folder = tmp_path_factory.mktemp("bench")
    order, pin, over = folder / "order", folder / "pin", threading.Event()
    pin.write_text("0\n")

    def serve():
        level = board.level
        while not over.wait(0.01):
            if order.exists() and (name := order.read_text().strip()):
                board.reset() if name == "reset" else board.stimulate(name, simulated_signals(1)[name])
                order.unlink()
            if board.level != level:
                level = board.level
                with pin.open("a") as file:
                    print(int(level.high), file=file)

    give = shlex.join(["sh", "-c", f'echo "$0" > {order}; while [ -e {order} ]; do sleep 0.01; done'])
    commands = [f"--stimulus-command={give}", f"--reset-command={give} reset", f"--pin-command=tail -n 1 -f {pin}"]
    with CortexM3(build.for_cortex_m3(build.CORTEX_EXAMPLE, folder), "PF0", folder) as board:
        server = threading.Thread(target=serve)
        server.start()
        yield board.port, commands
        over.set()
        server.join()
