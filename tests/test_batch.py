"""`gateway batch`, on simulated files."""

import csv
import gzip
import json
import os
import pty
import random
import signal
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from gateway.cli import batch as command
from gateway.cli.main import app
from gateway.errors import ConfigError, GatewayError
from gateway.files.patterns import captured_names, find_files
from hil.harness import wait_until

T0 = 1_715_212_800  # 2024-05-09
SALES = """
[streams.sales]
topic = "sales/{client}"
time = "ts"
fields = { ts = "time", amount = "float", shop = "int", paid = "bool" }

[tables.shops]
columns = "shop INTEGER PRIMARY KEY, town TEXT NOT NULL"

[pipelines.each]
sql = "SELECT client, ts, amount, paid, count(*) OVER (PARTITION BY client) AS nth FROM sales"

[pipelines.totals]
sql = "SELECT shop, sum(amount) AS total FROM sales GROUP BY shop"

[pipelines.hourly]
sql = "SELECT client, window_start, count(*) AS n FROM sales GROUP BY client, tumble(ts, INTERVAL '1' HOUR)"

[pipelines.towns]
sql = "SELECT town, amount FROM sales JOIN shops USING (shop)"
"""
HEADER = "client,ts,amount,shop,paid\n"
ROWS = HEADER + "a,2024-05-09 00:10:00,1.5,10,1\nb,2024-05-09 00:20:00,-2,9,0\na,2024-05-09 01:10:00,4,10,1\n"
EACH = [
    {"client": "a", "ts": "2024-05-09T00:10:00Z", "amount": 1.5, "paid": True, "nth": 1},
    {"client": "b", "ts": "2024-05-09T00:20:00Z", "amount": -2.0, "paid": False, "nth": 1},
    {"client": "a", "ts": "2024-05-09T01:10:00Z", "amount": 4.0, "paid": True, "nth": 2},
]


class Folder:
    """A site, and the command run in this process."""

    def __init__(self, path):
        self.path, self.errors = path, ""
        self.write("gateway.toml", SALES)
        self.write("sales.csv", ROWS)

    def write(self, name, content):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def run(self, arguments, where=None):
        words = ["batch", *arguments.split(), *(["--where", where] if where else [])]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        self.errors = result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "prepare_process", lambda: None)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    yield Folder(tmp_path)
    assert not list((tmp_path / "scratch").iterdir())
    assert not list(tmp_path.glob(".*.tmp"))
    assert not (tmp_path / "data").exists()


def test_logs_windows_and_groups(folder):
    assert folder.run("--input sales=sales.csv --output each") == EACH
    assert folder.run("--input sales=sales.csv --output totals") == [
        {"shop": 9, "total": -2},
        {"shop": 10, "total": 5.5},
    ]
    hourly = folder.run("--input sales=sales.csv --output hourly")
    assert sorted((row["client"], row["window_start"][11:13]) for row in hourly) == [
        ("a", "00"),
        ("a", "01"),
        ("b", "00"),
    ]
    assert folder.errors == ""


def test_a_table_is_loaded_first_and_in_place_of_its_own_file(folder):
    folder.write("gateway.toml", SALES.replace('NOT NULL"', 'NOT NULL"\nload = "own.csv"'))
    folder.write("own.csv", "shop,town\n9,Ely\n")
    folder.write("shops.csv", "Town;Shop\nYork;10\nBath;2\n")
    assert folder.run("--input sales=sales.csv --output towns") == [{"town": "Ely", "amount": -2}]
    both = "--input sales=sales.csv shops=shops.csv"
    assert [row["town"] for row in folder.run(f"{both} --output towns")] == ["York", "York"]
    assert [row["shop"] for row in folder.run(f"{both} --output shops")] == [2, 10]


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "new/out.tsv.gz", "out.jsonl.gz"])
def test_what_it_writes_it_reads(folder, name):
    assert folder.run(f"--input sales=sales.csv --output sales={name}") == []
    assert folder.run(f"--input sales={name} --output each") == EACH


