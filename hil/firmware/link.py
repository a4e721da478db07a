"""The cable between a board and the gateway, and what can go wrong with it."""

import os
import random
import select
import threading
import time
import tty
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import serial

from hil.failure import Failure

_POLL_SECONDS, _GATHER_SECONDS = 0.02, 0.001


class Noise:
    """Flips a bit in, drops or repeats a share of the bytes that pass in one direction."""

    def __init__(self, dice: random.Random) -> None:
        self.share = 0.0
        self.done: Counter[str] = Counter()
        self._dice = dice

    def spoil(self, data: bytes) -> bytes:
        spoiled, at, share = bytearray(), 0, self.share
        while share and (hit := at + int(self._dice.expovariate(share))) < len(data):
            kind, byte = self._dice.choice(("flipped", "dropped", "repeated")), data[hit]
            instead = {"flipped": [byte ^ 1 << self._dice.randrange(8)], "dropped": [], "repeated": [byte, byte]}
            spoiled += data[at:hit] + bytes(instead[kind])
            self.done[kind] += 1
            at = hit + 1
        return bytes(spoiled) + data[at:]


class Link:
    """Carries bytes between the board's port and a pseudo-terminal, which the gateway finds by `pattern`."""

    def __init__(self, port: str, baud: int, folder: Path, seed: int) -> None:
        self.pattern = str(folder / "tty-*")
        self.is_cut = False
        self.upward, self.downward = Noise(random.Random(f"{seed} up")), Noise(random.Random(f"{seed} down"))
        self.tap: Callable[[bytes, float], None] | None = None  # sees what the board sends, unspoiled, and when
        self._folder, self._plugs = folder, 0
        self._terminal: tuple[int, ...] = ()
        self._error: OSError | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._carry, daemon=True)
        try:
            self._board = serial.Serial(port, baud, timeout=0, exclusive=True)
        except serial.SerialException as error:
            raise Failure(f"cannot open {port}: {error}") from None

    def __enter__(self) -> Self:
        self.plug()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()
        self.unplug()
        self._board.close()

    def plug(self) -> None:
        """Each time under another name."""
        with self._lock:
            self._terminal = _, far_end = os.openpty()
            tty.setraw(far_end)
            os.set_blocking(self._terminal[0], False)
            self._plugs += 1
            self._name.symlink_to(os.ttyname(far_end))

    def unplug(self) -> None:
        with self._lock:
            self._name.unlink(missing_ok=True)
            for end in self._terminal:
                os.close(end)
            self._terminal = ()

    def check(self) -> None:
        if self._error:
            raise Failure(f"the board's port has gone: {self._error}")

    @property
    def _name(self) -> Path:
        return self._folder / f"tty-{self._plugs}"

    def _carry(self) -> None:
        board = self._board.fileno()
        try:
            while not self._closing.is_set():
                with suppress(OSError):  # unplugged meanwhile
                    select.select([board, *self._terminal[:1]], [], [], _POLL_SECONDS)
                if not self.tap:  # unless they are being timed, bytes may gather, which spares the host
                    time.sleep(_GATHER_SECONDS)
                sent = self._board.read(65_536)
                if sent and self.tap:
                    self.tap(sent, time.monotonic())
                with self._lock:
                    if self._terminal:
                        self._pass(sent, self.upward, self._terminal[0])
                        with suppress(BlockingIOError):
                            self._pass(os.read(self._terminal[0], 65_536), self.downward, board)
        except OSError as error:
            self._error = error

    def _pass(self, data: bytes, noise: Noise, to: int) -> None:
        if data and not self.is_cut:
            with suppress(BlockingIOError):  # as on a wire, what finds no room is lost
                os.write(to, noise.spoil(data))
