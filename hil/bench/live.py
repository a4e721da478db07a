"""Measures live subscriptions, and what an open console costs the reference workload."""

import argparse
import gc
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from hil.bench import subscribers
from hil.bench.load import Load
from hil.bench.sides import reference_site
from hil.bench.usage import cpu_seconds
from hil.bench.workload import READINGS_PER_SECOND_OF_CEILING, Workload
from hil.browser import open_console
from hil.failure import Failure, require
from hil.harness import Gateway, wait_until

_CONNECTIONS = 4
_SUBSCRIBERS = (
    "{changes_followed:,} changes reached their subscribers: p50 {p50_ms:.1f} ms, p99 {p99_ms:.1f} ms (aim: under 20),"
    " with {cores:.2f} cores\n  {live_bytes_per_s:,.0f} bytes/s, against {polling_bytes_per_s:,} for polling once a"
    " second: {bytes_ratio:.3f}"
)
_REPORTS = {
    "spread": _SUBSCRIBERS,
    "concentrated": _SUBSCRIBERS,
    "console": (
        "{open_per_s:,.0f} events/s with it open and {closed_per_s:,.0f} without: {ratio:.2f} (aim: at least 0.9)\n"
        "  the gateway's CPU an event: {open_us:.1f} µs and {closed_us:.1f}"
    ),
}


def main() -> None:
    options = _options()
    gc.disable()  # a pause of ours would count as the gateway's
    for part in options.parts or _REPORTS:
        with tempfile.TemporaryDirectory(prefix="gateway-bench-", dir=options.dir.absolute()) as name:
            if part == "console":
                figures = _with_and_without_a_console(Path(name), options.runs, options.seconds)
            else:
                is_concentrated = part == "concentrated"
                seconds = options.seconds * (2 if is_concentrated else 6)
                figures = subscribers.measure(Path(name), options.subscribers, options.rate, seconds, is_concentrated)
        print(json.dumps({"part": part} | figures) if options.json else f"{part}: {_REPORTS[part].format_map(figures)}")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hil.bench.live", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(_REPORTS)} (default: all)")
    add("--subscribers", type=int, default=500, help=f"each on one of {subscribers.ROWS:,} rows (default: 500)")
    add("--rate", type=int, default=1_000, help="changes a second (default: 1,000)")
    add("--runs", type=int, default=5, help="turns with a console, and as many without (default: 5)")
    add("--seconds", type=float, default=5, help="of load in a turn; more for the other parts (default: 5)")
    add("--dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to measure (default: /var/tmp)")
    add("--json", action="store_true", help="print a JSON line for each part")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in _REPORTS]:
        parser.error(f"there is no part `{unknown[0]}`; choose from {', '.join(_REPORTS)}")
    return options


def _with_and_without_a_console(folder: Path, runs: int, seconds: float) -> dict[str, float]:
    """The real page, in a real browser on the same machine."""
    workload = Workload(folder, round(READINGS_PER_SECOND_OF_CEILING * seconds))
    load = Load(workload, _CONNECTIONS, 0, seconds)
    turns: dict[str, list[tuple[float, float]]] = {"closed": [], "open": []}
    for _ in range(runs):
        for kind, figures in turns.items():
            with ExitStack() as stack:
                own = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
                gateway = stack.enter_context(Gateway(own, reference_site(workload.model)))
                assert gateway.process
                if kind == "open":
                    stack.enter_context(open_console(gateway))
                    wait_until(lambda: gateway.status()["live"]["subscriptions"] >= 3, "the page")  # noqa: B023
                cpu, outcome = cpu_seconds(gateway.process.pid), load.run(gateway.mqtt_port)
                cpu = cpu_seconds(gateway.process.pid) - cpu
                require((gateway.status()["live"]["bytes_sent"] > 50_000) == (kind == "open"), "the page got no scores")
            figures.append((outcome.events / outcome.seconds, 1e6 * cpu / outcome.events))
            print(f"{kind}: {figures[-1][0]:,.0f} events/s", file=sys.stderr)
    medians = {f"{kind}_per_s": median(each[0] for each in figures) for kind, figures in turns.items()}
    medians |= {f"{kind}_us": median(each[1] for each in figures) for kind, figures in turns.items()}
    return medians | {"ratio": medians["open_per_s"] / medians["closed_per_s"]}


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")
