"""Makes a backlog with the reference workload and drains it: speed, memory, bytes, and the cost to live readings.

The rows are the readings and their scores, so two for each event. It fails if Parquet lacks or repeats one, or if a
backlog or a deletion ends before the live load that it was meant to disturb.
"""

import argparse
import gc
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from hil.bench.load import Load, Outcome
from hil.bench.sides import reference_site
from hil.bench.usage import peak_rss_mib
from hil.bench.workload import Workload
from hil.drains.box import Box, drain_section
from hil.drains.upstreams import Broker, Database, Endpoint, Folder
from hil.failure import Failure, require
from hil.harness import wait_until

SOURCES = ("readings", "scores")
CALM, DRAINING, EXPIRING = KINDS = ("calm", "draining", "expiring")
_CONNECTIONS, _SECONDS_AT_MOST = 4, 3_600

Figures = dict[str, Any]


class _FreshLoad(Load):
    """Each run is from devices that the gateway has not met, so that their windows begin empty."""

    def run_beside(self, port: int, progress: Callable[[], int]) -> tuple[Outcome, list[int]]:
        """Also gives the progress of other work just as the load began and ended, since it is faster without."""
        self._progress, self._marks = progress, list[int]()
        return self.run(port), self._marks

    def _exchange(self, *connections: Any, **named: Any) -> tuple[int, list[tuple[float, list[bytes]]]]:
        before, result = self._progress(), super()._exchange(*connections, **named)
        self._marks += before, self._progress()
        return result

    def rename_devices(self, run: int) -> None:
        # The topic keeps its length, and so the packet its header.
        starts = (packet.index(b"bench/in/") + len("bench/in/") for packet in self._packets)
        letter = chr(ord("A") + run).encode()
        self._packets = [each[:at] + letter + each[at + 1 :] for each, at in zip(self._packets, starts, strict=True)]


