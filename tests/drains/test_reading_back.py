"""`gateway batch`, `model` and `replay` on what a drain wrote, with simulated readings."""

import json
import math
import random
from pathlib import Path

import pytest

from gateway.drains.destination import Parcel, Span
from gateway.times import DAY, SECOND
from hil.harness import wait_until
from tests.drains.parcels import OWN_COLUMNS, T0, Courier, samples
from tests.training import conftest as training

command, model = training.command, training.model

SIMPLE = """
[streams.readings]
time = "ts"
fields = { ts = "time", n = "int" }

[streams.notes]
fields = { n = "int" }

[pipelines.both]
sql = "SELECT n FROM readings UNION ALL SELECT n FROM notes"
"""
COLUMNS = {"_arrived": "time", "ts": "time", "n": "int"}


def drain(rows, source="readings", origin="a", gateway="site-7", columns=COLUMNS):
    """Each row is its `_seq`, its `_time` and the values of `columns`."""
    page = list(zip(*[(f"{origin}-{row[0]}", gateway, *row) for row in rows], strict=True))
    span = Span(source, origin, rows[0][0] - 1, rows[-1][0])
    sender = Courier(Path.cwd(), {"url": "file://lake"}, gateway=gateway)
    sender.send(Parcel(span, OWN_COLUMNS | columns, lambda: iter([page])))


def reading(seq, n, time=T0, arrived=T0):
    return seq, time, arrived, time, n


@pytest.fixture
def batch(command):
    def run(config, *arguments):
        Path("gateway.toml").write_text(config)
        result = command("batch", *arguments)
        assert result.status == 0 and "reject" not in result.err, result.err
        return [json.loads(line) for line in result.out.splitlines()]

    return run


def test_rows_come_as_they_arrived_whatever_the_clocks_said(batch):
    chance, numbers = random.Random(3), iter(range(1_000))

    def wild():
        return T0 + chance.randrange(4) * DAY

    # The last run began from a backup, so it repeats numbers of the one before.
    for origin, first in [("z", 1), ("z", 21), ("m", 41), ("a", 45)]:
        rows = [reading(seq, next(numbers), wild(), wild()) for seq in range(first, first + 20)]
        drain([row for row in rows if row[0] % 3], origin=origin)
        drain([row for row in rows if not row[0] % 3], "notes", origin)
    Path("lake/readings/event_date=2026-01-01/.z-60-80.parquet.new").write_text("half")
    for inputs in (["readings=lake", "notes=lake"], ["readings=lake/readings/*/*", "notes=lake/notes"]):
        assert [row["n"] for row in batch(SIMPLE, "-i", *inputs, "-o", "both")] == list(range(80))


def test_gateways_merge_by_arrival_and_other_files_by_event_time(batch):
    drain([reading(1, 1, T0 + 30, T0 + DAY + 1), reading(2, 3, T0 + 50, T0 + DAY + 3)])
    drain([reading(8, 2, T0 + 10, T0 + DAY + 2), reading(9, 4, T0 + 40, T0 + DAY + 4)], origin="b", gateway="other")
    Path("more.csv").write_text(f"ts,n\n{T0 + 35},0\n")
    assert [row["n"] for row in batch(SIMPLE, "-i", "readings=lake", "-o", "both")] == [1, 2, 3, 4]
    rows = batch(SIMPLE, "-i", "readings=lake", "readings=more.csv", "-o", "both")
    assert [row["n"] for row in rows] == [2, 1, 0, 4, 3]


@pytest.mark.parametrize(
    "keys",
    [
        'fields = { n = { type = "int", path = "a.b[1]", default = 5 }, twin = { type = "text", path = "a" }, TS }',
        'fields = { n = { type = "int", scale = 10, add = 1, default = 5, column = "x" }, twin = "text", TS }',
        'explode = "items"\nmatch = { kind = "x" }\nfields = { n = "int", twin = "text", TS }',
        'format = "csv"\nfields = { n = { type = "int", scale = 10, column = 3 }, twin = "text", TS }',
        'format = "influx"\nfields = { n = "int", twin = "text", TS }',
        'format = "binary"\nfields = { n = { type = "int", binary = "int16" }, '
        'twin = { type = "text", binary = "text", count = 2 }, '
        'ts = { type = "time", binary = "uint32" } }',
    ],
)
def test_nothing_is_decoded_twice(batch, keys):
    keys = keys.replace("TS", 'ts = { type = "time", unit = "s", zone = "Asia/Tokyo" }')
    config = f'[streams.readings]\ntopic = "plant/{{machine}}"\ntime = "ts"\n{keys}\n'
    config += '[pipelines.p]\nsql = "SELECT machine, n, twin, ts FROM readings"'
    drain([(1, 5, T0, 5, "")], columns={"_arrived": "time", "ts": "time", "machine": "text"})
    drain(
        [(*reading(2, 7), " m ", "nan"), (*reading(3, None), "m", None)],
        columns=COLUMNS | {"machine": "text", "twin": "text"},
    )
    assert batch(config, "-i", "readings=lake/readings", "-o", "p") == [
        {"machine": "", "n": None, "twin": None, "ts": "1970-01-01T00:00:00.000005Z"},
        {"machine": " m ", "n": 7, "twin": "nan", "ts": "2026-01-01T00:00:00Z"},
        {"machine": "m", "n": None, "twin": None, "ts": "2026-01-01T00:00:00Z"},
    ]
    where = "event_date >= '2026' AND n = 7"
    assert [row["n"] for row in batch(config, "-i", "readings=lake", "--where", where, "-o", "p")] == [7]


