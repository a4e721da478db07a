"""The status of drains and peers."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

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
_Family = type[CounterMetricFamily | GaugeMetricFamily]
_DRAIN_METRICS: dict[str, tuple[_Family, str, str]] = {
    "failing_seconds": (GaugeMetricFamily, "failing_seconds", "How long it has been unable to deliver."),
    "failures": (CounterMetricFamily, "failures", "Attempts that failed."),
    "bytes_sent": (CounterMetricFamily, "sent_bytes", "Sent upstream, with retries."),
}
_FEED_METRICS: dict[str, tuple[_Family, str]] = {
    "waiting": (GaugeMetricFamily, "Not yet upstream."),
    "delivered": (CounterMetricFamily, "Taken by upstream."),
    "set_aside": (GaugeMetricFamily, "Refused by upstream, and not delivered since."),
    "dropped": (CounterMetricFamily, "Deleted undelivered: to stay within the budget, or discarded."),
}


def of_drains(drains: dict[str, dict[str, Any]]) -> Iterator[Metric]:
    for key, (family, name, meaning) in _DRAIN_METRICS.items():
        metric = family(f"gateway_drain_{name}", meaning, labels=["drain"])
        for drain, each in drains.items():
            metric.add_metric([drain], each[key] or 0)
        yield metric
    for key, (family, meaning) in _FEED_METRICS.items():
        metric = family(f"gateway_drain_{key}_rows", meaning, labels=["drain", "from"])
        for drain, each in drains.items():
            for source, counts in each["from"].items():
                metric.add_metric([drain, source], counts[key])
        yield metric


def of_site(site: dict[str, Any]) -> Iterator[Metric]:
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


def of_peers(members: dict[str, dict[str, Any]]) -> Iterator[Metric]:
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
