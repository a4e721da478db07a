"""Counting firmware, a noisy link, and a gateway, with both ends brought down on the way."""

import random
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from gateway.waveforms.samples import unpack
from hil.failure import require
from hil.firmware.build import for_cortex_m3, for_host
from hil.firmware.emulators import Qemu
from hil.firmware.link import Link
from hil.harness import Gateway
from hil.noise.audit import Entry, Overflow, Reading, audit
from hil.noise.host_board import HostBoard
from hil.noise.witness import Witness
from hil.programs import tethered

READINGS, KILLS, RESETS = 100_000, 5, 5
# Far fewer bytes go to the board, so more of them are hit.
SPOILED_UPWARD, SPOILED_DOWNWARD = 1 / 2_000, 1 / 400
_SECONDS_TO_GET_ON, _SECONDS_TO_OVERFLOW = 60, 0.2
_SITE = """
[sources.board]
kind = "serial"
port = "{port}"
framing = "bridge"

[streams.counts]
source = "board"
topic = "counter/count"
fields = {{ run = "int", number = "int", hash = "int", samples = "floats" }}
"""


def run(folder: Path, seed: int, in_qemu: bool = False) -> None:
    gateway = Gateway(folder)
    gateway.command = tethered(gateway.command)
    with (
        _board(folder, in_qemu) as board,
        Link(board.port, 115_200, folder, seed) as link,
        ExitStack() as running,
    ):
        gateway.file.write_text(_SITE.format(port=link.pattern))
        running.enter_context(gateway)
        link.upward.share, link.downward.share = SPOILED_UPWARD, SPOILED_DOWNWARD
        witness = Witness(board.second_uart)
        _bring_down_both_ends(random.Random(seed), board, witness, gateway)
    with closing(sqlite3.connect(gateway.data_dir / "gateway.db")) as db:
        account = audit(witness.runs, _stored(db))
        require(not db.execute("SELECT 1 FROM rejects").fetchone(), "the gateway rejected a reading")
    require("Traceback" not in gateway.log, "the gateway logged a traceback")
    require(account.stored >= READINGS, f"only {account.stored:,} readings were stored")
    require(len(link.upward.done) == len(link.downward.done) == 3, "not every kind of damage happened each way")
    require(account.overflowed, "no overflow was reported")
    require(account.lost_at_resets, "no reset lost a reading")
    print(
        f"  {KILLS} kills, {len(witness.runs) - 1} resets, and {link.upward.done.total():,} bytes spoiled from the"
        f" board and {link.downward.done.total():,} to it: of {sum(run.offered for run in witness.runs):,} readings,"
        f" {account.stored:,} are stored, right and once; {account.overflowed:,} were reported as overflow;"
        f" {account.lost_at_resets:,} were unacknowledged at a reset, as were the reports of"
        f" {account.overflowed_before_resets:,} more that overflowed"
    )


def _board(folder: Path, in_qemu: bool) -> Qemu | HostBoard:
    source = Path(__file__).with_name("counter.c")
    print(f"  the firmware is built for {'a Cortex-M3, in QEMU' if in_qemu else 'the host'}")
    if in_qemu:
        return Qemu(for_cortex_m3(source, folder), "PF0", folder)
    return HostBoard(for_host(source, folder, source.with_name("host_board.c")))


def _bring_down_both_ends(dice: random.Random, board: Qemu | HostBoard, witness: Witness, gateway: Gateway) -> None:
    def wait(until: Callable[[], object]) -> None:
        taken, deadline = -1, 0.0
        while not until():
            board.check()
            if witness.taken > taken:
                taken, deadline = witness.taken, time.monotonic() + _SECONDS_TO_GET_ON
            require(time.monotonic() < deadline, f"nothing moves after {taken:,} readings")
            time.sleep(0.005)

    def wait_for_readings(count: int) -> None:
        wait(lambda: witness.taken >= count)

    def reset() -> None:
        runs = len(witness.runs)
        witness.reset()
        wait(lambda: len(witness.runs) > runs)

    faults = ["kill and reset", *["kill"] * (KILLS - 1), *["reset"] * RESETS]
    dice.shuffle(faults)
    stretch = READINGS // (len(faults) + 1)
    for number, fault in enumerate(faults, 1):
        wait_for_readings(number * stretch + dice.randrange(stretch // 2))
        if "kill" in fault:
            gateway.kill()
            time.sleep(_SECONDS_TO_OVERFLOW)
        if "reset" in fault:
            reset()
        if "kill" in fault:
            gateway.start()
    wait_for_readings(READINGS + sum(run.pending or 0 for run in witness.runs))
    witness.finish()
    wait(lambda: witness.runs[-1].pending is not None)


def _stored(db: sqlite3.Connection) -> list[Entry]:
    """The readings in the order in which they were stored, and each overflow at the place that the gateway gives."""
    rows = db.execute("SELECT run, number, hash, samples FROM counts ORDER BY _seq")
    readings = [Reading(run, number, hashed, unpack(samples).tolist()) for run, number, hashed, samples in rows]
    runs: list[list[Entry]] = [list(own) for _, own in groupby(readings, attrgetter("run"))]
    boots = [boot for (boot,) in db.execute("SELECT boot FROM _bridge_log WHERE what = 'boot' ORDER BY id")]
    require(len(boots) == len(runs), f"the gateway logged {len(boots)} boots, but has readings of {len(runs)} runs")
    for boot, seq, what, count in db.execute("SELECT boot, seq, what, count FROM _bridge_log ORDER BY id"):
        require(what in ("boot", "overflow"), f"the gateway logged `{what}`")
        if what == "overflow":
            runs[boots.index(boot)].insert(seq, Overflow(count))
    return [entry for entries in runs for entry in entries]
