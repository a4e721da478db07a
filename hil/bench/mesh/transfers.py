"""Lag, bytes, a split and a slow link, with transfers between escrow accounts.

Each transfer also adds one to its origin's row in a replicated table. About once a millisecond this process reads
those rows from every database. Lag runs from when it first sees a transfer at its origin, which is after the commit,
to when it first sees it at a peer.
"""

import random
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hil.bench.mesh.feed import Feed, Maker
from hil.bench.mesh.sites import ACCOUNTS, Site, cpu_with_server, fresh_site
from hil.failure import require
from hil.harness import wait_until

_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_WARM_UP, _SECONDS_IDLE, _SECONDS_TO_CONVERGE = 0.001, 1, 2, 300
_SECONDS_OF_LAG_WHEN_CONVERGED = 0.1
_SLOW_KILOBITS_PER_SECOND, _ROUND_TRIPS_TO_SETTLE = 256, 10


@dataclass(frozen=True)
class Transfers:
    folder: Path
    rate: int
    is_stream_replicated: bool
    round_trip_ms: float

    @contextmanager
    def watched(self, size: int) -> Iterator[tuple[Site, "_Watch"]]:
        config = _config(self.is_stream_replicated)
        with fresh_site(self.folder, config, size, self.round_trip_ms) as site, ExitStack() as stack:
            # Until the last to join has its shares.
            time.sleep(_ROUND_TRIPS_TO_SETTLE * self.round_trip_ms / 1e3)
            yield site, _Watch(site, stack)


def _config(is_stream_replicated: bool) -> str:
    return f"""
[streams.transfers]
topic = "bank/transfer"
id = ["origin", "number"]
replicate = {str(is_stream_replicated).lower()}
fields = {{ origin = "int", number = "int", payer = "int", payee = "int", cents = "int" }}

[tables.accounts]
columns = "account INTEGER PRIMARY KEY, balance INTEGER NOT NULL CHECK (balance >= 0)"
replicate = {{ balance = "escrow" }}
load = "accounts.csv"

[tables.progress]
columns = "origin INTEGER PRIMARY KEY, transfers INTEGER NOT NULL"
replicate = {{ transfers = "counter" }}

[pipelines.outcomes]
sql = "SELECT origin, number, payer, payee, cents FROM transfers"
procedure = '''
UPDATE accounts SET balance = balance + :cents WHERE account = :payee;
UPDATE accounts SET balance = balance - :cents WHERE account = :payer;
INSERT INTO progress VALUES (:origin, 1) ON CONFLICT DO UPDATE SET transfers = transfers + 1
'''
columns = ["number", "ok", "reason"]
publish = "bank/outcome"
"""


def _transfers_of(origin: int) -> Maker:
    dice, body = random.Random(origin), b'{"origin":%d,"number":%d,"payer":%d,"payee":%d,"cents":%d}'
    return lambda number: (
        "bank/transfer",
        body % (origin, number, *dice.sample(range(ACCOUNTS), 2), dice.randint(1, 5_000)),
    )


class _Watch:
    """Gateways are known by their places in the site."""

    def __init__(self, site: Site, stack: ExitStack) -> None:
        self.feeds = [
            stack.enter_context(closing(Feed(node, "bank/outcome", _transfers_of(origin))))
            for origin, node in enumerate(site.nodes)
        ]
        self._databases: list[sqlite3.Connection] = [stack.enter_context(node.reader()) for node in site.nodes]
        self.pairs = list(permutations(range(len(site.nodes)), 2))
        # For an origin and a gateway: when each transfer of the one was first seen at the other.
        self.seen: defaultdict[tuple[int, int], list[float]] = defaultdict(list)

    def run(self, rate: int, until: Callable[[], bool]) -> None:
        began, before = time.perf_counter(), [feed.sent for feed in self.feeds]
        while not until():
            elapsed = time.perf_counter() - began
            require(elapsed < _SECONDS_TO_CONVERGE, f"the gateways did not converge in {_SECONDS_TO_CONVERGE} s")
            for feed, sent in zip(self.feeds, before, strict=True):
                feed.advance(sent + int(elapsed * rate))
            self._look()
            time.sleep(_SECONDS_BETWEEN_LOOKS - (time.perf_counter() - began) % _SECONDS_BETWEEN_LOOKS)

    def run_for(self, rate: int, seconds: float) -> None:
        end = time.perf_counter() + seconds
        self.run(rate, until=lambda: time.perf_counter() > end)

    def warm_up(self, rate: int) -> None:
        self.run_for(rate, _SECONDS_TO_WARM_UP)
        self.run(0, until=lambda: all(feed.answered == feed.sent for feed in self.feeds))
        for db in self._databases:
            # It would never be counted, and so pass for lag.
            refused = db.execute("SELECT reason FROM outcomes WHERE NOT ok LIMIT 1").fetchall()
            require(not refused, f"a transfer was refused: {refused}")
        self.drain()

    def have_arrived(self, counts: list[int]) -> bool:
        return all(len(self.seen[origin, at]) >= counts[origin] for origin, peer in self.pairs for at in (origin, peer))

    def drain(self) -> None:
        self.run(0, until=lambda: self.have_arrived([feed.sent for feed in self.feeds]))

    def lags(self, origin: int, peer: int, first: int) -> NDArray[np.float64]:
        return np.subtract(self.seen[origin, peer][first:], self.seen[origin, origin][first:])

    def _look(self) -> None:
        for at, db in enumerate(self._databases):
            rows, now = db.execute("SELECT origin, transfers FROM progress").fetchall(), time.perf_counter()
            for origin, transfers in rows:
                times = self.seen[origin, at]
                times += [now] * (transfers - len(times))


