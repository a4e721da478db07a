"""The site's description, a key's history, the rejects, and why an alarm was raised."""

import random
import socket
import sqlite3
from contextlib import closing
from urllib.parse import quote

import pytest

from gateway.store.scan import Scan
from hil.harness import Gateway, wait_until
from tests.rules.support import get, refusal

SITE = """
[streams.readings]
topic = "plant/{motor}/reading"
time = "ts"
fields = { ts = "time", line = "int", degrees = "float", running = "bool", wave = "floats" }

[streams.other]
fields = { n = "int" }

[tables.motors]
columns = "line INTEGER, motor TEXT, PRIMARY KEY (motor, line)"

[pipelines.watch]
sql = "SELECT motor, line, degrees, running, degrees * 2 AS twice FROM readings"
columns = ["motor", "line", "degrees", "running"]
alarm = [
  { name = "hot", key = "motor", when = "degrees > 90", clear = "degrees < 80", severity = "critical" },
  { name = "long", key = ["motor", "line"], when = "degrees > 50", hold = "90s" },
  { name = "brief", key = "motor", when = "degrees < -10 AND twice < 0", hold = "1ms" },
]

[pipelines.totals]
sql = "SELECT line, count(*) AS n FROM readings GROUP BY line"
"""
ODD = "a&b=c, 'd' %"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("site"), SITE) as gateway:
        motors = ["m1", ODD, "7"]
        events = [
            {"motor": motors[n % 3], "line": n % 3, "degrees": n / 100, "running": n % 2 == 0, "ts": 1_700_000_000 + n}
            for n in range(3_000)
        ]
        assert gateway.post("readings", events)[0] == 200
        yield gateway
        assert "Traceback" not in gateway.log


def test_the_site_is_described(gateway):
    site = get(gateway, "/v1/site")
    assert site["name"] == socket.gethostname()
    assert site["streams"]["readings"]["key"] == ["motor"]
    assert site["tables"] == {"motors": {"columns": {"line": "int", "motor": "text"}, "key": ["motor", "line"]}}
    watch = site["pipelines"]["watch"]
    assert (watch["from"], watch["key"], watch["stages"]) == (["readings"], ["motor"], ["sql", "alarm", "store"])
    assert watch["alarms"][1] == {
        "name": "long",
        "key": ["motor", "line"],
        "severity": "warning",
        "columns": ["degrees"],
        "when": "degrees > 50",
        "clear": None,
        "hold": "90s",
        "silent": None,
    }
    assert list(watch["rule_columns"]) == ["motor", "line", "degrees", "running", "twice"]
    assert site["pipelines"]["totals"]["keeps_current_rows"]


@pytest.mark.parametrize(
    ("name", "question", "where"),
    [
        ("readings", "key=m1", "motor = 'm1'"),
        ("watch", "key=7", "motor = '7'"),
        ("watch", f"key={quote(ODD, safe='')}", "line = 1"),
        ("watch", "key=2&key=true&by=line,running", "line = 2 AND running"),
        ("readings", "key=2023-11-14T22:13:25Z&by=ts", "_seq = 6"),
        ("watch", "key=nobody", "0"),
        ("watch", "", "1"),
    ],
)
def test_history_is_a_keys_last_rows(gateway, name, question, where):
    answer = get(gateway, f"/v1/history/{name}?{question}&columns=degrees,running&rows=400")
    rows = gateway.sql(f"SELECT _seq, _time, degrees, running FROM {name} WHERE {where} ORDER BY _seq")
    assert [tuple(row) for row in answer["rows"]] == rows[-400:]
    assert (answer["types"], answer["complete"]) == (["int", "time", "float", "bool"], True)


