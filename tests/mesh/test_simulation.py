from collections import Counter

import pytest

from gateway.mesh.inbox import Inbox
from tests.mesh.simulation import Simulation

SEEDS, AT_ONCE = 1_000, 50


@pytest.mark.parametrize("first", range(0, SEEDS, AT_ONCE))
def test_replicas_converge_and_keep_their_books(first):
    seen = Counter()
    for seed in range(first, first + AT_ONCE):
        try:
            seen += Simulation(seed).run()
        except AssertionError as failure:
            raise AssertionError(f"seed {seed}") from failure
    faults = {"split", "one way", "crash", "skew", "restore", "wipe", "replace"}
    assert faults | {"ok", "no local share", "insufficient funds", "borrows", "reversals", "snapshots"} <= seen.keys()


def test_without_causal_order_the_simulation_fails(monkeypatch):
    monkeypatch.setattr(Inbox, "is_ready", lambda self, record: True)
    failures = Counter()
    for seed in range(AT_ONCE):
        try:
            Simulation(seed).run()
        except AssertionError as failure:
            failures[str(failure).partition(":")[0]] += 1
    assert failures["a share is negative"] and failures["replicas differ"]