def measure_lag(transfers: Transfers, size: int, seconds: float) -> dict[str, float]:
    with transfers.watched(size) as (site, watch):
        idle_bytes = _sent_bytes(site)
        time.sleep(_SECONDS_IDLE)
        idle_bytes = _sent_bytes(site) - idle_bytes
        watch.warm_up(transfers.rate)
        first, sent_bytes, cpu = watch.feeds[0].sent, _sent_bytes(site), sum(map(cpu_with_server, site.nodes))
        records, own_cpu = site.nodes[0].peers()["records_written"], time.process_time()
        watch.run_for(transfers.rate, seconds)
        own_cpu, behind = time.process_time() - own_cpu, max(feed.sent - feed.answered for feed in watch.feeds)
        cpu = sum(map(cpu_with_server, site.nodes)) - cpu
        watch.drain()
        lags = np.concatenate([watch.lags(origin, peer, first) for origin, peer in watch.pairs])
        return {
            "gateways": size,
            "p50_ms": 1e3 * float(np.percentile(lags, 50)),
            "p99_ms": 1e3 * float(np.percentile(lags, 99)),
            "bytes": (_sent_bytes(site) - sent_bytes) / len(lags),
            "per_record": (watch.feeds[0].sent - first) / (site.nodes[0].peers()["records_written"] - records),
            "idle_bytes_per_s": idle_bytes / _SECONDS_IDLE / len(watch.pairs),
            "cores": cpu / seconds,
            "own_cores": own_cpu / seconds,
            "unanswered": behind,
        }


def measure_split(transfers: Transfers, size: int, seconds: float) -> dict[str, float]:
    """The first gateway is cut off from the others. The load goes on after the healing."""
    with transfers.watched(size) as (site, watch):
        watch.warm_up(transfers.rate)
        site.network.split([site.nodes[0].host], [node.host for node in site.nodes[1:]])
        watch.run_for(transfers.rate, seconds)
        backlog, missed = [feed.sent for feed in watch.feeds], watch.feeds[0].sent - len(watch.seen[0, 1])
        healed = time.perf_counter()
        site.network.heal()
        watch.run(transfers.rate, until=lambda: watch.have_arrived(backlog))
        backlog_seconds = time.perf_counter() - healed
        allowed = transfers.rate * (_SECONDS_OF_LAG_WHEN_CONVERGED + transfers.round_trip_ms / 2e3)
        watch.run(transfers.rate, until=lambda: watch.have_arrived([int(feed.sent - allowed) for feed in watch.feeds]))
        return {
            "gateways": size,
            "split_s": seconds,
            "missed": missed,
            "first_s": next(at for at in watch.seen[0, 1] if at > healed) - healed,
            "backlog_s": backlog_seconds,
            "current_s": time.perf_counter() - healed,
        }


def measure_slow_link(transfers: Transfers, seconds: float) -> dict[str, float]:
    """Each of two gateways builds up a backlog in a split, and then the load stops."""
    with transfers.watched(2) as (site, watch):
        one, other = site.nodes
        # Or the one that has just joined would have no shares.
        watch.warm_up(transfers.rate)
        warm = watch.feeds[0].sent
        site.network.split([one.host], [other.host])
        watch.run_for(transfers.rate, seconds)
        watch.run(0, until=lambda: all(feed.answered == feed.sent for feed in watch.feeds))
        wait_until(lambda: one.sees(other) == other.sees(one) == "unreachable", "the split to be noticed")
        for node in site.nodes:
            node.host.slow_to(_SLOW_KILOBITS_PER_SECOND)
        sent_bytes, healed = _sent_bytes(site), time.perf_counter()
        site.network.heal()
        watch.drain()
        elapsed, each_way = time.perf_counter() - healed, (_sent_bytes(site) - sent_bytes) / 2
        return {
            "backlog": (backlog := watch.feeds[0].sent - warm),
            "seconds": elapsed,
            "kilobytes": each_way / 1e3,
            "bytes": each_way / backlog,
            "link_share": each_way * 8 / elapsed / (1e3 * _SLOW_KILOBITS_PER_SECOND),
        }


def _sent_bytes(site: Site) -> int:
    return sum(node.host.sent_bytes for node in site.nodes)
