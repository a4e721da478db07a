"""Swaps the model once a second during the reference workload, and compares the latency with that of calm runs.

It fails on a score that is missing, repeated, or not that of the version stored with it; and if the load ends before
the swaps do.
"""

import argparse
import gc
import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import onnx

from gateway.bundles import keys
from gateway.bundles.make import make_bundle
from gateway.scoring.model import Model
from hil.bench.load import Load, Outcome
from hil.bench.sides import reference_site
from hil.bench.workload import FEATURES, Workload, features_of, simulate
from hil.failure import Failure, require
from hil.harness import Gateway

# Version N gives the reference model's score plus N times this, which is far above the tolerance.
_STEP = 0.01
_CONNECTIONS = 4
_ROWS_A_QUERY = 200_000

Figures = dict[str, float]


class _VersionedLoad(Load):
    """It expects of each reading the score of the version that the gateway has stored with it."""

    def __init__(self, workload: Workload, rate: int, seconds: float) -> None:
        super().__init__(workload, _CONNECTIONS, rate, seconds)
        self._plain_scores, self.versions = workload.scores, 0
        self.ended = threading.Event()

    def run_on(self, gateway: Gateway) -> Outcome:
        self._gateway = gateway
        try:
            return self.run(gateway.mqtt_port)
        finally:
            self.ended.set()

    def _judge(self, sent: int, arrivals: list[tuple[float, list[bytes]]]) -> Outcome:
        self.ended.set()
        query = "SELECT id, score, _model_version FROM scores WHERE id / {} = {}"
        pieces = range(len(self._plain_scores) // _ROWS_A_QUERY + 1)
        rows = sorted(row for piece in pieces for row in self._gateway.sql(query.format(_ROWS_A_QUERY, piece)))
        require([row[0] for row in rows] == list(range(sent)), f"{len(rows):,} scores are stored for {sent:,} readings")
        # The configured file has no number, and is the reference model itself.
        versions = np.array([0 if label.startswith("sha-") else int(label) for _, _, label in rows])
        self._scores, self.versions = self._plain_scores[:sent] + _STEP * versions, len(set(versions))
        wrong = np.sum(~(abs(np.array([row[1] for row in rows], float) - self._scores) <= 1e-4))
        require(not wrong, f"{wrong:,} stored scores are not those of the version stored with them")
        return super()._judge(sent, arrivals)


def main() -> None:
    options = _options()
    runs: dict[str, list[Figures]] = {"calm": [], "swapping": []}
    with tempfile.TemporaryDirectory(prefix="gateway-bench-", dir=options.dir.absolute()) as name:
        (key := Path(name) / "owner.key").write_bytes(keys.new_private_key())
        workload = Workload(Path(name), round(options.rate * options.seconds))
        bundles = _bundles(workload.model, options.swaps, key)
        site = f'{reference_site(workload.model)}\n[models.trees.updates]\ntrusted_keys = "{keys.public_key(key)}"\n'
        site += f'probation = "{options.probation}"' if options.probation else ""
        load = _VersionedLoad(workload, options.rate, options.seconds)
        gc.disable()  # a pause of ours would count as the gateway's latency
        for run in range(1, options.runs + 1):
            for kind, figures in runs.items():
                with tempfile.TemporaryDirectory(dir=name) as own, Gateway(Path(own), site) as gateway:
                    figures.append(_measure(gateway, load, bundles if kind == "swapping" else []))
                print(f"run {run} of {options.runs}, {kind}: {_in_words(figures[-1])}", file=sys.stderr)
                gc.collect()
    _report(runs, options)
    fewest = min(each["swaps"] for each in runs["swapping"])
    require(fewest == options.swaps, f"only {fewest} of {options.swaps} swaps fell within the load; see --seconds")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hil.bench.swaps", description=__doc__)
    add = parser.add_argument
    add("--swaps", type=int, default=100, help="in each run (default: 100)")
    add("--runs", type=int, default=5, help="with swaps, and as many without, in turn (default: 5)")
    add("--rate", type=int, default=5_000, help="readings a second (default: 5000)")
    add("--seconds", type=float, help="of load in each run (default: two more than there are swaps)")
    add("--probation", help='such as "0s" (default: the product\'s, so that two versions score every reading)')
    add("--dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to measure (default: /var/tmp)")
    add("--json", action="store_true", help="print one JSON line")
    options = parser.parse_args()
    options.seconds = options.swaps + 2 if options.seconds is None else options.seconds
    if min(options.swaps, options.runs, options.rate, options.seconds) < 1:
        parser.error("--swaps, --runs, --rate and --seconds must be at least 1")
    if not options.dir.is_dir():
        parser.error(f"--dir: {options.dir} is not a folder")
    return options


def _bundles(file: Path, count: int, key: Path) -> list[bytes]:
    model, made = onnx.load(file), []
    (trees,) = (node for node in model.graph.node if node.op_type == "TreeEnsembleRegressor")
    base = next(each for each in trees.attribute if each.name == "base_values").floats
    first, features = base[0], features_of(simulate(2, seed=3)).astype(np.float64)
    rows = dict(zip(FEATURES, features.T, strict=True))
    for version in range(1, count + 1):
        base[0] = first + _STEP * version
        content = model.SerializeToString()
        bundle = make_bundle("trees", version, content, Model(content, FEATURES, ["score"]), rows)
        made.append(keys.signed(bundle, key).to_bytes())
    return made


def _measure(gateway: Gateway, load: _VersionedLoad, bundles: list[bytes]) -> Figures:
    load.ended.clear()
    with ThreadPoolExecutor(1) as pool:
        swapping = pool.submit(_swap, gateway, bundles, load.ended)
        outcome = load.run_on(gateway)
    pushes = swapping.result()
    if outcome.latencies is None:
        raise Failure(f"the gateway could not keep up: it took {outcome.events / outcome.seconds:,.0f} a second")
    figures = {f"p{each}_ms": 1e3 * float(np.percentile(outcome.latencies, each)) for each in (50, 99)}
    figures |= {"max_ms": 1e3 * float(outcome.latencies.max()), "readings": outcome.events}
    # A shared machine's own pauses can swamp p99. They spare most seconds, whereas each second has a swap.
    seconds = np.array_split(outcome.latencies, max(1, round(outcome.seconds)))
    figures["usual_p99_ms"] = 1e3 * median(float(np.percentile(each, 99)) for each in seconds)
    if bundles:
        require(pushes, "no swap fell within the load; see --seconds")
        # Only those count that went on to score.
        figures["swaps"] = load.versions - 1
        figures["seconds_a_swap"] = (pushes[-1][1] - pushes[0][1]) / (len(pushes) - 1) if len(pushes) > 1 else 0
        figures["seconds_a_push"] = median(ended - began for began, ended in pushes)
    return figures


def _swap(gateway: Gateway, bundles: list[bytes], ended: threading.Event) -> list[tuple[float, float]]:
    """When each push began and was answered. One that is late goes as soon as the one before it is answered."""
    first, pushes = time.monotonic(), []
    for number, content in enumerate(bundles):
        if ended.wait(first + number - time.monotonic()):
            break
        began = time.monotonic()
        status, answer = gateway.request("/v1/models/trees?stage=live", content)
        require(status == 200, f"version {number + 1} was not taken: {answer.decode()}")
        if not ended.is_set():
            pushes.append((began, time.monotonic()))
    return pushes


def _report(runs: dict[str, list[Figures]], options: argparse.Namespace) -> None:
    medians = {kind: {name: median(run[name] for run in its) for name in its[0]} for kind, its in runs.items()}
    ratio = medians["swapping"]["p99_ms"] / medians["calm"]["p99_ms"]
    usual = medians["swapping"]["usual_p99_ms"] / medians["calm"]["usual_p99_ms"]
    if options.json:
        shown = {name: getattr(options, name) for name in ("swaps", "runs", "rate", "seconds", "probation")}
        print(json.dumps(shown | medians | {"p99_ratio": ratio, "usual_p99_ratio": usual, "each_run": runs}))
        return
    for kind, figures in medians.items():
        print(f"median of {options.runs}, {kind}: {_in_words(figures)}")
    print("None missing, repeated or wrong.")
    print(f"With swaps, p99 is {ratio:.2f} times that without; in a median second, {usual:.2f}.")


def _in_words(figures: Figures) -> str:
    words = "{readings:,.0f} readings, p50 {p50_ms:.2f} ms, p99 {p99_ms:.2f} ms, longest {max_ms:.0f} ms"
    words += ", p99 of a median second {usual_p99_ms:.2f} ms"
    if "swaps" in figures:
        words += "; {swaps:g} swaps, one every {seconds_a_swap:.2f} s, each push answered in {seconds_a_push:.2f} s"
    return words.format_map(figures)


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")
