"""Training beside a running gateway, on simulated readings."""

import json
import sqlite3
from contextlib import closing

import pytest

from gateway.training.fitting import Recipe
from gateway.training.hot import HotRows
from tests.training.support import START, answers, bundle_in, healthy, plant, write_site

ANOMALY = 'task = "anomaly"\nkey = "machine"\nbefore_alarm = "10s"'
LATER = '\n[pipelines.later]\nsql = "SELECT machine, machine AS unit, 1 AS site, b FROM health"\n'


def with_a_fault(until=150):
    """Machine `two` runs hot from its 100th second."""
    rows = healthy()
    return [row | {"b": 50} if row["machine"] == "two" and 100 <= row["ts"] - START < until else row for row in rows]


@pytest.mark.parametrize(
    ("alarm", "until", "skipped"),
    [
        ('alarm = { key = "machine", when = "b > 9" }', 150, 61),
        ('alarm = { key = "machine", when = "b > 9", hold = "20s" }', 150, 61),
        ('alarm = { key = ["machine", "truth"], when = "b > 9" }', 150, 61),
        ('alarm = { key = "machine", when = "b > 9" }\ncolumns = ["machine"]', 300, 210),
        (LATER + 'alarm = { key = "machine", when = "b > 9" }', 150, 61),
        (LATER + 'alarm = { key = "unit", when = "b > 9" }', 150, 122),
    ],
    ids=["own", "held", "two columns", "open, and replayed", "downstream", "unmatched key"],
)
def test_it_never_learns_from_a_period_in_alarm(start, model, alarm, until, skipped):
    gateway = start(plant(ANOMALY, pipeline=alarm))
    gateway.post("readings", with_a_fault(until))
    trained = model("train", "health", "-c", gateway.folder / "gateway.toml")
    assert (trained["skipped_in_alarm"], trained["rows"]) == (skipped, 600 - skipped)
    assert answers(trained["output"], machine=["two"], a=[100], b=[50])["score"][0] > 300
    assert model("train", "health", "-c", gateway.folder / "gateway.toml", "--keep-alarms")["rows"] == 600


def test_alarms_are_skipped_in_files_when_asked(model):
    write_site(plant(ANOMALY, pipeline=LATER + 'alarm = { key = "machine", when = "b > 9" }'), with_a_fault())
    assert model("train", "health", "-i", "readings=readings.jsonl")["skipped_in_alarm"] == 0
    assert model("train", "health", "-i", "readings=readings.jsonl", "--skip-alarms")["skipped_in_alarm"] == 61


@pytest.mark.parametrize(
    "drained",
    ['from = "later"', 'from = "health"\nwhere = "score > 1"'],
    ids=["another pipeline", "the model's output"],
)
def test_a_drain_of_what_training_leaves_out_is_not_in_its_way(model, drained):
    write_site(plant(ANOMALY, pipeline=f'{LATER}[drains.lake]\nurl = "file://lake"\n{drained}'), healthy())
    assert model("train", "health", "-i", "readings=readings.jsonl")["rows"] == 600
    assert model("evaluate", "health", "-i", "readings=readings.jsonl")["rows"] == 600


def test_a_trained_model_scores_after_a_reload(start):
    gateway = start(plant(ANOMALY))
    gateway.post("readings", healthy(100))
    trained = gateway.cli("model", "train", "health", "--json")
    assert json.loads(trained.stdout)["source"] == "stored rows", trained.stderr
    assert gateway.cli("reload").returncode == 0
    gateway.post("readings", {"ts": START + 999, "machine": "one", "a": 0, "b": 50})
    assert gateway.sql("SELECT score > 100, driver FROM health ORDER BY _seq DESC LIMIT 1") == [(1, "b")]


AWKWARD = """
[streams.readings]
time = "ts"
id = "n"
[streams.readings.fields]
n = "int"
ts = { type = "time", unit = "ms" }
a = { type = "float", path = "values.a", scale = 10 }
running = "bool"
wave = "floats"
[models.m]
path = "m.bundle"
inputs = ["mean", "level", "gap", "waited"]
train = { task = "regressor", trees = 2, label = "SELECT n FROM readings r WHERE r._seq = health._seq" }
[pipelines.health]
sql = '''SELECT avg(a) FILTER (WHERE running) OVER (ORDER BY ts RANGE INTERVAL '5' SECOND PRECEDING) AS mean,
    rms(wave) AS level, _time - lag(_time, 1, 0) OVER () AS gap, _arrived - _time AS waited FROM readings'''
model = "m"
"""


