"""/metrics and the status's timings."""

from collections import defaultdict
from itertools import count

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.core.engine import Engine
from gateway.metrics.timings import Timings
from hil.harness import Gateway
from tests.core.bench import Bench
from tests.rules.support import call, get

SITE = """
[streams.readings]
topic = "plant/{motor}/reading"
fields = { degrees = "float" }

[tables.last]
columns = "motor TEXT PRIMARY KEY, degrees REAL"

[pipelines.watch]
sql = "SELECT motor, degrees, avg(degrees) OVER (PARTITION BY motor) AS usual FROM readings"
procedure = "REPLACE INTO last VALUES (:motor, :degrees)"
alarm = [
  { name = "hot", key = "motor", when = "degrees > 90", severity = "critical" },
  { name = "cold", key = "motor", when = "degrees < 0" },
]
publish = "plant/{motor}/usual"

[pipelines.idle]
sql = "SELECT motor FROM readings WHERE degrees > 1000"
procedure = "DELETE FROM last WHERE motor = :motor"
"""
DEVICE_TEXT = "zebra"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("site"), SITE) as gateway:
        for size in (1, 40):
            gateway.post("readings", [{"motor": f"{DEVICE_TEXT}{n % 3}", "degrees": 95} for n in range(size)])
        gateway.post("readings", b"not JSON")
        for method, path in [("GET", f"/{DEVICE_TEXT}"), ("PATCH", "/v1/site"), ("POST", f"/v1/streams/{DEVICE_TEXT}")]:
            call(gateway, method, path)
        yield gateway
        assert "Traceback" not in gateway.log


def scrape(gateway):
    text = gateway.request("/metrics")[1].decode()
    assert DEVICE_TEXT not in text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    found = {(each.name, *(value for _, value in sorted(each.labels.items()))): each.value for each in samples}
    assert len(found) == len(samples)
    return found, samples


def test_metrics_count_what_happened(gateway):
    found, _ = scrape(gateway)
    expected = {
        ("gateway_stream_rows_total", "readings"): 41,
        ("gateway_stream_rejects_total", "readings"): 1,
        ("gateway_pipeline_alarms_total", "watch"): 3,
        ("gateway_open_alarms", "hot", "critical"): 3,
        ("gateway_open_alarms", "cold", "warning"): 0,
        ("gateway_window_keys",): 3,
        ("gateway_event_latency_seconds_count",): 42,
        ("gateway_batch_events_sum",): 42,
        ("gateway_batch_events_bucket", "1.0"): 2,
        ("gateway_batch_seconds_count",): 3,
        ("gateway_stream_store_seconds_count", "readings"): 2,
        ("gateway_stage_seconds_count", "idle", "sql"): 2,
        ("gateway_http_requests_total", "POST", "/v1/streams/{name}", "2xx"): 2,
        ("gateway_http_requests_total", "POST", "/v1/streams/{name}", "4xx"): 2,
        ("gateway_http_requests_total", "other", "other", "4xx"): 2,
        ("gateway_http_request_seconds_count", "POST", "/v1/streams/{name}"): 4,
    }
    stages = get(gateway, "/v1/site")["pipelines"]["watch"]["stages"]
    assert stages == ["sql", "procedure", "alarm", "store", "publish"]
    for stage in stages:
        expected["gateway_stage_seconds_count", "watch", stage] = 2
    assert {key: found.get(key) for key in expected} == expected
    assert ("gateway_stage_seconds_count", "idle", "procedure") not in found
    assert found["gateway_commit_seconds_count",] == found["gateway_commits_total",] >= 3
    assert min(found[name,] for name in ("process_cpu_seconds_total", "process_open_fds")) > 0


def test_histograms_add_up_and_every_count_of_the_status_is_a_metric(gateway):
    (found, samples), status, buckets = scrape(gateway), gateway.status(), defaultdict(list)
    for each in (each for each in samples if "le" in each.labels):
        labels = [value for name, value in sorted(each.labels.items()) if name != "le"]
        buckets[each.name.replace("_bucket", "_count"), *labels].append(each.value)
    assert all(counts == sorted(counts) and counts[-1] == found[key] for key, counts in buckets.items())
    names = {key[0].removesuffix("_total").replace("sent_bytes", "bytes_sent") for key in found}
    sections = {name: status[name] for name in ("mqtt", "http", "live", "rules")} | {"window": status["windows"]}
    sections |= {"stream": status["streams"]["readings"], "pipeline": status["pipelines"]["watch"]}
    counted = {f"gateway_{name}_{k}" for name, each in sections.items() for k, v in each.items() if type(v) is int}
    assert counted <= names


def test_the_status_has_timings_and_its_tables_leave_them_out(gateway):
    gateway.post("readings", {"motor": "m", "degrees": 1})
    status = gateway.status()
    watch = status["pipelines"]["watch"]
    assert 0 < status["latency"]["p50_ms"] <= status["latency"]["p99_ms"]
    assert 0 < watch["p50_ms"] <= watch["p99_ms"]
    assert watch["seconds"] == pytest.approx(sum(each["seconds"] for each in watch["stages"].values()), abs=1e-5)
    assert gateway.status()["monotonic_seconds"] > status["monotonic_seconds"]
    printed = gateway.cli("status").stdout
    assert "unscored" in printed and "stages" not in printed


def test_percentiles_weigh_events_and_forget():
    timings = Timings()
    for now, events, wait in [(0, 500, 9.0), (20, 60, 0.001), (21, 38, 0.002), (22, 2, 0.5), (23, 0, 7.0)]:
        timings.note_batch(now, events, wait, {})
    assert timings.recent_latency(25) == {"p50_ms": 1, "p99_ms": 500}
    assert timings.recent_latency(40) == {"p50_ms": None, "p99_ms": None}


@pytest.mark.parametrize("events", [1, 17, 18, 100])
def test_events_that_are_timed_stand_for_those_that_are_not(tmp_path, events):
    bench = Bench(tmp_path, SITE)
    bench.engine = Engine(bench.site, bench.db, count().__next__, event_by_event=True)
    bench.feed(*[{"motor": "m", "degrees": 1}] * events)
    # This clock moves by one each time that it is read.
    spent = {step.gives: ticks for step, ticks in bench.engine.stopwatch.take().items()}
    assert (spent["readings"], spent["watch"], bench.engine.stopwatch.take()) == (events, events, {})
    bench.close()
