"""value, csv, regex, influx and senml."""

import csv
import io
import json
import random

import pytest

from tests.core.bench import SECOND, T0
from tests.formats.support import rows, stream

CSV = stream('format = "csv"', 'name = "text"; x = "float"; n = "int"')
SCALE = stream("format = 'regex'\nregex = '^(?P<state>ST|US),GS,(?P<kg>[+-] *[\\d.]+)kg$'", 'kg = "float"')
INFLUX = stream('format = "influx"', 'measurement = "text"; tag = "text"; x = "float"; s = "text"; ts = "time"')
SENML = stream('format = "senml"', 'name = "text"; value = "float"; unit = "text"; ts = "time"')
AWKWARD = "ab ,=\"\\é;'"


def word(rng, alphabet=AWKWARD):
    return "w" + "".join(rng.choices(alphabet, k=rng.randint(0, 6))) + "z"


@pytest.mark.parametrize(
    ("kind", "payload", "value"),
    [
        ("float", b"61.3\r\n", 61.3),
        ("float", b"-  4", -4),
        ("float", b'"21.5"', 21.5),
        ("float", b"OFF", 0),
        ("float", b"nan", None),
        ("float", b"null", None),
        ("int", b"12\0", 12),
        ("bool", b"ON", 1),
        ("text", b' "as is" ', '"as is"'),
        ("time", b"1767225600", T0),
    ],
)
def test_a_bare_value(bench, kind, payload, value):
    gateway = bench(stream('format = "value"', f'value = "{kind}"'))
    gateway.feed(payload)
    assert rows(gateway) == [(value,)]


@pytest.mark.parametrize(
    ("config", "payload", "reason"),
    [
        (stream('format = "value"', ""), b"4N.50", 'field `value`: "4N.50" is not a number'),
        (stream('format = "value"', ""), b"1\xff3.4", "not UTF-8 text: byte 2 is 0xff"),
        (stream('format = "value"', ""), b"1\x003.4", "zero byte"),
        (stream('format = "value"\ndecimal = ","', ""), b"1.234", "is not a number"),
        (CSV, b"a,1", "has 2 columns, and should have 3"),
        (CSV, b"a,1,2a,1,2", "has 5 columns"),
        (CSV, b'"a,1,2', "not CSV"),
        (CSV, b"x,name,n", "another order"),
        (CSV, b"name,x,X\na,1,2", "could both be `x`"),
        (CSV, b" ", "empty"),
        (stream('format = "csv"', 'x = { type = "int", column = "Flow" }'), b"1", "has no header"),
        (SCALE, b"T,GS,+ 1.234kg", "does not fit"),
        (SCALE, b"ST,GS,+ 1.2.3kg", "field `kg`"),
        (stream("format = 'regex'\nregex = '^(?P<x>(a|aa)+)$'", 'x = "text"'), b"a" * 99 + b"b", "took over 0.1 s"),
        (INFLUX, b"m", "no fields"),
        (INFLUX, b"m,tag x=1", "has no value"),
        (INFLUX, b"m x=1,", "no NAME=VALUE"),
        (INFLUX, b'm s="open', "no NAME=VALUE"),
        (INFLUX, b"m s=bare", "has no quotes"),
        (INFLUX, b"m x=1 soon", "not a timestamp"),
        (SENML, b"[1]", "list of objects"),
        (SENML, b'[{"v":1}]', "record 1, there is no name"),
        (SENML, b'[{"n":"a","v":1},{"n":"a","t":"5","v":1}]', "record 2, `t` is not a number"),
        (SENML, b'[{"n":"a","v":1,"new_":1}]', "must be understood"),
        (SENML, b'[{"bver":11,"n":"a","v":1}]', "`bver`"),
        (SENML, b'[{"n":"a","t":1e300,"v":1}]', "not a time"),
    ],
    ids=lambda value: "" if str(value).startswith("[streams") else None,
)
def test_what_cannot_be_read_is_kept_with_its_reason(bench, config, payload, reason):
    gateway = bench(config)
    gateway.feed(payload)
    assert rows(gateway) == []
    ((found, kept),) = gateway.rows("SELECT reason, payload FROM rejects")
    assert (reason in found, kept) == (True, payload), found


