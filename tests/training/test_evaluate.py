"""Metrics, against scikit-learn's; and the report. All rows are simulated."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn import metrics as reference

from gateway.training import metrics
from gateway.training.evaluate import Evaluation
from gateway.training.judging import Judge
from gateway.training.report import report_page
from tests.training.support import FILES, START, healthy, plant, write_site


@pytest.mark.parametrize("seed", range(8))
def test_metrics_equal_scikit_learns(seed):
    dice = np.random.default_rng(seed)
    truth = dice.random(500) < dice.uniform(0.02, 0.9)
    scores = (dice.normal(size=500) + truth).round(seed % 3)  # with many ties
    found, alarms = metrics.detection(truth, scores, 1.0), scores > 1.0
    assert found.pop("confusion") == reference.confusion_matrix(truth, alarms).tolist()
    assert found == pytest.approx(
        {
            "threshold": 1.0,
            "f1": reference.f1_score(truth, alarms),
            "false_alarm_rate": 1 - reference.recall_score(~truth, ~alarms),
            "missed_alarm_rate": 1 - reference.recall_score(truth, alarms),
            "precision": reference.precision_score(truth, alarms),
            "recall": reference.recall_score(truth, alarms),
            "accuracy": reference.accuracy_score(truth, alarms),
            "average_precision": reference.average_precision_score(truth, scores),
            "roc_auc": reference.roc_auc_score(truth, scores),
        }
    )
    labels, predicted = dice.integers(4, size=500), dice.integers(1, 5, size=500)
    found = metrics.classification(labels, predicted)
    assert found["confusion"] == reference.confusion_matrix(labels, predicted).tolist()
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(labels, predicted))
    assert found["macro_f1"] == pytest.approx(reference.f1_score(labels, predicted, average="macro"))
    found = metrics.regression(labels * 1.0, scores)
    assert found["rmse"] == pytest.approx(reference.root_mean_squared_error(labels, scores))
    assert found["mae"] == pytest.approx(reference.mean_absolute_error(labels, scores))
    assert found["r2"] == pytest.approx(reference.r2_score(labels, scores))


def faulty():
    later = healthy(100, seed=1, start=START + 200)
    return healthy(200) + [row | {"b": row["b"] + 0.45, "truth": 1} if row["a"] > 50 else row for row in later]


def test_it_measures_the_scores_that_the_pipeline_gives(model, command):
    write_site(plant('task = "anomaly"\nkey = "machine"\nwhere = "_seq <= 400"\nlabel = "truth"'), faulty())
    threshold = model("train", "health", *FILES)["threshold"]
    rows = [json.loads(line) for line in command("batch", *FILES, "--output", "health").out.splitlines()][400:]
    truth, scores = ([row[name] for row in rows] for name in ("truth", "score"))
    for options, at in (([], threshold), (["--threshold", 2, "--model", "m.bundle"], 2)):
        found = model("evaluate", "health", *FILES, "--rows", "_seq > 400", *options)
        assert (found["rows"], found["rows_in_training_period"]) == (200, 0)
        assert found["metrics"]["f1"] == pytest.approx(reference.f1_score(truth, np.array(scores) > at))
        assert found["metrics"]["roc_auc"] == pytest.approx(reference.roc_auc_score(truth, scores))
    assert "400 of the rows lie between" in command("model", "evaluate", "health", *FILES).out


HOSTILE = "CASE WHEN a > 50 THEN '<script>x</script>' WHEN b > 5 THEN '<img src=x>' ELSE '&' END"


@pytest.mark.parametrize(
    ("train", "plots"),
    [
        ('task = "anomaly"', ["Score over time", "Threshold against false alarms"]),
        (
            'task = "anomaly"\nlabel = "truth"',
            ["Score over time", "Precision against recall", "Threshold against false alarms", "Confusion matrix"],
        ),
        (
            """task = "classifier"\ntrees = 5\nlabel_type = "text"\nlabel = "iif(a > 50, '<script>', '<img>')" """,
            ["Score over time", "Precision against recall", "Threshold against false alarms", "Confusion matrix"],
        ),
        (
            f'task = "classifier"\ntrees = 5\nlabel_type = "text"\nlabel = "{HOSTILE}"',
            ["Confusion matrix", "Accuracy over time"],
        ),
        ('task = "regressor"\ntrees = 5\nlabel = "a"', ["Error over time", "Prediction against label", "Errors"]),
    ],
    ids=["unlabelled", "anomaly", "two classes", "three classes", "regressor"],
)
def test_the_report_stands_alone_and_keeps_text_as_text(model, train, plots):
    write_site(plant(train), faulty())
    model("train", "health", *FILES)
    for rows in ("1", "_seq = 600"):
        model("evaluate", "health", *FILES, "--rows", rows, "--report", "report.html")
        page = Path("report.html").read_text()
        assert re.findall("<h2>(.*?)</h2>", page) == plots
        assert not re.search(r"<script|<img|<link|https?:|url\(|\bnan\b|\binf\b", page)
        assert all(len(ElementTree.fromstring(svg)) for svg in re.findall("<svg.*?</svg>", page))


def test_the_report_stays_small_for_a_million_rows():
    dice, count = np.random.default_rng(0), 1_000_000
    truth, judge = dice.random(count) < 0.1, Judge("anomaly", threshold=3)
    answers = {
        "_time": np.arange(count) * 10**6,
        "_label": truth * 1.0,
        "_score": abs(dice.normal(size=count) + 4 * truth),
    }
    summary = dict.fromkeys(["model", "version", "pipeline", "task", "source"], "x") | {"has_labels": True}
    summary |= {"rows": count, "sampled_from": count, "rows_in_training_period": 0, "metrics": judge.measure(answers)}
    assert len(report_page(Evaluation(summary, judge, answers))) < 80_000


def test_what_cannot_be_evaluated_is_explained(command, model):
    write_site(plant('task = "classifier"\ntrees = 2\nlabel = "a > 50"'), healthy(60))
    assert "has not been trained" in command("model", "evaluate", "health", *FILES).err
    model("train", "health", *FILES)
    Path("cut.bundle").write_bytes(Path("m.bundle").read_bytes()[:200])
    for options, words in [
        (["--model", "cut.bundle"], "cut short"),
        (["--rows", "0"], "no rows"),
        (["--label", "machine"], "the model's classes are 0, 1"),
        (["--report", "gateway.toml"], ".html"),
        (["--task", "guessing"], "--task"),
        (["--threshold", "nan"], "must be a number"),
    ]:
        result = command("model", "evaluate", "health", *FILES, *options)
        assert result.status and words in result.err, result.err