def test_a_replay_gives_the_features_that_production_saw(start, model, monkeypatch):
    gateway, seen, fit = start(AWKWARD), [], Recipe.fit
    monkeypatch.setattr(Recipe, "fit", lambda recipe, rows: seen.append(rows) or fit(recipe, rows))
    rows = [
        {"n": n, "ts": (START + n) * 1_000, "values": {"a": n % 7}, "running": n % 3 != 1, "wave": [n, 0.1, -n]}
        for n in range(100)
    ]
    rows[30]["ts"], rows[31]["ts"] = 5, None
    rows[30]["running"] = rows[31]["running"] = True
    gateway.post("readings", rows[:10])
    gateway.post("readings", rows)
    for options in ([], ["--replay"]):
        model("train", "health", "-c", gateway.folder / "gateway.toml", *options)
    stored, replayed = ({name: column.tolist() for name, column in each.items()} for each in (seen[1], seen[3]))
    assert stored == replayed and stored["_label"] == list(range(100))


@pytest.mark.parametrize("options", [[], ["--replay"]])
def test_only_the_newest_hot_rows_are_read(start, command, options):
    gateway = start(plant(ANOMALY + "\nmax_hot_rows = 2500"))
    gateway.post("readings", [row | {"b": place} for place, row in enumerate(healthy(1_500))])
    result = command("model", "train", "health", "-c", gateway.folder / "gateway.toml", *options)
    assert "only the newest 2,500" in result.err
    summary = bundle_in(gateway.folder / "m.bundle").manifest.statistics["b"]
    assert (summary.count, summary.mean) == (2_500, (500 + 2_999) / 2)


def test_reading_holds_no_transaction_and_ends_though_rows_keep_coming(tmp_path):
    with (
        closing(sqlite3.connect(tmp_path / "live.db", isolation_level=None, timeout=0)) as writer,
        closing(sqlite3.connect(tmp_path / "live.db")) as live,
        closing(sqlite3.connect(":memory:", isolation_level=None)) as scratch,
    ):
        writer.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF")
        for db in (writer, scratch):
            db.execute("CREATE TABLE t (_seq INTEGER, _n INTEGER, PRIMARY KEY (_seq, _n)) WITHOUT ROWID")
        writer.execute(
            "WITH n(i) AS (SELECT 0 UNION SELECT i + 1 FROM n LIMIT 5000) INSERT INTO t SELECT i/3, i%3 FROM n"
        )
        blocked = []

        def write_meanwhile(statement):
            if statement == "BEGIN":
                writer.execute("INSERT INTO t SELECT max(_seq) + 1, 0 FROM t")
                blocked.append(writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])

        scratch.set_trace_callback(write_meanwhile)
        HotRows(live, scratch, None, 10**6).copy("t")
        assert blocked == [0, 0, 0]
        assert scratch.execute("SELECT count(*) FROM t").fetchone() == (5_000,)


def test_with_no_hot_rows_it_says_so(command):
    write_site(plant(ANOMALY))
    result = command("model", "train", "health")
    assert result.status == 1 and "--input" in result.err
    assert "uses that model: health" in command("model", "train", "m").err


SHAPES = {
    "tumbling": ("SELECT machine, avg(a) AS a FROM readings GROUP BY machine, tumble(ts, INTERVAL '2' SECOND)", 200),
    "current": ("SELECT machine, avg(a) AS a FROM readings GROUP BY machine", 400),
    "joined": ("SELECT machine, a * factor AS a FROM readings JOIN factors", 800),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_of_pipeline_is_trained_from_either_source(site, model, shape):
    table = '[tables.factors]\ncolumns = "factor INTEGER PRIMARY KEY"\n'
    gateway = site(plant(ANOMALY, 'inputs = ["a"]', sql=SHAPES[shape][0]) + table)
    (factors := gateway.folder / "factors.csv").write_text("factor\n1\n2\n")
    assert gateway.start().cli("table", "load", "factors", factors).returncode == 0
    gateway.post("readings", healthy(200))
    stored, replayed = (model("train", "health", "-c", gateway.folder / "gateway.toml", *o) for o in ([], ["--replay"]))
    # A replay closes the windows that are still open.
    assert replayed["rows"] == SHAPES[shape][1] == stored["rows"] + 2 * (shape == "tumbling")
