"""What a drain takes from the database, and what stays there for it."""

from contextlib import closing
from itertools import pairwise

import pytest

from gateway.core.meta import write_meta
from gateway.core.shedding import Excess
from gateway.drains.messages import Progress
from gateway.drains.progress import store_progress
from gateway.drains.tally import Tally
from gateway.errors import ConfigError
from tests.drains.draining import Draining, lake
from tests.drains.receiver import Receiver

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
    afresh = [("reset", None), ("snapshot", 3)]
    assert gateway.upstream("t", "_op", "n") == [("insert", 1), ("update", 2), ("update", 3), *afresh]
    assert gateway.upstream("t", "_op", "n", name="other") == [("snapshot", 2), ("update", 3), *afresh]


def test_a_restore_says_so_though_the_table_is_empty_and_filtered(site):
    gateway = site(TABLE + lake(["t"], 'where = "n > 5"'))
    write_meta(gateway.db, "restored", 1)
    gateway.restart(), gateway.drain()
    assert gateway.upstream("t", "_op", "k") == [("reset", None)]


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


def http(receiver, sources=("s",), more=""):
    return lake(list(sources), more).replace("file://lake", f"http://127.0.0.1:{receiver.port}/{{from}}")


@pytest.fixture
def receiver():
    with Receiver() as made:
        yield made


def test_no_two_sources_share_a_row_id(site):
    gateway = site(TABLE + lake(sources := ["s", "p", "t", "alarms"]))
    gateway.feed(*numbered([60, 1, 70]))
    gateway.drain()
    ids = [each for source in sources for each in gateway.upstream(source, "_row_id")]
    assert len(set(ids)) == len(ids) == 12


def reload(gateway, config):
    """A drain's process outlives a reload, if only until it hears of it."""
    lanes, gateway.lanes = gateway.lanes, {}
    gateway.restart(config)
    lanes, gateway.lanes = gateway.lanes, lanes
    for each in lanes.values():
        each.close()


def test_a_column_that_is_added_while_another_source_is_sent_arrives(site):
    gateway = site(TABLE + lake(["p", "s"]))
    gateway.feed(*numbered([1])), gateway.drain(), gateway.feed(*numbered([2]))
    store_progress(gateway.db, "lake", Progress(False, "s", "file://lake", done=2), 0)

    def meanwhile(_):
        gateway.before_storing = lambda _: None
        reload(gateway, TABLE.replace('j = "text"', 'j = "text", new = "int"') + lake(["p", "s"], 'every = "0s"'))
        gateway.feed({"k": "a", "n": 3, "new": 7})
        gateway.lanes["lake"]._seconds_to_gather = 0

    gateway.before_storing = meanwhile
    gateway.drain()
    assert gateway.upstream("s", "n", "new")[-1] == (3, 7)


def test_what_goes_to_the_old_folder_does_not_count_for_the_new(site):
    gateway = site(STREAM + lake(["s"]))
    gateway.feed(*numbered([1]))
    reload(gateway, STREAM + lake(["s"]).replace("file://lake", "file://new"))
    gateway.send_round()
    gateway.restart(), gateway.drain()
    assert gateway.upstream("s", "n", name="new") == [(1,)]


@pytest.mark.parametrize(("before", "was"), [("n / 2.0", 1.5), ("k", "a")])
@pytest.mark.parametrize(("after", "now"), [("n", 4), ("n > 1", True)])
def test_a_backlog_keeps_the_types_that_it_was_written_with(site, before, was, after, now):
    gateway = site(STREAM + f'[pipelines.p]\nsql = "SELECT {before} AS x FROM s"')
    gateway.feed(*numbered([3]))
    gateway.restart(STREAM + f'[pipelines.p]\nsql = "SELECT {after} AS X FROM s"' + lake(["p"]))
    gateway.feed(*numbered([4]))
    gateway.restart(), gateway.drain()
    assert repr(gateway.upstream("p", "X")) == repr([(was,), (now,)])


def test_changes_keep_their_types_when_an_empty_table_is_made_anew(site):
    config = TABLE.replace("SELECT :k, :n WHERE", "SELECT 'k', :n WHERE").replace("k = :k", "1") + lake(["t"])
    gateway = site(config)
    gateway.feed(*numbered([1, None]))
    gateway.restart(config.replace("k TEXT PRIMARY", "k INT PRIMARY").replace("'k'", "5"))
    gateway.feed(*numbered([2])), gateway.drain()
    assert gateway.upstream("t", "k") == [("k",), ("k",), (5,)]


