"""Lists, filters, defaults and scales; and settings that make no sense."""

import json
import random
import tracemalloc

import pytest

from gateway.core import intake
from gateway.decode.json_format import as_strict_json
from gateway.errors import ConfigError
from tests.core.bench import SECOND, T0
from tests.formats.support import rows, stream

ZIPPED = stream('zip = ["t", "x", "y"]\ntime = "t"', 't = "time"; x = "int"; y = "int"')
TIMES = [1767225600, 1767225601, 1767225602]


def test_parallel_arrays_give_three_events_and_unequal_ones_none(bench):
    gateway = bench(ZIPPED)
    gateway.feed({"t": TIMES, "x": [1, 2, 3], "y": [4, 5, 6]}, {"t": TIMES, "x": [1, 2], "y": [4, 5, 6]})
    assert rows(gateway) == [(T0, 1, 4), (T0 + SECOND, 2, 5), (T0 + 2 * SECOND, 3, 6)]
    assert gateway.reasons() == ["its lists differ in length: `t` has 3, `x` has 2, `y` has 3"]


@pytest.mark.parametrize(
    ("explode", "fields", "body", "expected"),
    [
        ("r", 'v = "int"; k = "text"', {"k": "a", "r": [{"v": 1}, {"v": 2, "k": "b"}]}, [(1, "a"), (2, "b")]),
        ("d.r", 'v = { type = "int", path = "d.r.p.v" }', {"d": {"r": [{"p": {"v": 1}}, {}]}}, [(1,), (None,)]),
        ("r", 'r = "int"', {"r": [1, 2]}, [(1,), (2,)]),
        ("r", 'v = { type = "int", path = "r[1]" }', {"r": [[0, 1], [0, 2]]}, [(1,), (2,)]),
        ("r", 'v = "int"', {"r": {"v": 1}}, [(1,)]),
        ("r", 'v = "int"', {"r": []}, []),
        ("$", 'v = "int"', [{"v": 1}, {"v": 2}], [(1,), (2,)]),
        ("$", 'value = "int"', [1, 2], [(1,), (2,)]),
    ],
)
def test_explode(bench, explode, fields, body, expected):
    gateway = bench(stream(f'explode = "{explode}"', fields))
    gateway.feed(body)
    assert (rows(gateway), gateway.reasons()) == (expected, [])


def test_an_item_that_fails_in_a_pipeline_is_rejected_alone(bench):
    config = stream('explode = "r"', 'k = "text"; v = "text"')
    gateway = bench(config + '\n[pipelines.p]\nsql = "SELECT v FROM s"\npublish = "out/{v}"')
    gateway.feed({"k": "a", "r": [{"v": "x"}, {"v": "a/b"}, {"v": "y"}]}, {"k": "b"})
    assert [topic for topic, _ in gateway.published] == ["out/x", "out/y"]
    assert gateway.rows("SELECT _seq, payload FROM rejects") == [
        (2, b'{"k":"a","r":[{"v":"a/b"}]}'),
        (4, b'{"k": "b"}'),
    ]
    assert gateway.reasons()[1] == "there is no list at `r`"


def test_a_message_that_spreads_too_far_is_one_reject(bench):
    gateway = bench("limits.events_per_message = 100\n" + stream('explode = "r"', 'r = "int"; k = "text"'))
    gateway.feed({"r": [0] * 101}, {"k": "x" * 500_000, "r": [0] * 100})
    assert rows(gateway) == []
    assert [reason[:34] for reason in gateway.reasons()] == [
        "the message holds 101 events; limi",
        "its 100 events would each repeat 5",
    ]


