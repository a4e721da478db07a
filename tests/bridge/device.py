"""The C library, in a process of its own under the sanitisers."""

import subprocess
from pathlib import Path
from typing import NamedTuple

LIBRARY = Path(__file__).parents[2] / "firmware-bridge"
SOURCES = sorted((LIBRARY / "src").glob("*.c"))
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wconversion", "-Werror", "-pedantic"]
OK, FULL, INVALID = range(3)
COUNT, WAVE, EVERY = range(3)


class State(NamedTuple):
    pending: int
    connected: int
    wall_ms: int


class Device:
    def __init__(self, program):
        self._process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        # The payloads of the commands that it ran.
        self.ran = []

    def ask(self, line):
        self._process.stdin.write(line + "\n")
        self._process.stdin.flush()
        answer = self._process.stdout.readline()
        assert answer, f"the device crashed on {line[:200]}"
        return answer.strip()

    def boot(self, name="motor", ring=512, tx=160, rx=48, first_seq=0):
        return int(self.ask(f"boot {name} {ring} {tx} {rx} {first_seq}"))

    def record(self, kind, values):
        return int(self.ask(f"record {kind} {values}"))

    def step(self, tick, received=b"", budget=10**6):
        *ran, sent = self.ask(f"step {tick % 2**32} {budget} {received.hex()}").split()
        self.ran += [bytes.fromhex(payload[1:]) for payload in ran]
        return bytes.fromhex(sent[1:])

    @property
    def state(self):
        return State(*map(int, self.ask("state").split()))

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0
