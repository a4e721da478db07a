"""What the rig can do to a board apart from talking to it, and the board at the end of a real port."""

import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from hil.failure import Failure, require
from hil.firmware.vibration import Signal
from hil.programs import tethered

_COMMAND_SECONDS = 60


class Level(NamedTuple):
    high: bool
    since: float  # by time.monotonic


class Board(ABC):
    port: str
    level = Level(False, 0.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def stimulate(self, name: str, signal: Signal | None) -> None: ...

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Fails if the board can no longer be watched."""

    @abstractmethod
    def close(self) -> None: ...

    def _saw_pin(self, high: bool) -> None:
        if high != self.level.high:
            self.level = Level(high, time.monotonic())


class Talker:
    """A process that is told and heard in lines."""

    def __init__(self, name: str, command: Sequence[str | Path], hear: Callable[[str], bool]) -> None:
        """`hear` says whether it understood a line; the last that it did not is kept to explain a failure."""
        self._name, self._hear, self._last_words = name, hear, ""
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(tethered(command), stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `check` says why
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def wait_for(self, answered: threading.Event) -> None:
        deadline = time.monotonic() + _COMMAND_SECONDS
        while not answered.wait(0.05):
            self.check()
            require(time.monotonic() < deadline, f"{self._name} does not answer")
        answered.clear()

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            self._listener.join(1)
            raise Failure(f"{self._name} ended with status {status}: {self._last_words}")

    def close(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for raw in lines:
                if (line := raw.decode(errors="replace").strip()) and not self._hear(line):
                    self._last_words = line


@dataclass(frozen=True)
class Bench:
    """A port, and the user's commands for whatever else is wired to the board."""

    port: str
    stimulus_command: list[str] | None = None
    reset_command: list[str] | None = None
    pin_command: list[str] | None = None


class PhysicalBoard(Board):
    def __init__(self, bench: Bench) -> None:
        self.port, self._bench = bench.port, bench
        self._heard = threading.Event()
        self._watcher = Talker("--pin-command", bench.pin_command, self._hear) if bench.pin_command else None
        if self._watcher:
            try:
                self._watcher.wait_for(self._heard)
            except Failure:
                self.close()
                raise

    def stimulate(self, name: str, signal: Signal | None) -> None:
        assert self._bench.stimulus_command
        self._run("--stimulus-command", [*self._bench.stimulus_command, name])

    def reset(self) -> None:
        assert self._bench.reset_command
        self._run("--reset-command", self._bench.reset_command)

    def check(self) -> None:
        if self._watcher:
            self._watcher.check()

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def _hear(self, line: str) -> bool:
        if understood := line in ("0", "1"):
            self._saw_pin(line == "1")
            self._heard.set()
        return understood

    @staticmethod
    def _run(flag: str, command: list[str]) -> None:
        try:
            done = subprocess.run(command, capture_output=True, timeout=_COMMAND_SECONDS, check=False)
        except subprocess.TimeoutExpired:
            raise Failure(f"{flag} did not end in {_COMMAND_SECONDS} s") from None
        said = done.stderr.decode(errors="replace").strip()
        require(done.returncode == 0, f"{flag} ended with status {done.returncode}: {said}")
