"""The nats-server process."""

import asyncio
import contextlib
import json
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from gateway.config.peers import Peers
from gateway.errors import GatewayError
from gateway.peers.server_config import CONFIG_FILE

log = logging.getLogger(__name__)

START_SECONDS = 20
STOP_SECONDS = 1
QUIET_SECONDS = 600
# So that a limit which is too low costs the links a second in each such time, and no more.
LEAST_LIFE_SECONDS = 600
MOST_COMPLAINTS = 10
# Peers that come and go show in the status already.
_ROUTINE = re.compile(
    "trying to connect as leafnode|Stale Connection|connection reset|broken pipe|EOF|i/o timeout|closed network"
)
# Ties the server's life to the thread that starts it, which is the event loop's. 1 is PR_SET_PDEATHSIG. It is a program
# of its own because running Python between fork and exec is unsafe in a process with threads.
_TETHER = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


def find_server(config: Peers) -> str:
    found = shutil.which(config.server) or shutil.which(config.server, path="/usr/sbin")
    if not found:
        raise GatewayError(
            f"Peers need the NATS server, and `{config.server}` was not found. "
            "Run `apt install nats-server`, or give its path as `peers.server`."
        )
    return str(Path(found).absolute())


class Server:
    def __init__(self, folder: Path, config: Peers) -> None:
        self._folder, self._config = folder, config
        self.process: asyncio.subprocess.Process | None = None
        self._reader: asyncio.Task[None] | None = None
        self._last_words, self._started_at = "", 0.0
        self._complaints: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def running(self, files: Mapping[str, str]) -> AsyncIterator[str]:
        """Gives the URL for clients. Raises GatewayError or OSError."""
        program = find_server(self._config)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, text in files.items():
            (self._folder / name).write_text(text)
        self._last_words, self._started_at = "", time.monotonic()
        self.process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", "-c", _TETHER, str(os.getpid()), program, "-c", CONFIG_FILE),
            cwd=self._folder,
            env=_environment(),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # a terminal's Ctrl-C is for the daemon, which still has records to send
        )
        assert process.stdout
        self._reader = asyncio.create_task(self._read_log(process.stdout))
        try:
            yield await self._wait_for_url()
        finally:
            await self._stop(process)

    async def watch(self, seconds: float) -> None:
        """Waits so long, but raises GatewayError as soon as the server has ended."""
        assert self._reader and self.process
        await asyncio.wait([self._reader], timeout=seconds)
        if self._reader.done():
            status = await self.process.wait()
            raise GatewayError(f"nats-server stopped: {self._last_words or f'exit status {status}'}")

    def check_memory(self) -> None:
        """Version 2.9 keeps about 35 kB for each time that a peer has connected."""
        if self.process and time.monotonic() - self._started_at > LEAST_LIFE_SECONDS:
            pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
            if pages * os.sysconf("SC_PAGE_SIZE") > self._config.server_memory:
                raise GatewayError("nats-server has outgrown peers.server_memory, and is started afresh")

    async def _wait_for_url(self) -> str:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            await self.watch(0.01)
            for file in self._folder.glob("*.ports"):
                with contextlib.suppress(ValueError):  # half written
                    return str(json.loads(file.read_text())["nats"][0])
        raise GatewayError(f"nats-server did not start in {START_SECONDS} s. {self._last_words}".strip())

    async def _stop(self, process: asyncio.subprocess.Process) -> None:
        try:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                async with asyncio.timeout(STOP_SECONDS):
                    await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            self.process = None

    async def _read_log(self, output: asyncio.StreamReader) -> None:
        while True:
            try:
                line = (await output.readline()).decode(errors="replace")
            except ValueError:  # too long
                continue
            if not line:
                return
            levelled = re.match(r"\[\d+\] \[(\w+)\] (.*)", line)
            level, text = levelled.groups() if levelled else ("", line.strip())
            if level == "FTL" or (not level and not self._last_words):
                self._last_words = text[:300]
            elif level == "ERR" and not _ROUTINE.search(text):
                self._complain(text[:300])

    def _complain(self, text: str) -> None:
        now, kind = time.monotonic(), re.sub(r"\d+", "", text)
        self._complaints = {each: at for each, at in self._complaints.items() if now - at < QUIET_SECONDS}
        if kind not in self._complaints and len(self._complaints) < MOST_COMPLAINTS:
            self._complaints[kind] = now
            log.warning("nats-server: %s", text)


def _environment() -> dict[str, str]:
    """Without the daemon's secrets and its line to systemd. One thread does the same work with a fifth less CPU."""
    kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "GOMAXPROCS") if name in os.environ}
    return {"GOMAXPROCS": "1", **kept}
