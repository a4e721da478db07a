"""What a drain takes from the database, and what stays there for it."""

from itertools import pairwise

import pytest

from gateway.core.meta import write_meta
from gateway.core.shedding import Excess
from gateway.drains.tally import Tally
from gateway.errors import ConfigError
from tests.drains.draining import Draining, lake

STREAM = """
[streams.s]
keep = "1h"
fields = { k = "text", n = "int", j = "text" }
"""
TABLE = f"""{STREAM}
[tables.t]
columns = "k TEXT PRIMARY KEY, n INTEGER CHECK (n < 100)"
[pipelines.p]
sql = "SELECT k, n FROM s"
procedure = '''
DELETE FROM t WHERE k = :k AND :n IS NULL;
INSERT INTO t SELECT :k, :n WHERE :n NOT NULL ON CONFLICT DO UPDATE SET n = :n;
SELECT abort('thirteen') WHERE :n = 13
'''
alarm = {{ key = "k", when = "n > 50" }}
"""
HOUR = 3_600


@pytest.fixture
def site(tmp_path):
    made = []
    yield lambda config: made.append(Draining(tmp_path, config)) or made[-1]
    for each in made:
        each.close()


def numbered(numbers):
    return [{"k": "a", "n": n} for n in numbers]


def test_rows_outlive_keep_until_every_drain_has_them(site):
    gateway = site(STREAM + lake(["s"]) + lake(["s"], name="other"))
    gateway.feed(*numbered(range(10)))
    gateway.drain()
    gateway.wait(100 * HOUR)
    assert gateway.column("SELECT count(*) FROM s") == [10]
    gateway.drain("other")
    gateway.feed(*numbered([10]))
    gateway.drain(), gateway.drain("other")
    gateway.wait(1)
    assert gateway.column("SELECT n FROM s") == [10]
    assert gateway.upstream("s", "n") == gateway.upstream("s", "n", name="other") == [(n,) for n in range(11)]


def test_a_drain_that_is_removed_holds_nothing_back(site):
    gateway = site(TABLE + lake(["s", "t"]))
    gateway.feed(*numbered([1]))
    gateway.restart(TABLE)
    gateway.wait(2 * HOUR)
    assert gateway.rows("SELECT * FROM s") == gateway.rows("SELECT * FROM sqlite_schema WHERE name GLOB '_chan*'") == []


def test_a_tables_changes_begin_with_its_rows_and_leave_out_what_had_no_effect(site):
    gateway = site(TABLE)
    gateway.feed({"k": "a", "n": 1})
    gateway.restart(TABLE + lake(["t"]))
    gateway.feed(*({"k": k, "n": n} for k, n in [("a", 2), ("a", 2), ("b", 13), ("a", 100), ("c", 3), ("a", None)]))
    gateway.fail_to_commit({"k": "d", "n": 4})
    gateway.drain()
    assert gateway.upstream("t", "_op", "k", "n", "_old_k", "_old_n") == [
        ("snapshot", "a", 1, None, None),
        ("update", "a", 2, "a", 1),
        ("insert", "c", 3, None, None),
        ("delete", "a", 2, "a", 2),
    ]
    gateway.wait(1)
    assert gateway.rows("SELECT * FROM _changes_t") == []
    gateway.restart()
    gateway.feed({"k": "e", "n": 5})
    gateway.drain()
    assert gateway.upstream("t", "k")[-1] == ("e",)


def test_a_second_drain_and_a_restore_get_snapshots_of_their_own(site):
    gateway = site(TABLE + lake(["t"]))
    gateway.feed(*numbered([1, 2]))
    gateway.restart(TABLE + lake(["t"]) + lake(["t"], name="other"))
    gateway.feed(*numbered([3]))
    write_meta(gateway.db, "restored", 1)
    gateway.restart(), gateway.restart()
    gateway.drain(), gateway.drain("other")
    assert gateway.upstream("t", "_op", "n") == [("insert", 1), ("update", 2), ("update", 3), ("snapshot", 3)]
    assert gateway.upstream("t", "_op", "n", name="other") == [("snapshot", 2), ("update", 3), ("snapshot", 3)]


