"""Beside real gateways, and as a command."""

import json
import os
import shutil
import sqlite3
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path

import gateway as package
from gateway.doctor import daemon
from gateway.times import DAY
from hil.harness import wait_until
from hil.mosquitto import Mosquitto
from tests.doctor.support import ANY_PORTS, SECRET, STREAM, expect, findings_of, refusing, serving, write_site
from tests.peers.sites import site_of, standing, suspended

PUMP = Path(package.__file__).parent / "examples/pump"
REGISTER = 'register = "40001", binary = "int16"'
INPUTS = tomllib.loads((PUMP / "gateway.toml").read_text())["models"]["wear"]["inputs"]


def test_a_running_gateway_is_believed_and_not_disturbed(site, tmp_path, monkeypatch):
    meter_links = []

    def meter(link):
        meter_links.append(link)
        while request := link.recv(256):
            link.sendall(request[:4] + b"\0\5" + request[6:8] + b"\2\0\7")

    def forbidding(link):
        link.recv(8192)
        link.sendall(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(tmp_path / "open"))
        strict = stack.enter_context(Mosquitto(tmp_path / "strict", "allow_anonymous false"))
        modbus, web, closed = map(stack.enter_context, (serving(meter), serving(forbidding), refusing()))
        gateway = site(f"""{ANY_PORTS}
            sources.plant = {{ kind = "mqtt", url = "mqtt://127.0.0.1:{broker.port}" }}
            sources.strict = {{ kind = "mqtt", url = "mqtt://127.0.0.1:{strict.port}" }}
            sources.meter = {{ kind = "modbus", url = "tcp://127.0.0.1:{modbus}", poll = "1h", timeout = "30s" }}
            sources.web = {{ kind = "http", url = "http://127.0.0.1:{web}/{SECRET}", poll = "1h" }}
            streams.power = {{ source = "meter", unit = 1, fields.w = {{ type = "int", {REGISTER} }} }}
            streams.page = {{ source = "web", fields.x = "int" }}
            drains.idle = {{ from = "page", url = "mqtt://127.0.0.1:{closed}" }}
            [models.wear]
            path = "wear.onnx"
            inputs = {json.dumps(INPUTS)}
            outputs = ["risk"]
            updates.url = "http://127.0.0.1:{web}/{SECRET}"
            updates.trusted_keys = "ed25519:{"A" * 43}="
            {STREAM}
        """)
        shutil.copy(PUMP / "wear.onnx", gateway.folder)
        gateway.start()

        def has_tried_all():
            status = gateway.status()
            problems = [str(each["problem"]) for each in status["sources"].values()]
            is_early = any(each.endswith(("connecting", "not polled yet")) for each in problems)
            return not is_early and "trying again" in status["models"]["wear"]["fetching"]

        wait_until(has_tried_all)
        gateway.post("s", {"x": 1})
        found = findings_of(gateway.file)
        expect(found["gateway process"], "ok", f"process {gateway.process.pid}")
        expect(found["port mqtt"], "ok", f"this gateway listens on 127.0.0.1:{gateway.mqtt_port}")
        expect(found["disk database"], "ok", "it opens")
        expect(found["source plant"], "ok", "the gateway is connected")
        expect(found["source strict"], "problem", "uthori", "login under [sources.strict]")
        expect(found["source meter"], "ok", "the gateway reads")
        expect(found["source web"], "problem", "401", "login under [sources.web]")
        expect(found["model wear"], "problem", "401", "login under [models.wear.updates]")
        # It has had nothing to send, so the gateway does not know.
        expect(found["drain idle"], "problem", "refuses the connection")
        assert broker.log.count("New client connected") == 1

        with suspended(gateway), monkeypatch.context() as patch:
            patch.setattr(daemon, "SECONDS_TO_ANSWER", 0.3)
            found = findings_of(gateway.file)
        expect(found["gateway process"], "problem", "gave no answer")
        expect(found["source meter"], "warning", "not tried")
        assert len(meter_links) == 1

        assert gateway.post("s", {"x": 2})[0] == 200
        gateway.kill()
        torn = shutil.copytree(gateway.folder, tmp_path / "torn")
        os.truncate(torn / "data/gateway.db-wal", 100)
        for _ in range(2):  # looking does not hide it
            expect(findings_of(write_site(torn))["disk database"], "problem", "is cut short", "gateway restore")
        with closing(sqlite3.connect(gateway.data_dir / "gateway.db")) as db, db:
            db.execute(f"UPDATE s SET _arrived = _arrived + {DAY}")
        found = findings_of(gateway.file)
    expect(found["gateway process"], "warning", "not running")
    assert "stored rows arrived as late as" in found["clock system"].finding
    expect(found["source meter"], "ok", "accepts connections")


def test_peers(tmp_path):
    config = ANY_PORTS + STREAM + "replicate = true"
    with site_of(tmp_path, a=config, b=config) as (a, b):
        found, address = findings_of(a.file), standing(b)["address"]
        expect(found["port peers"], "ok", "this gateway listens")
        expect(found["site membership"], "ok", "this gateway is a, at")
        expect(found["peer b"], "ok", f"connected to {address}")
        a.stop()
        a.file.write_text('peers.server = "no-such-server"\n' + config)
        found = findings_of(a.file)
        expect(found["port peers"], "ok", "is free")
        expect(found["site nats-server"], "problem", "no-such-server", "apt install nats-server")
        expect(found["peer b"], "ok", f"{address} accepts connections")
        expect(findings_of(b.file)["site nats-server"], "ok", "nats-server")
        b.stop()
        expect(findings_of(a.file)["peer b"], "problem", f"{address} refuses", "gateway peer remove b")


def test_the_command(site):
    gateway = site('sources.odd = { kind = "serial", port = "\\u001b[2Jtty\\n" }')
    done = gateway.cli("doctor")
    assert done.returncode == 1 and "\x1b" not in done.stdout
    assert f"problem  port sources.odd: there is no {gateway.folder}/\\x1b[2Jtty\\n. Plug the device" in done.stdout

    gateway.file.write_text("")
    done = gateway.cli("doctor", "--json")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert {tuple(each) for each in lines} == {("check", "subject", "state", "finding", "fix")}
    # The folder for tests may be in memory.
    problems = [each["subject"] for each in lines if each["state"] == "problem"]
    assert (done.returncode, problems) in [(0, []), (1, ["filesystem"])]

    gateway.file.write_text(STREAM + f'[drains.up]\nfrom = "s"\nurl = "mqtt://me:{SECRET}@127.0.0.1"')
    done = gateway.cli("doctor")
    assert (done.returncode, done.stdout) == (2, "")
    assert "drains.up.url: the address holds credentials" in done.stderr and SECRET not in done.stderr
