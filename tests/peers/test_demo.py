"""`gateway demo --peers`, and its example."""

import os
import re
import signal
import subprocess
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from hil.harness import COMMAND, wait_until
from tests.examples.conftest import play  # noqa: F401 - a fixture


@contextmanager
def demo(folder, *arguments, **variables):
    environment = os.environ | {"TMPDIR": str(folder), "GATEWAY_MQTT__PORT": "0", "GATEWAY_HTTP__PORT": "0"} | variables
    command, pipe = [*COMMAND, "demo", *arguments], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=subprocess.STDOUT, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, pattern):
    told = ""
    for line in process.stdout:
        told += line
        if re.search(pattern, line):
            return told
    pytest.fail(told)


def processes_in(folder):
    """A gateway names the folder in its command, and a NATS server works there."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if bytes(folder) in (process / "cmdline").read_bytes() + bytes((process / "cwd").readlink()):
                found.append(process.name)
    return found


def test_the_story_is_performed_and_leaves_nothing(tmp_path):
    with demo(tmp_path, "--peers", "3") as process:
        told = read_until(process, r"^store-3  till-\d .* paid")
        assert len(processes_in(tmp_path)) == 6
        logs = [file.read_text() for file in tmp_path.glob("*/*/gateway.log")]
        process.send_signal(signal.SIGINT)
        told += process.communicate()[0]
    assert (process.returncode, len(logs)) == (0, 3)
    assert "Traceback" not in "".join([told, *logs])
    for line in (
        r"store-3  gift-001  100.00  use 1  paid, leaving 0.00",
        r"store-1  gift-001 .* DECLINED: insufficient funds",
        r"store-3  gift-002 .* use 6  DECLINED: used too often",
        r"store-1  gift-003  100.00 .* DECLINED: no local share",
        r"store-3  gift-003  100.00 .* DECLINED: no local share",
        r"9,882.00 on cards \+ 118.00 in sales = 10,000.00",
    ):
        assert re.search(line, told), told
    assert (processes_in(tmp_path), list(tmp_path.iterdir())) == ([], [])


def test_a_demo_that_is_killed_takes_its_processes_along(tmp_path):
    with demo(tmp_path, "--peers", "2"):
        wait_until(lambda: len(processes_in(tmp_path)) == 4, "two gateways and their servers")
    wait_until(lambda: not processes_in(tmp_path), "them to end")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [([], "apt install nats-server"), (["--example", "pump"], "replicates nothing"), (["--devices-only"], "its own")],
)
def test_what_it_cannot_run_is_refused(tmp_path, arguments, said):
    with demo(tmp_path, "--peers", "2", *arguments, GATEWAY_PEERS__SERVER=str(tmp_path / "missing")) as process:
        told = process.communicate()[0]
    assert (process.returncode > 0, said in told, "Starting" in told) == (True, True, False), told


def test_the_example_on_one_gateway_against_a_plain_computation(play):  # noqa: F811
    site, uses, reasons, paid = play("stores", 300), defaultdict(list), [], []
    balances = {row["card"]: int(row["balance"]) for row in site.csv_rows("cards.csv")}
    for _, kind, body in site.sent():
        card, cents = body["card"], body["cents"]
        if kind == "top-up":
            balances[card] += cents
            continue
        uses[card] = [ts for ts in uses[card] if ts >= body["ts"] - 60_000] + [body["ts"]]
        reasons.append(
            "used too often" if len(uses[card]) > 5 else "insufficient funds" if cents > balances[card] else None
        )
        if reasons[-1] is None:
            balances[card] -= cents
            paid.append(cents)
    assert "used too often" in reasons
    assert site.column("SELECT reason FROM authorise ORDER BY _seq") == reasons
    assert dict(site.rows("SELECT card, balance FROM cards")) == balances
    assert site.rows("SELECT * FROM sales") == [("2026-01-01", len(paid), sum(paid))]
