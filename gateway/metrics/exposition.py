"""All metrics, in Prometheus's text format. Labels name what operators set up, so they are bounded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gateway.metrics.counts import Status, of_flow, of_models, of_storage
from gateway.metrics.histogram import Histogram
from gateway.metrics.links import of_drains, of_peers, of_site
from gateway.metrics.timings import Timings

Labels = tuple[str, ...]


@dataclass
class Report(Collector):
    status: Status
    timings: Timings
    # By name and severity.
    open_alarms: Mapping[Labels, int]
    # By method and route; and the counts also by class of status.
    request_seconds: Mapping[Labels, Histogram]
    requests: Mapping[Labels, int]

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        status = self.status
        yield from of_flow(status)
        yield from self._of_batches()
        alarms = GaugeMetricFamily("gateway_open_alarms", "Alarms that have not cleared.", labels=["name", "severity"])
        yield _filled(alarms, self.open_alarms)
        labels = ["method", "route"]
        requests = CounterMetricFamily("gateway_http_requests", "Those answered.", labels=[*labels, "status"])
        yield _filled(requests, self.requests)
        yield _histograms("http_request_seconds", "Until the answer is ready.", labels, self.request_seconds)
        yield from of_models(status["models"])
        yield from of_storage(status)
        yield from of_drains(status["drains"])
        if site := status["peers"]:
            yield from of_site(site)
            yield from of_peers(site["members"])
        yield from ProcessCollector(registry=None).collect()

    def _of_batches(self) -> Iterator[Metric]:
        timings, stages = self.timings, self.timings.stages.items()
        for name, meaning, histogram in (
            ("event_latency_seconds", "From reading an event to sending its acknowledgement.", timings.latency),
            ("batch_seconds", "A batch's work before its commit: decoding, stages and clean-up.", timings.work),
            ("commit_seconds", "A commit, with its sync.", timings.commit),
            ("batch_events", "The events in a batch.", timings.sizes),
        ):
            yield _histograms(name, meaning, [], {(): histogram})
        of_streams = {(owner,): each for (owner, _), each in stages if owner in self.status["streams"]}
        yield _histograms("stream_store_seconds", "Storing a batch's events.", ["stream"], of_streams)
        of_pipelines = {labels: each for labels, each in stages if labels[0] in self.status["pipelines"]}
        yield _histograms("stage_seconds", "A stage's time in one batch.", ["pipeline", "stage"], of_pipelines)


def _filled(metric: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Labels, int]) -> Metric:
    for labels, value in values.items():
        metric.add_metric(labels, value)
    return metric


def _histograms(name: str, meaning: str, labels: Sequence[str], histograms: Mapping[Any, Histogram]) -> Metric:
    metric = HistogramMetricFamily(f"gateway_{name}", meaning, labels=labels)
    for values, each in histograms.items():
        bounds = [*map(floatToGoString, each.bounds), "+Inf"]
        metric.add_metric(values, list(zip(bounds, accumulate(each.counts), strict=True)), each.total)
    return metric
