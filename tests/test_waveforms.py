"""Waveform columns and their SQL functions, on simulated signals: against closed forms, and against scipy."""

# ruff: noqa: F811 - fixtures are imported by name
import csv
import json
import math
import re
import sqlite3

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from scipy import signal, stats

from gateway.errors import ConfigError
from gateway.examples.catalog import example_folder
from gateway.sql.functions import add_functions
from gateway.sql.procedure import compile_procedure
from gateway.sql.sandbox import Sandbox
from gateway.waveforms.samples import as_list, pack, unpack
from tests.core.conftest import bench  # noqa: F401 - a fixture
from tests.test_batch import folder  # noqa: F401 - a fixture

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WEAR_MODEL = example_folder("pump") / "wear.onnx"
RATE = 4_096
SECONDS = np.arange(4_096) / RATE
STREAM = """
[streams.blocks]
topic = "blocks"
time = "ts"
fields = { ts = "time", w = "floats", rate = "float", note = "text" }
"""
MEASURES = [
    *("mean(:w)", "rms(:w)", "peak(:w)", "crest_factor(:w)", "kurtosis(:w)", "spectrum(:w)"),
    *("band_energy(:w, 100, 0, 50)", "peak_frequency(:w, 100)", "peak_frequency(:w, 100, 10, 30)"),
    *("envelope(:w, 100, 10, 40)", "envelope_spectrum(:w, 100, 10, 40)"),
]


def value(expression, samples):
    """As a procedure computes it."""
    (statement,) = compile_procedure(f"SELECT {expression} AS it", {"w": "floats"}, Sandbox()).statements
    add_functions(db := sqlite3.connect(":memory:"))
    blob = samples if samples is None or isinstance(samples, bytes) else pack(samples)
    (result,) = db.execute(statement.text, [blob] * len(statement.inputs)).fetchone()
    db.close()
    return unpack(result) if isinstance(result, bytes) else result


def sine(hertz, amplitude=1.0):
    return amplitude * np.sin(2 * np.pi * hertz * SECONDS)


def noise(count, seed=0):
    return (np.random.default_rng([count, seed]).standard_t(5, count) + 9.81).astype(np.float32).astype(float)


def pipeline(sql, rest=""):
    return f'{STREAM}[pipelines.p]\nsql = """{sql}"""\n{rest}'


@pytest.mark.parametrize(
    "given",
    [
        [1, 2.5, None],
        (1, 2.5, math.inf),
        np.array([1, 2.5, np.nan]),
        "[1, 2.5, null]",
        "1,2.5,nan,",
        " 1 25e-1 -inf",
        "1; 2.5;NaN",
    ],
    ids=str,
)
def test_spellings_of_a_waveform(given):
    assert pack(given) == bytes.fromhex("0000803f 00002040 0000c07f")


@pytest.mark.parametrize(
    "given",
    [
        5,
        None,
        {},
        b"1234",
        [True],
        [[1]],
        ["1"],
        [1e39],
        [10**400],
        "1e999",
        "",
        "1,,2",
        "1,5;2,5",
        "[1",
        "1_0",
        "[[1]]",
        np.zeros((2, 2)),
        np.array([True]),
        np.array([1j]),
    ],
    ids=lambda given: repr(given)[:20],
)
def test_what_is_no_waveform(given):
    with pytest.raises(ValueError, match=r"number|too large"):
        pack(given)


def test_samples_are_shown_in_their_shortest_form():
    assert as_list(pack([0.1, -1e-20, 16_777_216, 0, None])) == [0.1, -1e-20, 16_777_216, 0, None]
    rng = np.random.default_rng(1)
    for blob in (rng.bytes(80_000), pack(rng.normal(size=20_000))):
        assert as_list(blob) == [float(str(each)) if np.isfinite(each) else None for each in unpack(blob)]


def test_a_sine_on_top_of_gravity():
    wave = 9.81 + sine(128, 2)
    expected = {
        "mean(:w)": 9.81,
        "rms(:w)": math.sqrt(2),
        "peak(:w)": 2,
        "crest_factor(:w)": math.sqrt(2),
        "kurtosis(:w)": -1.5,
        "band_energy(:w, 4096, 120, 136)": 2,
        "band_energy(:w, 4096, 0, 120)": 0,
        "peak_frequency(:w, 4096)": 128,
        "sample_at(spectrum(:w), 128)": 2,
        "sample_count(spectrum(:w))": 2_049,
    }
    assert {each: value(each, wave) for each in expected} == pytest.approx(expected, abs=1e-5)


