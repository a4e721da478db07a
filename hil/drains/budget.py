"""With the uplink down the disk's budget holds, and offered = delivered + refused + counted drops."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from hil.drains.audit import distinct, missing_rows
from hil.drains.box import Box, drain_section
from hil.drains.expected import Expected
from hil.drains.load import SITE, WAYS, Sensors
from hil.drains.upstreams import Endpoint
from hil.failure import Failure, require
from hil.harness import wait_until
from hil.sampling import sampled

MIB = 2**20
BUDGET, TIMES_OFFERED = 64 * MIB, 5
_SOURCES = ("readings", "means")
# Two readings fit in a page.
_NOTE_SIZE = 1_900
_READINGS_A_REQUEST, _FLAT_OUT = 200, 1_000_000
_FLAPS = 4


def run(folder: Path, seed: int) -> None:
    scenes: dict[str, Callable[[_Scene], None]] = {
        "push_back": _push_back,
        "drop_oldest": _drop_oldest,
        "drop_drained": _drop_drained,
    }
    for policy, play in scenes.items():
        with Endpoint() as endpoint:
            site = f'{SITE}\n[disk]\nbudget = {BUDGET}\nwhen_full = "{policy}"\n'
            site += drain_section("uplink", endpoint.keys | {"from": _SOURCES, "every": "100ms", "batch_size": "1MiB"})
            # Pushing back ends only when rows are both drained and past their `keep`.
            env = {"GATEWAY_STREAMS__READINGS__KEEP": "1s"} if policy == "push_back" else {}
            with Box(folder / policy, site, env) as box, _sizes_sampled(box.data_dir) as sizes:
                try:
                    play(scene := _Scene(box, endpoint, Sensors(seed, _NOTE_SIZE)))
                except Failure as failure:
                    raise Failure(f"{policy}: {failure}") from None
        print(f"  {policy}: {scene.account}; at most {max(sizes) / MIB:.1f} MiB on disk in {len(sizes):,} samples")
        require(max(sizes) <= BUDGET, f"{policy}: the files outgrew the budget")
        require("Traceback" not in box.log, f"{policy}: the gateway's log holds a traceback")


class _Scene:
    def __init__(self, box: Box, endpoint: Endpoint, sensors: Sensors) -> None:
        self.box, self.endpoint, self.proxy, self.sensors = box, endpoint, endpoint.proxy, sensors
        # Publishes that were never acknowledged, and are not sent again.
        self.abandoned: set[int] = set()
        self.delivered: set[int] = set()
        self.refused = self.dropped = self.repeats = 0
        self.account = ""

    def offer_until(self, budgets: float) -> None:
        """Over HTTP, beside any publishing."""
        while self.sensors.offered_bytes < budgets * BUDGET:
            self.sensors.post(self.box, _READINGS_A_REQUEST)

    def disk_alarms(self) -> set[str]:
        return {key for (key,) in self.box.sql("SELECT key FROM alarms WHERE name = '_disk'")}

    def balance(self) -> None:
        """For each source: upstream has only right rows of acknowledged readings, and lacks just as many as dropped."""
        sensors, expected = self.sensors, Expected()
        self.proxy.up()
        self.box.flush()
        expected.take(each for each in sensors.readings if each.serial in sensors.acknowledged)
        offered, self.refused = len(sensors.readings), len(sensors.turned_away) + len(self.abandoned)
        counts = self.box.status()["drains"]["uplink"]["from"]
        for source in reversed(_SOURCES):
            rows = distinct(arrived := self.endpoint.rows(source))
            missing_rows(source, rows, expected.rows[source])
            self.delivered, self.dropped = {row["serial"] for row in rows}, counts[source]["dropped"]
            self.repeats += len(arrived) - len(rows)
            sums = f"{len(rows):,} delivered + {self.refused:,} refused + {self.dropped:,} dropped"
            require(offered == len(rows) + self.refused + self.dropped, f"`{source}`: {offered:,} offered, but {sums}")
            require(counts[source]["delivered"] == len(rows), f"`{source}`: {sums}, but it counts {counts[source]}")
            self.account = f"{offered:,} offered ({sensors.offered_bytes / MIB:.0f} MiB) = {sums}"


def _push_back(scene: _Scene) -> None:
    box, sensors = scene.box, scene.sensors
    scene.proxy.down()
    with sensors.publishing(box, _FLAT_OUT):
        scene.offer_until(TIMES_OFFERED)
        status = box.status()
        require("disk.budget" in (status["stalled"] or ""), f"`status` does not say why: {status['stalled']}")
        counted = status["http"]["events_turned_away"]
        require(counted == len(sensors.turned_away), f"{len(sensors.turned_away):,} got 503, and it counts {counted:,}")
        # What lies unread in its socket would be stored once there is room, and be neither refused nor acknowledged.
        box.kill()
    scene.abandoned = set(sensors.in_flight.values())
    sensors.in_flight.clear()
    require(scene.abandoned and sensors.turned_away, "it did not push back on both MQTT and HTTP")
    box.start()
    require(scene.disk_alarms() == {"low", "full"}, f"the alarms are {scene.disk_alarms()}")
    scene.proxy.up()
    box.flush()
    wait_until(lambda: sensors.post(box, _READINGS_A_REQUEST), "it to take events again", pause=0.1)
    scene.balance()
    require(not scene.dropped, "it dropped rows")


def _drop_oldest(scene: _Scene) -> None:
    box, sensors, proxy = scene.box, scene.sensors, scene.proxy
    proxy.down()
    with sensors.publishing(box, _FLAT_OUT):
        scene.offer_until(0.75)
    require(box.counts("dropped")["uplink"], "it has dropped nothing")
    for flap in range(1, _FLAPS + 1):
        with sensors.publishing(box, _FLAT_OUT):
            _flap(scene)
            # Long enough for the dropping to pass the rows whose fate is in doubt.
            scene.offer_until(sensors.offered_bytes / BUDGET + 0.6)
            if is_killed := flap % 2:
                box.kill()
        if is_killed:
            box.start()
    last_outage = len(sensors.readings)
    with sensors.publishing(box, _FLAT_OUT):
        scene.offer_until(max(TIMES_OFFERED, sensors.offered_bytes / BUDGET + 0.75))
    scene.balance()
    scene.account += f"; {proxy.faults['swallowed']} replies swallowed, {scene.repeats:,} repeats"
    require(scene.repeats, "no swallowed reply made a row come twice")
    require(sensors.resent, "no kill came while a reading was in flight")
    for way in WAYS:
        serials = (each.serial for each in sensors.readings[last_outage:] if each.sensor.startswith(way))
        survives = [serial in scene.delivered for serial in serials if serial in sensors.acknowledged]
        require(survives == sorted(survives), f"of the readings over {way}, a newer one went before an older")
    kept = sum(serial >= last_outage for serial in scene.delivered) * _NOTE_SIZE
    require(kept > BUDGET / 4, f"only {kept / MIB:.0f} MiB of the newest readings survived")


def _flap(scene: _Scene) -> None:
    """The uplink is there just long enough for rows to arrive whose receipt does not."""
    proxy, before = scene.proxy, scene.proxy.faults["swallowed"]
    proxy.swallow(after=MIB, marker=scene.endpoint.commit_marker, seconds=None)
    proxy.up()
    scene.box.hurry()
    wait_until(lambda: proxy.faults["swallowed"] > before, "a reply to be swallowed")
    proxy.down()


def _drop_drained(scene: _Scene) -> None:
    box, sensors = scene.box, scene.sensors
    # In steps that the drain keeps up with, however busy the machine is.
    for step in range(1, 9):
        with sensors.publishing(box, _FLAT_OUT):
            scene.offer_until(step / 8)
        box.flush()
    scene.balance()
    require(not (scene.refused or scene.dropped), scene.account)
    require(box.status()["disk"]["deleted_early"].get("readings"), "no row was deleted early")
    require(not scene.disk_alarms(), f"it raised `_disk`: {scene.disk_alarms()}")


def _sizes_sampled(data_dir: Path) -> AbstractContextManager[list[int]]:
    """Of the database, its log and that log's index together."""

    def size() -> int | None:
        with suppress(FileNotFoundError):
            return sum((data_dir / f"gateway.db{end}").stat().st_size for end in ("", "-wal", "-shm"))
        return None

    return sampled(size, pause=0.002)
