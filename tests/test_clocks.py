"""Devices with no clock, and a box whose own clock jumps."""

import time
from pathlib import Path

from hil.harness import wait_until
from tests.core.bench import SECOND, T0
from tests.core.conftest import bench
from tests.mqtt.conftest import dial, join
from tests.mqtt.helpers import LASTING

__all__ = ["bench", "dial", "join"]

SECONDS = """
[streams.s]
topic = "in"
{}
fields = {{ ts = "time", n = "int" }}
[pipelines.windows]
sql = "SELECT window_start, sum(n) AS total FROM s GROUP BY tumble({}, INTERVAL '1' SECOND)"
"""


def test_a_device_with_no_clock_yet_is_kept_flagged_and_windowed_by_arrival(bench):
    gateway = bench(SECONDS.format('time = "ts"', "ts"))
    gateway.feed({"ts": "1970-01-01T00:00:09", "n": 1}, {"ts": T0 + 5, "n": 2}, {"ts": T0 + SECOND, "n": 4})
    assert gateway.rows("SELECT ts, _time, _clock_unset FROM s")[:2] == [(9 * SECOND, T0, 1), (T0 + 5, T0 + 5, 0)]
    assert gateway.rows("SELECT window_start, total FROM windows") == [(T0, 3)]
    assert gateway.engine.counts["s", "clock_unset"] == 1


def test_a_clock_that_starts_in_2000(bench):
    gateway = bench(SECONDS.format('time = "ts"\nearliest = 2020-01-01', "ts"))
    gateway.feed({"ts": "2000-01-01T00:00:09"})
    assert gateway.rows("SELECT _time, _clock_unset FROM s") == [(T0, 1)]


def test_a_device_whose_clock_is_set_back_with_the_boxs(bench):
    gateway = bench(SECONDS.format('time = "ts"', "ts"))
    for second in (3_600, 3_601, 0, 1, 2, 3, 4):
        gateway.wall = T0 + second * SECOND + 900
        gateway.feed({"ts": T0 + second * SECOND, "n": 1})
        gateway.restart()
    assert gateway.column(f"SELECT (window_start - {T0}) / {SECOND} FROM windows") == [3_600, 3_601, 2, 3]


def test_a_file_may_be_from_1970(site):
    gateway = site(SECONDS.format('time = "ts"', "ts"))
    (file := gateway.folder / "old.csv").write_text("ts,n\n1970-01-01T00:00:09,1\n")
    assert "1970-01-01T00:00:09Z" in gateway.cli("batch", "--input", f"s={file}", "--output", "windows").stdout


def test_the_boxs_clock_jumps_a_day_ahead_and_an_hour_back(site, join, tmp_path):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    (offset := tmp_path / "offset").write_text("+0")
    watch = """
        [pipelines.watch]
        sql = "SELECT n FROM s"
        alarm = { silent = "10m" }
        publish = { topic = "out", payload = "{n}", expires = "10m" }
    """
    faked = {"FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    gateway = site(SECONDS.format('keep = "1h"', "_time") + watch, LD_PRELOAD=str(library), **faked).start()
    join(gateway, "away", to="out", **LASTING).leave()
    device, sent = join(gateway), 0

    def closes_a_window_at(hours):
        nonlocal sent
        device.publish("in", f'{{"n":{(sent := sent + 1)}}}')
        time.sleep(0.1)
        starts = gateway.sql("SELECT window_start / 1e6 FROM windows")
        return any(abs(start - time.time() - hours * 3_600) < 600 for (start,) in starts)

    for hours in (0, 24, 23):
        (tmp_path / "next").write_text(f"+{hours}h")
        (tmp_path / "next").replace(offset)
        wait_until(lambda hours=hours: closes_a_window_at(hours), f"a window to close at +{hours} h", seconds=20)
    numbers = list(range(1, sent + 1))
    assert [n for (n,) in gateway.sql("SELECT n FROM s ORDER BY _seq")] == numbers
    assert gateway.sql("SELECT * FROM alarms") == gateway.sql("SELECT * FROM _late") == []
    assert [int(each.payload) for each in join(gateway, "away", **LASTING).pending()] == numbers
