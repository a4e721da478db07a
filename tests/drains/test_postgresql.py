import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.drains.catalog import make_destination
from gateway.drains.destination import Outage
from gateway.errors import ConfigError
from hil.postgresql import PASSWORD, PostgresqlServer
from tests.certificates import make_certificates
from tests.drains.parcels import T0, make_setup, notes, parcel, samples

OWN = "_row_id text, _gateway text, _seq bigint, _time timestamptz"


@pytest.fixture
def pg(make_upstream):
    return make_upstream("postgresql")


def prepare(pg, statements):
    pg.db.execute(f"CREATE SCHEMA {pg.schema}; {statements}")


def column(pg, name, source="readings"):
    return [row[name] for row in pg.rows(source)]


def types(pg):
    query = "SELECT attname, format_type(atttypid, -1) FROM pg_attribute WHERE attrelid = 'readings'::regclass"
    return dict(pg.db.execute(f"{query} AND attnum > 4"))


def test_the_types_of_a_new_table(pg, courier):
    columns = {"n": "int", "x": "float", "t": "text", "b": "bool", "at": "time", "w": "floats"}
    courier(pg.keys()).send(parcel(columns, [(1, 1.0, "t", 1, T0, samples(1))]))
    expected = ["bigint", "double precision", "text", "boolean", "timestamp with time zone", "real[]"]
    assert types(pg) == dict(zip(columns, expected, strict=True))


def test_a_kind_that_changes_loses_nothing(pg, courier):
    sender = courier(pg.keys())
    for after, (kind, value) in enumerate([("int", 1), ("float", 2.5), ("int", 3), ("text", "four"), ("bool", 1)]):
        assert sender.send(parcel({"v": kind}, [(value,)], after)) == []
    assert types(pg) == {"v": "double precision", "v__text": "text", "v__bool": "boolean"}
    assert (column(pg, "v")[:3], column(pg, "v__text")[3], column(pg, "v__bool")[4]) == ([1, 2.5, 3], "four", True)


def test_long_names_stay_apart_and_system_names_are_avoided(pg, courier):
    names = ["é" * 40 + "a", "é" * 40 + "b", "xmin"]
    for after in (0, 1):
        for source in ("s" * 70 + "a", "s" * 70 + "b", "readings"):
            courier(pg.keys()).send(parcel(dict.fromkeys(names, "int"), [(1, 2, 3)], after, source))
    assert [list(row.values())[4:] for row in pg.rows()] == [[1, 2, 3]] * 2 and "xmin__int" in types(pg)
    assert pg.db.execute("SELECT count(*) FROM pg_tables WHERE schemaname = %s", [pg.schema]).fetchone() == (3,)


def test_a_gateways_name_stays_a_name(pg, courier):
    name = 'a."b"; --%s'
    courier(pg.keys() | {"table": f"{pg.schema}.{{gateway}}"}, gateway=name).send(notes("a"))
    assert column(pg, "note", name) == ["a"]


def test_many_gateways_make_and_extend_one_table_at_once(pg, courier):
    def send(number):
        sent = parcel({"shared": "int", f"own{number}": "int"}, [(number, number)], origin=f"origin{number}")
        return courier(pg.keys()).send(sent)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(send, range(6))) == [[]] * 6
    assert sorted(row[f"own{row['shared']}"] for row in pg.rows()) == list(range(6))


def test_the_users_own_table_with_no_right_to_change_it(pg, courier, tmp_path):
    role = pg.schema
    prepare(
        pg,
        f"CREATE TABLE readings (id int GENERATED ALWAYS AS IDENTITY, {OWN}, note varchar(3), doc jsonb, n smallint, "
        f"UNIQUE (_row_id) INCLUDE (n)); CREATE ROLE {role} LOGIN PASSWORD 'new'; "
        f"GRANT USAGE ON SCHEMA {pg.schema} TO {role}; GRANT INSERT, SELECT (_row_id) ON readings TO {role}",
    )
    (file := tmp_path / "password").write_text("old\n")
    url = f"postgres://127.0.0.1:{pg.proxy.port}/postgres"
    sender = courier({"url": url, "username": role, "password_file": file, "table": pg.keys()["table"]})
    rows = [("abc", '{"a":1}', 1), ("abcd", "1", 1), ("a", "{", 1), ("a", "1", 40_000)]
    sent = parcel({"Note": "text", "doc": "text", "n": "int"}, rows)
    with pytest.raises(Outage, match="password authentication failed"):
        sender.send(sent)
    file.write_text("new\n")
    assert [tuple(each.row[4:]) for each in sender.send(sent)] == rows[1:]
    assert [(row["note"], row["doc"], row["n"]) for row in pg.rows()] == [("abc", {"a": 1}, 1)]
    with pytest.raises(Outage, match="must be owner"):
        sender.send(parcel({"more": "int"}, [(1,)], 4))


def test_a_partitioned_table(pg, courier):
    prepare(pg, f"CREATE TABLE readings ({OWN}, PRIMARY KEY (_time, _row_id)) PARTITION BY RANGE (_time)")
    sender = courier(pg.keys())
    with pytest.raises(Outage, match="default partition"):
        sender.send(notes("a"))
    pg.db.execute("CREATE TABLE y2026 PARTITION OF readings FOR VALUES FROM ('2026-01-01') TO ('2027-01-01')")
    assert sender.send(notes("a")) == sender.send(notes("a", "b")) == []
    assert column(pg, "note") == ["a", "b"]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (f"TABLE readings ({OWN})", "add a unique index"),
        (f"TABLE readings ({OWN}, note text, UNIQUE (_row_id, note))", "add a unique index"),
        (f"TABLE readings ({OWN}); CREATE UNIQUE INDEX ON readings (_row_id) WHERE _seq > 9", "add a unique index"),
        (f"UNLOGGED TABLE readings ({OWN}, UNIQUE (_row_id))", "unlogged"),
        (f"TABLE readings ({OWN}, UNIQUE (_row_id), site text NOT NULL)", "give it a default"),
    ],
)
def test_a_table_that_cannot_work_is_an_outage(pg, courier, table, words):
    prepare(pg, f"CREATE {table}")
    with pytest.raises(Outage, match=words):
        courier(pg.keys()).send(notes("a"))
    assert pg.rows() == []


