"""`GET /metrics`: the status, as Prometheus reads it. Labels come from the configuration, so they are bounded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector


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


def exposition(status: dict[str, Any]) -> bytes:
    return generate_latest(_Report(status))
