"""A simulated power cut at any step of a model's update leaves the state before that step or the one after."""

import json
import random
import select
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from hil.disks import LoopDisk
from hil.failure import Failure, require
from hil.harness import Gateway
from hil.model_steps import SITE, STEPS, Readings, Stand, Step, bundle, signed
from hil.sync_shim import no_syncs, slow_syncs

# Where a cut is aimed. Each step gets one of each.
MOMENTS = ("before the writes", "in the writes", "after the rename", "after the answer")
_DISK_SIZE = 256 * 2**20
_SYNC_SECONDS = 0.025
_SECONDS_TO_ACT = 120


def run(folder: Path, seed: int) -> None:
    _control(folder / "control", seed)
    landed, ended = Counter[str](), Counter[str]()
    with (
        LoopDisk(folder, _DISK_SIZE) as disk,
        _gateway_on(disk, folder, slow_syncs(folder, _SYNC_SECONDS * 1e3)) as box,
    ):
        bench = _Bench(box, disk, seed)
        moments = {step: bench.dice.sample(MOMENTS, len(MOMENTS)) for step in STEPS}
        for turn in range(len(MOMENTS)):
            for step in STEPS:
                try:
                    before, after, where, is_answered = bench.cut_during(step, moments[step][turn])
                    found = bench.recover(before, after, is_answered)
                    landed[where] += 1
                    ended["after" if found == after else "before"] += 1
                    bench.finish(step, after)
                except Failure as failure:
                    raise Failure(f"{step.name}, cut {moments[step][turn]}: {failure}") from None
        bench.run_until(lambda: not bench.readings.in_flight, "the last acknowledgements", is_sending=False)
        versions = bench.readings.audit(box, bench.stand.highest)
    require(landed["in the writes"] + landed["after the rename"], "no cut landed inside a write")
    print(f"  {landed.total()} cuts, {', '.join(f'{landed[each]} {each}' for each in MOMENTS)}")
    print(
        f"  {ended['before']} left the state before, {ended['after']} the state after;"
        f" {len(bench.readings.acknowledged):,} readings acknowledged, each stored once with the score of its version,"
        f" of which there were {versions}"
    )


def _control(folder: Path, seed: int) -> None:
    """Without syncs an answered push must be lost, or the rig proves nothing."""
    with LoopDisk(folder, _DISK_SIZE) as disk, _gateway_on(disk, folder, {}) as box:
        box.stop()
        disk.restore_power()
        syncing = box.env
        box.env = syncing | no_syncs(folder)
        bench = _Bench(box.start(), disk, seed)
        before, after, _, is_answered = bench.cut_during(STEPS[0], "after the answer")
        box.env = syncing
        try:
            bench.recover(before, after, is_answered)
        except _Forgotten as failure:
            print(f"  control, syncing off: {failure}")
            return
    raise Failure("the control forgot nothing with syncing off, so these cuts would prove nothing")


def _gateway_on(disk: LoopDisk, folder: Path, env: dict[str, str]) -> Gateway:
    gateway = Gateway(folder / "site", SITE, env | {"GATEWAY_DATA_DIR": str(disk.path / "data")})
    (gateway.folder / "m.bundle").write_bytes(bundle(1).to_bytes())
    return gateway


class _Forgotten(Failure):
    """A step that had been answered is undone."""


