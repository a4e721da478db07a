import numpy as np
import pytest

from gateway.bundles.statistics import count_bins, edge_matrix, stability_index, summarise
from hil.harness import wait_until
from tests.lifecycle import support
from tests.lifecycle.support import alarms, bundle, launched, push, scores, state, times
from tests.mqtt.helpers import crash

RNG = np.random.default_rng(1)
NORMAL, SWITCH = RNG.normal(size=20_000), (RNG.random(20_000) < 0.03).astype(float)


def index(trained, seen):
    summary = summarise(trained)
    return stability_index(summary, count_bins(np.array([seen], float), edge_matrix([summary.edges]))[0])


def test_the_index_is_the_textbooks():
    seen = RNG.normal(0.5, 1, 5_000)
    edges = [-np.inf, *np.quantile(NORMAL, np.linspace(0.1, 0.9, 9)), np.inf]
    before, after = (np.histogram(each, edges)[0] / len(each) for each in (NORMAL, seen))
    assert index(NORMAL, seen) == pytest.approx(((after - before) * np.log(after / before)).sum(), rel=0.01)


@pytest.mark.parametrize(
    ("trained", "seen", "has_drifted"),
    [
        (NORMAL, RNG.normal(size=1_000), False),
        (NORMAL, RNG.normal(0, 2, 1_000), True),
        (NORMAL, np.where(NORMAL > 1, np.nan, NORMAL), True),
        (np.full(99, 0.1), np.full(99, np.float32(0.1)), False),
        (np.full(99, 5.0), np.full(99, 4.0), True),
        (np.full(99, 0.0), np.full(99, 1.0), True),
        (SWITCH, SWITCH[:1_000], False),
        (SWITCH, 1 - SWITCH, True),
        (np.full(9, np.nan), np.ones(9), True),
    ],
)
def test_shifts_spreads_gaps_constants_and_switches(trained, seen, has_drifted):
    assert (index(trained, seen) > 0.25) == has_drifted


def test_drift_is_a_metric_and_one_alarm_until_the_rows_or_the_model_change(site):
    def trained_on(mean, version):
        return bundle(times(1), version, rows={"x": (NORMAL + mean).tolist()})

    def until(condition, mean):
        wait_until(lambda: scores(gateway, *(RNG.normal(mean, 1, 300)).tolist()) and condition(), seconds=60)

    gateway = launched(site(support.site(model='drift = { window = "1s", min_rows = 500 }')), trained_on(0, 1))
    until(lambda: state(gateway)["drift"], mean=0)
    assert (max(state(gateway)["drift"].values()) < 0.1, alarms(gateway, "_drift")) == (True, [])
    until(lambda: alarms(gateway, "_drift"), mean=3)
    metrics = dict(line.split() for line in gateway.request("/metrics")[1].decode().splitlines() if line[0] != "#")
    assert float(metrics['gateway_model_drift{column="y",model="m"}']) > 0.25
    assert 'gateway_model_info{model="m",stage="live",version="1"}' in metrics
    crash(gateway)
    until(lambda: state(gateway)["drift"], mean=3)
    assert (sorted(state(gateway)["drifted"]), alarms(gateway, "_drift")) == (["x", "y"], [("m", False)])
    push(gateway, trained_on(3, 2))
    until(lambda: state(gateway)["drift"], mean=3)
    assert alarms(gateway, "_drift") == [("m", True)]