def test_history_around_an_event_and_of_current_rows(gateway):
    around = get(gateway, "/v1/history/watch?key=m1&around=301&rows=4")["rows"]
    assert [row[0] for row in around] == [298, 301, 304, 307]
    assert [row[2:] for row in get(gateway, "/v1/history/totals?key=1&rows=2")["rows"]] == [[1, 999], [1, 1000]]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("history/motors", "no stream or pipeline `motors`"),
        ("history/watch?columns=degree", "Did you mean `degrees`"),
        ("history/watch?columns=twice", "no column `twice`"),
        ("history/watch?key=a&key=b", "takes 1 `key`, not 2"),
        ("history/watch?key=x&by=line", "`line` is of type int"),
        ("history/watch?key=nan&by=degrees", "`degrees` is of type float"),
        ("history/readings?key=x&by=wave", "`wave` is of type floats"),
        ("history/watch?rows=5001", "from 1 to 5,000"),
        ("history/watch?around=99999999999999999999", "whole number"),
        ("history/watch?by=%ff", "no column"),
        ("rejects?limit=-1", "whole number"),
        ("alarms/hot/why", "`seq` is missing"),
        ("alarms/hut/why?seq=1", "Did you mean `hot`"),
    ],
)
def test_a_wrong_question_is_explained(gateway, path, cause):
    assert cause in refusal(gateway, "GET", f"/v1/{path}")


def test_rejects_are_listed_newest_first_and_cut(gateway):
    for stream, payload in [("other", b""), ("readings", b"\xff<b>"), ("other", b"x" * 5_000)]:
        assert gateway.post(stream, payload)[0] == 422
    long, binary, empty = get(gateway, "/v1/rejects")
    assert (long["size"], long["payload"]) == (5_000, "x" * 2_000)
    assert (binary["stream"], binary["payload"], empty["payload"], empty["size"]) == ("readings", "\\xff<b>", "", 0)
    assert get(gateway, "/v1/rejects?stream=other&limit=1") == [long]
    assert get(gateway, f"/v1/rejects?stream=other&before={long['seq']}") == [empty]


def why(gateway, name):
    ((seq, key),) = wait_until(lambda: gateway.sql(f"SELECT _seq, key FROM alarms WHERE name = '{name}'"))
    answer = get(gateway, f"/v1/alarms/{name}/why?seq={seq}&key={quote(key)}")
    assert answer == get(gateway, f"/v1/alarms/{name}/why?seq={seq}")
    return answer


def test_why_gives_the_row_that_met_the_condition(gateway):
    readings = [("x", 0, 95), ("y", 1, 20), ("x", 100, 30), ("z", 100, -20), ("y", 101, 21)]
    gateway.post("readings", [{"motor": m, "line": 9, "ts": 1_800_000_000 + t, "degrees": d} for m, t, d in readings])
    assert why(gateway, "hot")["inputs"] == [{"name": "degrees", "value": 95}]
    # Its hold ran out between two readings; and that of the last with no reading at all.
    assert why(gateway, "long")["row"]["degrees"] == 95
    assert why(gateway, "brief")["row"]["motor"] == "z"
    assert get(gateway, "/v1/alarms/hot/why?seq=999999&key=x")["row"] is None


def test_a_scan_finds_what_sql_finds_and_gives_up_in_time():
    dice = random.Random(1)
    seqs = sorted({*dice.sample(range(1, 9_000), 3_000), *dice.sample(range(10**12, 10**12 + 10**6), 500)})
    rows = [(seq, n, dice.choice(["a", 1, None])) for seq in seqs for n in range(dice.choice([1, 1, 3]))]
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE log (_seq, _n, key, PRIMARY KEY (_seq, _n)) WITHOUT ROWID")
        db.executemany("INSERT INTO log VALUES (?, ?, ?)", rows)
        for _ in range(50):
            key, seq, count = dice.choice(["a", 1, None]), dice.choice(seqs), dice.choice([1, 30, 9_999])
            scan, own = Scan(db, "log", ["*"], {"key": [key]}, 60), [row for row in rows if row[2] == key]
            assert scan.back_from(seq, count) == [row for row in reversed(own) if row[0] <= seq][:count]
            assert scan.after(seq, count) == [row for row in own if row[0] > seq][:count]
            assert scan.of_event(seq, 9) == [row for row in reversed(own) if row[0] == seq]
            assert scan.is_complete
        hurried = Scan(db, "log", ["*"], {"key": ["absent"]}, seconds=-1)
        assert (hurried.back_from(seqs[-1], 1), hurried.is_complete) == ([], False)
