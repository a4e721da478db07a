import asyncio
import csv
import http.client
import io
import json
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest

from gateway.config.settings import Limits
from gateway.core.tables import BUILT_IN
from gateway.store import queries
from gateway.store.queries import Busy, Queries
from hil.harness import wait_until
from tests.access.support import ask, owner, raw

UP = "WITH RECURSIVE up(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM up)"
AS_CSV = {"Accept": "text/csv"}


def test_of_all_the_tables_only_the_sites_and_the_documented_can_be_read(plant):
    readable = set()
    for (table,) in plant.stored("SELECT name FROM sqlite_schema WHERE type = 'table'"):
        column = plant.stored(f"SELECT name FROM pragma_table_info('{table}')")[0][0]
        ways = [f"SELECT * FROM main.`{table}`", f"SELECT count(*) FROM `{table.upper()}`"]
        # SQLite's authoriser hears nothing of this one.
        ways.append(f"SELECT 1 FROM (SELECT 'x' AS `{column}`) JOIN `{table}` USING (`{column}`)")
        answers = [ask(plant, "POST /v1/sql", {"sql": way}) for way in ways]
        if [answer.status for answer in answers] == [200] * 3:
            readable.add(table)
        else:
            assert all(f"own table `{table}`" in answer.json["error"] for answer in answers)
    assert readable == {*BUILT_IN, "readings", "lines", "notes", "high", "doubled"}


def test_of_all_the_pragmas_and_virtual_tables_only_the_harmless_work(plant):
    modules, pragmas = ([name for (name,) in plant.stored(f"PRAGMA {each}_list")] for each in ("module", "pragma"))
    statements = [f"PRAGMA {name}" for name in pragmas]
    statements += [f"SELECT count(*) FROM {name}" for name in [*modules, *(f"pragma_{name}" for name in pragmas)]]
    working = {each.split()[-1] for each in statements if ask(plant, "POST /v1/sql", {"sql": each}).status == 200}
    shapes = {"table_info", "table_xinfo", "table_list"}
    checks = {"integrity_check", "quick_check"}
    assert working == {"json_each", "json_tree", *shapes, *checks, *(f"pragma_{name}" for name in shapes)}


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("SELECT load_extension('x')", "cannot use the function"),
        ("SELECT fts3_tokenizer('simple')", "cannot use the function"),
        ("SELECT sqlite_log(1, 'x')", "cannot use the function"),
        ("/* pragma */ SELECT * FROM _meta", "own table"),
        ("-- explain\nSELECT * FROM _meta", "own table"),
        ("; SELECT * FROM _meta", "refuses|own table"),
        ("WITH notes AS (SELECT * FROM _meta) SELECT * FROM notes", "own table"),
        ("SELECT 'x' IN _crashes", "own table"),
        ("QUERY PLAN SELECT * FROM _meta", "syntax error"),
        ("SELECT " + "+".join(["1"] * 900), "too many terms"),
        ("COMMIT", "only reading"),
        ("SELECT 1\0", "NUL"),
        ("SELECT medain(1)", "Did you mean `median`"),
        ("SELECT local(0, 'No' || 'where')", "cannot read the time or the zone"),
        (f"{UP} SELECT zeroblob(10000) || i FROM up ORDER BY -i", "query_memory"),
        (f"{UP} SELECT count(DISTINCT zeroblob(10000) || i) FROM up", "query_memory"),
        (f"{UP} SELECT {', '.join(f'zeroblob({n}e5) || i' for n in range(20, 40))} FROM up", "query_memory"),
        (f"SELECT {', '.join(['zeroblob(35e5)'] * 5)}", "row is over|query_memory"),
    ],
    ids=lambda text: text[-40:],
)
def test_what_a_query_cannot_do(plant, query, reason):
    with pytest.raises(RuntimeError, match=reason):
        plant.sql(query)
    assert plant.sql("SELECT median(value) FROM json_each('[1, 2, 6]')") == [(2,)]


def test_what_a_query_can_still_do(plant):
    assert plant.sql("SELECT 'a' || CAST(x'ff' AS TEXT)") == [("a\\xff",)]
    assert plant.sql("WITH mine AS (SELECT 1 UNION SELECT 2) SELECT count(*) FROM mine") == [(2,)]
    assert plant.sql("SELECT name FROM pragma_table_info('notes')") == [("name",), ("text",)]
    assert plant.sql("SELECT count(*) FROM sqlite_schema WHERE name = 'notes'") == [(1,)]
    assert "notes" in plant.sql("-- why so slow?\nEXPLAIN QUERY PLAN SELECT * FROM notes")[0][-1]