class _Bench:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self._folder, self._options, self._events = folder, options, options.rows // len(SOURCES)
        live = Workload(folder, round(options.rate * options.seconds))
        self._live, self._site = (
            _FreshLoad(live, _CONNECTIONS, options.rate, options.seconds),
            reference_site(live.model),
        )
        self._drains = self._live_runs = 0
        # The kinds of turn in which the background work ran out.
        self.cut_short: set[str] = set()

    def backlog(self) -> Figures:
        workload = Workload(self._folder, self._events)
        received = sum(map(len, workload.payloads))
        lake = Folder(self._folder / "absent" / "lake")
        with (box := self._box(lake.keys)):
            outcome = Load(workload, _CONNECTIONS, 0, _SECONDS_AT_MOST).run(box.mqtt_port)
            box.stop()
        del workload
        # Started afresh, so that the daemon's peak is not that of the ingest.
        with box:
            rows = len(SOURCES) * self._events
            wait_until(lambda: box.counts("waiting") == {"bench1": rows}, "the backlog to be counted", 120, pause=0.2)
            lake.root.parent.mkdir()
            figures = _timed_flush(box)
            box.stop()
        for source in SOURCES:
            counts = lake.query("SELECT count(*), count(DISTINCT _row_id), count(DISTINCT id) FROM {}", source)[1]
            require(counts == [(self._events,) * 3], f"of {self._events:,} rows of `{source}`, Parquet has {counts}")
        sizes = {each: sum(file.stat().st_size for file in (lake.root / each).rglob("*.parquet")) for each in SOURCES}
        shutil.rmtree(lake.root)
        return figures | {
            "rows": rows,
            "ingest_events_per_s": outcome.events / outcome.seconds,
            "rows_per_s": rows / figures["seconds"],
            "events_per_s": self._events / figures["seconds"],
            "times_ingest": outcome.seconds / figures["seconds"],
            "json_bytes": received,
            "parquet_bytes": sizes,
        }

    def turn(self, kind: str) -> Figures:
        """A new drain begins with the oldest rows, so each has the whole backlog. Rows expire from a copy."""
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            box = self._box(Folder(Path(scratch) / "lake").keys if kind == DRAINING else None)
            if kind == EXPIRING:
                copy = shutil.copytree(box.data_dir, Path(scratch) / "data")
                box.env = {"GATEWAY_DATA_DIR": str(copy), "GATEWAY_STREAMS__READINGS__KEEP": "1s"}
            # Or the first commits would wait for what others have written.
            _sync_databases(self._folder)
            self._live.rename_devices(self._live_runs)
            self._live_runs += 1
            with box:
                if kind == DRAINING:
                    box.hurry()
                    wait_until(lambda: any(Path(scratch).glob("lake/*/*")), "the first parcel", 120)
                if kind == EXPIRING:
                    wait_until(lambda: _oldest(box) > 1, "the first rows to expire")
                outcome, (before, after) = self._live.run_beside(box.mqtt_port, lambda: self._progress(box, kind))
                box.stop()
        if after >= len(SOURCES) * self._events:
            self.cut_short.add(kind)
        if outcome.latencies is None:
            raise Failure(f"{kind}, it could not keep up: it took {outcome.events / outcome.seconds:,.0f} a second")
        figures = {f"p{each}_ms": 1e3 * float(np.percentile(outcome.latencies, each)) for each in (50, 99, 100)}
        return figures | {"background_rows_per_s": (after - before) / outcome.seconds}

    def rows_per_second(self, keys: Mapping[str, str]) -> float:
        """From the end of one parcel to the end of a later one."""
        with self._box(keys) as box:

            def delivered() -> int:
                return sum(box.counts("delivered").values())

            box.hurry()
            first, began = wait_until(delivered, "the first parcel", 120, pause=0.05), time.monotonic()
            time.sleep(self._options.seconds)
            so_far = delivered()
            require(so_far < len(SOURCES) * self._events, "the backlog ran out; raise --rows or lower --seconds")
            wait_until(lambda: delivered() > so_far, "another parcel", 120, pause=0.05)
            return (delivered() - first) / (time.monotonic() - began)

    def _box(self, keys: Mapping[str, str] | None) -> Box:
        self._drains += 1
        drain = drain_section(f"bench{self._drains}", {"from": SOURCES, **keys}) if keys else ""
        return Box(self._folder / "site", self._site + drain)

    def _progress(self, box: Box, kind: str) -> int:
        """In rows."""
        if kind == DRAINING:
            return sum(box.counts("delivered").values())
        return sum(_oldest(box, source) - 1 for source in SOURCES)


def _oldest(box: Box, source: str = "readings") -> int:
    return int(box.sql(f"SELECT coalesce(min(_seq), {2**40}) FROM {source}")[0][0])


