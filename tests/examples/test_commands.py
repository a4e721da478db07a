"""The examples through the real commands."""

import csv
import json
import os
import shlex
import signal
import subprocess
from collections import Counter
from itertools import takewhile

import pytest

from gateway.examples.catalog import devices_of, example_names
from hil.harness import COMMAND, Gateway

# What each demo says once its pipelines have answered.
FIRST_SIGNS = {
    "card-fraud": "paid",
    "daily-totals": "sales  total",
    "ledger": "paid, leaving",
    "stores": "paid, leaving",
    "prepaid": "uses",
    "prices": "trades  last",
    "pump": "healthy",
    "shop": "left",
    "smart-meter": "bill $",
    "telco": "connected",
}


@pytest.mark.parametrize("example", example_names())
def test_a_demo_narrates_its_decisions(example, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path), "GATEWAY_MQTT__PORT": "0", "GATEWAY_HTTP__PORT": "0"}
    command = [*COMMAND, "demo", "--example", example, "--seconds", "30"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as demo:
        next((line for line in demo.stdout if " sql -c " in line), None)
        sign = next((line for line in demo.stdout if FIRST_SIGNS[example] in line), None)
        demo.send_signal(signal.SIGINT)
        _, log = demo.communicate()
    assert (bool(sign), demo.returncode, "Traceback" in log) == (True, 0, False), log


def test_devices_play_into_a_site_made_by_init(tmp_path):
    with Gateway.from_example(tmp_path, "telco") as gateway:
        wrong = gateway.cli("demo", "--devices-only", "--example", "ledger", "--seconds", "0.5")
        assert (wrong.returncode, "has no stream on" in wrong.stderr) == (2, True)
        assert gateway.cli("demo", "--devices-only", "--example", "telco", "--seconds", "0.5").returncode == 0
        sent = list(takewhile(lambda each: each.seconds <= 0.5, devices_of("telco").simulate(0, seed=0)))
        assert gateway.sql("SELECT caller FROM verdicts ORDER BY _seq") == [(each.body["caller"],) for each in sent]

        call = {"switch": "switch-2", "call_id": 1, "caller": "sub-1", "callee": "premium-9"}
        status, answer = gateway.post("calls", call)
        assert (status, answer["verdicts"][0]["verdict"]) == (200, "block")
        assert gateway.post("calls", call) == (status, answer)


def test_the_batch_command_that_init_suggests_gives_daily_totals(tmp_path):
    init = [*COMMAND, "init", tmp_path / "my site", "--example", "daily-totals"]
    suggested = subprocess.run(init, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    output = subprocess.run([*COMMAND, *shlex.split(suggested)[1:]], capture_output=True, text=True, check=True).stdout
    expected = Counter()
    for sale in csv.DictReader((tmp_path / "my site" / "simulated-sales.csv").read_text().splitlines()):
        expected[sale["client"], sale["ts"][:10]] += int(sale["cents"])
    rows = [json.loads(line) for line in output.splitlines()]
    assert sorted(((row["client"], row["day"]), row["total_cents"]) for row in rows) == sorted(expected.items())
