"""Through cut links, lost replies, kills, power cuts and a restore, five upstreams get just what was acknowledged."""

import os
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from hil.disks import LoopDisk
from hil.drains.audit import audit
from hil.drains.box import Box, drain_section
from hil.drains.expected import COLUMNS, TABLE_AND_ALARM, Expected
from hil.drains.load import SITE, Sensors
from hil.drains.upstreams import Broker, Bucket, Database, Endpoint, Folder, Remote, Upstream
from hil.failure import Failure, require
from hil.harness import wait_until

READINGS_PER_SECOND = 300
_DISK_SIZE = 512 * 2**20
# Each link has a fault every second or two.
_BYTES_BETWEEN_FAULTS = {"s3": 150_000, "postgresql": 250_000, "mqtt": 600_000, "http": 600_000}
# Rows are deleted as soon as all the drains have them, so a cursor that runs ahead loses them for good.
_BRIEF_KEEP = {"GATEWAY_STREAMS__READINGS__KEEP": "1s", "GATEWAY_STREAMS__READINGS__REMEMBER": "1h"}


def run(folder: Path, seed: int) -> None:
    with ExitStack() as stack:
        rig = _Rig(folder, seed, stack)
        rig.strike()
        rig.check()


class _Rig:
    def __init__(self, folder: Path, seed: int, stack: ExitStack) -> None:
        self._dice, self._sensors, self._expected = random.Random(seed), Sensors(seed), Expected()
        self._struck: Counter[str] = Counter()
        self._backup = folder / "backup"
        self._disk, self._lake_disk = (stack.enter_context(LoopDisk(folder / n, _DISK_SIZE)) for n in ("data", "lake"))
        # While the disk is not mounted this is missing, so nothing is written beneath it.
        (shelf := self._lake_disk.path / "shelf").mkdir()
        os.fsync(descriptor := os.open(shelf, os.O_RDONLY))
        os.close(descriptor)
        (broker := stack.enter_context(Broker(folder / "mosquitto"))).subscribe(COLUMNS)
        self._remotes: dict[str, Remote] = {
            "s3": stack.enter_context(Bucket(folder / "s3")),
            "postgresql": stack.enter_context(Database()),
            "mqtt": broker,
            "http": stack.enter_context(Endpoint()),
        }
        self._upstreams: dict[str, Upstream] = {"folder": Folder(shelf / "lake"), **self._remotes}
        env = _BRIEF_KEEP | {"GATEWAY_DATA_DIR": str(self._disk.path / "data")}
        self._box = stack.enter_context(Box(folder / "site", self._site(every="400ms"), env))

    def strike(self) -> None:
        self._lose_receipts()
        faults = [self._kill, self._kill_drains, self._cut_power] * 2 + [self._reload]
        self._dice.shuffle(faults)
        # One fault comes between the backup and the restore, and at least one after.
        at = self._dice.randrange(1, len(faults) - 1)
        for fault in faults[:at]:
            self._under_load(fault)
        self._back_up_in_an_outage()
        self._under_load(faults[at])
        self._restore()
        for fault in faults[at + 1 :]:
            self._under_load(fault)
        self._settle()
        self._box.command_line("drain", "flush")

    def check(self) -> None:
        box, sensors, expected, every_id = self._box, self._sensors, self._expected, []
        rows = sum(map(len, expected.rows.values()))
        print(f"  {len(sensors.acknowledged):,} readings acknowledged, {sensors.resent:,} sent again; {rows:,} rows")
        print("  " + ", ".join(f"{name}: {times}" for name, times in self._struck.items()))
        require(set(box.sql("SELECT * FROM totals")) == expected.table, "the gateway's table is wrong")
        for name, upstream in self._upstreams.items():
            try:
                ids, repeats = audit(upstream, expected)
            except Failure as failure:
                raise Failure(f"{name}: {failure}") from None
            every_id.append(ids)
            words = "each row exactly once" if upstream.is_exactly_once else f"every row, and {repeats:,} repeats"
            if remote := self._remotes.get(name):
                cuts, swallowed = remote.proxy.faults["cuts"], remote.proxy.faults["swallowed"]
                words += f"; {cuts} connections cut, {swallowed} replies swallowed"
                require(cuts and swallowed, f"{name}: its link was spared")
            print(f"  {name}: {words}")
            require(repeats or upstream.is_exactly_once, f"{name}: no row came twice, so no fault struck a parcel")
        require(all(ids == every_id[0] for ids in every_id), "the upstreams disagree on `_row_id`s")
        require(sensors.resent, "no fault came while a reading was in flight")
        require(box.sql("SELECT 1 FROM readings WHERE serial = 0") == [], "drained rows were never deleted")
        require(not any([*box.counts("set_aside").values(), *box.counts("dropped").values()]), "rows were left out")
        require("Traceback" not in box.log and '  File "' not in box.log, "the gateway's log holds a traceback")

    def _site(self, every: str) -> str:
        common = {"from": list(COLUMNS), "every": every, "timeout": "10s"}
        drains = (drain_section(name, common | each.keys) for name, each in self._upstreams.items())
        return SITE + TABLE_AND_ALARM + "".join(drains)

    def _lose_receipts(self) -> None:
        """Chance may spare a link, so each first loses the very reply that says that rows were taken, and is cut."""
        remotes = self._remotes.values()
        for remote in remotes:
            remote.proxy.swallow(marker=remote.commit_marker)
        with self._sensors.publishing(self._box, READINGS_PER_SECOND):
            wait_until(lambda: all(each.proxy.faults["swallowed"] for each in remotes), "replies to be swallowed")
            for remote in remotes:
                remote.proxy.cut_after(self._dice.randrange(2_000, 10_000))
            wait_until(lambda: all(each.proxy.faults["cuts"] for each in remotes), "connections to be cut")

    def _under_load(self, fault: Callable[[], None]) -> None:
        """It strikes once every drain is at work again."""
        box = self._box
        for name, remote in self._remotes.items():
            remote.proxy.misbehave(self._dice.getrandbits(32), _BYTES_BETWEEN_FAULTS[name])
        with self._sensors.publishing(box, READINGS_PER_SECOND):
            before = box.counts("delivered")

            def have_all_delivered() -> bool:
                box.hurry()
                return all(count > before[name] for name, count in box.counts("delivered").items())

            wait_until(have_all_delivered, "every drain to deliver", seconds=60, pause=0.2)
            time.sleep(self._dice.uniform(0.1, 0.6))
            fault()
        if box.process and box.process.poll() is not None:
            require(fault in (self._kill, self._cut_power), "the gateway has died")
            box.start()

    def _kill(self) -> None:
        self._box.kill()
        self._struck["daemons killed"] += 1

    def _kill_drains(self) -> None:
        require(killed := self._box.kill_drains(), "no drain had a process")
        self._struck["drains killed"] += killed

    def _cut_power(self) -> None:
        with self._box.drains_ending():
            self._lake_disk.cut_power()
            self._disk.cut_power()
            # So that some readings are surely in flight.
            time.sleep(5 / READINGS_PER_SECOND)
            self._box.kill()
        self._disk.restore_power()
        self._lake_disk.restore_power()
        self._struck["power cuts"] += 1

    def _reload(self) -> None:
        with self._box.drains_ending():
            self._box.file.write_text(self._site(every="500ms"))
            self._box.command_line("reload")
        self._struck["reloads"] += 1

    def _back_up_in_an_outage(self) -> None:
        """So the backup has rows for every drain, which then go upstream in parcels that reach past its end."""
        box, sensors = self._box, self._sensors
        with sensors.publishing(box, READINGS_PER_SECOND):
            self._lake_disk.cut_power()
            for remote in self._remotes.values():
                remote.proxy.down()
            wait_until(lambda: all(each["problem"] for each in box.status()["drains"].values()), "all drains to fail")
            time.sleep(0.3)
        self._settle()
        box.command_line("backup", self._backup)
        self._expected.back_up()
        wait_until(lambda: all(box.counts("waiting").values()), "rows to wait for every drain")
        with sensors.publishing(box, READINGS_PER_SECOND):
            time.sleep(0.3)
        wait_until(self._remount_lake, "the lake's disk to be free")
        for remote in self._remotes.values():
            remote.proxy.up()
        self._struck["outages"] += 1

    def _remount_lake(self) -> bool:
        with suppress(Failure):  # its drain may be trying it at this moment
            self._lake_disk.restore_power()
            return True
        return False

    def _restore(self) -> None:
        """Rows that are neither upstream nor in the backup would be lost, and a reading that was stored but not
        acknowledged would be decided twice. So that the expectation stays exact, there are none of either.
        """
        self._settle()
        self._box.flush()
        self._box.kill()
        self._box.command_line("restore", self._backup, "--replace")
        self._expected.restore()
        self._box.start()
        self._struck["restores"] += 1

    def _settle(self) -> None:
        for remote in self._remotes.values():
            remote.proxy.behave()
        with self._sensors.publishing(self._box, rate=0):
            pass
        readings = self._sensors.readings
        require(len(self._sensors.acknowledged) == len(readings), "some readings were never acknowledged")
        self._expected.take(readings[len(self._expected.rows["readings"]) :])