def test_beside_a_table_for_a_stream_that_scales(batch):
    config = SIMPLE.replace(
        'ts = "time", n = "int"', 'ts = { type = "time", unit = "s" }, n = { type = "int", scale = 9 }'
    )
    drain([reading(1, 7, 5)])
    Path("more.jsonl").write_text('{"ts": 1, "n": 2}')
    assert batch(config, "-i", "readings=more.jsonl", "readings=lake", "-o", "both") == [{"n": 7}, {"n": 18}]


def test_waveforms_and_a_stream_without_a_time(batch):
    config = (
        '[streams.readings]\nfields = { wave = "floats" }\n[pipelines.p]\nsql = "SELECT _time AS t, wave FROM readings"'
    )
    waves = [samples(0.1, math.nan, 3.4028234e38, 1e-45), None, samples()]
    rows = [(at + 1, T0 + at * SECOND, T0 + at * SECOND, wave) for at, wave in enumerate(waves)]
    drain(rows, columns={"_arrived": "time", "wave": "floats"})
    assert batch(config, "-i", "readings=lake", "-o", "p") == [
        {"t": "2026-01-01T00:00:00Z", "wave": [0.1, None, 3.4028235e38, 1e-45]},
        {"t": "2026-01-01T00:00:01Z", "wave": None},
        {"t": "2026-01-01T00:00:02Z", "wave": []},
    ]


def test_a_lake_of_other_sources_is_refused(command):
    Path("gateway.toml").write_text(SIMPLE)
    for source in ("one", "two"):
        drain([reading(1, 1)], source)
    result = command("batch", "-i", "readings=lake", "-o", "both")
    assert result.status == 2 and "several sources: one, two" in result.err
    assert command("batch", "-i", "readings=lake/two", "-o", "both").out == '{"n":1}\n'


PLANT = """
[streams.readings]
topic = "plant/{machine}"
time = "ts"
[streams.readings.fields]
ts = { type = "time", unit = "s" }
a = { type = "float", path = "values.a" }
b = { type = "float", default = 1.5 }

[models.m]
path = "m.bundle"
inputs = ["step", "b"]
train = { task = "anomaly" }

[pipelines.steps]
sql = "SELECT machine, ts, b, a - lag(a) OVER (PARTITION BY machine) AS step, _arrived AS seen FROM readings"

[pipelines.health]
sql = "SELECT step, b FROM steps"
model = "m"
"""
DRAIN = '[drains.lake]\nfrom = "readings"\nurl = "file://lake"\nevery = "100ms"\n'


def test_the_loop_closes(start, batch, model):
    live, chance = start(PLANT + DRAIN), random.Random(0)
    events = [
        {"machine": "ab"[at % 2], "ts": T0 // SECOND + chance.randrange(3 * 86_400), "values": {"a": chance.random()}}
        | chance.choice([{}, {"b": None}, {"b": chance.random()}, {"b": 2}])
        for at in range(400)
    ]
    lake = f"readings={live.folder}/lake/readings"
    for half in (events[:200], events[200:]):
        live.post("readings", half)
    query = "SELECT machine, ts, b, step, seen FROM steps ORDER BY _seq"
    decided = live.sql(query)

    def is_drained():
        marks = live.folder.glob("lake/_marks/*/*/[0-9]*")
        last = max((json.loads(file.read_bytes())["until"] for file in marks), default=0)
        return last >= 400 and len(list(live.folder.glob(f"lake/readings/*/*-{last}.parquet"))) == 3

    wait_until(is_drained, "the drain")
    assert [tuple(row.values()) for row in batch(PLANT, "-i", lake, "-o", "steps")] == decided
    from_lake = model("train", "health", "-i", lake)
    assert from_lake["rows"] == model("train", "health", "-c", live.file)["rows"] > 200
    assert model("evaluate", "health", "-i", lake)

    again = start(PLANT)
    assert again.cli("replay", lake).returncode == 0
    assert [row[:4] for row in again.sql(query)] == [row[:4] for row in decided]