def test_impulses():
    wave, share = np.tile([1.0, *[0] * 63], 16), 1 / 64
    assert value("crest_factor(:w)", wave) == pytest.approx(math.sqrt(63))
    assert value("kurtosis(:w)", wave) == pytest.approx(1 / (share * (1 - share)) - 6)


def test_the_envelope_finds_a_modulation_that_the_spectrum_lacks():
    wave = (1 + sine(37, 0.5)) * sine(1_200) + sine(25, 10)
    assert value("envelope(:w, 4096, 1000, 1400)", wave) == pytest.approx(1 + sine(37, 0.5), abs=1e-4)
    assert value("envelope_spectrum(:w, 4096, 1000, 1400)", wave)[37] == pytest.approx(0.5, abs=1e-4)
    assert value("peak_frequency(envelope(:w, 4096, 1000, 1400), 4096)", wave) == pytest.approx(37, abs=1e-3)
    assert value("band_energy(envelope(:w, 4096, 1000, 1400), 4096, 30, 44)", wave) == pytest.approx(0.125, abs=1e-4)
    assert value("spectrum(:w)", wave)[37] < 1e-4


@pytest.mark.parametrize("hertz", [100.25, 100.5, 777.9])
def test_a_peak_between_two_lines(hertz):
    assert value("peak_frequency(:w, 4096, 50, 1000)", sine(hertz) + sine(20, 5)) == pytest.approx(hertz, abs=0.001)


@pytest.mark.parametrize("count", [16, 255, 256, 1_000, 16_384])
def test_against_scipy(count):
    wave = noise(count)
    assert value("rms(:w)", wave) == pytest.approx(stats.tstd(wave, ddof=0))
    assert value("kurtosis(:w)", wave) == pytest.approx(stats.kurtosis(wave))

    hertz, powers = signal.periodogram(wave, 1_000, "hann", scaling="spectrum")
    amplitudes = np.sqrt(powers * np.where((hertz > 0) & (hertz < 499.999), 2, 1))
    assert value("spectrum(:w)", wave) == pytest.approx(amplitudes, rel=1e-5)
    share = powers[(hertz > 124.999) & (hertz < 374.999)].sum() / powers.sum()
    assert value("band_energy(:w, 1000, 125, 375)", wave) == pytest.approx(share * wave.var())
    bands = [value(f"band_energy(:w, 1000, {low}, {low + 125})", wave) for low in range(0, 500, 125)]
    assert sum(bands) == pytest.approx(wave.var(), rel=1e-12)

    passed = np.fft.irfft(np.fft.rfft(wave) * (hertz > 124.999), count)
    envelope = np.abs(signal.hilbert(passed))
    assert value("envelope(:w, 1000, 125, 9999)", wave) == pytest.approx(envelope, rel=1e-5)
    _, powers = signal.periodogram(envelope, 1_000, "hann", scaling="spectrum")
    found = value("envelope_spectrum(:w, 1000, 125, 500)", wave)
    assert found[1:-1] == pytest.approx(np.sqrt(2 * powers[1:-1]), abs=1e-6)


def test_single_samples():
    found = [value(f"sample_at(:w, {at})", [0.1, None, 3]) for at in (0, 1, 2.0, 3, -1, -3, -4, "NULL")]
    assert found == [0.1, None, 3, None, 3, 0.1, None, None]
    assert [value("sample_count(:w)", each) for each in ([], [1, None], None)] == [0, 2, None]
    assert value("rms(floats('[1, 3]'))", None) == 1


@pytest.mark.parametrize("samples", [None, [], [1, 2, None, 4, 5]])
def test_nothing_is_measured_in_a_missing_empty_or_broken_waveform(samples):
    assert [value(each, samples) for each in MEASURES] == [None] * len(MEASURES)


def test_a_stuck_sensor():
    found = [value(each, [0.1] * 100) for each in MEASURES]
    assert [each.max() if isinstance(each, np.ndarray) else each for each in found[1:]] == [
        0,
        0,
        None,
        None,
        0,
        0,
        None,
        None,
        0,
        0,
    ]


