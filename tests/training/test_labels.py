"""Labels that come late, on a stream of their own. The payments are simulated."""

import time

import numpy as np
import pytest

from gateway.training.fitting import Recipe
from tests.training.support import START, write_rows, write_site

DAY = 86_400
STREAMS = """
[streams.payments]
time = "ts"
fields = { id = "int", ts = "time", terminal = "int" }

[streams.labels]
time = "ts"
fields = { id = "int", ts = "time", terminal = "int", fraud = "int" }

[tables.tally]
columns = "terminal INTEGER PRIMARY KEY, frauds INTEGER"

[pipelines.counting]
sql = "SELECT terminal, fraud FROM labels"
procedure = "INSERT INTO tally VALUES (:terminal, :fraud) ON CONFLICT DO UPDATE SET frauds = frauds + :fraud"

[models.m]
path = "m.bundle"
inputs = ["known"]
outputs = ["risk"]

[models.m.train]
task = "classifier"
trees = 3
"""
LABEL = 'label = "SELECT fraud FROM labels WHERE labels.id = scored.id"\n'
# Three ways of counting the frauds that a terminal is known to have had.
FEATURES = {
    "window": """SELECT id, total(fraud) OVER (PARTITION BY terminal) AS known
        FROM (SELECT id, terminal, NULL AS fraud FROM payments UNION ALL SELECT NULL, terminal, fraud FROM labels)
        QUALIFY id IS NOT NULL""",
    "stream": "SELECT id, (SELECT total(fraud) FROM labels l WHERE l.terminal = p.terminal) AS known FROM payments p",
    "table": "SELECT id, coalesce(frauds, 0) AS known FROM payments LEFT JOIN tally USING (terminal)",
}


def config(way, train=LABEL, columns='["id", "risk"]'):
    return f'{STREAMS}{train}\n[pipelines.scored]\nsql = """{FEATURES[way]}"""\nmodel = "m"\ncolumns = {columns}\n'


def payments(start=START):
    """Ten a day, for 20 days."""
    dice = np.random.default_rng(0)
    return [
        {"id": number, "ts": start + number * DAY // 10, "terminal": number % 3, "fraud": int(dice.random() < 0.3)}
        for number in range(200)
    ]


def known_at(payment, rows, delay):
    return sum(r["fraud"] for r in rows if r["terminal"] == payment["terminal"] and r["ts"] + delay < payment["ts"])


@pytest.fixture
def learnt(monkeypatch):
    """The rows that the last model was fitted on."""
    seen, fit = {}, Recipe.fit
    monkeypatch.setattr(Recipe, "fit", lambda recipe, rows: seen.update(rows) or fit(recipe, rows))
    return seen


@pytest.mark.parametrize("way", FEATURES)
def test_from_files_no_feature_sees_a_label_before_it_arrives(model, learnt, way):
    write_site(config(way))
    write_rows(rows := payments(), "all.jsonl")
    write_rows(rows[:150], "labels.jsonl")
    trained = model("train", "scored", "--input", "payments=all.jsonl", "labels=labels.jsonl", "--delay", "labels=169h")
    assert (trained["rows"], trained["unlabelled"]) == (150, 50)
    assert learnt["known"].tolist() == [known_at(row, rows, 169 * 3_600) for row in rows[:150]]
    assert learnt["_label"].tolist() == [row["fraud"] for row in rows[:150]]


@pytest.mark.parametrize("way", FEATURES)
def test_from_hot_rows_no_feature_sees_a_label_before_it_arrived(start, model, learnt, way):
    gateway, rows = start(config(way, columns='["id", "known"]')), payments()
    for first in range(0, 200, 50):
        gateway.post("payments", rows[first : first + 50])
        if first:
            gateway.post("labels", rows[first - 50 : first])
    served = [known for (known,) in gateway.sql("SELECT known FROM scored WHERE id < 150 ORDER BY id")]
    assert served[:100] == [0] * 100 and min(served[100:]) > 0
    for options, source in (([], "stored rows"), (["--replay"], "replayed hot rows")):
        trained = model("train", "scored", "-c", gateway.folder / "gateway.toml", *options)
        assert (trained["source"], trained["rows"], trained["unlabelled"]) == (source, 150, 50)
        assert learnt["known"].tolist() == served
        assert learnt["_label"].tolist() == [row["fraud"] for row in rows[:150]]


def test_where_only_frauds_are_reported_a_young_payment_is_not_yet_genuine(start, model, learnt):
    train = 'label = "EXISTS (SELECT 1 FROM labels WHERE labels.id = scored.id)"\nlabel_delay = "5d"\n'
    gateway, rows = start(config("stream", train)), payments(int(time.time()) - 20 * DAY + 3_600)
    gateway.post("payments", rows)
    gateway.post("labels", [row for row in rows[:170] if row["fraud"]])
    trained = model("train", "scored", "-c", gateway.folder / "gateway.toml")
    assert (trained["source"], trained["rows"], trained["unlabelled"]) == ("replayed hot rows", 150, 50)
    assert learnt["_label"].tolist() == [row["fraud"] for row in rows[:150]]


def test_the_card_fraud_example_learns_from_chargebacks(command, model):
    from gateway.examples.card_fraud.devices import as_reading, labelled_payments

    command("init", ".", "--example", "card-fraud")
    made = list(labelled_payments(seed=1))[:3_000]
    rows = [as_reading(each, n, START * 1_000).body | {"terminal": each.terminal} for n, each in enumerate(made)]
    write_rows(rows, "payments.jsonl")
    write_rows([row for row, each in zip(rows, made, strict=True) if each.is_fraud], "chargebacks.jsonl")
    inputs = ("authorise", "--input", "payments=payments.jsonl", "chargebacks=chargebacks.jsonl")
    trained = model("train", *inputs)
    assert trained["unlabelled"] > 800 and trained["metrics"]["average_precision"] > 0.7
    assert model("evaluate", *inputs)["metrics"]["average_precision"] > 0.9
