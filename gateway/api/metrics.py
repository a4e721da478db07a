"""`GET /metrics`: the status, as Prometheus reads it. Labels name what operators set up, so they are bounded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_SITE_STATES = ("joining", "frozen", "active", "removed")
_PEER_STATES = ("invited", "connected", "one-way", "unreachable", "paused")
# For each key of the status: the metric's name after its prefix, and what it means.
_SITE_COUNTERS = {
    "records_written": ("written_records", "Commits that changed something replicated."),
    "records_applied": ("applied_records", "Peers' records that were applied here."),
    "bytes_sent": ("sent_bytes", "Sent to peers."),
    "bytes_received": ("received_bytes", "Received from peers."),
    "conflicts": ("conflicts", "Writes that lost to another gateway's."),
    "reversals": ("reversals", "Decisions reversed because another gateway decided the same id."),
    "borrows": ("borrows", "Times that escrow shares were asked of peers."),
    "unconfirmed": ("unconfirmed", "Times that wait_for_peer was not met."),
    "snapshots": ("snapshots", "Snapshots that were merged."),
}
_SITE_GAUGES = {"log_records": "Records kept for peers.", "log_bytes": "Their size, which peers.log_size limits."}
_PEER_GAUGES = {
    "lag_seconds": ("lag_seconds", "The age of our oldest record that the peer has not confirmed."),
    "unsent": ("unsent_records", "Records that the peer lacks."),
    "unreceived": ("unreceived_records", "Records that the peer has and this gateway lacks."),
    "heard_seconds_ago": ("silence_seconds", "Since the peer was last heard."),
    "is_frozen": ("frozen", "1 while the peer may spend no escrow."),
}


@dataclass
class _Report(Collector):
    status: dict[str, Any]

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily("gateway_model_info", "The versions in use.", labels=["model", "version", "stage"])
        drift = GaugeMetricFamily(
            "gateway_model_drift", "Population stability index against training.", labels=["model", "column"]
        )
        refusals = CounterMetricFamily("gateway_model_refusals", "Bundles that were refused.", labels=["model"])
        for name, model in self.status["models"].items():
            for version, stage in ((model["live"], "live"), (model["candidate"], model["trial"])):
                if version:
                    info.add_metric([name, version, stage], 1)
            for column, index in (model["drift"] or {}).items():
                drift.add_metric([name, column], index)
            refusals.add_metric([name], model["refusals"])
        yield from (info, drift, refusals)
        if site := self.status.get("peers"):
            yield from _of_site(site)
            yield from _of_peers(site["members"])


def _of_site(site: dict[str, Any]) -> Iterator[Metric]:
    states = GaugeMetricFamily("gateway_site_state", "1 for this gateway's state in its site.", labels=["state"])
    for state in _SITE_STATES:
        states.add_metric([state], site["state"] == state)
    yield states
    for key, (name, meaning) in _SITE_COUNTERS.items():
        yield CounterMetricFamily(f"gateway_site_{name}", meaning, site[key])
    for key, meaning in _SITE_GAUGES.items():
        yield GaugeMetricFamily(f"gateway_site_{key}", meaning, site[key])
    meaning = "Tables and streams that peers replicate and this gateway does not."
    yield GaugeMetricFamily("gateway_site_unconfigured", meaning, len(site["unconfigured"]))


def _of_peers(members: dict[str, dict[str, Any]]) -> Iterator[Metric]:
    states = GaugeMetricFamily("gateway_peer_state", "1 for the peer's state.", labels=["peer", "state"])
    for peer, member in members.items():
        for state in _PEER_STATES:
            states.add_metric([peer, state], member["state"] == state)
    yield states
    for key, (name, meaning) in _PEER_GAUGES.items():
        gauge = GaugeMetricFamily(f"gateway_peer_{name}", meaning, labels=["peer"])
        for peer, member in members.items():
            if member[key] is not None:
                gauge.add_metric([peer], member[key])
        yield gauge


def exposition(status: dict[str, Any]) -> bytes:
    return generate_latest(_Report(status))
