"""Every scenario on every target, each with a fresh gateway and, if it is emulated, a fresh board."""

import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from hil.failure import Failure, require
from hil.firmware import build
from hil.firmware.boards import Bench, Board, PhysicalBoard
from hil.firmware.emulators import CortexM3, Uno
from hil.firmware.footprint import check_footprint
from hil.firmware.junit import Outcome, write_junit
from hil.firmware.link import Link
from hil.firmware.player import Player, Unmet
from hil.firmware.schema import Scenario
from hil.firmware.suite import SHIPPED, Suite, load_suite
from hil.harness import Gateway
from hil.programs import tethered

EMULATED = ("cortex-m3", "uno")
DEFAULT_JUNIT = Path("firmware-junit.xml")
_WORDS = {"passed": "passed", "failure": "FAILED", "error": "ERROR", "skipped": "skipped"}
_LOG_LINES_KEPT = 50


@dataclass(frozen=True)
class Options:
    scenarios: Path = SHIPPED
    boards: tuple[str, ...] = EMULATED
    bench: Bench | None = None
    junit: Path = DEFAULT_JUNIT


def run(folder: Path, seed: int, options: Options) -> None:
    options.junit.parent.mkdir(parents=True, exist_ok=True)
    options.junit.unlink(missing_ok=True)  # so that an earlier run's results are never taken for these
    suite = load_suite(options.scenarios, seed, any_stimulus=bool(options.bench))
    outcomes: list[Outcome] = []

    def report(outcome: Outcome) -> None:
        outcomes.append(outcome)
        write_junit(outcomes, options.junit)
        remark = f": {outcome.message}" if outcome.message else ""
        print(f"  {outcome.target} {outcome.name} {_WORDS[outcome.verdict]}{remark}", flush=True)

    for name in ("port",) if options.bench else options.boards:
        target = _Target(name, suite, options.bench, folder, seed)
        for scenario in suite.scenarios:
            report(target.play(scenario))
        if target.stack_bytes and not suite.rig.uno.firmware:
            report(check_footprint(target.firmware(), target.stack_bytes, folder))
    failed = [outcome for outcome in outcomes if outcome.verdict in ("failure", "error")]
    require(not failed, f"{len(failed)} of {len(outcomes)} did not pass; {options.junit} has the gateway's log")
    require(any(outcome.verdict == "passed" for outcome in outcomes), "every scenario was skipped")


class _Target:
    def __init__(self, name: str, suite: Suite, bench: Bench | None, folder: Path, seed: int) -> None:
        self.stack_bytes = 0
        self._name, self._suite, self._bench, self._folder, self._seed = name, suite, bench, folder, seed
        self._firmware = suite.firmware(name)

    def firmware(self) -> Path:
        if not self._firmware and self._name == "uno":
            self._firmware = build.for_uno(build.UNO_EXAMPLE, self._folder)
        if not self._firmware:
            self._firmware = build.for_cortex_m3(build.CORTEX_EXAMPLE, self._folder)
        return self._firmware

    def play(self, name: str) -> Outcome:
        scenario, began = self._suite.scenarios[name], time.monotonic()
        if reason := self._why_not(scenario):
            return Outcome(self._name, name, "skipped", reason)
        with tempfile.TemporaryDirectory(dir=self._folder) as own:
            gateway = Gateway(Path(own))
            try:
                remark = self._play(scenario, gateway)
            except (Failure, OSError, RuntimeError) as failure:
                lines = gateway.log.splitlines() if gateway.log_file.exists() else []
                seconds, log = time.monotonic() - began, "\n".join(lines[-_LOG_LINES_KEPT:])
                is_unmet = isinstance(failure, Unmet)
                return Outcome(self._name, name, "failure" if is_unmet else "error", str(failure), seconds, log)
        return Outcome(self._name, name, "passed", remark, time.monotonic() - began)

    def _play(self, scenario: Scenario, gateway: Gateway) -> str:
        suite, folder = self._suite, gateway.folder
        with self._board(folder) as board, Link(board.port, suite.baud, folder, self._seed) as link:
            gateway.file, gateway.command = suite.rig.site, tethered(gateway.command)
            gateway.env = {
                "GATEWAY_DATA_DIR": str(folder / "data"),
                "GATEWAY_HTTP__HOST": "127.0.0.1",
                "GATEWAY_MQTT__HOST": "127.0.0.1",
                f"GATEWAY_SOURCES__{suite.source.upper()}__PORT": link.pattern,
            }
            player = Player(suite, board, link, gateway)
            try:
                player.play(scenario)
            finally:
                gateway.kill()
        require("Traceback" not in gateway.log, "the gateway logged a traceback")
        if isinstance(board, Uno):
            self.stack_bytes = max(self.stack_bytes, board.stack_bytes)
        remarks = []
        if trips := [seconds * 1000 for seconds in player.round_trips]:
            figures = f"median {statistics.median(trips):.1f} ms, worst {max(trips):.1f} ms"
            remarks.append(f"round trip {figures}, of {len(trips)}")
        if any(step.fault == "noise" for step in suite.steps(scenario)):
            up, down = link.upward.done.total(), link.downward.done.total()
            require(up + down, "the noise spoiled no byte; raise its `share`, or let it last longer")
            remarks.append(f"noise spoiled {up} bytes from the board and {down} to it")
        return "; ".join(remarks)

    def _board(self, folder: Path) -> Board:
        rig = self._suite.rig
        if self._bench:
            return PhysicalBoard(self._bench)
        if self._name == "uno":
            return Uno(build.uno_runner(self._folder), self.firmware(), rig.uno.pin, folder)
        return CortexM3(self.firmware(), rig.cortex_m3.pin, folder)

    def _why_not(self, scenario: Scenario) -> str | None:
        suite, bench = self._suite, self._bench
        if scenario.targets is not None and self._name not in scenario.targets:
            return f"its targets are {', '.join(scenario.targets) or 'none'}"
        if not bench:
            has_own_firmware = any(suite.firmware(name) for name in EMULATED)
            is_left_out = has_own_firmware and not suite.firmware(self._name)
            return "rig.toml names no firmware for this board" if is_left_out else None
        steps = suite.steps(scenario)
        needs = {
            "--stimulus-command": not bench.stimulus_command and any(step.stimulus is not None for step in steps),
            "--reset-command": not bench.reset_command and any(step.fault == "device-reset" for step in steps),
            "--pin-command": not bench.pin_command and any(step.expect and step.expect.pin for step in steps),
        }
        missing = [flag for flag, is_missing in needs.items() if is_missing]
        return f"on a physical port it needs {' and '.join(missing)}" if missing else None