def test_parquet_output_is_typed_even_when_empty(folder):
    for where, count in [("amount > 0", 2), ("amount > 9", 0)]:
        folder.run("--input sales=sales.csv --output each=out.parquet", where)
        table = pyarrow.parquet.read_table("out.parquet")
        assert list(map(str, table.schema.types)) == ["string", "timestamp[us, tz=UTC]", "double", "bool", "int64"]
        assert table.num_rows == count


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (pyarrow.array([datetime(2024, 5, 9, 2)], pyarrow.timestamp("ns")), "2024-05-09T00:00:00Z"),
        (pyarrow.array([datetime(2024, 5, 9, 2, tzinfo=UTC)], pyarrow.timestamp("ms", "UTC")), "2024-05-09T02:00:00Z"),
        (pyarrow.array([datetime(1971, 1, 1, tzinfo=UTC)]), "1971-01-01T00:00:00Z"),
        (pyarrow.array([date(2024, 5, 9)]), "2024-05-08T22:00:00Z"),
    ],
)
def test_parquet_types(folder, times, expected):
    fields = 'ts = { type = "time", zone = "Europe/Berlin" }, a = "float", b = "float", c = "text"'
    folder.write("gateway.toml", f'[streams.s]\nfields = {{ {fields}, d = {{ type = "int", path = "e.f" }} }}')
    columns = {
        "TS": times,
        "a": [Decimal("1.10")],
        "b": pyarrow.array([0.1], pyarrow.float32()),
        "c": pyarrow.array(["x"]).dictionary_encode(),
        "e": [{"f": 3}],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "in.parquet")
    folder.write("in.parquet.gz", gzip.compress((folder.path / "in.parquet").read_bytes()))
    assert folder.run("--input s=in.* --output s") == [{"ts": expected, "a": 1.1, "b": 0.1, "c": "x", "d": 3}] * 2


def test_text_stays_text_in_a_spreadsheet(folder):
    names = ["=1+1", "+a", "-b", "@c", "\td", " =e", 'f,"=g"\n']
    folder.write("in.jsonl", "".join(json.dumps({"client": name, "ts": T0, "amount": -1.5}) + "\n" for name in names))
    folder.run("--input sales=in.jsonl --output each=out.csv")
    with (folder.path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["client"] for row in rows] == ["'" + name for name in names[:-1]] + names[-1:]
    assert {row["amount"] for row in rows} == {"-1.5"}


@pytest.fixture
def lake(folder):
    places = ["08/month=05/client=a%2Fb", "09/month=05/client=c", "09/month=06/client=__HIVE_DEFAULT_PARTITION__"]
    for number, place in enumerate(places, 1):
        folder.write(f"lake/date=2024-05-{place}/part-0.csv", f"ts,amount,shop,paid\n{T0 + number},{number},1,1\n")
    for litter in ["_SUCCESS", ".part-0.csv.crc", "_temporary/0/part-1.csv", "date=2024-05-08/.DS_Store"]:
        folder.write(f"lake/{litter}", "not data")
    return folder


def test_partitions_fill_fields(lake):
    for path in ["lake", "lake/date=*", "lake/**/*"]:
        assert [row["client"] for row in lake.run(f"--input sales={path} --output each")] == ["a/b", "c", None]


@pytest.mark.parametrize(
    ("where", "amounts", "opened"),
    [
        ("date >= '2024-05-09'", [2, 3], [2, 3]),
        ("month = 5 AND amount > 1", [2], [1, 2]),
        ("month = '05' AND amount BETWEEN 0 AND 1", [1], [1, 2]),
        ("month = 6 OR amount = 1", [1, 3], [1, 2, 3]),
        ("NOT (month = 5 AND amount = 1)", [2, 3], [1, 2, 3]),
        ("NOT (month = 5 OR amount = 1)", [3], [3]),
        ("client IS NULL AND amount IS NOT NULL", [3], [3]),
        ("Client NOT IN ('c') AND amount NOT IN (7) -- remark", [1], [1]),
        ("ts >= '2024-05-09 00:00:02' AND date LIKE '%-09'", [2, 3], [2, 3]),
        ("date = '2030-01-01'", [], []),
    ],
)
def test_where_opens_only_partitions_that_may_match(lake, where, amounts, opened):
    for number, file in enumerate(sorted(lake.path.glob("lake/date=*/*/*/part-0.csv")), 1):
        if number not in opened:
            file.write_bytes(b"\x1f\x8bdamaged")
    assert [row["amount"] for row in lake.run("--input sales=lake --output each", where)] == amounts


