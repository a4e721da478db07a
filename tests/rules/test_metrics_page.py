"""docs/metrics.md, against a real daemon that has one of everything."""

import re
import socket
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from hil.harness import Gateway, wait_until
from tests.operations.support import operate
from tests.peers.sites import address, invite

PAGE = Path(__file__).parents[2] / "docs" / "metrics.md"
MORE = """
[sources]
plant = {{ kind = "mqtt", url = "mqtt://{nobody}" }}
weather = {{ kind = "http", url = "http://{nobody}/", poll = "1h" }}
plc = {{ kind = "modbus", url = "tcp://{nobody}", poll = "1h" }}
scale = {{ kind = "serial", port = "{folder}/no-scale" }}
motor = {{ kind = "serial", port = "{folder}/no-motor", framing = "bridge" }}

[drains.lake]
from = ["readings"]
url = "file://{folder}/lake"
"""
# These have no series until a model drifts or is on trial, or the disk is full.
RARE = {"gateway_model_drift", "gateway_model_trial_rows", "gateway_model_trial_errors"}
RARE |= {"gateway_rows_deleted_early_total", "gateway_peer_lag_seconds", "gateway_peer_silence_seconds"}


def documented():
    """Each metric's type and labels."""
    found = {}
    for section in PAGE.read_text().split("\n### ")[1:]:
        for names, labels in re.findall(r"^\| (`gateway_.*?) \|(.*?)\|", section, re.MULTILINE):
            names = re.findall(r"\w+", names)
            for name in [names[0] + each for each in names[1:]] if names[0].endswith("_") else names:
                kind = "counter" if name.endswith("_total") else "gauge"
                found[name] = "histogram" if section.startswith("Times") else kind, {*re.findall(r"\w+", labels)}
    return found


def test_the_page_has_every_metric_with_its_type_and_labels_and_no_other(tmp_path):
    gateway = Gateway.from_example(tmp_path / "site", "pump")
    # It never listens, so every source is refused.
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        at = f"127.0.0.1:{nobody.getsockname()[1]}"
        gateway.file.write_text(gateway.file.read_text() + MORE.format(nobody=at, folder=tmp_path))
        with gateway:
            operate(gateway, "peers/create", name="north", address=address())
            invite(gateway, "south", at)
            reading = {"pump": "p", "vibration": 2, "temperature": 55, "current": 12, "flow": 40}
            assert gateway.post("readings", reading)[0] == 200
            wait_until(lambda: gateway.status()["peers"]["members"], "the invited peer")
            token = operate(gateway, "tokens", name="prometheus", role="read")["token"]
            text = gateway.request("/metrics", token=token)[1].decode()
            assert gateway.stop() == 0
    page, kinds = documented(), dict(re.findall(r"^# TYPE (gateway_\w+) (\w+)", text, re.MULTILINE))
    assert kinds == {name: kind for name, (kind, _) in page.items()}
    labels = {
        family.name + "_total" * (family.type == "counter"): {name for each in family.samples for name in each.labels}
        for family in text_string_to_metric_families(text)
        if family.samples and family.name.startswith("gateway_")
    }
    assert {name: each - {"le"} for name, each in labels.items()} == {name: page[name][1] for name in labels}
    assert page.keys() - labels.keys() <= RARE
    bounded = {*re.findall(r"\w+", " ".join(re.findall(r"^\| (.*?) \|", PAGE.read_text().split("## Labels")[1], re.M)))}
    assert {label for _, each in page.values() for label in each} <= bounded