def test_types_and_parameters(plant):
    plant.post("readings", {"pump": "it's", "n": 3, "at": "2026-01-01T00:00:00Z"})
    head = {"columns": ["pump", "n", "at", "is_high"], "types": ["text", "int", "time", "bool"]}
    for where, parameters in [
        ("pump = ? AND n < ?", ["it's", 3.5]),
        ("pump = :pump AND at >= :since", {"pump": "it's", "since": "2026-01-01"}),
        ("pump = ? AND at BETWEEN ? AND ?", ["it's", "2025-12-31", 1767225600_000000]),
    ]:
        body = {"sql": f"SELECT pump, n, at, is_high FROM high WHERE {where}", "parameters": parameters}
        lines = list(map(json.loads, ask(plant, "POST /v1/sql", body).body.splitlines()))
        assert lines == [head, ["it's", 3, "2026-01-01T00:00:00Z", False], {"rows": 1}]
    for parameters, reason in [([], "do not fit"), ({"a": 1}, "do not fit"), ([2**63], "64 bits"), ([[1]], "body")]:
        answer = ask(plant, "POST /v1/sql", {"sql": "SELECT ?", "parameters": parameters})
        assert (answer.status, reason in answer.json["error"]) == (400, True)


def test_csv_is_safe_in_a_spreadsheet(plant):
    body = {"sql": 'SELECT ? AS "=a", ? AS b, -1.5 AS b, NULL AS c', "parameters": ["=1+1", 'x,"y"\né']}
    answer = ask(plant, "POST /v1/sql", body, headers=AS_CSV)
    rows = list(csv.reader(io.StringIO(answer.body.decode(), newline="")))
    assert answer.headers["Content-Type"] == "text/csv; charset=utf-8"
    assert rows == [["'=a", "b", "b", "c"], ["'=1+1", 'x,"y"\né', "-1.5", ""]]
    assert ask(plant, "POST /v1/sql", {"sql": "SELECT 1 AS a WHERE 0"}, headers=AS_CSV).body == b"a\r\n"


def test_csv_that_fails_midway_cannot_pass_for_a_whole_file(plant):
    wide = f"{UP} SELECT i, printf('%0999d', i) FROM up"
    assert len(ask(plant, "POST /v1/sql", {"sql": f"{wide} LIMIT 600"}, headers=AS_CSV).body.splitlines()) == 601
    failing = wide + " WHERE iif(i < {}, 1, json('{{'))"
    early = ask(plant, "POST /v1/sql", {"sql": failing.format(200)}, headers=AS_CSV)
    assert (early.status, "malformed JSON" in early.json["error"]) == (400, True)
    with pytest.raises(http.client.IncompleteRead):
        ask(plant, "POST /v1/sql", {"sql": failing.format(600)}, headers=AS_CSV)

    body = json.dumps({"sql": failing.format(600)})
    head = f"Authorization: Bearer {owner(plant)}\r\nAccept: text/csv\r\nContent-Length: {len(body)}"
    with raw(plant, f"POST /v1/sql HTTP/1.0\r\n{head}\r\n\r\n{body}".encode()) as old, pytest.raises(ConnectionError):
        while old.recv(2**16):
            pass


def test_a_query_ends_when_its_client_hangs_up(start):
    gateway = start('limits.query_time = "10m"')
    children = Path(f"/proc/{gateway.process.pid}/task/{gateway.process.pid}/children")
    body = json.dumps(
        {"sql": "WITH RECURSIVE ever(i) AS (SELECT 1 UNION ALL SELECT i FROM ever) SELECT max(i) FROM ever"}
    )
    head = f"Authorization: Bearer {owner(gateway)}\r\nHost: here\r\nContent-Length: {len(body)}"
    with raw(gateway, f"POST /v1/sql HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()):
        wait_until(children.read_text, "the query's process")
    wait_until(lambda: not children.read_text(), "it to end")
    assert gateway.sql("SELECT 1") == [(1,)]


def test_queries_wait_for_a_turn_in_bounded_numbers(plant, monkeypatch):
    monkeypatch.setattr(queries, "QUERIES_AT_ONCE", 1)
    monkeypatch.setattr(queries, "QUERIES_WAITING", 1)
    database = plant.data_dir / "gateway.db"

    async def scenario():
        async def one(time="30s"):
            async with pool.run(database, "SELECT 1", Limits(query_time=time)) as result:
                return [batch async for batch in result.batches]

        with closing(Queries()) as pool:
            async with AsyncExitStack() as stack:
                await stack.enter_async_context(pool.run(database, f"{UP} SELECT i FROM up", Limits()))
                with pytest.raises(Busy):
                    await one("10ms")
                waiting = asyncio.create_task(one())
                await asyncio.sleep(0)
                with pytest.raises(Busy):
                    await one()
            assert (await waiting, pool.turned_away) == ([[(1,)]], 2)

    asyncio.run(scenario())
