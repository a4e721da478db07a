"""Classifiers and regressors, on simulated rows."""

import json

import numpy as np
import pytest

from gateway.config.training import Train
from gateway.training.acceptance import verdict
from gateway.training.splits import held_out
from tests.training.support import FILES, START, answers, bundle_in, plant, write_rows, write_site

ALGORITHMS = ["forest", "boosting"]
NULLABLE = 'inputs = ["a", "b"]\naccepts_nan = true'
THREE_WAYS = "CASE WHEN a < -0.5 THEN 'low' WHEN a > 0.5 THEN 'high' ELSE 'usual' END"


def scattered(count=400, seed=0):
    dice = np.random.default_rng(seed)
    return [
        {"ts": START + step, "machine": f"m{step % 10}", "a": a, "b": b, "truth": int(a > 0)}
        for step, (a, b) in enumerate(dice.normal(size=(count, 2)).tolist())
    ]


def trees(task, label, algorithm="boosting", more=""):
    return f'task = "{task}"\nlabel = "{label}"\nalgorithm = "{algorithm}"\ntrees = 30\n{more}'


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_one_output_is_the_last_classs_probability_and_training_is_repeatable(model, algorithm):
    write_site(plant(trees("classifier", "truth", algorithm), 'inputs = ["a", "b"]\noutputs = ["risk"]'), scattered())
    assert model("train", "health", *FILES)["metrics"]["average_precision"] > 0.98
    low, high = answers(a=[-1, 1], b=[0, 0])["risk"]
    assert low < 0.1 and high > 0.9
    model("train", "health", *FILES, "--output", "again.bundle")
    assert bundle_in().onnx == bundle_in("again.bundle").onnx


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("label", "kind", "expected"),
    [(THREE_WAYS, "text", ["low", "usual", "high"]), ("10 * (a > -0.5) + 7 * (a > 0.5)", "int", [0, 10, 17])],
)
def test_several_classes(model, command, algorithm, label, kind, expected):
    write_site(plant(trees("classifier", label, algorithm, f'label_type = "{kind}"')), scattered())
    trained = model("train", "health", *FILES)
    assert trained["classes"] == sorted(expected) and trained["metrics"]["accuracy"] > 0.9
    write_rows([{"ts": START, "a": a, "b": 0} for a in (-1, 0, 1)])
    rows = [json.loads(line) for line in command("batch", *FILES, "--output", "health").out.splitlines()]
    assert [row["prediction"] for row in rows] == expected
    assert min(row["probability"] for row in rows) > 0.7


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("meaning", [0, 1])
def test_what_a_null_means_is_learnt(model, algorithm, meaning):
    rows = [row | {"a": None} if row["truth"] == meaning and row["b"] > 0 else row for row in scattered()]
    write_site(plant(trees("classifier", "truth", algorithm), 'inputs = ["a", "b"]\naccepts_nan = true'), rows)
    assert model("train", "health", *FILES)["rows"] == 400
    assert answers(a=[None], b=[1])["prediction"] == [meaning]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_remaining_life_looks_ahead_past_the_rows_that_are_chosen(model, algorithm):
    rows = [
        {"ts": START + step, "machine": f"m{life}", "a": life - step, "b": step}
        for life in range(60, 80)
        for step in range(life + 1)
    ]
    label = "(max(_time) OVER (PARTITION BY machine) - _time) / INTERVAL '1' SECOND"
    train = trees("regressor", label, algorithm, 'split = "machine"\nwhere = "b < 50"')
    write_site(plant(train, 'inputs = ["a"]'), rows)
    trained = model("train", "health", *FILES)
    assert (trained["rows"], trained["held_out_rows"]) == (1_000, 200)
    assert trained["metrics"]["rmse"] < 2
    assert answers(a=[30, 50])["prediction"] == pytest.approx([30, 50], abs=2)