def _sync_databases(folder: Path) -> None:
    for file in folder.rglob("gateway.db*"):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def _timed_flush(box: Box) -> Figures:
    assert box.process
    (drain,), peaks, began = box.drain_pids(), [], time.monotonic()

    def flush() -> float:
        box.flush(_SECONDS_AT_MOST)
        return time.monotonic() - began

    with ThreadPoolExecutor(1) as pool:
        flushing = pool.submit(flush)
        while not flushing.done():
            time.sleep(0.05)
            peaks.append({"drain": peak_rss_mib(drain), "daemon": peak_rss_mib(box.process.pid)})
    by_fifth = [peaks[(len(peaks) - 1) * fifth // 5] for fifth in range(1, 6)]
    return {"seconds": flushing.result(), "peak_mib": {name: [each[name] for each in by_fifth] for name in peaks[0]}}


def main() -> None:
    options = _options()
    gc.disable()  # a pause of ours would count as the gateway's latency
    runs: dict[str, list[Figures]] = {kind: [] for kind in KINDS}
    with tempfile.TemporaryDirectory(prefix="gateway-bench-", dir=options.dir.absolute()) as folder:
        bench = _Bench(Path(folder), options)
        backlog = bench.backlog()
        print(*_backlog_in_words(backlog), sep="\n", file=sys.stderr if options.json else sys.stdout, flush=True)
        for run in range(1, options.runs + 1):
            for kind, figures in runs.items():
                figures.append(bench.turn(kind))
                print(f"run {run} of {options.runs}, {kind}: {_turn_in_words(figures[-1])}", file=sys.stderr)
                gc.collect()
        others = {}
        for name, make in (("PostgreSQL", Database), ("MQTT", lambda: Broker(Path(folder))), ("HTTP", Endpoint)):
            with make() as upstream:
                # The rigs' proxy is slow, so it is left out.
                url = upstream.keys["url"].replace(f":{upstream.proxy.port}", f":{upstream.proxy.target_port}")
                others[name] = bench.rows_per_second(upstream.keys | {"url": url})
    _report(backlog, runs, others, options)
    require(not bench.cut_short, f"no rows were left for {sorted(bench.cut_short)}; raise --rows or lower --seconds")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hil.bench.drains", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=5_000_000, help="in the backlog (default: 5000000)")
    add("--runs", type=int, default=5, choices=range(1, 9), metavar="RUNS", help="turns of each kind (default: 5)")
    add("--rate", type=int, default=5_000, help="live readings a second (default: 5000)")
    add("--seconds", type=float, default=4, help="of each turn, and for each other destination (default: 4)")
    add("--dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to measure (default: /var/tmp)")
    add("--json", action="store_true", help="print one JSON line")
    options = parser.parse_args()
    if min(options.rows / len(SOURCES), options.rate, options.rate * options.seconds) < 1:
        parser.error("--rows, --rate and --seconds must each allow at least one reading")
    if not options.dir.is_dir():
        parser.error(f"--dir: {options.dir} is not a folder")
    return options


def _report(backlog: Figures, runs: dict[str, list[Figures]], others: Figures, options: argparse.Namespace) -> None:
    medians = {kind: {name: median(run[name] for run in its) for name in its[0]} for kind, its in runs.items()}
    ratios = {kind: medians[kind]["p99_ms"] / medians[CALM]["p99_ms"] for kind in (DRAINING, EXPIRING)}
    if options.json:
        shown = {name: getattr(options, name) for name in ("runs", "rate", "seconds")}
        rest = {"backlog": backlog, "p99_ratios": ratios, "rows_per_s_to": others, "each_run": runs}
        print(json.dumps(shown | medians | rest))
        return
    for kind, figures in medians.items():
        ratio = f"; p99 is {ratios[kind]:.2f} times the calm one" if kind in ratios else ""
        print(f"median of {options.runs}, {kind}: {_turn_in_words(figures)}{ratio}")
    print("rows/s to " + "; to ".join(f"{name}: {speed:,.0f}" for name, speed in others.items()))


def _backlog_in_words(figures: Figures) -> list[str]:
    speed = "{rows:,} rows drained to Parquet in {seconds:.1f} s: {rows_per_s:,.0f} rows/s, or {events_per_s:,.0f}"
    speed += " events/s, which is {times_ingest:.2f} times the ingest of {ingest_events_per_s:,.0f} events/s"
    lines, received, sizes = [speed.format_map(figures)], figures["json_bytes"], figures["parquet_bytes"]
    for name, peaks in figures["peak_mib"].items():
        lines.append(f"the {name}'s peak MiB after each fifth: {', '.join(f'{each:.0f}' for each in peaks)}")
    shares = ", ".join(f"{source} {size / received:.3f}" for source, size in sizes.items())
    return [*lines, f"Parquet is {sum(sizes.values()) / received:.3f} of {received:,} bytes of JSON: {shares}"]


def _turn_in_words(figures: Figures) -> str:
    words = "p50 {p50_ms:.2f} ms, p99 {p99_ms:.2f} ms, longest {p100_ms:.0f} ms"
    words += ", beside {background_rows_per_s:,.0f} rows/s" * bool(figures["background_rows_per_s"])
    return words.format_map(figures)


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")
