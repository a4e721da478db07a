"""What peers cost the reference workload, with `devices` replicated and the readings local."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import linear_regression, median
from typing import NamedTuple

from hil.bench.load import Load
from hil.bench.mesh.feed import Feed, Maker
from hil.bench.mesh.sites import cpu_with_server, fresh_site
from hil.bench.sides import reference_site
from hil.bench.workload import DEVICES, READINGS_PER_SECOND_OF_CEILING, Workload
from hil.harness import wait_until
from hil.mesh.node import PATIENCE_SECONDS, Node

_CONNECTIONS = 4
_MOST_PEERS, _LARGE_SITE = 5, 20


class _Turn(NamedTuple):
    events_per_s: float
    cpu_us: float


class Reference:
    def __init__(self, folder: Path, seconds: float, runs: int) -> None:
        self._folder, self._seconds, self._runs = folder, seconds, runs
        self._workload = Workload(folder, round(READINGS_PER_SECOND_OF_CEILING * seconds))
        self._plain = reference_site(self._workload.model)
        self._replicated = self._plain.replace(
            "[tables.devices]", '[tables.devices]\nreplicate = { readings = "counter" }'
        )

    def measure_absent_peers(self) -> dict[str, float]:
        """Events a second, at the ceiling."""
        turns = self._take_turns(("unreplicated", "alone", "healthy", "dead", "frozen"), rate=0)
        rates = {side: turn.events_per_s for side, turn in turns.items()}
        pairs = [(side, base) for side in ("dead", "frozen") for base in ("healthy", "alone", "unreplicated")]
        return rates | {f"{side}_to_{base}": rates[side] / rates[base] for side, base in pairs}

    def measure_cpu(self, rate: int) -> dict[str, float]:
        """With a rate of 0, at the ceiling."""
        plain, replicated = self._take_turns(("unreplicated", "healthy"), rate).values()
        return {
            "events_per_s": replicated.events_per_s,
            "unreplicated_us": plain.cpu_us,
            "replicated_us": replicated.cpu_us,
            "ratio": replicated.cpu_us / plain.cpu_us,
        }

    def measure_scaling(self, rate: int, burst: int) -> dict[str, float]:
        """Each gateway has devices of its own. Readings come in bursts, to be batched as on a busy gateway."""
        costs = {}
        with fresh_site(self._folder, self._replicated, 1) as site:
            for peers in range(1, _MOST_PEERS + 1):
                site.grow(peers + 1)
                self._load_all(site.nodes, rate, burst, 2 * DEVICES / rate)
                before = sum(map(cpu_with_server, site.nodes))
                events = self._load_all(site.nodes, rate, burst, 2 * self._seconds)
                costs[peers] = 1e6 * (sum(map(cpu_with_server, site.nodes)) - before) / events
        per_peer, base = linear_regression(list(costs), list(costs.values()))
        large = base + per_peer * (_LARGE_SITE - 1)
        return {f"us_{peers}": cost for peers, cost in costs.items()} | {
            "rate": rate,
            "burst": burst,
            "most_cores": costs[_MOST_PEERS] * (_MOST_PEERS + 1) * rate / 1e6,
            "base_us": base,
            "per_peer_us": per_peer,
            "worst_misfit_us": max(abs(cost - base - per_peer * peers) for peers, cost in costs.items()),
            "large_us": large,
            "gateway_per_s": 1e6 / large,
            "site_per_s": _LARGE_SITE * 1e6 / large,
        }

    def _take_turns(self, sides: Sequence[str], rate: int) -> dict[str, _Turn]:
        """The medians."""
        workload = Workload(self._folder, round(rate * self._seconds)) if rate else self._workload
        load = Load(workload, _CONNECTIONS, rate, self._seconds)
        runs = [{side: self._take_turn(side, load) for side in sides} for _ in range(self._runs)]
        return {side: _Turn(*map(median, zip(*(run[side] for run in runs), strict=True))) for side in sides}

    def _take_turn(self, side: str, load: Load) -> _Turn:
        """The peer dies or freezes just before the load, so that the time taken to notice it is included."""
        config = self._plain if side == "unreplicated" else self._replicated
        size = 1 if side in ("unreplicated", "alone") else 2
        with fresh_site(self._folder, config, size) as site, ExitStack() as stack:
            node, peer = site.nodes[0], site.nodes[-1]
            if side == "dead":
                peer.kill()
            elif side == "frozen":
                stack.enter_context(peer.suspended())
            before = cpu_with_server(node)
            with node.host.entered():
                outcome = load.run(node.mqtt_port)
            if side == "healthy":
                _await_readings([peer], outcome.events)
            return _Turn(outcome.events / outcome.seconds, 1e6 * (cpu_with_server(node) - before) / outcome.events)

    def _load_all(self, nodes: list[Node], rate: int, burst: int, seconds: float) -> int:
        """Gives the number of readings in all, once every gateway has counted them."""
        before, bursts = _count_readings(nodes[0]), max(1, round(seconds * rate / burst))
        with ExitStack() as stack:
            feeds = [stack.enter_context(closing(Feed(node, "bench/out/+", self._readings_of(node)))) for node in nodes]
            began = time.perf_counter()
            # The gateways' bursts take turns.
            for turn in range(bursts * len(feeds)):
                time.sleep(max(0, began + turn * burst / rate / len(feeds) - time.perf_counter()))
                feed = feeds[turn % len(feeds)]
                feed.advance(feed.sent + burst)
            for feed in feeds:
                wait_until(_is_answered(feed), "the scores", PATIENCE_SECONDS)
        events = sum(feed.sent for feed in feeds)
        _await_readings(nodes, before + events)
        return events

    def _readings_of(self, node: Node) -> Maker:
        payloads = self._workload.payloads
        return lambda number: (f"bench/in/{node.name}-d{number % DEVICES}", payloads[number % len(payloads)])


def _is_answered(feed: Feed) -> Callable[[], bool]:
    def check() -> bool:
        feed.advance(0)
        return feed.answered == feed.sent

    return check


def _count_readings(node: Node) -> int:
    with node.reader() as db:
        return int(db.execute("SELECT total(readings) FROM devices").fetchone()[0])


def _await_readings(nodes: list[Node], count: int) -> None:
    wait_until(lambda: all(_count_readings(node) == count for node in nodes), "peers to catch up", PATIENCE_SECONDS)