def test_short_and_extreme_waveforms_give_a_number_or_null():
    rng = np.random.default_rng(2)
    for count in range(1, 9):
        for samples in (rng.choice([-3.4e38, 3.4e38], count), rng.choice([0, 1e-45], count), rng.bytes(4 * count)):
            for result in (value(each, samples) for each in MEASURES):
                assert result is None or not np.isinf(result).any()


def test_the_functions_of_a_row_share_one_fft(monkeypatch):
    calls, rfft = [], np.fft.rfft
    monkeypatch.setattr(np.fft, "rfft", lambda samples: calls.append(1) or rfft(samples))
    value("band_energy(:w, 10, 0, 1) + band_energy(:w, 10, 1, 2) + peak_frequency(:w, 10)", noise(64, seed=7))
    assert len(calls) == 1


def test_kurtosis_of_samples_and_of_rows_in_any_batching_and_across_a_restart(bench):
    config = pipeline(
        """SELECT kurtosis(w) AS own, avg(KURTOSIS(w)) OVER three AS usual, kurtosis(rms(w)) OVER three AS of_rows,
                  lag(w) OVER three AS before, kurtosis(lag(w) OVER three) AS own_before, count(w) OVER three AS n,
                  latest(spectrum(w), INTERVAL '1' DAY) OVER three AS lines
           FROM blocks WHERE kurtosis(w) > -3 WINDOW three AS (ROWS 2 PRECEDING)""",
        """[pipelines.grouped]
        sql = "SELECT note, max(kurtosis(w)) AS worst, kurtosis(last(w)) AS own, first(w) AS w FROM blocks GROUP BY 1"
        [pipelines.inner]
        sql = "SELECT own FROM (SELECT kurtosis(w) AS own FROM blocks)"
        """,
    )
    waves = [noise(64, seed) for seed in range(6)]
    events = [{"ts": 1_767_225_600 + at, "w": wave.tolist()} for at, wave in enumerate(waves)]
    together, singly = bench(config), bench(config)
    together.feed(*events)
    for event in events:
        singly.feed(event)
        singly.restart()
    for table in ("p", "grouped", "inner"):
        assert together.dicts(f"`{table}`") == singly.dicts(f"`{table}`")
    own, last = stats.kurtosis(waves, axis=1), together.dicts("p")[-1]
    assert together.column("SELECT own FROM `inner`") == pytest.approx(own)
    assert [last["own"], last["usual"], last["own_before"], last["n"]] == pytest.approx(
        [own[5], own[3:].mean(), own[4], 3]
    )
    assert last["of_rows"] == pytest.approx(stats.kurtosis(np.std(waves[3:], axis=1)))
    assert last["before"] == pack(waves[4])
    assert together.rows("SELECT worst, own, w FROM grouped") == [
        (pytest.approx(own.max()), pytest.approx(own[5]), pack(waves[0]))
    ]


def test_conditions_procedures_tables_timers_and_publishing(bench):
    site = bench(
        pipeline(
            "SELECT note, w FROM blocks",
            """procedure = '''
            INSERT OR IGNORE INTO first_seen VALUES (:note, :w);
            SELECT w AS reference, rms(:w) / rms(w) AS growth, kurtosis(w) AS k FROM first_seen WHERE note = :note'''
            alarm = { when = "kurtosis(w) > -1.5" }
            publish = [{ topic = "out", when = "peak(w) > 1" }, { topic = "text", payload = '{"w": {w}}' }]
            [tables.first_seen]
            columns = "note TEXT PRIMARY KEY, w FLOATS"
            [pipelines.report]
            every = "1s"
            sql = "SELECT min(kurtosis(w)) AS lowest FROM blocks"
            """,
        )
    )
    site.feed({"note": "a", "w": [0.1, -0.1]}, {"note": "a", "w": [0, 0, 0, 4]})
    site.wait(1.5)
    (out,) = [json.loads(payload) for topic, payload in site.published if topic == "out"]
    assert (out["w"], out["reference"], out["k"]) == ([0, 0, 0, 4], [0.1, -0.1], -2)
    assert out["growth"] == pytest.approx(10 * math.sqrt(3))
    assert ("text", '{"w": [0.1,-0.1]}') in site.published
    assert site.column("SELECT count(*) FROM alarms") == [1]
    assert site.column("SELECT DISTINCT lowest FROM report") == [-2]


