"""Offers pseudo-terminals a serial port's worth of readings each, and fails on one that is unaccounted for."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tty
from contextlib import ExitStack, suppress
from pathlib import Path

from hil.bench.usage import cpu_seconds, peak_rss_mib
from hil.failure import Failure, require
from hil.firmware.build import for_host
from hil.harness import Gateway, wait_until
from hil.programs import tethered
from hil.sync_shim import slow_syncs

_BITS_A_BYTE = 10
_SECONDS_TO_DRAIN = 10
_FIELDS = 'fields = { n = "int", degrees = "float", amperes = "float" }'
_BRIDGE, _LINES = 'framing = "bridge"', 'framing = "lines"'
# For each load: the keys of its source, the keys of its stream, and what a pipeline makes of each reading.
LOADS = {
    "small": (_BRIDGE, f'topic = "bench/small"\n{_FIELDS}', "degrees > 29 AS hot"),
    "waveform": (
        _BRIDGE,
        'topic = "bench/waveform"\nfields = { n = "int", samples = "floats" }',
        "rms(samples) AS level, band_energy(samples, 44000, 2000, 8000) AS ringing",
    ),
    "json": (_LINES, _FIELDS, "degrees > 29 AS hot"),
    "csv": (_LINES, f'format = "csv"\nheader = false\n{_FIELDS}', "degrees > 29 AS hot"),
}


def main() -> None:
    options = _options()
    with tempfile.TemporaryDirectory(prefix="gateway-bench-", dir=options.dir.absolute()) as folder:
        device = for_host(Path(__file__).with_name("serial_device.c"), Path(folder))
        env = slow_syncs(Path(folder), options.sync_ms) if options.sync_ms else {}
        for load in options.loads or LOADS:
            figures = _measure(load, device, Gateway(Path(tempfile.mkdtemp(dir=folder)), env=env), options)
            print(json.dumps({"load": load} | figures) if options.json else _sentence(load, figures), flush=True)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hil.bench.serial", description=__doc__)
    add = parser.add_argument
    add("loads", nargs="*", metavar="LOAD", help=f"{', '.join(LOADS)} (default: all)")
    add("--ports", type=int, default=8, help="(default: 8)")
    add("--baud", type=int, default=921_600, help="offered to each port, at ten bits a byte (default: 921600)")
    add("--seconds", type=float, default=10, help="of each load (default: 10)")
    add("--buffer", type=int, default=32_768, help="bytes that a device can keep (default: 32768)")
    add("--sync-ms", type=float, default=0, help="make every fsync this much slower, as on flash")
    add("--dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to measure (default: /var/tmp)")
    add("--json", action="store_true", help="print a JSON line for each load")
    options = parser.parse_args()
    if unknown := [load for load in options.loads if load not in LOADS]:
        parser.error(f"there is no load `{unknown[0]}`; choose from {', '.join(LOADS)}")
    if min(options.ports, options.baud, options.seconds) <= 0 or options.buffer < 2_048:
        parser.error("--ports, --baud and --seconds must be above 0, and --buffer at least 2048")
    return options


def _measure(load: str, device: Path, gateway: Gateway, options: argparse.Namespace) -> dict[str, float]:
    source, stream, columns = LOADS[load]
    ports, devices, site = range(options.ports), [], ""
    with ExitStack() as stack:
        for port in ports:
            near, far = os.openpty()
            stack.callback(os.close, near)
            stack.callback(os.close, far)
            tty.setraw(far)
            os.set_blocking(near, False)
            numbers = near, options.baud / _BITS_A_BYTE, options.seconds, options.buffer
            command, pipe = [str(device), load, *map(str, numbers)], subprocess.PIPE
            devices.append(stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[near])))
            stack.callback(devices[-1].kill)
            site += (
                f'[sources.port{port}]\nkind = "serial"\nport = "{os.ttyname(far)}"\n{source}\n'
                f'[streams.readings{port}]\nsource = "port{port}"\n{stream}\n'
                f'[pipelines.results{port}]\nsql = "SELECT n, {columns} FROM readings{port}"\n'
            )
        gateway.file.write_text(site)
        gateway.command = tethered(gateway.command)
        stack.enter_context(gateway)
        assert gateway.process
        wait_until(lambda: all(gateway.sql(f"SELECT 1 FROM results{port} LIMIT 1") for port in ports), "every port")

        began, cpu_before = time.monotonic(), cpu_seconds(gateway.process.pid)
        for each in devices:
            assert each.stdin
            each.stdin.close()
        reports = [[int(word) for word in each.stdout.read().split()] for each in devices if each.stdout]
        seconds, cpu = time.monotonic() - began, cpu_seconds(gateway.process.pid) - cpu_before
        offered, overflowed, written = map(sum, zip(*reports, strict=True))

        def count(what: str) -> int:
            return sum(gateway.sql(f"SELECT count({what}) FROM results{port} WHERE n >= 0")[0][0] for port in ports)

        with suppress(TimeoutError):
            wait_until(lambda: count("*") >= offered - overflowed, seconds=_SECONDS_TO_DRAIN)
        stored = count("*")
        require(stored == count("DISTINCT n"), f"{load}: a reading was stored twice")
        require(stored + overflowed == offered, f"{load}: of {offered:,}, {stored:,} stored, {overflowed:,} overflowed")
        return {
            "offered": offered,
            "stored": stored,
            "overflowed": overflowed,
            "seconds": round(seconds, 2),
            "bytes_a_second_a_port": round(written / seconds / options.ports),
            "cpu_percent": round(100 * cpu / seconds, 1),
            "peak_rss_mib": round(peak_rss_mib(gateway.process.pid)),
        }


def _sentence(load: str, figures: dict[str, float]) -> str:
    return (
        "{load:>8}: {offered:,} offered, {stored:,} stored, {overflowed:,} overflowed, in {seconds} s;"
        " {bytes_a_second_a_port:,} bytes/s a port; the gateway took {cpu_percent}% of a core and {peak_rss_mib} MiB"
    ).format(load=load, **figures)


if __name__ == "__main__":
    try:
        main()
    except (Failure, RuntimeError, TimeoutError) as failure:
        sys.exit(str(failure))