def test_a_flood_of_unfit_rows_is_set_aside_a_little_at_a_time_and_only_up_to_the_limit(site):
    gateway = site('limits.set_aside_size = "1MB"\n' + STREAM + lake(["s"], 'where = "n * n >= 0 AND j ->> 0"'))
    gateway.feed(*({"n": n, "j": "{" if n % 10 else "[1]"} for n in range(12_000)))
    stored = 0
    while gateway.counts("s").done < 12_000:
        while gateway.send_round():
            pass
        assert gateway.column("SELECT total(size) FROM _set_aside")[0] < 3_000_000
        stored += gateway.db.execute("DELETE FROM _set_aside").rowcount
    assert (gateway.upstream("s", "n"), stored) == ([(n,) for n in range(0, 12_000, 10)], 10_800)


def test_a_refused_row_that_ends_a_run_holds_up_no_other(site, receiver):
    receiver.answer = lambda request: 200 if request.rows and all(row["n"] for row in request.rows) else 400
    gateway = site(STREAM + http(receiver))
    gateway.feed(*numbered([0])), gateway.restart(), gateway.feed(*numbered([1, 2]))
    gateway.drain()
    assert [each["row"]["n"] for each in gateway.set_aside()] == [0]
    assert len({(row["_row_id"], row["n"]) for row in receiver.rows()}) == gateway.counts("s").delivered == 2


def test_a_retry_that_keeps_failing_holds_up_no_other_row_and_never_goes_to_parquet(site, receiver):
    receiver.answer = lambda request: 200 if all(row["n"] for row in request.rows) else 400
    gateway = site(STREAM + http(receiver))
    gateway.feed(*numbered([1, 0])), gateway.drain()
    gateway.db.execute("UPDATE _set_aside SET is_due = 1")
    receiver.answer = lambda request: 200 if all(row["n"] for row in request.rows) else 500
    gateway.feed(*numbered([2])), gateway.send_round()
    assert receiver.rows()[-1]["n"] == 2 and "500" in gateway.lanes["lake"].problem
    gateway.restart(STREAM + lake(["s"])), gateway.drain()
    assert gateway.upstream("s", "n") == [(1,), (0,), (2,)]


def test_a_busy_source_that_goes_first_leaves_room_for_the_others(site):
    gateway = site(TABLE + lake(["s", "p"], 'first = "s"\nevery = "0s"'))
    with closing(gateway.make_lane("lake", ["s"], True)) as urgent, closing(gateway.make_lane("lake", ["p"])) as other:
        other.before, sent = urgent, []

        def meanwhile(progress):
            sent.extend([progress.source] * bool(progress.done))
            assert len(sent) < 10
            gateway.feed(*numbered([1]))

        gateway.feed(*numbered([1]))
        gateway.before_storing = meanwhile
        assert other.send_round() and sent == ["s", "p"]


def test_the_oldest_go_first_however_many_changes_an_event_makes(site):
    pipeline = """
        [tables.t]
        columns = "k INTEGER PRIMARY KEY, n INTEGER"
        [pipelines.p]
        sql = "SELECT n FROM s"
        procedure = "INSERT OR REPLACE INTO t SELECT key, :n FROM json_each('[0,0,0,0,0,0,0,0,0,0]')"
    """
    gateway = site(STREAM + pipeline + lake(["s", "t"]))
    for n in range(100):
        gateway.feed(*numbered([n]))
    gateway.engine.excess = Excess(0.5, takes_undrained=True)
    gateway.feed()
    (event,), (change,) = (gateway.column(f"SELECT min(n) FROM {log}") for log in ("s", "_changes_t"))
    assert 45 < event < 55 and abs(event - change) <= 2


def test_a_row_is_not_dropped_before_its_sender_has_the_answer(site):
    gateway = site(TABLE)
    gateway.engine.excess = Excess(0.5, takes_undrained=True)
    effects = gateway.feed(*numbered([1]))
    assert [row["n"] for row in gateway.engine.answer(range(1), effects)["p"]] == [1]