def test_a_bad_argument_rejects_only_its_event_and_says_why(bench):
    site = bench(pipeline("SELECT band_energy(w, rate, 10, 20) AS e, rms(json_extract(note, '$')) AS r FROM blocks"))
    wave = noise(64).tolist()
    site.feed(*({"w": wave, "rate": rate} for rate in (100, 0, 15, None)), {"note": "7"})
    assert [each is None for each in site.column("SELECT e FROM p")] == [False, True]
    causes = ["band_energy(): `rate` is 0", "reach only 7.5 Hz", "rms(): 7 is not a waveform"]
    assert all(cause in reason for cause, reason in zip(causes, site.reasons(), strict=True))


MISTAKES = {
    "rms(rate)": "rms() takes a waveform, but `rate` is float",
    "mean(rate) OVER ()": "write avg()",
    "band_energy(w, 1, 2)": "band_energy(waveform, rate, low, high)",
    "band_energy(w, -1, 2, 3)": "`rate` is -1",
    "band_energy(w, rate, 30, 20)": "the band ends at 20 Hz",
    "envelope(w, 100, 60, 70)": "reach only 50 Hz",
    "peak_frequency(w, note)": "takes a number for `rate`",
    "sample_at(w, 1.5)": "not a whole number",
    "kurtosis(w) OVER ()": "avg(kurtosis(…))",
    "avg(w) OVER ()": "`w` is a waveform, so cannot be given to avg()",
    "max(spectrum(w))": "cannot be given to max()",
    "count(DISTINCT w)": "count(DISTINCT",
    "abs(lag(w) OVER ())": "cannot be given to abs()",
    "w * 9.81": "cannot stand for a number",
    "(w) > 3": "cannot stand for a number",
    "coalesce(w, 0)": "mixed with int",
    "CASE WHEN rate THEN w ELSE 'none' END": "mixed with text",
    "count(*) OVER (PARTITION BY w)": "cannot be a key",
    "count(*) OVER (ORDER BY w)": "order a window",
}


@pytest.mark.parametrize("expression", MISTAKES)
def test_mistakes_are_found_before_any_event(bench, expression):
    with pytest.raises(ConfigError, match=re.escape(MISTAKES[expression])):
        bench(pipeline(f"SELECT {expression} AS it FROM blocks"))


@pytest.mark.parametrize("key", ["w", "1"])
def test_a_waveform_is_no_group_key(bench, key):
    with pytest.raises(ConfigError, match="cannot be a key"):
        bench(pipeline(f"SELECT w, count(*) AS n FROM blocks GROUP BY {key}"))


@pytest.mark.parametrize(
    "stage",
    [
        'publish = "out/{w}"',
        'alarm = { when = "rms(w) > 1", key = "w" }',
        'pattern = { key = "w", within = "1m", steps = [{ when = "rms(w) > 1" }, { when = "rms(w) > 2" }] }',
        f"model = 'm'\n[models.m]\npath = '{WEAR_MODEL}'\ninputs = {['w'] * 5}\noutputs = ['risk']",
    ],
    ids=["topic", "alarm", "pattern", "model"],
)
def test_stages_that_need_a_single_value(bench, stage):
    with pytest.raises(ConfigError, match="`w` is a waveform, so cannot be"):
        bench(pipeline("SELECT w FROM blocks", stage))


def test_python_is_handed_an_array(bench, tmp_path):
    (tmp_path / "code.py").write_text("def run(row, db):\n    return {'top': row.w.max()}\n")
    rest = 'procedure = "../code.py:run"\nreturns = { top = "float" }\ncolumns = ["top"]'
    site = bench(pipeline("SELECT w FROM blocks", rest))
    site.feed({"w": [1, 5, 2]})
    assert site.column("SELECT top FROM p") == [5]


def test_waveforms_can_be_chosen_and_compared(bench):
    site = bench(
        pipeline(
            """SELECT w = lag(w) OVER () AS is_stuck, rms(iif(rate > 1, w, NULL)) AS fast,
                      CASE WHEN w IS NULL THEN floats('0') ELSE coalesce(lag(w) OVER (), w) END AS chosen
               FROM blocks WHERE w IS NOT NULL""",
            'publish = "out"',
        )
    )
    site.feed({"w": [1, 3], "rate": 2}, {}, {"w": [1, 3]})
    assert [json.loads(payload) for _, payload in site.published] == [
        {"is_stuck": None, "fast": 1, "chosen": [1, 3]},
        {"is_stuck": True, "fast": None, "chosen": [1, 3]},
    ]


