"""On a full disk the gateway acknowledges nothing and says why. With space again, it goes on by itself."""

import os
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from hil.audit import Audit, settle
from hil.disks import fill, small_disk
from hil.failure import require
from hil.harness import Gateway, wait_until
from hil.meters import SITE, Meters

_MIB = 2**20
_DISK_SIZE = 64 * _MIB
# Less than the default reserve, which is a tenth of the disk.
_LEFT_FREE = 4 * _MIB
# Long enough for several of the gateway's retries.
_SECONDS_FULL = 2.5
_DROP_OLDEST = '\n[disk]\nbudget = "64MiB"\nwhen_full = "drop_oldest"\n'


def run(folder: Path, seed: int) -> None:
    meters = Meters(seed)
    with (
        small_disk(folder / "disk", _DISK_SIZE) as disk,
        Gateway(folder / "site", SITE, {"GATEWAY_DATA_DIR": str(disk / "data")}) as gateway,
    ):
        rig = _Rig(disk, gateway, meters)
        meters.connect(gateway.mqtt_port)
        for scene in (rig.fail_a_commit, rig.leave_the_reserve, rig.start_on_a_full_disk):
            scene()
            wait_until(lambda: gateway.request("/healthz")[0] == 200, "/healthz to recover")
            meters.run(0.5)
            settle(meters, rig.audit, gateway)
            require(not gateway.status()["stalled"], "status still says that the gateway is stalled")
    print("  a commit failed for lack of space, it pushed back short of a full disk, and a start waited for room")
    print(f"  {len(meters.acknowledged):,} readings acknowledged, none lost, dropped or doubled")


class _Rig:
    def __init__(self, disk: Path, gateway: Gateway, meters: Meters) -> None:
        self._disk, self._gateway, self._meters, self.audit = disk, gateway, meters, Audit(meters)

    def fail_a_commit(self) -> None:
        """Free pages in the database make it expect room, while a reader makes its log need more of the disk."""
        with closing(sqlite3.connect(self._gateway.data_dir / "gateway.db", timeout=30, isolation_level=None)) as db:
            db.executescript(f"BEGIN IMMEDIATE; CREATE TABLE b AS SELECT zeroblob({2 * _MIB}); DROP TABLE b; COMMIT")
            db.execute("BEGIN")
            db.execute("SELECT count(*) FROM readings").fetchall()
            self._meters.run(0.3)
            filler = fill(self._disk)
            self._stall("database or disk is full")
            filler.unlink()

    def leave_the_reserve(self) -> None:
        filler = fill(self._disk)
        os.truncate(filler, filler.stat().st_size - _LEFT_FREE)
        self._stall("disk.reserve")
        require(shutil.disk_usage(self._disk).free, "the gateway has used up the reserve")
        filler.unlink()

    def start_on_a_full_disk(self) -> None:
        """Under `drop_oldest`, for which another program's file must be no reason to drop a row."""
        gateway = self._gateway
        gateway.file.write_text(SITE + _DROP_OLDEST)
        require(gateway.request("/v1/reload", {})[0] == 200, "the reload failed")
        filler = fill(self._disk)
        self._stall("full")
        disk = gateway.status()["disk"]
        require(disk["when_full"] == "drop_oldest" and not any(disk["deleted_early"].values()), f"it reports {disk}")
        gateway.kill()
        self._meters.hang_up()
        fill(self._disk)
        with ThreadPoolExecutor(1) as pool:
            starting = pool.submit(gateway.start)
            try:
                wait_until(lambda: starting.done() or "once there is room" in gateway.log, "the start to say why")
                time.sleep(0.6)
                require(not starting.done(), "a start on a full disk did not wait")
            finally:
                filler.unlink()
        self._meters.connect(starting.result().mqtt_port)

    def _stall(self, why: str) -> None:
        gateway, meters = self._gateway, self._meters
        # Commits go on for as long as they fit in the space that the database and its log already have.
        is_stalled = meters.run(60, until=lambda: why in (gateway.status()["stalled"] or ""))
        require(is_stalled, f"`stalled` is {gateway.status()['stalled']!r}, and never said {why!r}")
        meters.run(0.5)
        acknowledged = len(meters.acknowledged)
        meters.run(_SECONDS_FULL)
        require(len(meters.acknowledged) == acknowledged < len(meters.readings), "a stalled gateway acknowledged more")
        self.audit.check(gateway)
        command = gateway.cli("status")
        require(command.returncode == 1 and why in command.stderr, f"`gateway status` does not say why: {command}")
        status, health = gateway.request("/healthz")
        require(status == 503 and why.encode() in health, f"/healthz answers {status}: {health.decode()}")