def test_rows_at_fault_are_found_also_through_a_lost_reply(pg, courier):
    columns = "n bigint CHECK (n % 50 <> 7) UNIQUE DEFERRABLE INITIALLY DEFERRED, at timestamptz"
    prepare(pg, f"CREATE TABLE readings ({OWN}, PRIMARY KEY (_row_id), {columns})")
    sent = parcel({"n": "int", "at": "time"}, [*((n, T0) for n in range(150)), (0, T0), (200, 2**62), (201, T0)])
    pg.proxy.swallow(marker=b"COMMIT\0", after=10_000)
    sender = courier(pg.keys())
    for _ in range(2):
        reasons = {each.row[4]: each.reason for each in sender.deliver(sent)}
        assert sorted(reasons) == [0, 7, 57, 107, 200]
        assert "unique" in reasons[0] and "check constraint" in reasons[7] and "years" in reasons[200]
        assert column(pg, "n") == [n for n in [*range(150), 201] if n % 50 != 7]
    assert pg.proxy.faults["swallowed"] == 1


def test_a_lock_is_an_outage_and_a_dropped_table_is_made_again(pg, courier):
    sender = courier(pg.keys() | {"timeout": "600ms"})
    sender.deliver(notes("a"))
    with pg.db.transaction():
        pg.db.execute("LOCK readings")
        with pytest.raises(Outage, match="lock timeout"):
            sender.send(notes("b", after=1))
    sender.deliver(notes("b", after=1))
    pg.db.execute("DROP TABLE readings")
    sender.deliver(notes("c", after=2))
    assert column(pg, "note") == ["c"]


def test_waiting_for_the_cap_is_no_stall(pg, tmp_path):
    def spend(size):
        time.sleep(0.6 * (size > 60_000))

    destination = make_destination(make_setup(tmp_path, pg.keys() | {"timeout": "400ms"}, spend))
    destination.connect()
    assert destination.send(notes("x" * 70_000)) == []
    destination.close()
    assert column(pg, "note") == ["x" * 70_000]


def test_tls_and_a_crash_of_a_server_that_is_set_to_commit_lazily(courier, tmp_path):
    make_certificates(tmp_path, ["postgres"])
    make_certificates(tmp_path / "other")
    (tmp_path / "postgres.key").chmod(0o600)
    server = PostgresqlServer()
    files = {"ssl_cert_file": "server.pem", "ssl_key_file": "server.key", "ssl_ca_file": "ca.pem"}
    paths = {key: server.add_file(name, (tmp_path / name).read_bytes()) for key, name in files.items()}
    paths["hba_file"] = server.add_file("hba", b"hostssl all all all cert\n")
    server.settings = "ssl = on\nfsync = off\nsynchronous_commit = off\nwal_writer_delay = 10s\n"
    server.settings += "".join(f"{key} = '{path}'\n" for key, path in paths.items())
    with server:
        keys = {"url": f"postgresql://postgres@127.0.0.1:{server.port}", "ca": tmp_path / "ca.pem"}
        keys |= {"cert": tmp_path / "postgres.pem", "key": tmp_path / "postgres.key"}
        with pytest.raises(Outage, match="certificate verify failed"):
            courier(keys | {"ca": tmp_path / "other/ca.pem"}).send(notes("a"))
        sender = courier(keys)
        sender.send(notes("a"))
        server.kill()
        server.add_file("hba", b"hostssl all all all cert\nhostnossl all all all password\n")
        server.start()
        sender.send(notes("b", after=1))
        with server.connect(sslmode="disable") as db:
            assert db.execute("SELECT note FROM readings ORDER BY _seq").fetchall() == [("a",), ("b",)]


def test_a_database_that_cannot_hold_all_text_is_an_outage(pg, courier):
    pg.db.execute(f"CREATE DATABASE {pg.schema} ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(Outage, match="LATIN1"):
        courier({"url": f"postgresql://postgres@127.0.0.1:{pg.proxy.port}/{pg.schema}", "password": PASSWORD}).send(
            notes("a")
        )


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("url", {"url": "postgresql://me:s3cret@localhost/db"}),
        ("url", {"url": "postgresql://me:s3cret/x@localhost/db"}),
        ("url", {"url": "postgresql://me:s3cret?x@localhost/db"}),
        ("url", {"url": "postgresql://me@localhost/db?password=s3cret"}),
        ("url", {"url": "postgresql://me@localhost/db?s3cret"}),
        ("url", {"url": "postgresql://me:s3cret"}),
        ("url", {"url": "postgresql://"}),
        ("username", {"username": "another"}),
        ("username", {"url": "postgresql://localhost/db", "password": "s3cret"}),
        ("password_file", {"password_file": "missing"}),
        ("table", {"table": "a.b.c"}),
        ("table", {"table": "{source}"}),
        ("table", {"table": "edge."}),
        ("ca", {"ca": "missing"}),
    ],
    ids=json.dumps,
)
def test_settings_that_cannot_work(courier, key, settings):
    with pytest.raises(ConfigError) as raised:
        courier({"url": "postgresql://me@localhost/db"} | settings)
    assert raised.value.key == f"drains.up.{key}" and "s3cret" not in str(raised.value)