def test_python_stores_reads_and_returns_arrays(bench, tmp_path):
    (tmp_path / "code.py").write_text(
        "import numpy\n"
        "def run(row, db):\n"
        "    db.execute('INSERT INTO kept VALUES (?, ?)', [numpy.array([1.0, 3.0]), numpy.float32(2)])\n"
        "    db.value('SELECT band_energy(w, :rate, 0, 1) FROM kept', row)\n"
        "    kept = db.one('SELECT w, gain FROM kept')\n"
        "    return {'scaled': kept.w * kept.gain}\n"
    )
    rest = """procedure = "../code.py:run"
        returns = { scaled = "floats" }
        [tables.kept]
        columns = "w FLOATS, gain REAL"
        """
    site = bench(pipeline("SELECT rate FROM blocks", rest))
    site.feed({"rate": 10}, {"rate": -1})
    assert site.column("SELECT scaled FROM p") == [pack([2, 6])]
    assert "band_energy(): `rate` is -1" in site.reasons()[0]


def test_http_and_the_sql_command(start):
    gateway = start(pipeline("SELECT w, peak(w) AS top FROM blocks"))
    wave = [0.1, None, *range(8)]
    status, answer = gateway.post("blocks", {"w": wave})
    assert (status, answer) == (200, {"p": [{"w": wave, "top": None}]})
    gateway.post("blocks", {"w": [-1, 1]})
    assert gateway.sql("SELECT avg(kurtosis(w)), kurtosis(_seq) FROM blocks") == [(-2, -2)]
    assert json.loads(gateway.cli("sql", "--json", "SELECT w FROM p LIMIT 1").stdout) == {"w": wave}
    assert "[0.1,null,0.0,1.0,2.0,3.0,…] (10 samples)" in gateway.cli("sql", "SELECT w FROM p").stdout
    for query, cause in {
        "SELECT sum(w) FROM p": "`w` is a waveform",
        "SELECT peak_frequency(w, 1 - _seq) FROM p": "peak_frequency(): `rate` is 0",
        "SELECT kurtosis(x'00000000')": "kurtosis(): it takes numbers",
    }.items():
        with pytest.raises(RuntimeError, match=re.escape(cause)):
            gateway.sql(query)


WAVES = [[0.1, -2.5], [1.0, None], [], None, [7.0]]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "tsv", "parquet"])
def test_a_batch_reads_what_it_wrote(folder, ending):
    folder.write("gateway.toml", pipeline("SELECT ts, w FROM blocks"))
    folder.write("in.jsonl", "".join(json.dumps({"ts": 1_767_225_600, "w": wave}) + "\n" for wave in WAVES))
    folder.run(f"--input blocks=in.jsonl --output p=out.{ending}")
    assert [row["w"] for row in folder.run(f"--input blocks=out.{ending} --output p")] == WAVES
    if ending == "parquet":
        column = pyarrow.parquet.read_table("out.parquet")["w"]
        assert (column.type.value_type, column[1].as_py()) == (pyarrow.float32(), [1, None])
    if ending == "csv":
        with (folder.path / "out.csv").open() as file:
            assert [json.loads(row["w"] or "null") for row in csv.DictReader(file)] == WAVES


def test_cells_of_samples_in_a_batch_and_in_a_table(folder):
    folder.write("gateway.toml", pipeline("SELECT w FROM blocks", '[tables.t]\ncolumns = "w FLOATS"\nload = "t.csv"'))
    folder.write("t.csv", "w\n5\n6\n")
    folder.write("in.csv", "ts|rate|w\n1767225600|1,5|1,5;2\n1767225601|2|3 4\n1767225602|2|#N/A\n1767225603|2|1 x\n")
    assert folder.run("--input blocks=in.csv --output p") == [{"w": [1.5, 2]}, {"w": [3, 4]}, {"w": None}]
    assert "`w`" in folder.errors
    assert folder.run("--input blocks=in.csv --output p", where="kurtosis(w) < 0 AND mean(w) > 3") == [{"w": [3, 4]}]
    assert folder.run("--input blocks=in.csv --output t") == [{"w": [5]}, {"w": [6]}]
