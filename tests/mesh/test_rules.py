"""What `check` makes of `replicate`, and what it refuses."""

import pytest

from gateway.cli.check import run_check
from gateway.config.load import load_settings
from gateway.core.site import Site
from gateway.errors import ConfigError
from gateway.sql.merging import Merging

KEY = "k TEXT PRIMARY KEY"
NUMBER = f"{KEY}, n INTEGER NOT NULL"
COUNTER, ESCROW = '{ n = "counter" }', '{ n = "escrow" }'
ADD = 'procedure = "UPDATE t SET n = n + 1 WHERE k = :k"\n'
PLAIN = '[pipelines.p]\nsql = "SELECT k FROM s"\n'
TUMBLE = "[pipelines.p]\nsql = \"SELECT k, count(*) AS c FROM s GROUP BY k, tumble(_time, INTERVAL '1' MINUTE)\"\n"
PATTERN = PLAIN + 'pattern = { key = "k", within = "1m", steps = [{ when = "k = k" }, { when = "k = k" }] }\n'
AFTER = '[pipelines.q]\nsql = "SELECT k FROM p"\n'


def table(columns, replicate="true"):
    return f"[tables.t]\ncolumns = '''{columns} '''\nreplicate = {replicate}\n"


def stream(keys="replicate = true"):
    return f'[streams.s]\nfields = {{ k = "text" }}\n{keys}\n'


@pytest.fixture
def settings(tmp_path):
    def load(config):
        (tmp_path / "gateway.toml").write_text(config)
        return load_settings(tmp_path / "gateway.toml")

    return load


def refusal(settings):
    with pytest.raises(ConfigError) as caught:
        Site(settings)
    assert caught.value.fix
    return str(caught.value)


def test_rules_are_spelled_as_the_table_spells_them_and_default_to_lww(settings):
    columns = "b INT, a TEXT, Sold INT NOT NULL, seen TIME, note TEXT, twice INT AS (Sold * 2), PRIMARY KEY (a, b)"
    site = Site(settings(table(columns, '{ sold = "counter", SEEN = "max" }')))
    assert site.merging == {"t": Merging(["a", "b"], {"Sold": "counter", "seen": "max", "note": "lww"})}


@pytest.mark.parametrize(("replicate", "names"), [("true", ["t"]), ("{}", ["t"]), ("false", [])])
def test_an_empty_table_of_rules_replicates(settings, replicate, names):
    assert list(Site(settings(table(NUMBER, replicate))).merging) == names


@pytest.mark.parametrize(
    ("columns", "is_rowid"),
    [
        ("k INTEGER PRIMARY KEY", True),
        ("k INTEGER, PRIMARY KEY (k)", True),
        ("k INT PRIMARY KEY", False),
        ("k INTEGER PRIMARY KEY DESC", False),
    ],
)
def test_a_key_that_sqlite_makes_up_is_known(settings, columns, is_rowid):
    assert Site(settings(table(columns))).merging["t"].is_rowid == is_rowid


@pytest.mark.parametrize(
    ("columns", "replicate"),
    [
        ("a INT, b INT, PRIMARY KEY (a, b), CHECK (a < b)", "true"),
        (f"{NUMBER} CHECK (n > 0 AND n < 9)", '{ n = "max" }'),
        (f"{KEY}, v TEXT COLLATE NOCASE CHECK (v IN ('k', 'unique', 'autoincrement')), w FLOATS", "true"),
        (f'{KEY}, "check" INT DEFAULT (1 + 1) -- CHECK (k > "check")', "true"),
        (f"{NUMBER}, g TEXT AS (k || n) NOT NULL, h INT GENERATED ALWAYS AS (length(g)) STORED NOT NULL", "true"),
        (f"{NUMBER}, g INT AS (100 / n)", COUNTER),
        (f"{KEY} ON CONFLICT IGNORE, n INT NOT NULL ON CONFLICT REPLACE DEFAULT 0, UNIQUE (k, n)", "true"),
        *[(f"{NUMBER} CHECK ({check})", ESCROW) for check in ("n>=0", "0 <= N", '("n") > -1', "NOT (t.n < 0)")],
        (f"{NUMBER}, CONSTRAINT funds CHECK ([n] >= 0 /* cents */)", ESCROW),
    ],
)
def test_constraints_that_survive_a_merge_are_allowed(settings, columns, replicate):
    assert "t" in Site(settings(table(columns, replicate))).merging