@pytest.mark.parametrize("pattern", ["lake", "lake/b/1.csv", "lake/b/*.csv", "lake/**/*.csv", "lake/{client}/1.csv"])
def test_a_folder_that_may_not_be_read_is_not_passed_over(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    for name, mode in {"a": 0o755, "b": 0, "_marks": 0, "lost+found": 0}.items():
        (tmp_path / "lake" / name).mkdir(parents=True)
        (tmp_path / "lake" / name / "1.csv").write_text(ROWS)
        (tmp_path / "lake" / name).chmod(mode)

    def find_without_root():
        user = os.geteuid()
        os.seteuid(user or 65534)
        try:
            return captured_names(pattern), find_files(pattern)
        finally:
            os.seteuid(user)

    with pytest.raises(GatewayError, match=r"lake/b\S* cannot be read: Permission denied\s+Run this with sudo"):
        find_without_root()
    (tmp_path / "lake" / "b").chmod(0o755)
    assert find_without_root()[1][-1][0].parts == ("lake", "b", "1.csv")


def test_bad_and_late_rows_are_told_with_their_lines(folder):
    folder.write("sales.csv", ROWS + "a,2024-05-09 01:11:00,lots,1,1\n\na,short\na,2024-05-09 00:30:00,1,1,1\n")
    rejects = folder.run("--input sales=sales.csv --output rejects --output _late=late.jsonl")
    assert [row["reason"] for row in rejects] == [
        'field `amount`: "lots" is not a number',
        "the row has 2 cells, not 5",
    ]
    assert rejects[1]["payload"] == "a,short"
    bad, short, late, fix = folder.errors.splitlines()
    assert bad.endswith("(sales.csv:5)") and short.endswith("(sales.csv:7)")
    assert late.startswith("1 late: in `hourly`") and late.endswith("(sales.csv:8)") and "lateness" in fix
    assert json.loads((folder.path / "late.jsonl").read_text())["_time"] == "2024-05-09T00:30:00Z"


@pytest.mark.parametrize(
    ("arguments", "where", "message"),
    [
        ("--input sale=sales.csv --output each", None, "Did you mean `sales`"),
        ("--input sales.csv --output each", None, "does not name a stream"),
        ("--input sales=none.csv --output each", None, "no file matches"),
        ("--input sales=sales.csv --output total", None, "Did you mean `totals`"),
        ("--input sales=sales.csv --output each totals", None, "--output before each"),
        ("--input sales=sales.csv --output each=out.xlsx", None, "does not tell its format"),
        ("--input sales=sales.csv --output each=./sales.csv", None, "also an input"),
        ("--input sales=sales.csv --output each --output totals", None, "two outputs go to standard output"),
        ("--input sales=sales.csv --output each", "amont > 1", "Did you mean `amount`"),
        ("--input sales=sales.csv --output each", "amount >", "syntax error"),
        ("--input sales=sales.csv --output each", "sum(amount) > 1", "sees only its row"),
    ],
)
def test_bad_usage(folder, arguments, where, message):
    with pytest.raises(ConfigError, match=message):
        folder.run(arguments, where)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"PAR1\x15\x00", "cannot be read as Parquet"), (gzip.compress(ROWS.encode())[:-12], "cannot be read")],
    ids=["parquet", "gzip"],
)
def test_a_failure_leaves_the_old_output(folder, content, message):
    folder.write("damaged", content)
    folder.write("out.csv", "old")
    with pytest.raises(GatewayError, match=message):
        folder.run("--input sales=damaged --output each=out.csv")
    assert (folder.path / "out.csv").read_text() == "old"


def test_timers_and_silence_follow_event_time(folder):
    folder.write(
        "gateway.toml",
        """
        [streams.beats]
        time = "ts"
        fields = { ts = "time", device = "text" }
        [pipelines.heard]
        sql = "SELECT device FROM beats"
        alarm = { key = "device", silent = "100s" }
        [pipelines.so_far]
        every = "2m"
        sql = "SELECT now() AS at, count(*) AS n FROM beats"
        """,
    )
    beats = [(at, "a") for at in range(0, 300, 10)] + [(0, "b"), (50, "b"), (250, "b"), (610, "a")]
    lines = [f"{T0 + at},{device}\n" for at, device in sorted(beats)]
    lines.insert(3, f"{T0 * 2},a\n")  # a wild clock moves nothing on
    folder.write("beats.csv", "ts,device\n" + "".join(lines))
    assert [row["n"] for row in folder.run("--input beats=beats.csv --output so_far")] == [15, 27, 34, 34, 34]
    alarms = folder.run("--input beats=beats.csv --output alarms")
    assert [(row["key"], row["raised_at"][14:19], (row["cleared_at"] or "")[14:19]) for row in alarms] == [
        ("b", "02:30", "04:10"),
        ("b", "05:50", ""),
        ("a", "06:30", "10:10"),
    ]


