"""Measures replication between real gateways, each in a network namespace, under simulated load. It needs root."""

import argparse
import gc
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from hil.bench.mesh.reference import Reference
from hil.bench.mesh.transfers import Transfers, measure_lag, measure_slow_link, measure_split
from hil.failure import Failure

_SIZES, _STEADY_READINGS_PER_SECOND = (2, 3), 5_000
_REPORTS = {
    "lag": (
        "{gateways} gateways: from the commit at the origin to visible at a peer, p50 {p50_ms:.1f} ms and p99"
        " {p99_ms:.1f} ms (aim: under 20)\n"
        "  {bytes:.0f} bytes on the wire a transaction and peer, at {per_record:.1f} transactions a record;"
        " {idle_bytes_per_s:,.0f} bytes/s to each peer when idle\n"
        "  the gateways took {cores:.2f} cores and the load {own_cores:.2f}; {unanswered} were unanswered at the end"
    ),
    "split": (
        "{gateways} gateways, {split_s:g} s apart, {missed:,} transactions behind on each origin: the first arrived"
        " {first_s:.1f} s after the healing and the last after {backlog_s:.1f} s (aim: under 5); lag was within 0.1 s"
        " of the link's delay after {current_s:.1f} s"
    ),
    "slow-link": (
        "{backlog:,} transactions each way over 256 kbit/s (tc tbf) in {seconds:.1f} s, reconnecting included:"
        " {kilobytes:,.0f} kB each way, {bytes:.0f} bytes each, {link_share:.0%} of the link"
    ),
    "absent-peer": (
        "events/s: unreplicated {unreplicated:,.0f}; replicated but in no site {alone:,.0f}; with a healthy peer on the"
        " same cores {healthy:,.0f}, a dead one {dead:,.0f}, a frozen one {frozen:,.0f}\n"
        "  dead: {dead_to_healthy:.2f} of healthy (aim: at least 0.9), {dead_to_alone:.2f} of no site,"
        " {dead_to_unreplicated:.2f} of unreplicated\n"
        "  frozen: {frozen_to_healthy:.2f}, {frozen_to_alone:.2f} and {frozen_to_unreplicated:.2f}"
    ),
    "cpu": (
        "at {events_per_s:,.0f} events/s, {replicated_us:.1f} µs an event with its server, against"
        " {unreplicated_us:.1f} unreplicated: {ratio:.2f} times (aim: at most 2)"
    ),
    "scaling": (
        "µs a local event, server included, with 1 to 5 peers: {us_1:.0f}, {us_2:.0f}, {us_3:.0f}, {us_4:.0f},"
        " {us_5:.0f}; each gateway took {rate:,} events/s in bursts of {burst:,}, for which all six need"
        " {most_cores:.2f} cores\n"
        "  fit: {base_us:.1f} + {per_peer_us:.1f} a peer, off by at most {worst_misfit_us:.1f}\n"
        "  a site of 20, extrapolated: {large_us:.0f} µs, so {gateway_per_s:,.0f} events/s a gateway and"
        " {site_per_s:,.0f} in all\n"
        "  that assumes one such core a gateway, equal loads, the same batches, a straight line, and that idle work"
        " grows with the load"
    ),
}


def main() -> None:
    options = _options()
    with tempfile.TemporaryDirectory(prefix="gateway-bench-", dir=options.dir.absolute()) as folder:
        for part, figures in _measure(Path(folder), options):
            line = (
                json.dumps({"part": part} | figures) if options.json else f"{part}: {_REPORTS[part].format(**figures)}"
            )
            print(line, flush=True)


def _measure(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    transfers = Transfers(folder, options.rate, not options.local_stream, options.round_trip_ms or 0)
    reference = cache(lambda: Reference(folder, options.seconds, options.runs))
    gc.disable()  # a pause of ours would count as lag
    for part in options.parts or _REPORTS:
        match part:
            case "lag":
                yield from ((part, measure_lag(transfers, size, options.lag_seconds)) for size in _SIZES)
            case "split":
                yield from ((part, measure_split(transfers, size, options.split_seconds)) for size in _SIZES)
            case "slow-link":
                yield part, measure_slow_link(transfers, options.backlog_seconds)
            case "absent-peer":
                yield part, reference().measure_absent_peers()
            case "cpu":
                yield from ((part, reference().measure_cpu(rate)) for rate in (0, _STEADY_READINGS_PER_SECOND))
            case "scaling":
                yield part, reference().measure_scaling(options.scaling_rate, options.burst)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hil.bench.mesh", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(_REPORTS)} (default: all)")
    add("--rate", type=int, default=1_000, help="transfers a second at each gateway (default: 1,000)")
    add("--local-stream", action="store_true", help="replicate the transfers' effects, but not their stream")
    add("--round-trip-ms", type=int, help="the delay between gateways, for the transfers (default: none)")
    add("--lag-seconds", type=float, default=20, help="of load, for `lag` (default: 20)")
    add("--split-seconds", type=float, default=30, help="for `split` (default: 30)")
    add("--backlog-seconds", type=float, default=5, help="of load, for `slow-link` (default: 5)")
    add("--seconds", type=float, default=5, help="of the reference workload in each turn (default: 5)")
    add("--runs", type=int, default=3, help="turns for each side of `absent-peer` and `cpu` (default: 3)")
    add("--scaling-rate", type=int, default=1_000, help="readings a second at each gateway (default: 1,000)")
    add("--burst", type=int, default=1_000, help="readings sent at once, for `scaling` (default: 1,000)")
    add("--dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to measure (default: /var/tmp)")
    add("--json", action="store_true", help="print a JSON line for each result")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in _REPORTS]:
        parser.error(f"there is no part `{unknown[0]}`; choose from {', '.join(_REPORTS)}")
    if min(value for value in vars(options).values() if type(value) in (int, float)) < 1:
        parser.error("rates, times, runs and bursts must be at least 1")
    if not options.dir.is_dir():
        parser.error(f"--dir: {options.dir} is not a folder")
    return options


if __name__ == "__main__":
    try:
        main()
    except (Failure, TimeoutError) as failure:
        sys.exit(f"FAILED: {failure}")
