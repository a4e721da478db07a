import os

import pytest

from gateway.config.load import load_settings
from gateway.core.site import Site
from gateway.errors import ConfigError

BASE = """
[streams.Readings]
topic = "in/{device}"
time = "ts"
fields = { ts = "time", x = "float" }
[tables.totals]
columns = "device TEXT PRIMARY KEY, total REAL"
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text, **variables):
        for name in [name for name in os.environ if name.startswith("GATEWAY_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "gateway.toml").write_text(text)
        return Site(load_settings(tmp_path / "gateway.toml")).settings

    return load


def refusal(load, text, **variables):
    with pytest.raises(ConfigError) as raised:
        load(text, **variables)
    assert raised.value.file.endswith("gateway.toml")
    return str(raised.value)


def test_defaults(load, tmp_path):
    settings = load("")
    assert (settings.mqtt.host, settings.mqtt.port, settings.http.host, settings.http.port) == (
        "127.0.0.1",
        1883,
        "127.0.0.1",
        8080,
    )
    assert settings.database == tmp_path / "data" / "gateway.db"


def test_variables_override_the_file_key_by_key(load, tmp_path):
    settings = load(
        "[mqtt]\nport = 1\nmax_connections = 7\n" + BASE,
        GATEWAY_MQTT__PORT="1884",
        GATEWAY_MQTT__ENABLED="false",
        GATEWAY_MQTT__MAX_PACKET_SIZE="2kB",
        GATEWAY_DATA_DIR="elsewhere",
        GATEWAY_COMMIT_INTERVAL="20ms",
        GATEWAY_HTTP__TOKEN="[1234]",
        GATEWAY_STREAMS__READINGS__KEEP="1h30m",
        GATEWAY_STREAMS__READINGS__ID='["device", "ts"]',
        GATEWAY_STREAMS__READINGS__TOPIC="{device}/in",
        GATEWAY_STREAMS__READINGS__FIELDS__Y="int",
        GATEWAY_SOURCES__PLANT__KIND="mqtt",
        GATEWAY_SOURCES__PLANT__URL="mqtts://broker.example",
        GATEWAY_INTERFACE="CGI/1.1",
    )
    stream = settings.streams["Readings"]
    assert (settings.mqtt.port, settings.mqtt.enabled, settings.mqtt.max_connections) == (1884, False, 7)
    assert (settings.mqtt.max_packet_size, settings.commit_interval) == (2_000, 20_000)
    assert settings.data_dir == tmp_path / "elsewhere"
    assert settings.http.token.get_secret_value() == "[1234]"
    assert (stream.keep, stream.id, stream.topic, stream.time) == (5_400_000_000, ["device", "ts"], "{device}/in", "ts")
    assert list(stream.fields) == ["ts", "x", "y"]
    assert settings.sources["plant"].address == ("broker.example", 8883)


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("GATEWAY_MQT__PORT", "1", "Did you mean `mqtt`?"),
        ("GATEWAY_MQTT__PROT", "1", "Did you mean `port`?"),
        ("GATEWAY_MQTT__PORT", "many", "valid integer"),
    ],
)
def test_a_bad_variable_is_named(load, variable, value, expected):
    message = refusal(load, "", **{variable: value})
    assert variable in message
    assert expected in message


@pytest.mark.parametrize(
    "text",
    [
        'mqtt.users.a.password = "hunter2"',
        'mqtt.users.a.password_hash = "hunter2"',
        'http.token = ["hunter2"]',
        'sources.a = { kind = "mqtt", url = "mqtt://me:hunter2@host" }',
        'sources.a = { kind = "mqtt", url = "mqtt://host", password = "hunter2" }',
    ],
)
def test_an_error_never_shows_a_secret(load, text):
    assert "hunter2" not in refusal(load, text)


def sql(text, rest=""):
    return f"{BASE}[pipelines.p]\nsql = '''{text} '''\n{rest}"


def procedure(text):
    return sql("SELECT device, x FROM readings", f"procedure = '''{text} '''")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[mqtt\n", ["not valid TOML", "line 1"]),
        ("[mqtt]\n[mqtt]", ["line 2", "has that section or key already"]),
        ("[mqtt]\nport = 1\nport = 2\n", ["line 3", "has that section or key already"]),
        ("[stream.a]", ["stream: unknown key", "`streams`"]),
        ("streams.a.fields.x = { typ = 'int' }", ["streams.a.fields.x.typ: unknown key", "`type`"]),
        ("streams.a.fields.x = 'double'", ["streams.a.fields.x.type", "'float'"]),
        ("streams.a = 3", ["streams.a: should be a table"]),
        ("streams.a.keep = 7", ["streams.a.keep", '"7d"']),
        ("streams.a.keep = '7 moons'", ["streams.a.keep", "not a duration"]),
        ("streams.a.topic = 'a/#/b'", ["streams.a.topic", "# must be last"]),
        ("streams.a.topic = 'a/{b'", ["streams.a.topic", "stray brace"]),
        ("streams.'a b'.fields.x = 'int'", ["streams.a b:", "starts with a letter"]),
        ("streams.rejects.fields.x = 'int'", ["streams.rejects", "built-in"]),
        ("streams.a = { time = 'tz', fields.ts = 'time' }", ["streams.a.time", "`tz` is not a field"]),
        ("streams.a = { time = 'x', fields.x = 'int' }", ["streams.a.time", 'x = "time"']),
        ("streams.a = { source = 'plant', fields.x = 'int' }", ["streams.a.source", "[sources.plant]"]),
        ("streams.a.fields.x = { type = 'time', zone = 'Berlin' }", ["fields.x.zone", "Europe/Berlin"]),
        ("streams.a.fields.x = { type = 'int', path = 'a..b' }", ["fields.x.path", "not a path"]),
        ("mqtt.host = '0.0.0.0'", ["mqtt:", "allow_anonymous"]),
        ("tables.a.columns = 'x VARCHAR(9)'", ["tables.a.columns", "unknown datatype", "INTEGER, REAL"]),
        ("tables.a.columns = 'x INT UNIQUE ON CONFLICT ROLLBACK'", ["tables.a.columns", "ROLLBACK"]),
        ("tables.a.columns = 'x INT REFERENCES a DEFERRABLE INITIALLY DEFERRED'", ["deferred"]),
        ("tables.a.columns = 'x INT REFERENCES b'", ["tables.a.columns", "b"]),
        ("tables.a.columns = 'x INT); DROP TABLE y; --'", ["tables.a.columns", "bracket"]),
        ("models.m = { path = 'none.onnx', inputs = ['x'], outputs = ['y'] }", ["models.m", "none.onnx"]),
        ("models.m = { path = 'none.onnx', inputs = ['x'], outputs = 3 }", ["models.m.outputs:"]),
        (BASE + "[pipelines.p]\nmodel = 'm'", ["pipelines.p.sql: is missing"]),
        (BASE + "[pipelines.totals]\nsql = ''", ["pipelines.totals", "taken by tables.totals"]),
        (sql(""), ["pipelines.p.sql", "0 SQL statements"]),
        (sql("SELECT x device y FROM readings"), ["pipelines.p.sql", "syntax error in line 1"]),
        (sql("SELECT 'x FROM readings"), ["pipelines.p.sql", "never closed"]),
        (sql("SELECT x FROM reading"), ["pipelines.p.sql", "`Readings`"]),
        (sql("SELECT devise FROM readings"), ["no column `devise`", "`device`"]),
        (sql('SELECT x FROM readings WHERE device = "pump"'), ["no column `pump`", "single quotes"]),
        (sql("SELECT sqr(x) AS y FROM readings"), ["no such function", "`sqrt`"]),
        (sql("SELECT x + 1 FROM readings"), ["`x + 1` has no name", "AS"]),
        (sql("SELECT x, x FROM readings"), ["two columns"]),
        (sql("SELECT x AS a, a + 1 AS b FROM readings"), ["`a` is made by this SELECT"]),
        (sql("SELECT avg(x) AS a, lag(x) OVER () AS b FROM readings"), ["avg() has no window", "OVER"]),
        (sql("SELECT avg(x) OVER w AS a FROM readings"), ["no window named `w`"]),
        (sql("SELECT lead(x) OVER () AS a FROM readings"), ["`lead` is not one of the window functions"]),
        (sql("SELECT avg(x) OVER (ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING) AS a FROM readings"), ["not arrived"]),
        (sql("SELECT avg(x) OVER (ROWS BETWEEN 1 PRECEDING AND 2 PRECEDING) AS a FROM readings"), ["ends before"]),
        (sql("SELECT avg(x) OVER (RANGE 5 PRECEDING) AS a FROM readings"), ["RANGE needs ORDER BY"]),
        (sql("SELECT avg(x) OVER (ORDER BY ts DESC) AS a FROM readings"), ["one rising value"]),
        (sql("SELECT avg(x) OVER (ORDER BY ts RANGE INTERVAL '1' MONTH PRECEDING) AS a FROM readings"), ["months"]),
        (sql("SELECT avg(x) OVER () AS a FROM readings WHERE a > 1"), ["WHERE comes before", "QUALIFY"]),
        (sql("SELECT x FROM readings WHERE ts > 'noon'"), ["'noon' is compared with a time"]),
        (sql("SELECT x FROM readings WHERE x > :x"), ["`:x`"]),
        (sql("SELECT x FROM p"), ["circle"]),
        (sql("SELECT (SELECT count(*) FROM _meta) AS n FROM readings"), ["no such table"]),
        (sql("SELECT x FROM readings", "model = 'm'"), ["pipelines.p.model", "[models.m]"]),
        (sql("SELECT x FROM readings", "columns = ['y']"), ["pipelines.p.columns", "no column `y`"]),
        (sql("SELECT x FROM readings", "publish = 'out/{device}'"), ["pipelines.p.publish", "no column `device`"]),
        (sql("SELECT x FROM readings", "publish = 'out/+'"), ["pipelines.p.publish", "cannot hold +"]),
        (sql("SELECT x FROM readings", "publish = 'in/{x}'"), ["streams.Readings.topic", "would read nothing"]),
        (sql("SELECT x FROM readings", "publish = { topic = 'a', when = 'y' }"), ["no column `y`"]),
        (sql("SELECT x FROM readings", "publish = { topic = 'a', retian = true }"), ["`retain`"]),
        (procedure("UPDATE totals SET total = :y"), ["pipelines.p.procedure", "no column `y`"]),
        (procedure("SELECT abort('a'); UPDATE total SET total = 1"), ["statement 2", "`totals`"]),
        (procedure("INSERT INTO totals (devise) VALUES (1)"), ["`device`"]),
        (procedure("INSERT OR ROLLBACK INTO totals VALUES (1, 2)"), ["ROLLBACK"]),
        (procedure("DELETE FROM readings"), ["writes to `Readings`"]),
        (procedure("COMMIT"), ["not allowed"]),
        (procedure("PRAGMA synchronous = OFF"), ["not allowed"]),
        (procedure("ATTACH 'x' AS y"), ["not allowed"]),
        (procedure("VACUUM"), ["not allowed"]),
        (procedure("DROP TABLE totals"), ["not allowed"]),
        (procedure("SELECT total + 1 FROM totals"), ["needs a name"]),
        (procedure("SELECT device FROM totals"), ["already has"]),
    ],
)
def test_an_error_names_the_key_the_cause_and_the_fix(load, text, expected):
    message = refusal(load, text)
    for part in expected:
        assert part in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "gateway.toml").write_text(sql("SELECT x\nFROM readings"), encoding=encoding, newline="\r\n")
    assert list(Site(load_settings(tmp_path / "gateway.toml")).pipelines) == ["p"]
