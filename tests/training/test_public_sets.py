"""Each public set's recipe, on a tiny simulated folder of the same layout."""

import gzip
import json
import subprocess
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from models.public import cmapss, cwru, fraud, skab
from models.public.workspace import RecipeError, Workspace

EVALUATE = Path(__file__).parents[2] / "models" / "evaluate"
SKAB_HEADER = (
    "datetime;Accelerometer1RMS;Accelerometer2RMS;Current;Pressure;Temperature;Thermocouple;Voltage;Volume Flow RateRMS"
)


def write(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(f"{line}\n" for line in lines).encode()
    file.write_bytes(gzip.compress(text) if file.suffix == ".gz" else text)


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "the {data}").mkdir()
    return folder


@pytest.fixture
def workspace(tmp_path, command, monkeypatch):
    """Its commands run in this process, which is quicker. SKAB's test runs the real thing."""

    def run(_, *arguments):
        result = command(*arguments)
        assert result.status == 0, result.err
        return result.out

    monkeypatch.setattr(Workspace, "_run", run)
    return lambda name: Workspace(name, tmp_path)


def test_skab(data, tmp_path, monkeypatch):
    dice = np.random.default_rng(0)
    for name, flow in (("valve1/0.csv", 30), ("valve2/0.csv", 70)):
        lines = [f"{SKAB_HEADER};anomaly;changepoint\r"]
        for row in range(600):
            values = dice.normal([1, 1, 1, 1, row, row, 230, flow - 5 * (row >= 500)], 0.3)
            time = datetime(2020, 3, 9) + timedelta(seconds=row)
            lines.append(f"{time};{';'.join(map(str, values))};{float(row >= 500)};0.0\r")
        write(data / name, lines)
    write(data / "anomaly-free/anomaly-free.csv", [SKAB_HEADER, "2020-02-08 13:30:47" + ";1" * 8])
    before = set(tmp_path.rglob("*"))
    monkeypatch.setenv("GATEWAY_MODELS__OTHER__PATH", "of a real site")
    done = subprocess.run([EVALUATE, "skab", data], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["files"], found["rows"]) == (2, 400)
    assert found["f1"] > 0.95 and found["false_alarm_rate"] < 0.05
    assert set(tmp_path.rglob("*")) == before


def test_cmapss_with_several_operating_conditions(data, workspace):
    dice = np.random.default_rng(0)

    def engines(lives, left):
        for engine, (life, cut) in enumerate(zip(lives, left, strict=True), 1):
            for cycle in range(1, life - cut + 1):
                altitude = dice.choice([0, 20, 42])
                sensors = dice.normal(500 + 30 * altitude + 10 * np.exp((cycle - life) / 40), 0.1, 21).round(3)
                yield f"{engine} {cycle} {altitude + 0.004} 0.0 100.0 {' '.join(map(str, sensors))}  "

    write(data / "train_FD002.txt", engines([60, 70, 80, 90, 100], [0] * 5))
    write(data / "test_FD002.txt.gz", engines([70, 85, 90], left := [10, 25, 40]))
    write(data / "RUL_FD002.txt", [f"{each} " for each in left])
    found = cmapss.run(workspace("cmapss"), data)
    assert (list(found["sets"]), found["engines"]) == (["FD002"], 3)
    assert found["rmse"] == found["rmse_uncapped"] < 6


def test_nasas_score_is_harder_on_late_predictions():
    assert cmapss.nasa_score(np.array([-13.0, 0, 20])) == pytest.approx(np.e - 1 + np.e**2 - 1)


def test_fraud(data, workspace):
    dice, lines = np.random.default_rng(0), {}
    for number in range(40 * 36):
        time = datetime(2019, 1, 10) + timedelta(days=number / 40)
        terminal, amount = dice.integers(20), dice.uniform(0, 230)
        is_fraud = int(terminal == 0 or amount > 220)
        line = f"{number},{time:%Y-%m-%d %H:%M:%S},{dice.integers(300)},{terminal},{amount:.2f},{is_fraud}"
        lines.setdefault(time.month, ["TRANSACTION_ID,TX_DATETIME,CUSTOMER_ID,TERMINAL_ID,TX_AMOUNT,TX_FRAUD"]).append(
            line
        )
    for month, rows in lines.items():
        write(data / f"transactions-2019-{month:02}.csv.gz", rows)
    found = fraud.run(workspace("fraud"), data, date(2019, 1, 24))
    assert found["train_rows"] == 280 and 200 < found["test_rows"] < 280
    assert found["average_precision"] > 0.9


def test_the_fraud_protocol_drops_known_cards_and_counts_each_catch_once():
    def on(day, card, is_fraud):
        return fraud.Payment(100 * day + ord(card), date(2019, 1, day), card, is_fraud)

    payments = [on(7, "a", True), on(8, "b", True), on(15, "a", False), on(15, "b", False), on(16, "b", False)]
    assert fraud.tested_payments(payments, date(2019, 1, 1)) == [on(15, "b", False)]
    payments = [on(1, "a", True), on(1, "b", False), on(2, "a", True), on(2, "b", False), on(2, "c", True)]
    risks = dict(zip((each.id for each in payments), [0.9, 0.1, 0.9, 0.5, 0.4], strict=True))
    assert fraud.card_precision(payments, risks, checked=1) == 0.5


def test_cwru(data, workspace):
    dice = np.random.default_rng(0)

    def recording(name, hertz, level, rate=12_000):
        times = np.arange(int(rate * 2.3)) / rate
        write(data / name, ["DE", *dice.normal(level * np.sin(2 * np.pi * hertz * times), 0.05).round(4)])

    for rpm in (1730, 1750):
        for fault, hertz in (("IR", 1_000), ("OR6", 3_000)):
            for size in (7, 28):
                recording(f"{rpm}_{fault}_{size}_12k.csv", hertz + rpm / 100, size / 10)
    recording("1750_Normal_48k.csv", 100, 0.1, 48_000)
    found = cwru.run(workspace("cwru"), data)
    assert (list(found["across_loads"]), list(found["unseen_sizes"])) == (["1730 to 1750", "1750 to 1730"], [7, 28])
    assert found["accuracy"] > 0.95 and found["accuracy_unseen_size"] > 0.7


def test_a_faster_recording_loses_only_what_would_alias():
    times = np.arange(48_000) / 48_000
    kept, lost = (cwru.slowed(np.sin(2 * np.pi * hertz * times), 4).std() for hertz in (4_000, 8_000))
    assert kept == pytest.approx(0.707, abs=0.01) and lost < 0.01


@pytest.mark.parametrize("recipe", [skab, cmapss, cwru, fraud])
def test_a_folder_without_the_set_is_explained(data, workspace, recipe):
    with pytest.raises(RecipeError, match=r"\{data\}"):
        recipe.run(workspace(recipe.__name__.split(".")[-1]), data, *[fraud.STANDARD_WEEK] * (recipe is fraud))