class _Bench:
    def __init__(self, gateway: Gateway, disk: LoopDisk, seed: int) -> None:
        self._gateway, self._disk, self._shelf = gateway, disk, gateway.data_dir / "models" / "m"
        self.dice, self.readings, self.stand = random.Random(seed), Readings(seed), Stand()
        self.readings.connect(gateway.mqtt_port)

    def cut_during(self, step: Step, moment: str) -> tuple[Stand, Stand, str, bool]:
        """Gives the states before and after, where the cut landed, and whether the step had been answered."""
        if step.first:
            self.finish(step.first, step.first.outcome(self.stand))
        before, after, heard = self.stand, step.outcome(self.stand), len(self.readings.acknowledged)
        self.run_until(lambda: len(self.readings.acknowledged) > heard, "an acknowledgement")
        # The draft gets another inode than the file that it replaces.
        began, inode = time.time_ns(), (self._shelf / "state.json").stat().st_ino

        def place() -> str:
            if (self._shelf / "state.json").stat().st_ino != inode:
                return "after the rename"
            with suppress(FileNotFoundError):
                # An earlier cut may have left a draft.
                if any(each.stat().st_mtime_ns > began - 10**7 for each in self._shelf.glob(".*.new")):
                    return "in the writes"
            is_shelved = any(each.stat().st_mtime_ns > began for each in self._shelf.glob("*.bundle"))
            return "in the writes" if is_shelved else "before the writes"

        with ThreadPoolExecutor(1) as pool:
            try:
                answer = self._begin(pool, step, after)
                self._aim(step, moment, place, answer)
                where = "after the answer" if answer.done() else place()
                self._disk.cut_power()
            finally:
                self._gateway.kill()
        self.readings.hang_up()
        self._disk.restore_power()
        return before, after, where, answer.result()

    def recover(self, before: Stand, after: Stand, is_answered: bool) -> Stand:
        found = self._shown(self._gateway.start())
        if found == before.shown and is_answered:
            raise _Forgotten("the step had been answered, and is forgotten")
        require(found in (before.shown, after.shown), f"its state is {found}, not {before.shown} or {after.shown}")
        self.stand = after if found == after.shown else before
        self.readings.audit(self._gateway, self.stand.highest)
        self.readings.connect(self._gateway.mqtt_port)
        return self.stand

    def finish(self, step: Step, after: Stand) -> None:
        """Take the step, unless it has been taken. So what a cut has left behind must be no obstacle."""
        if self.stand != after:
            with ThreadPoolExecutor(1) as pool:
                self.run_until((answer := self._begin(pool, step, after)).done, step.name)
            require(answer.result(), f"{step.name} failed")
        self.stand, self.readings.is_hard = after, False
        require((found := self._shown(self._gateway)) == after.shown, f"its state is {found}, not {after.shown}")

    def run_until(self, condition: Callable[[], object], what: str, is_sending: bool = True) -> None:
        deadline = time.monotonic() + _SECONDS_TO_ACT
        while not condition():
            require(time.monotonic() < deadline, f"waited {_SECONDS_TO_ACT} s for {what}")
            select.select([self.readings.connection], [], [], 0.001)
            self.readings.exchange(is_sending)

    def _aim(self, step: Step, moment: str, place: Callable[[], str], answer: "Future[bool]") -> None:
        if moment == "before the writes":
            seconds = 0.5 if step.is_push else 0.002
        elif moment == "in the writes":
            self.run_until(lambda: answer.done() or place() != "before the writes", "the writes")
            # A push syncs its bundle and the folder before the state.
            seconds = _SYNC_SECONDS * (3 if step.is_push else 1)
        elif moment == "after the rename":
            self.run_until(lambda: answer.done() or place() == moment, "the rename")
            seconds = _SYNC_SECONDS
        else:
            self.run_until(answer.done, "the answer")
            require(answer.result(), f"{step.name} failed")
            seconds = _SYNC_SECONDS * 4
        then = time.monotonic() + self.dice.uniform(0, seconds)
        self.run_until(lambda: time.monotonic() >= then, "the moment")

    def _begin(self, pool: ThreadPoolExecutor, step: Step, after: Stand) -> "Future[bool]":
        """Gives whether it was answered. An automatic step is answered once the status shows it."""
        gateway, self.readings.is_hard = self._gateway, step.route is None
        body = signed(bundle(after.highest), gateway) if step.is_push else step.body

        def act() -> bool:
            with suppress(OSError, HTTPException):
                if step.route is not None:
                    return gateway.request(f"/v1/models/m{step.route}", body)[0] == 200
                deadline = time.monotonic() + _SECONDS_TO_ACT
                while time.monotonic() < deadline:
                    if self._shown(gateway) == after.shown:
                        return True
                    time.sleep(0.005)
            return False

        return pool.submit(act)

    @staticmethod
    def _shown(gateway: Gateway) -> dict[str, Any]:
        (status,) = json.loads(gateway.request("/v1/models")[1])
        return {key: status[key] for key in Stand().shown}