def test_a_table_that_gains_a_column_keeps_its_undrained_changes(site):
    gateway = site(TABLE + lake(["t"]))
    gateway.feed(*numbered([1]))
    wider = TABLE.replace("< 100)", "< 100), seen TIME DEFAULT 5").replace("INTO t SELECT", "INTO t (k, n) SELECT")
    gateway.restart(wider + lake(["t"]))
    gateway.feed(*numbered([2]))
    gateway.drain()
    assert [(n, seen and seen.microsecond) for n, seen in gateway.upstream("t", "n", "seen")] == [(1, None), (2, 5)]


def test_a_write_that_a_merge_rule_takes_back_is_not_the_last_word(site):
    config = TABLE.replace(' CHECK (n < 100)"', '"\nreplicate = { n = "max" }')
    gateway = site(config + lake(["t"]))
    gateway.feed(*numbered([5, 3]))
    gateway.drain()
    assert gateway.upstream("t", "n")[-1] == (5,)


def test_alarms_send_each_change_of_state(site):
    gateway = site(TABLE)
    gateway.feed({"k": "old", "n": 60}, {"k": "old", "n": 1})
    gateway.restart(TABLE + lake(["alarms"]))
    gateway.feed({"k": "a", "n": 60}, {"k": "a", "n": 70})
    gateway.db.execute("UPDATE alarms SET acknowledged_at = raised_at + 1 WHERE key = 'a'")
    gateway.feed({"k": "a", "n": 1})
    gateway.drain()
    states = [("old", "cleared"), ("a", "raised"), ("a", "acknowledged"), ("a", "cleared")]
    assert gateway.upstream("alarms", "key", "state") == states


def test_pipelines_with_many_rows_an_event_and_with_current_rows(site):
    pipelines = """
        [pipelines.items]
        sql = "SELECT each.value AS item FROM s JOIN json_each(s.j) each"
        [pipelines.totals]
        sql = "SELECT k, sum(n) AS total FROM s GROUP BY k"
    """
    gateway = site(STREAM + pipelines + lake(["items", "totals"], "batch_size = 1"))
    gateway.feed({"k": "a", "n": 1, "j": '[1, "x", 2.5]'}, {"k": "a", "n": 2, "j": "[null]"})
    gateway.drain()
    assert gateway.upstream("items", "item") == [("1",), ("x",), ("2.5",), (None,)]
    assert len(set(gateway.upstream("items", "_row_id"))) == 4
    assert gateway.upstream("totals", "k", "total") == [("a", 1), ("a", 3)]


def test_a_filter_chooses_and_a_row_on_which_it_fails_is_set_aside(site):
    gateway = site(STREAM + lake(["s"], """where = "j ->> 'x' > 1 AND _time >= '2026-01-01'" """))
    gateway.feed(*({"n": n, "j": j} for n, j in enumerate(['{"x":2}', '{"x":1}', "{broken", None, '{"x":3}'])))
    assert Tally(gateway.lanes["lake"]._reader.db).waiting(gateway.counts("s")) == 3
    gateway.drain()
    assert gateway.upstream("s", "n") == [(0,), (4,)]
    ((reason, row),) = [(each["reason"], each["row"]) for each in gateway.set_aside()]
    assert (reason, row["j"]) == ("`where` fails on it: malformed JSON", "{broken")
    assert gateway.counts("s")[-3:] == (2, 1, 0)


def test_values_take_their_columns_type_or_are_set_aside(site):
    pipeline = """
        [pipelines.p]
        sql = "SELECT n * n AS square, n * 1e308 AS huge FROM s"
        procedure = "INSERT OR IGNORE INTO t VALUES (CAST(x'41ff' AS TEXT), x'00ff')"
        [tables.t]
        columns = "odd TEXT PRIMARY KEY, bytes BLOB"
    """
    gateway = site(STREAM + pipeline + lake(["p", "t"]))
    gateway.feed(*numbered([1, 2**40, 3]))
    gateway.drain()
    assert gateway.upstream("p", "square", "huge") == [(1, 1e308), (9, None)]
    assert gateway.upstream("t", "odd", "bytes") == [("A\\xff", "00ff")]
    assert "`square` is of type int" in gateway.set_aside()[0]["reason"]