@pytest.mark.parametrize(
    ("options", "payload", "expected"),
    [
        ("", b"a,1.5,2", [("a", 1.5, 2)]),
        ("", b"a, + 1.5,,", [("a", 1.5, None)]),
        ("", b"x,1,2", [("x", 1, 2)]),
        ("", b"Name,X,N", []),
        ("", b'N,other,Name\r\n1,?,"b,c"\r\n\r\n2,?,d\r\n', [("b,c", None, 1), ("d", None, 2)]),
        ('delimiter = ";"\ndecimal = ","', b"a;1,5;2", [("a", 1.5, 2)]),
        ('delimiter = " "', b"  a    1.5  2 ", [("a", 1.5, 2)]),
        ('match = { name = ["a", "b"] }', b"a,1,1\nc,short\nb,2,2", [("a", 1, 1), ("b", 2, 2)]),
    ],
)
def test_csv(bench, options, payload, expected):
    gateway = bench(CSV.replace("\n", f"\n{options}\n", 1))
    gateway.feed(payload)
    assert (rows(gateway), gateway.reasons()) == (expected, [])


def test_csv_columns_by_number(bench):
    gateway = bench(stream('format = "csv"', 'a = { type = "int", column = 3 }; b = { type = "int", column = 1 }'))
    gateway.feed(b"1,2,3,4,5", b"1,2")
    assert (rows(gateway), len(gateway.reasons())) == ([(3, 1)], 1)


def test_a_scale(bench):
    gateway = bench(SCALE.replace("\n", '\nmatch = { state = "ST" }\n', 1))
    gateway.feed(b"ST,GS,+ 1.234kg", b"US,GS,+ 9.000kg", b"ST,GS,-   0.5kg\r\n")
    assert (rows(gateway), gateway.engine.counts["s", "ignored"]) == ([(1.234,), (-0.5,)], 1)


@pytest.mark.parametrize(
    ("config", "payload", "bad"),
    [
        (CSV, b"n,x,name\n1,1,a\n2,?,b\n3,3,c", b"n,x,name\r\n2,?,b"),
        (INFLUX, b"m x=1\n# a comment\nm x=?\nm x=3\n", b"m x=?"),
        (SENML, b'[{"bn":"d","v":1},{"v":"?","t":-1},{"v":3}]', b'[{"bn":"d","n":"","t":-1,"v":"?"}]'),
    ],
    ids=["csv", "influx", "senml"],
)
def test_a_bad_event_is_rejected_as_a_message_of_its_own(bench, config, payload, bad):
    gateway = bench(config)
    gateway.feed(payload)
    assert (len(rows(gateway)), gateway.rows("SELECT _seq, payload FROM rejects")) == (2, [(2, bad)])
    gateway.feed(bad.replace(b'"?"', b"2").replace(b"?", b"2"))
    assert len(rows(gateway)) == 3


def test_influx_times(bench):
    gateway = bench(INFLUX)
    gateway.wall += 9
    gateway.feed(b"m x=1 1767225600000000999\nm x=1 1767225600\nm x=1")
    assert gateway.rows("SELECT _time, ts FROM s") == [(T0, T0), (T0, T0), (T0 + 9, None)]


def test_senml_bases_and_relative_times(bench):
    gateway = bench(SENML)
    gateway.feed(
        b'[{"bn":"m:","bu":"A","bv":100},{"n":"i","t":-2.5,"v":1},{"n":"u","u":"V"},'
        b'{"bn":"k:","bt":1767225000,"bv":0,"n":"i","t":1,"v":2},{"n":"on","vb":true}]'
    )
    assert rows(gateway) == [
        ("m:i", 101, "A", T0 - 2_500_000),
        ("m:u", 100, "V", T0),
        ("k:i", 2, "A", T0 - 599 * SECOND),
        ("k:on", 1, "A", T0 - 600 * SECOND),
    ]