def test_delay_postpones_a_stream(folder):
    stream = 'time = "ts"\nfields = { ts = "time" }'
    sql = "SELECT 'a' AS s FROM a UNION ALL SELECT 'b' AS s FROM b"
    folder.write(
        "gateway.toml", f'[streams.a]\n{stream}\n[streams.b]\n{stream}\n[pipelines.p]\nsql = "SELECT s FROM ({sql})"'
    )
    folder.write("a.csv", f"ts\n{T0}\n{T0 + 20}\n")
    folder.write("b.csv", f"ts\n{T0 + 10}\n{T0 + 30}\n")
    for delay, order in [("0", "abab"), ("25s", "baba"), ("1d", "bbaa")]:
        assert "".join(row["s"] for row in folder.run(f"--input a=a.csv b=b.csv --delay a={delay} --output p")) == order


def test_on_a_terminal_it_shows_progress_and_a_signal_leaves_nothing(folder):
    folder.write("long.csv", HEADER + "".join(f"a,{T0 + at},1,1,1\n" for at in range(20_000)))
    ours, theirs = pty.openpty()
    arguments = ["batch", "--input", "sales=long.csv", "--output", "each", "--output", "totals=out.csv"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-m", "gateway", *arguments], stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        # It cannot end while most of its output is unread.
        for _ in range(5_000):
            process.stdout.readline()
        shown = b""
        while b" rows" not in shown:
            shown += os.read(ours, 4_096)
        process.send_signal(signal.SIGTERM)
        process.stdout.read()
    os.close(ours)
    assert process.returncode != 0 and b"%" in shown
    assert not (folder.path / "out.csv").exists()


def test_batch_equals_live(start):
    gateway = start(
        """
        [streams.payments]
        topic = "pay/{card}"
        time = "ts"
        lateness = "30s"
        idle = "2s"
        fields = { ts = "time", amount = "int" }
        [tables.spent]
        columns = "card TEXT PRIMARY KEY, total INTEGER CHECK (total < 30000)"
        [pipelines.decide]
        sql = '''SELECT card, ts, amount,
                 avg(amount) OVER (PARTITION BY card ORDER BY ts RANGE INTERVAL '1' MINUTE PRECEDING) AS usual
                 FROM payments'''
        procedure = "INSERT INTO spent VALUES (:card, :amount) ON CONFLICT DO UPDATE SET total = total + :amount"
        alarm = { key = "card", when = "usual > 60", clear = "usual < 45" }
        [pipelines.minutes]
        sql = '''SELECT card, window_start, sum(amount) AS total FROM payments
                 GROUP BY card, hop(ts, INTERVAL '1' MINUTE, INTERVAL '5' MINUTE)'''
        """
    )
    chance, file = random.Random(1), gateway.folder / "payments.csv"
    rows = (f"c{chance.randrange(4)},{T0 + at + chance.randrange(20)},{chance.randrange(100)}\n" for at in range(2_500))
    file.write_text("card,ts,amount\n" + "".join(rows))
    queries = {
        "decide": "SELECT card, ts, amount, usual, ok, reason FROM decide ORDER BY _seq",
        "spent": "SELECT * FROM spent ORDER BY card",
        "alarms": "SELECT name, key, severity, raised_at, cleared_at, acknowledged_at FROM alarms ORDER BY _seq",
        "minutes": "SELECT card, window_start, total FROM minutes ORDER BY 1, 2",
    }
    outputs = [f"--output={name}={gateway.folder / name}.jsonl" for name in queries]
    for arguments in (["replay", f"payments={file}"], ["batch", f"--input=payments={file}", *outputs]):
        result = gateway.cli(*arguments)
        assert (result.returncode, result.stderr) == (0, "")
    batch = {}
    for name in queries:
        lines = map(json.loads, (gateway.folder / f"{name}.jsonl").read_text().splitlines())
        batch[name] = [tuple(value for key, value in row.items() if key != "_seq") for row in lines]
    batch["minutes"].sort()
    wait_until(lambda: len(gateway.sql(queries["minutes"])) >= len(batch["minutes"]), "idle windows to close")
    assert batch == {name: gateway.sql(query) for name, query in queries.items()}
    assert len(batch["alarms"]) > 3 and {row[4] for row in batch["decide"]} == {True, False}
