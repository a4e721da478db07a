"""The serial benchmark's simulated device, slowly: the bridge library, built for the host, on a pseudo-terminal."""

import os
import subprocess
import tty
from contextlib import ExitStack
from pathlib import Path

from hil.failure import require
from hil.firmware.build import for_host
from hil.programs import tethered

READINGS_PER_SECOND = 5
_BYTES_A_READING, _RING_BYTES = 32, 32_768


def build_board(folder: Path) -> Path:
    return for_host(Path(__file__).parents[1] / "bench" / "serial_device.c", folder)


class Board(ExitStack):
    """Until `begin` its readings are numbered -1. Then it counts from 0, for so many seconds."""

    def __init__(self, program: Path, seconds: float) -> None:
        super().__init__()
        near, far = os.openpty()
        self.callback(os.close, near)
        self.callback(os.close, far)
        tty.setraw(far)
        os.set_blocking(near, False)
        self.port = os.ttyname(far)
        numbers = near, READINGS_PER_SECOND * _BYTES_A_READING, seconds, _RING_BYTES
        command, pipe = tethered([program, "small", *map(str, numbers)]), subprocess.PIPE
        self._process = self.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[near]))
        self.callback(self._process.kill)

    def begin(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def finish(self) -> int:
        """Waits until its time is up and all is acknowledged, and gives the count of its readings."""
        assert self._process.stdout
        report = self._process.stdout.read().split()
        require(report, f"the board ended with status {self._process.wait()}")
        offered, overflowed, _ = map(int, report)
        require(not overflowed, f"the board went unacknowledged for so long that {overflowed:,} readings overflowed")
        return offered