def test_senml_pivoted(bench):
    gateway = bench(stream('format = "senml"\npivot = true', 'bn = "text"; a = "int"; b = "int"'))
    gateway.feed(b'[{"bn":"m","n":"a","v":1},{"n":"a","t":1,"v":2},{"n":"b","v":3},{"bn":"k","n":"b","v":4}]')
    assert rows(gateway) == [("m", 1, 3), ("m", 2, None), ("k", None, 4)]


@pytest.mark.parametrize("seed", range(5))
def test_any_csv_that_was_written_is_read_back(bench, seed):
    rng, gateway, text = random.Random(seed), bench(CSV), io.StringIO()
    written = [(word(rng, AWKWARD + "\n"), rng.uniform(-1e9, 1e9), rng.getrandbits(63)) for _ in range(200)]
    csv.writer(text).writerows(written)
    gateway.feed(text.getvalue().encode())
    assert rows(gateway) == written


@pytest.mark.parametrize("seed", range(5))
def test_any_line_protocol_that_was_written_is_read_back(bench, seed):
    def escaped(text, special):
        return "".join("\\" + each if each in special + "\\" else each for each in text)

    rng, gateway = random.Random(seed), bench(INFLUX)
    written = [(word(rng), word(rng), rng.gauss(0, 1e20), word(rng), T0 + n) for n in range(200)]
    lines = [
        f'{escaped(m, ", ")},tag={escaped(tag, ",= ")} s="{escaped(s, chr(34))}",x={x!r},b=T,u=3u {ts}000'
        for m, tag, x, s, ts in written
    ]
    gateway.feed("\n".join(lines).encode())
    assert rows(gateway) == written


@pytest.mark.parametrize("seed", range(5))
def test_a_senml_pack_equals_its_resolved_records(bench, seed):
    rng, gateway, pack, resolved = random.Random(seed), bench(SENML), [], []
    base = {"bn": "", "bt": 0, "bv": 0, "bu": None}
    for _ in range(200):
        fresh = {"bn": word(rng), "bt": 1767225600 + rng.randrange(99), "bv": rng.randrange(99), "bu": word(rng)}
        changes = {label: value for label, value in fresh.items() if rng.random() < 0.2}
        base |= changes
        own = {"n": word(rng), "t": rng.randint(-9, 9), "v": rng.randrange(99)}
        pack.append(changes | own)
        time = (base["bt"] or 1767225600) + own["t"]
        resolved.append((base["bn"] + own["n"], base["bv"] + own["v"], base["bu"], time * SECOND))
    gateway.feed(json.dumps(pack).encode())
    assert rows(gateway) == resolved


def test_a_cell_of_a_million_spaces_is_read_in_one_pass(bench):
    gateway = bench(CSV)
    gateway.feed(b" " * 1_000_000 + b"a,1,2")
    assert rows(gateway) == [("a", 1, 2)]


@pytest.mark.parametrize(
    ("order", "written"), [("dmy", "02.01.2026 00:00:00"), ("mdy", "1/2/26 12:00 AM"), ("dmy", "2026-01-02T00:00:00Z")]
)
def test_a_loggers_dates_are_read_in_the_streams_order(bench, order, written):
    gateway = bench(stream(f'format = "csv"\ndate_order = "{order}"', 'ts = "time"; x = "int"'))
    gateway.feed(f"{written},1".encode(), b"31/31/2026,2")
    assert rows(gateway) == [(T0 + 86_400 * SECOND, 1)]
    assert gateway.reasons() == ['field `ts`: "31/31/2026" is not a time']


def test_a_time_of_a_million_digits_is_rejected_unread(bench):
    gateway = bench(stream('format = "value"', 'value = "time"'))
    gateway.feed(b"1" * 1_000_000 + b"x")
    assert [reason.endswith("is not a time") for reason in gateway.reasons()] == [True]
