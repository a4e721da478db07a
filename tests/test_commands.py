import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from gateway.passwords import hash_password, verify_password
from hil.harness import COMMAND, wait_until
from tests.certificates import make_certificates

SITE = """
[streams.readings]
topic = "in/{machine}/+"
time = "ts"
fields = { ts = "time", flow = { type = "float", path = "data.flow", column = "Flow Rate" } }
[streams.labels]
topic = "labels"
time = "ts"
fields = { ts = "time", label = "text" }
[pipelines.means]
sql = "SELECT machine, avg(flow) OVER (PARTITION BY machine) AS mean FROM readings"
"""


def gateway_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def json_lines(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_init_makes_a_site_that_checks_and_never_overwrites(tmp_path):
    assert gateway_command("init", tmp_path / "new", "--example", "pump").returncode == 0
    checked = gateway_command("check", cwd=tmp_path / "new")
    assert (checked.returncode, "runs over whole batches" in checked.stdout) == (0, True)
    assert not (tmp_path / "new" / "data").exists()
    (tmp_path / "new" / "gateway.toml").write_text("# mine")
    assert gateway_command("init", tmp_path / "new").returncode == 1
    assert (tmp_path / "new" / "gateway.toml").read_text() == "# mine"
    assert "`pump`" in gateway_command("init", tmp_path, "--example", "pumps").stderr


def test_check_says_which_pipelines_run_event_by_event_and_why(site):
    gateway = site(f"""{SITE}
        procedure = "INSERT INTO t VALUES (:mean)"
        [pipelines.counted]
        sql = "SELECT (SELECT count(*) FROM t) AS n FROM labels"
        [tables.t]
        columns = "v REAL"
    """)
    assert "event by event (procedure), because another stage shares t" in gateway.cli("check").stdout
    reports = {report["name"]: report for report in json_lines(gateway.cli("check", "--json"))}
    assert reports["counted"]["event_by_event"] == ["sql"]


@pytest.mark.parametrize("command", ["check", "run"])
def test_a_bad_configuration_is_status_2_with_no_traceback(site, command):
    gateway = site(SITE.replace("avg(flow)", "avg(flw)"))
    result = gateway.cli(command)
    expected = f"error: {gateway.file}: pipelines.means.sql: `readings` has no column `flw`\n  Did you mean `flow`?\n"
    assert (result.returncode, result.stderr) == (2, expected)


def test_check_tells_of_a_change_that_the_data_forbids_while_the_site_runs(start):
    gateway = start(SITE)
    gateway.post("labels", {"label": "worn"})
    gateway.file.write_text(SITE.replace('label = "text"', 'label = "int"'))
    result = gateway.cli("check")
    assert (result.returncode, "has stored values of type text" in result.stderr) == (2, True)


def test_a_second_daemon_on_the_same_data_is_refused(start):
    gateway = start(SITE)
    second = gateway.cli("run")
    assert (second.returncode, f"process {gateway.process.pid}" in second.stderr) == (1, True)
    assert gateway.cli("status").returncode == 0


def test_a_port_in_use_is_explained(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = site(SITE, GATEWAY_MQTT__PORT=str(taken.getsockname()[1])).cli("run")
    assert (result.returncode, "GATEWAY_MQTT__PORT" in result.stderr, "Traceback" in result.stderr) == (2, True, False)


def test_a_damaged_database_is_kept_and_explained(start):
    gateway = start(SITE)
    assert gateway.stop() == 0
    database = gateway.data_dir / "gateway.db"
    database.write_bytes(damaged := b"x" * 100 + database.read_bytes()[100:])
    for command in (["run"], ["check"], ["sql", "SELECT 1"]):
        result = gateway.cli(*command)
        assert (result.returncode, "damaged" in result.stderr) == (3 if command == ["run"] else 1, True)
    assert database.read_bytes() == damaged


def test_sql_and_status_with_the_daemon_and_without(site):
    gateway = site(SITE)
    assert "no database" in gateway.cli("sql", "SELECT 1").stderr
    gateway.start().post("labels", [{"ts": 1767225600, "label": "\x1b[2Jworn"}, {"ts": "never"}])
    (status,) = json_lines(gateway.cli("status", "--json"))
    assert (status["streams"]["labels"]["rows"], status["streams"]["labels"]["rejects"]) == (1, 1)
    assert "labels" in gateway.cli("status").stdout
    for end in (lambda: None, gateway.kill, lambda: gateway.start().stop()):
        end()
        query = "SELECT ts, label, date(ts), (SELECT payload FROM rejects) AS bad FROM labels"
        row = {"ts": "2026-01-01T00:00:00Z", "label": "\x1b[2Jworn", "date(ts)": "2026-01-01", "bad": '{"ts": "never"}'}
        assert json_lines(gateway.cli("sql", query, "--json")) == [row]
        assert "\\x1b[2Jworn" in gateway.cli("sql", query).stdout
        assert gateway.cli("sql", "DROP TABLE labels").returncode == 2
    stopped = gateway.cli("status")
    assert (stopped.returncode, "no gateway is running" in stopped.stderr) == (1, True)


def test_an_idle_gateway_writes_nothing(start):
    gateway = start(SITE)
    before = gateway.status()
    wait_until(lambda: gateway.status()["uptime_seconds"] >= before["uptime_seconds"] + 3)
    assert gateway.status()["commits"] == before["commits"]


def test_replay_merges_files_by_time_and_reports_bad_rows(start, tmp_path):
    gateway = start(SITE)
    (tmp_path / "a.csv").write_text(
        "ts;Flow Rate\n2026-01-01 00:00:01;1,5\n2026-01-01 00:00:04;4N\n2026-01-01 00:00:05;2,5\n"
    )
    (tmp_path / "b.csv").write_text("ts,flow_rate\n2026-01-01 00:00:02,7\n")
    (tmp_path / "labels.jsonl").write_text('{"ts": "2026-01-01T00:00:00Z", "label": "worn"}\n\nnonsense\n')
    result = gateway.cli(
        "replay",
        f"readings={tmp_path}/{{machine}}.csv",
        f"labels={tmp_path}/labels.jsonl",
        "--delay",
        "labels=3s",
        "--speed",
        "50",
        "--json",
    )
    assert json_lines(result) == [{"files": 3, "acknowledged": 5, "rejected": 2}]
    assert f'field `flow`: "4N" is not a number ({tmp_path}/a.csv:3)' in result.stderr
    assert "labels.jsonl:3" in result.stderr
    assert gateway.sql("SELECT _seq, machine, mean FROM means") == [(1, "a", 1.5), (2, "b", 7), (5, "a", 2)]
    assert gateway.sql("SELECT _seq FROM labels UNION ALL SELECT _seq FROM rejects") == [(3,), (4,)]


def test_replay_logs_in_over_tls(site, tmp_path):
    secure = "mqtt.tls = { cert = 'server.pem', key = 'server.key' }\n"
    secure += f"mqtt.users.rig.password_hash = '{hash_password(b'pw')}'"
    gateway = site(secure + SITE)
    make_certificates(gateway.folder)
    gateway.start()
    (tmp_path / "labels.csv").write_text("ts,label\n1,worn\n")
    assert "--username" in gateway.cli("replay", f"labels={tmp_path}/labels.csv").stderr
    assert (
        gateway.cli("replay", f"labels={tmp_path}/labels.csv", "--username", "rig", "--password", "pw").returncode == 0
    )
    assert gateway.sql("SELECT label FROM labels") == [("worn",)]


def test_password_prints_a_hash():
    stored = gateway_command("password", input="sécret\n").stdout.strip()
    assert (verify_password("sécret".encode(), stored), verify_password(b"other", stored)) == (True, False)


def test_the_demo_finds_the_worn_pump_and_cleans_up(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path), "GATEWAY_MQTT__PORT": "0", "GATEWAY_HTTP__PORT": "0"}
    with subprocess.Popen(
        [*COMMAND, "demo", "--seconds", "40"], stdout=subprocess.PIPE, text=True, env=environment
    ) as demo:
        first_alert = next(line for line in demo.stdout if "WORN" in line)
        (contact,) = tmp_path.glob("*/data/gateway.json")
        daemon = json.loads(contact.read_text())["pid"]
        demo.send_signal(signal.SIGINT)
        demo.communicate()
    assert ("pump-2" in first_alert, demo.returncode) == (True, 0)
    assert not list(tmp_path.glob("gateway-demo-*"))
    assert not Path(f"/proc/{daemon}").exists()
