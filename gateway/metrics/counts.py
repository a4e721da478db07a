"""The status's counts of events, ports, windows, models and the disk."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

Status = Mapping[str, Any]

_OF_STREAMS = {
    "rows": "Events that were stored.",
    "from_peers": "Events that a peer had decided.",
    "repeats": "Events whose id was known.",
    "rejects": "Events that were rejected.",
    "rejects_dropped": "Rejects that made way for newer ones.",
    "held": "Events that wait while the stream is paused or catching up.",
    "paused": "1 while the stream is paused.",
}
_OF_PIPELINES = {
    "rows": "Rows that were stored.",
    "unscored": "Rows that the model gave no answer for.",
    "refused": "Rows that the procedure refused.",
    "late": "Rows that came after their window had closed.",
    "alarms": "Alarms that were raised.",
    "unwatched": "Rows whose key was beyond limits.watched_keys.",
}
# For each section of the status, its prefix and the keys that can fall. Its other whole numbers are counters.
_SECTIONS = {
    "mqtt": ("mqtt", {"connections", "persistent_sessions", "held_back", "retained", "queued"}),
    "http": ("http", {"connections", "sessions", "audit_unwritten"}),
    "windows": ("window", {"keys", "memory_bytes"}),
    "live": ("live", {"subscriptions"}),
    "rules": ("rules", {"from_console", "set_aside"}),
}
_SOURCE_GAUGES = {"connected", "queued", "units_failing", "connections_allowed"}
_DISK_GAUGES = {
    "used_bytes": "What counts against the budget.",
    "budget_bytes": "disk.budget, or else all that the filesystem can give.",
    "free_bytes": "Free on the filesystem.",
}


def of_flow(status: Status) -> Iterator[Metric]:
    info = GaugeMetricFamily("gateway_build_info", "The release that runs.", labels=["version"])
    info.add_metric([status["version"]], 1)
    yield info
    yield GaugeMetricFamily("gateway_stalled", "1 while nothing is acknowledged.", bool(status["stalled"]))
    yield GaugeMetricFamily("gateway_last_seq", "The newest `_seq`.", status["seq"])
    yield CounterMetricFamily("gateway_commits", "Transactions that wrote something.", status["commits"])
    yield from _of_each("stream", status["streams"], {"paused", "held"}, _OF_STREAMS)
    yield from _of_each("pipeline", status["pipelines"], (), _OF_PIPELINES)
    yield from _of_each("source", status["sources"], _SOURCE_GAUGES, {})
    for section, (prefix, gauges) in _SECTIONS.items():
        for key in _counted(status[section] or {}):
            metric = _family(prefix, key, key in gauges, f"{section}.{key} of the status.", [])
            metric.add_metric([], status[section][key])
            yield metric


def of_models(models: Mapping[str, Status]) -> Iterator[Metric]:
    info = GaugeMetricFamily("gateway_model_info", "The versions in use.", labels=["model", "version", "stage"])
    drift = GaugeMetricFamily(
        "gateway_model_drift", "Population stability index against training.", labels=["model", "column"]
    )
    refusals = CounterMetricFamily("gateway_model_refusals", "Bundles that were refused.", labels=["model"])
    rows = GaugeMetricFamily("gateway_model_trial_rows", "Rows that both versions have scored.", labels=["model"])
    errors = GaugeMetricFamily("gateway_model_trial_errors", "Those that the new one failed on.", labels=["model"])
    for name, model in models.items():
        for version, stage in ((model["live"], "live"), (model["candidate"], model["trial"])):
            if version:
                info.add_metric([name, version, stage], 1)
        for column, index in (model["drift"] or {}).items():
            drift.add_metric([name, column], index)
        refusals.add_metric([name], model["refusals"])
        if trial := model["comparison"]:
            rows.add_metric([name], trial["rows"])
            errors.add_metric([name], trial["errors"])
    yield from (info, drift, refusals, rows, errors)


def of_storage(status: Status) -> Iterator[Metric]:
    disk = status["disk"]
    yield GaugeMetricFamily("gateway_database_bytes", "The size of the database's file.", status["database_bytes"])
    yield GaugeMetricFamily("gateway_wal_bytes", "The size of its write-ahead log.", status["wal_bytes"])
    for key, meaning in _DISK_GAUGES.items():
        yield GaugeMetricFamily(f"gateway_disk_{key}", meaning, disk[key])
    deleted = CounterMetricFamily("gateway_rows_deleted_early", "To stay within the budget.", labels=["table"])
    for table, count in disk["deleted_early"].items():
        deleted.add_metric([table], count)
    yield deleted


def _of_each(
    label: str, reports: Mapping[str, Status], gauges: Collection[str], meanings: Mapping[str, str]
) -> Iterator[Metric]:
    for key in dict.fromkeys(key for report in reports.values() for key in _counted(report)):
        metric = _family(label, key, key in gauges, meanings.get(key, f"{label}s.NAME.{key} of the status."), [label])
        for name in (name for name, report in reports.items() if key in report):
            metric.add_metric([name], reports[name][key])
        yield metric


def _counted(report: Status) -> list[str]:
    """So a new count in the status needs no word here."""
    return [key for key, value in report.items() if isinstance(value, int)]


def _family(
    prefix: str, key: str, is_gauge: bool, meaning: str, labels: list[str]
) -> CounterMetricFamily | GaugeMetricFamily:
    name = f"gateway_{prefix}_{'sent_bytes' if key == 'bytes_sent' else key}"
    return (GaugeMetricFamily if is_gauge else CounterMetricFamily)(name, meaning, labels=labels)