@pytest.mark.parametrize("seed", range(4))
def test_batching_failed_commits_and_restarts_do_not_show(bench, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(intake, "_EVENTS_AT_ONCE", 7 if seed % 2 else 1_000)
    config = stream('explode = "r"\nmatch = { keep = true }\nid = "n"', 'n = "int"; v = "int"; keep = "bool"')
    config += (
        '\n[streams.other]\nfields.v = "int"\n[pipelines.p]\npublish = "out"\nsql = """SELECT sum(v) OVER () AS t '
    )
    config += 'FROM (SELECT v FROM s UNION ALL SELECT v FROM other)"""'

    def item():
        n = rng.randrange(150)
        return {"n": n, "v": rng.choice([n, n, n, "?"]), "keep": rng.random() < 0.8}

    messages = [
        rng.choice([{"r": [item() for _ in range(rng.randrange(5))]}] * 3 + [("other", {"v": 1}), b"{"])
        for _ in range(120)
    ]
    singly, batched = bench(config), bench(config)
    for message in messages:
        singly.feed(message)
    while messages:
        batch, messages = messages[: (size := rng.randint(1, 20))], messages[size:]
        batched.fail_to_commit(*batch)
        batched.feed(*batch)
        batched.restart()
    assert len(singly.published) > 50
    assert batched.published == singly.published
    for table in ("s", "other", "p", "rejects"):
        assert batched.dicts(table) == singly.dicts(table)


def test_another_kind_of_message_is_no_reject_but_a_broken_one_is(bench):
    gateway = bench(stream('match = { m = "a", "p.n" = 2 }\nhas = "x"', 'x = { type = "int", required = true }'))
    wanted = {"m": "a", "p": {"n": "2"}, "x": 1}
    gateway.feed(wanted, wanted | {"m": "b", "x": "?"}, wanted | {"x": None}, wanted | {"p": 2}, b"online", b"7")
    assert (rows(gateway), len(gateway.reasons()), gateway.engine.counts["s", "ignored"]) == ([(1,)], 2, 3)


@pytest.mark.parametrize("options", ["", 'has = "k"'])
def test_a_default_stands_for_absence_and_not_for_failure(bench, options):
    gateway = bench(stream(options, 'x = { type = "float", path = "a.x", default = 7, scale = 10 }'))
    gateway.feed({"k": 1}, {"k": 1, "a": {}}, {"k": 1, "a": {"x": 2}})
    gateway.feed({"k": 1, "a": {"x": None}}, b'{"k":1,"a":{"x":nan}}', {"k": 1, "a": None}, {"k": 1})
    assert rows(gateway) == [(7,), (7,), (20,), (None,), (None,), (None,), (7,)]


def test_scaled_money_is_exact_or_rejected(bench):
    gateway = bench(stream("", 'cents = { type = "int", scale = 100 }'))
    gateway.feed(*({"cents": amount} for amount in (19.99, "0.07", -1.1, 1.005, 1e300)))
    assert rows(gateway) == [(1999,), (7,), (-110,)]
    assert gateway.reasons()[0] == "field `cents`: 1.005, once scaled, is not a whole number of 64 bits"


def test_requests_get_all_the_rows_of_their_message(start):
    config = stream('topic = "in/{k}"\nexplode = "$"', 'v = "int"') + '\n[pipelines.p]\nsql = "SELECT k, v FROM s"'
    gateway = start(config + '\n[streams.lines]\nformat = "influx"\nfields.x = "int"')
    assert gateway.post("s?topic=in/a", [{"v": 1}, {"v": 2}]) == (200, {"p": [{"k": "a", "v": 1}, {"k": "a", "v": 2}]})
    assert gateway.post("s", []) == (200, {})
    status, answer = gateway.post("s", [{"v": 3}, {"v": "?"}])
    assert (status, answer["error"][:43]) == (422, "1 of its 2 events were rejected: field `v`:")
    assert gateway.post("s?topic=out/a", [])[0] == 400
    assert gateway.post("lines", b"m x=1i\nm x=2i")[0] == 200
    assert gateway.sql("SELECT x FROM lines") == [(1,), (2,)]


def test_messages_are_split_after_a_pause_and_retried_item_by_item(start):
    gateway = start(stream('explode = "r"', 'r = "int"'))
    gateway.cli("stream", "pause", "s")
    assert [gateway.post("s", {"r": items})[0] for items in ([1, 2], [3, 4.5, 5], [6])] == [202] * 3
    assert json.loads(gateway.cli("stream", "skip", "s", "--count", "1", "--json").stdout)["skipped"] == 1
    gateway.cli("stream", "resume", "s")
    gateway.file.write_text(stream('explode = "r"', 'r = { type = "int", scale = 2 }'))
    assert gateway.cli("reload").returncode == 0
    retried = json.loads(gateway.cli("rejects", "retry", "--json").stdout)
    assert (retried["passed"], retried["failed"]) == (2, 0)
    assert gateway.sql("SELECT r FROM s ORDER BY _seq") == [(3,), (5,), (6,), (2,), (4,), (9,)]


@pytest.mark.parametrize(
    ("options", "fields", "words"),
    [
        ('format = "csv"\nexplode = "r"', 'x = "int"', "explode: is not for csv"),
        ('explode = "r"\nzip = "x"', 'x = "int"', "cannot stand beside"),
        ('format = "regex"', 'x = "int"', "regex: is missing"),
        ('format = "regex"\nregex = "("', 'x = "int"', "not a regular expression"),
        ('format = "regex"\nregex = "(?P<y>.)"', 'x = "int"', "no group `x`"),
        ('format = "value"', 'x = "int"', "fields.x: nothing fills it"),
        ('format = "csv"\nhas = "y"', 'x = "int"', "`y` is not a field"),
        ('format = "csv"', 'x = { type = "int", path = "a" }', "no paths"),
        ('topic = "{k}"\nmatch.k = 1', 'x = "int"', "comes from the topic"),
        ('format = "binary"', 'x = "int"', "fields.x: it does not say how"),
        ('format = "binary"', 'x = { type = "int", binary = "int8", bit = 8 }', "bits do not lie within"),
        (
            'format = "binary"',
            'x = { type = "text", binary = "text" }; y = { type = "int", binary = "int8" }',
            "the end",
        ),
        ("", 'x = { type = "int", offset = 1 }', "comes as bytes"),
        ("", 'x = { type = "int", default = "many" }', 'default: "many" is not a whole number'),
        ("", 'x = { type = "text", scale = 2 }', "belong to fields of type int"),
        ('format = "sparkplug"\ntopic = "plant/#"', 'x = "int"', "not a Sparkplug topic"),
        ('earliest = "soon"', 'x = "int"', "is not a time"),
    ],
)
def test_settings_that_cannot_work_are_refused(bench, options, fields, words):
    with pytest.raises(ConfigError, match=words.replace("(", ".")):
        bench(stream(options, fields))


def test_match_and_has_look_into_an_exploded_item_as_fields_do(bench):
    gateway = bench(stream('explode = "r"\nmatch = { kind = "a" }\nhas = "ok"', 'x = "int"'))
    gateway.feed(b'{"r":[{"kind":"a","ok":1,"x":1},{"kind":"b","ok":1,"x":2},{"kind":"a","x":3}]}')
    assert rows(gateway) == [(1,)]


def test_mending_a_payload_of_many_strings_takes_little_memory():
    strings = b'"",' * 50_000
    tracemalloc.start()
    mended = as_strict_json(b'[%b"nan",-Inf,NaN]' % strings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mended == b'[%b"nan",null,null]' % strings
    assert peak < 10 * len(mended)