@pytest.mark.parametrize(
    ("columns", "replicate", "said"),
    [
        ("k TEXT", "true", "tables.t.columns: a replicated table needs a PRIMARY KEY"),
        ("k INTEGER PRIMARY KEY AUTOINCREMENT", "true", "AUTOINCREMENT"),
        (f"{KEY} COLLATE nocase", "true", "COLLATE NOCASE"),
        ("k TEXT, PRIMARY KEY (k COLLATE RTRIM)", "true", "COLLATE RTRIM"),
        ("k TEXT COLLATE NOCASE, PRIMARY KEY (k COLLATE BINARY)", "true", "COLLATE NOCASE"),
        (NUMBER, '{ K = "max" }', "tables.t.replicate.K: `k` is part of the key"),
        (f"{KEY}, n INT AS (1)", COUNTER, "is generated"),
        (f"{KEY}, balance INT", '{ balanse = "max" }', "Did you mean `balance`?"),
        (NUMBER, '{ n = "max", N = "min" }', "two rules"),
        (f"{NUMBER} UNIQUE", "true", "UNIQUE (n)"),
        (f"{KEY}, UNIQUE (k COLLATE NOCASE)", "true", "UNIQUE (k)"),
        (f"{KEY}, parent TEXT REFERENCES t", "true", "foreign key"),
        (f"{NUMBER}, m INT CHECK (m < n)", "true", "CHECK (m < n) names several columns"),
        (f"{NUMBER}, g INT AS (n + 1) CHECK (g > 0)", "true", "names a generated column"),
        (f"{KEY}, at TIME CHECK (at < now())", "true", "uses now"),
        (f"{KEY}, CHECK (rowid < 100)", "true", "differs between gateways"),
        (f"{NUMBER}, m INT, g INT AS (n / m) NOT NULL", "true", "Leave out its NOT NULL"),
        (f"{NUMBER}, g INT AS (1 / n), h INT AS (g) NOT NULL", COUNTER, "`h` is generated"),
        (f"{NUMBER} CHECK (n >= 0)", COUNTER, 'n = "escrow"'),
        *[(f"{NUMBER} CHECK ({c})", ESCROW, "(n >= 0)") for c in ("n > 0", "n >= 0 AND n < 9", "n >= '0'", "-n >= 0")],
        (f"{KEY}, n REAL NOT NULL", COUNTER, "Count cents"),
        (f"{KEY}, n INTEGER", ESCROW, "INTEGER NOT NULL"),
        (f"{KEY}, n BOOL NOT NULL", COUNTER, "INTEGER NOT NULL"),
        (f"{KEY}, n FLOATS", '{ n = "max" }', "waveform"),
        (f"{KEY}, n TEXT COLLATE NOCASE", '{ n = "min" }', "COLLATE NOCASE"),
    ],
)
def test_what_cannot_merge_is_refused(settings, columns, replicate, said):
    assert said in refusal(settings(table(columns, replicate)))
    assert not Site(settings(table(columns, "false"))).merging


def test_foreign_keys_are_refused_both_ways(settings):
    local = '[tables.u]\ncolumns = "k TEXT PRIMARY KEY{}"\n'
    assert "tables.u.columns: the foreign key" in refusal(settings(table(KEY) + local.format(" REFERENCES T")))
    assert "tables.t.columns: the foreign key" in refusal(settings(table(f"{KEY} REFERENCES u") + local.format("")))


@pytest.mark.parametrize("pipelines", [TUMBLE + ADD, TUMBLE + AFTER + ADD, PATTERN + ADD])
def test_what_every_gateway_may_close_cannot_add(settings, pipelines):
    assert "add it twice" in refusal(settings(stream() + table(NUMBER, COUNTER) + pipelines))
    assert Site(settings(stream("") + table(NUMBER, COUNTER) + pipelines)).merging
    assert Site(settings(stream() + table(NUMBER) + pipelines)).merging


def test_waiting_for_a_peer_needs_something_to_wait_for(settings):
    waits = stream('wait_for_peer = "200ms"')
    assert "streams.s.wait_for_peer" in refusal(settings(waits + table(NUMBER) + PLAIN))
    assert "streams.s.wait_for_peer" in refusal(settings(waits + table(NUMBER, "false") + PLAIN + ADD))
    for rest in ("replicate = true", table(NUMBER) + PLAIN + AFTER + ADD, PLAIN + 'alarm = { when = "k = 1" }'):
        assert Site(settings(waits + rest)).streams


def test_check_says_what_replicates_and_how(settings, capsys):
    timer = '[pipelines.q]\nevery = "1m"\nsql = "SELECT k FROM t"\n'
    config = stream('replicate = true\nwait_for_peer = "200ms"') + table(f"{NUMBER}, v TEXT", ESCROW)
    run_check(settings(config + PLAIN + ADD + timer + ADD), as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith("; replicated; acknowledgements wait up to 200 ms for a peer")
    assert lines[1] == "table t: 3 columns; replicated by k (n: escrow, v: lww)"
    assert ["runs at every gateway" in line for line in lines[2:4]] == [False, True]
