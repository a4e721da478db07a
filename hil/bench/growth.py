"""Start-up time and latency with the usual count of stored readings, and with ten times as many, in turns.

Both databases have the reference workload's 1,000 devices, so only the rows differ. The page cache is warm.
A start replays the events since the windows' snapshots, which fall due every 200,000. The default turns add as many, so
that both medians cover a whole such period. With fewer rows or turns, start-up times differ for that reason alone.
"""

import argparse
import gc
import json
import os
import select
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime

from hil.bench.load import Load
from hil.bench.sides import reference_site
from hil.bench.workload import DEVICES, WINDOW, Workload, features_of, simulate
from hil.failure import Failure, require
from hil.harness import Gateway
from hil.wire import Connection, publication

_TIMES, _CONNECTIONS = 10, 4
_MOST_UNACKNOWLEDGED, _SECONDS_OF_SILENCE = 8_192, 60
_PUBACK_BYTES = 4
_HEADINGS = {
    "readings": "readings stored",
    "database_mib": "database, MiB",
    "start_after_filling_s": "start after the fill's kill, s",
    "clean_start_s": "start after a stop, s",
    "start_after_kill_s": "start after kill -9, s",
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
}

Figures = dict[str, float]


class _Cycle(Workload):
    """The same readings again and again. Its scores are those of full windows, so they also check each recovery."""

    def __init__(self, folder: Path, rounds: int) -> None:
        super().__init__(folder, rounds * DEVICES)
        values = np.tile(simulate(rounds, seed=2), (WINDOW // rounds + 2, 1, 1))
        features = features_of(values)[-len(self.payloads) :]
        self.scores = onnxruntime.InferenceSession(self.model).run(None, {"X": features})[0].ravel()


def main() -> None:
    options = _options()
    with tempfile.TemporaryDirectory(prefix="gateway-bench-", dir=options.dir.absolute()) as name, ExitStack() as stack:
        cycle = _Cycle(Path(name), round(options.rate * options.seconds / DEVICES))
        size = len(cycle.payloads)
        load, cycles = Load(cycle, _CONNECTIONS, options.rate, size / options.rate), -(-options.rows // size)
        sides = {side: Gateway(Path(name, side), reference_site(cycle.model)) for side in ("usual", "large")}
        filled = {}
        for (side, gateway), times in zip(sides.items(), (1, _TIMES), strict=True):
            print(f"{side}: storing {times * cycles * size:,} readings", file=sys.stderr)
            stack.push(gateway)
            filled[side] = _fill(gateway, cycle, times * cycles)
        gc.disable()  # a pause of ours would count as the gateway's latency
        runs: dict[str, list[Figures]] = {side: [] for side in sides}
        for run in range(1, options.runs + 1):
            for side, gateway in sides.items():
                runs[side].append(turn := _turn(gateway, load))
                shown = ", ".join(f"{key} {value:.2f}" for key, value in turn.items())
                print(f"run {run} of {options.runs}, {side}: {shown}", file=sys.stderr)
    _report(filled, runs, options)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hil.bench.growth", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=500_000, help="the usual count of readings, each with a score (default: 500000)")
    add("--runs", type=int, default=10, help="turns for each database (default: 10)")
    add("--rate", type=int, default=5_000, help="readings a second (default: 5000)")
    add("--seconds", type=float, default=4, help="of load in each turn, which is stored too (default: 4)")
    add("--dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to measure (default: /var/tmp)")
    add("--json", action="store_true", help="print one JSON line")
    options = parser.parse_args()
    if options.rows < WINDOW * DEVICES:
        parser.error(f"--rows must be at least {WINDOW * DEVICES}, which fills the windows")
    if min(options.runs, options.rate) < 1 or options.rate * options.seconds < DEVICES:
        parser.error(f"--runs must be above 0, and --rate times --seconds at least {DEVICES}")
    if not options.dir.is_dir():
        parser.error(f"--dir: {options.dir} is not a folder")
    return options


def _fill(gateway: Gateway, cycle: _Cycle, cycles: int) -> Figures:
    """It ends with a kill, since the start that follows a long run at full speed has the most to replay."""
    packets = [
        publication(f"bench/in/d{at % DEVICES}", at % 65_535 + 1, each) for at, each in enumerate(cycle.payloads)
    ]
    rounds = [b"".join(packets[at : at + DEVICES]) for at in range(0, len(packets), DEVICES)]
    total, sent, answered_bytes = cycles * len(packets), 0, 0
    with closing(Connection(gateway.start().mqtt_port, "fill")) as connection:
        while (acknowledged := answered_bytes // _PUBACK_BYTES) < total:
            while sent < min(total, acknowledged + _MOST_UNACKNOWLEDGED):
                connection.unsent += rounds[sent // DEVICES % len(rounds)]
                sent += DEVICES
            connection.flush()
            ready = select.select([connection], [connection] * bool(connection.unsent), [], _SECONDS_OF_SILENCE)
            answered_bytes += len(connection.receive())
            require(any(ready) and connection.is_open, f"the gateway stopped after {acknowledged:,} readings")
    gateway.kill()
    seconds = _timed_start(gateway)
    stored = gateway.stored("SELECT (SELECT count(*) FROM readings), (SELECT count(*) FROM scores)")
    require(stored == [(total, total)], f"of {total:,} readings and as many scores, it has {stored}")
    _stop(gateway)
    size = (gateway.data_dir / "gateway.db").stat().st_size
    return {"readings": total, "database_mib": size / 2**20, "start_after_filling_s": seconds}


def _turn(gateway: Gateway, load: Load) -> Figures:
    figures = {"clean_start_s": _timed_start(gateway)}
    outcome = load.run(gateway.mqtt_port)
    if outcome.latencies is None:
        raise Failure(f"it could not keep up: it took {outcome.events / outcome.seconds:,.0f} readings a second")
    gateway.kill()
    figures["start_after_kill_s"] = _timed_start(gateway)
    _stop(gateway)
    gc.collect()
    return figures | {f"p{each}_ms": 1e3 * float(np.percentile(outcome.latencies, each)) for each in (50, 99)}


def _timed_start(gateway: Gateway) -> float:
    """Until a message is acknowledged, which takes a turn of the commit loop. No stream reads its topic."""
    began = time.perf_counter()
    with closing(Connection(gateway.start().mqtt_port, "first")) as connection:
        connection.unsent += publication("bench/hello", 1, b"")
        connection.flush()
        select.select([connection], [], [], _SECONDS_OF_SILENCE)
        require(connection.acknowledgements(), "the gateway started, but acknowledges nothing")
    return time.perf_counter() - began


def _stop(gateway: Gateway) -> None:
    require(gateway.stop() == 0, f"the gateway did not stop cleanly:\n{gateway.log}")
    # Or the next turn's commits would wait for what this one wrote.
    with (gateway.data_dir / "gateway.db").open("rb") as file:
        os.fsync(file.fileno())


def _report(filled: dict[str, Figures], runs: dict[str, list[Figures]], options: argparse.Namespace) -> None:
    usual, large = (
        filled[side] | {key: median(run[key] for run in its) for key in its[0]} for side, its in runs.items()
    )
    ratios = {key: large[key] / usual[key] for key in _HEADINGS}
    if options.json:
        shown = {name: getattr(options, name) for name in ("runs", "rate", "seconds")}
        print(json.dumps(shown | {"usual": usual, "large": large, "ratios": ratios, "each_run": runs}))
        return
    print(f"{'':32}{'usual':>12}{'large':>12}{'ratio':>8}")
    for key, heading in _HEADINGS.items():
        digits = 2 if key.endswith(("_s", "_ms")) else 0
        print(f"{heading:32}{usual[key]:12,.{digits}f}{large[key]:12,.{digits}f}{ratios[key]:8.2f}")
    print(f"The last four are medians of {options.runs} turns, at {options.rate:,} readings a second.")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")