def test_a_source_waits_once_its_rows_set_aside_fill_their_limit(site):
    gateway = site("limits.set_aside_size = 1\n" + STREAM + lake(["s"], """where = "j ->> 'x'" """))
    gateway.feed({"j": "{"}), gateway.drain(), gateway.feed({"j": '{"x":1}'})
    assert not gateway.send_round() and "limits.set_aside_size" in gateway.lanes["lake"].problem
    gateway.db.execute("DELETE FROM _set_aside")
    gateway.drain()
    assert len(gateway.upstream("s")) == 1


def test_files_wait_until_they_are_of_a_useful_size(site):
    gateway = site(STREAM + lake(["s"], 'batch_size = "50kB"'))
    for start in range(0, 3_000, 10):
        gateway.feed(*numbered(range(start, start + 10)))
        gateway.lanes["lake"].send_round()
    files = list((gateway.folder / "lake/s").rglob("*.parquet"))
    assert len(files) == 2 and 2_000 < len(gateway.upstream("s")) < 2_100


def test_large_rows_are_deleted_a_few_at_a_time(site):
    gateway = site(STREAM)
    gateway.feed(*({"j": "x" * 400_000} for _ in range(40)), *numbered(range(20_000)))
    gateway.wait(60)
    gateway.age += 2 * HOUR * 10**6
    left = [20_040]
    while left[-1]:
        gateway.feed(tick=len(left) == 1)
        left += gateway.column("SELECT count(*) FROM s")
    assert max(a - b for a, b in pairwise(left) if a > 20_000) <= 4 and len(left) < 45


def test_dropping_drained_rows_spares_the_rest_and_keeps_windows_right(site):
    window = '[pipelines.p]\nsql = "SELECT sum(n) OVER (PARTITION BY k ROWS 999 PRECEDING) AS total FROM s"'
    gateway = site(STREAM + window + lake(["s"]))
    gateway.feed(*numbered([1] * 100)), gateway.drain(), gateway.feed(*numbered([1] * 50))
    gateway.engine.excess = Excess(1, takes_undrained=False)
    gateway.wait(1)
    assert gateway.rows("SELECT (SELECT count(*) FROM s), count(*) FROM p") == [(50, 150)]
    assert (gateway.engine.counts["s", "deleted_early"], gateway.counts("s").dropped) == (100, 0)
    gateway.restart()
    gateway.feed(*numbered([1]))
    assert gateway.column("SELECT max(total) FROM p") == [151]


@pytest.mark.parametrize(
    ("drain", "said"),
    [
        (lake(["ss"]), "drains.lake.from: `ss` is no stream, pipeline or table\n  Did you mean `s`?"),
        (lake(["rejects"]), "`rejects` is no stream"),
        (lake(["s", "s"]), "names `s` twice"),
        (lake([]), "drains.lake.from"),
        (lake(["s"], 'fromm = "s"'), "Did you mean `from`?"),
        (lake(["s"], 'first = "p"'), "drains.lake.first: `p` is not in `from`"),
        (lake(["s"], 'where = { p = "1" }'), "drains.lake.where: `p` is not in `from`"),
        (lake(["s", "alarms"], 'where = "n > 1"'), "for `alarms`: .*no column `n`"),
        (lake(["s"], 'where = "_time < now()"'), "must give the same each time"),
        (lake(["s"], 'where = "n IN (SELECT n FROM t)"'), "sees only its row"),
        (lake(["s"], 'topic = "x"'), "`topic` does not go with file://"),
        (lake(["s"]).replace("file://lake", "ftp://u:s3cret@h"), "drains.lake.url: not such an address"),
        (lake(["s"]) + lake(["s"]).replace("drains.lake", "drains.twin"), "writes `s` to the same place"),
        ('[disk]\nwhen_full = "drop_oldest"', "needs a `budget`"),
        ('[disk]\nbudget = "1MB"', "at least 64 MiB"),
    ],
)
def test_mistakes_are_named(site, drain, said):
    with pytest.raises(ConfigError) as caught:
        site(TABLE + drain)
    caught.match(said.replace("?", r"\?"))
    assert "s3cret" not in str(caught.value)