def test_splits_keep_time_and_machines_apart():
    dice = np.random.default_rng(0)
    rows = {"_time": dice.permutation(200), "machine": dice.integers(10, size=200).astype(object)}
    late = held_out(rows, Train(task="anomaly"))
    assert sorted(rows["_time"][late]) == list(range(160, 200))
    some = held_out(rows, Train(task="anomaly", split="machine", holdout=0.3))
    assert len({*rows["machine"][some]}) == 3 and not {*rows["machine"][some]} & {*rows["machine"][~some]}


def test_a_model_that_has_learnt_less_than_the_live_one_is_not_accepted(model):
    write_site(plant(trees("classifier", "truth")), scattered())
    model("train", "health", *FILES)
    write_rows(scattered(seed=1))
    assert model("train", "health", *FILES, "--against-live", "-o", "new.bundle")["accepted"]
    write_rows([row | {"truth": int(row["a"] + 2 * row["b"] > 0)} for row in scattered()[:320]] + scattered()[320:])
    worse = model("train", "health", *FILES, "--against-live", "-o", "new.bundle")
    assert not worse["accepted"] and "worse than the live model's" in worse["why"]


@pytest.mark.parametrize(("rmse", "r2", "is_accepted"), [(10.1, 0.9, True), (10.5, 0.9, False), (5, -0.1, False)])
def test_a_regressor_must_beat_the_mean_and_match_the_live_one(rmse, r2, is_accepted):
    assert verdict("regressor", {"rmse": rmse, "r2": r2}, {"rmse": 10})[0] == is_accepted


@pytest.mark.parametrize(
    ("config", "arguments", "status", "words"),
    [
        (plant(trees("classifier", "1")), [], 1, "every label is 1"),
        (plant(trees("classifier", "NULL")), [], 1, "400 with no label yet"),
        (plant(trees("classifier", "a")), [], 1, '"regressor"'),
        (plant(trees("classifier", "_seq > 390")), [], 1, "apart from the rows that are held out"),
        (plant(trees("classifier", THREE_WAYS)), [], 1, 'label_type = "text"'),
        (plant(trees("classifier", THREE_WAYS), 'inputs = ["a"]\noutputs = ["p"]'), [], 1, "List two names"),
        (plant(trees("regressor", "machine")), [], 1, "a label is 'm0'"),
        (plant(trees("regressor", "json(machine)")), [], 1, "malformed JSON"),
        (plant(trees("regressor", "truht")), [], 2, "Did you mean `truth`?"),
        (plant(trees("regressor", "max(a)")), [], 2, "Add OVER"),
        (plant(trees("regressor", "a), (b")), [], 2, "not one SQL expression"),
        (plant(trees("regressor", "a", more='split = "random"')), [], 2, "no column `random`"),
        (plant(trees("regressor", "a", more='split = "machine"')), ["--where", "machine = 'm1' OR 0"], 1, "40 rows"),
        (plant(trees("regressor", "a", more='split = "truth"')), ["--rows", "truth"], 1, "has one value"),
        (plant(trees("regressor", "a", more='key = "machine"')), [], 2, "`split`"),
        (plant(trees("regressor", "a"), 'inputs = ["machine"]'), [], 2, "is text"),
        (plant(trees("regressor", "a"), 'inputs = ["a"]\noutputs = ["x", "y"]'), [], 2, "one number"),
        (plant(trees("regressor", "a"), ""), [], 2, "`inputs`"),
        (plant('task = "regressor"'), [], 2, "needs a `label`"),
        (plant(trees("regressor", "a"), NULLABLE, sql="SELECT a, NULL AS b FROM readings"), [], 1, "NULL in every row"),
        (plant('task = "anomaly"'), ["--output", "nowhere/m.bundle"], 1, "cannot write"),
        (plant('task = "anomaly"') + "[limits]\nmodel_size = 100", [], 1, "limits.model_size"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_trained_is_explained(command, tmp_path, config, arguments, status, words):
    write_site(config, scattered())
    result = command("model", "train", "health", *FILES, *arguments)
    assert (result.status, result.err.startswith("error: "), words in result.err) == (status, True, True), result.err
    assert not list(tmp_path.glob("*.bundle"))
