"""`batch` and `replay`, for streams whose messages are not simply their rows."""

import json

import pytest

from tests.formats.support import stream

SCALED = 'x = { type = "float", scale = 0.1 }'
INFLUX = stream('topic = "in/{k}"\nformat = "influx"', SCALED)
LINES = "m x=20 1767225600\nm x=? 1767225601\n\nm x=30 1767225602\n"


def batch(gateway, name, text, *more):
    (file := gateway.folder / name).write_text(text)
    result = gateway.cli("batch", "--input", f"s={file}", "--output", "s", *more)
    return [json.loads(line)["x"] for line in result.stdout.splitlines()], result.stderr


@pytest.mark.parametrize(
    ("options", "name", "text"),
    [
        ('explode = "r"', "a.jsonl", '{"r":[{"x":20}]}\n{"r":[]}\n{"r":[{"x":30}]}\n'),
        ('explode = "$"', "a.json", '[\n {"x":20},\n {"x":30}\n]'),
        ("", "a.jsonl", '{"x":20}\n{"x":30}'),
        ("", "a.json", '[{"x":20},{"x":30}]'),
        ('format = "senml"', "a.json", '[{"n":"x","v":20},\n {"n":"x","v":30}]'),
        ("format = 'regex'\nregex = '(?P<x>\\d+)kg'", "a.log", "20kg\r\n30kg\r\n"),
        ('format = "csv"', "a.csv", "other,x\na,20\nb,30\n"),
        # What a terminal program or a person puts before the messages.
        ('explode = "r"', "a.jsonl", '# till 2\n{"r":[{"x":20},{"x":30}]}\n'),
        ("", "a.log", '0}\n{"x":20}\n{"x":30}'),
        ('format = "senml"', "a.jsonl", '// lab\n[{"n":"x","v":20},{"n":"x","v":30}]'),
        # Messages that look like something else.
        ("format = 'regex'\nregex = '^.ok. (?P<x>\\d+)$'", "a.log", "[ok] 20\n[ok] 30\n"),
        ("format = 'regex'\nregex = '^ST,(?P<x>\\d+)$'", "a.csv", "ST,20\nST,30\n"),
        ("format = 'regex'\nregex = '^ +(?P<x>\\d+) g $'", "a.log", "  20 g \r\n  30 g \r\n"),
        ('format = "csv"', "a.csv", "Logger v1.2\n20\n30\n"),
        ('format = "csv"', "a.csv", "20\nx\n30\n"),
        # Tables, which have final values.
        ('format = "influx"', "a.csv", "other,x\na,2\nb,3\n"),
        ('explode = "r"', "a.csv", "x\n2\n3\n"),
        ('format = "sparkplug"', "a.jsonl", '{"x":2}\n{"x":3}'),
    ],
)
def test_a_file_holds_messages_or_final_values(site, options, name, text):
    assert batch(site(stream(options, SCALED)), name, text)[0] == [2, 3]


def test_messages_own_times_order_and_window_a_batch(site):
    gateway = site(INFLUX + "\n[pipelines.p]\nsql = 'SELECT _time AS t, x FROM s'")
    (file := gateway.folder / "a.txt").write_text(LINES)
    result = gateway.cli("batch", "--input", f"s={file}", "--output", "p", "--where", "x > 2")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [{"t": "2026-01-01T00:00:02Z", "x": 3}]
    assert "a.txt:2" in batch(gateway, "a.txt", LINES)[1]


def test_replay_sends_messages_as_they_are_and_refuses_a_table(start):
    gateway = start(INFLUX)
    (gateway.folder / "a.txt").write_text(LINES)
    (gateway.folder / "a.csv").write_text("x\n2\n")
    assert json.loads(gateway.cli("replay", f"s={gateway.folder}/{{k}}.txt", "--json").stdout)["acknowledged"] == 3
    assert gateway.sql("SELECT k, x FROM s") == [("a", 2), ("a", 3)]
    assert "is a table" in gateway.cli("replay", f"s={gateway.folder}/{{k}}.csv").stderr


def test_an_empty_cell_of_a_csv_streams_file_takes_the_default(site):
    gateway = site(stream('format = "csv"', 'n = "int"; x = { type = "float", scale = 0.1, default = 7 }'))
    assert batch(gateway, "a.csv", "n,x\n1,20\n2,\n3,nan\n")[0] == [2, 7, None]


def test_a_csv_loggers_lines_can_be_replayed(start):
    gateway = start(stream('topic = "in"\nformat = "csv"', SCALED))
    (gateway.folder / "a.csv").write_text("20\n30\n")
    gateway.cli("replay", f"s={gateway.folder}/a.csv")
    assert gateway.sql("SELECT x FROM s") == [(2,), (3,)]
