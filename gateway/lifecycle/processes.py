"""Work that must not hold up a decision: it runs in other processes, at a low priority."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress

import msgspec

from gateway.bundles.checker import Request, Verdict
from gateway.bundles.format import Refusal
from gateway.errors import GatewayError

# At 19, a busy box gives it so little that an update takes minutes.
_NICENESS = 10
# The limit is on the processor's time, of which a busy box gives it little. This is for one that gets stuck otherwise.
_WAIT_PER_SECOND_OF_WORK = 30
_SECONDS_KEPT_READY = 30


def start_module(
    arguments: list[str], stdin: int = subprocess.PIPE, stdout: int = subprocess.PIPE, stderr: int | None = None
) -> "subprocess.Popen[bytes]":
    """Unlike the event loop's own way, this copies no page tables. -P keeps the working folder off the import path."""
    command = [sys.executable, "-P", "-m", *arguments]
    process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, process_group=0)
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
        os.sched_setscheduler(process.pid, os.SCHED_BATCH, os.sched_param(0))
    return process


def end_process(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


async def run_module(arguments: list[str], seconds: float) -> tuple[int, bytes, str]:
    """Gives its exit status, its output and its last complaint. Raises TimeoutError."""
    process = start_module(arguments, stderr=subprocess.PIPE)
    try:
        async with asyncio.timeout(seconds):
            output, errors = await asyncio.to_thread(process.communicate)
    finally:
        end_process(process)
    complaint = errors.decode(errors="replace").strip()
    return process.returncode, output, complaint.rpartition("error: ")[2][-500:]


class Checker:
    """For one check at a time. Its process goes soon after the last, and when the daemon does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._dismissal: asyncio.TimerHandle | None = None

    async def check(self, request: Request) -> Verdict:
        """Raises Refusal, or GatewayError if the fault is the box's."""
        verdict = await self._ask(request, request.seconds_limit * _WAIT_PER_SECOND_OF_WORK)
        if -verdict.death in (signal.SIGKILL, signal.SIGTERM):
            raise GatewayError("the process that checked it was killed, perhaps because the box is short of memory")
        if -verdict.death == signal.SIGXCPU:
            limit = f"limits.model_check_time, {request.seconds_limit} s"
            raise Refusal(f"checking it took over {limit}; it may never finish")
        if verdict.death:
            how = signal.strsignal(-verdict.death) if verdict.death < 0 else f"exit status {verdict.death}"
            raise Refusal(f"it brought down the process that checked it: {how}")
        if verdict.refusal:
            raise Refusal(verdict.refusal)
        return verdict

    async def _ask(self, request: Request, seconds: float) -> Verdict:
        if self._dismissal:
            self._dismissal.cancel()
        if self._process is None or self._process.poll() is not None:
            self._process = start_module(["gateway.bundles.checker"], stderr=subprocess.DEVNULL)
        line = b""
        try:
            async with asyncio.timeout(seconds):
                line = await asyncio.to_thread(_exchange, self._process, msgspec.json.encode(request))
        except TimeoutError:
            raise GatewayError(f"the box was too busy to check it within {seconds} s") from None
        finally:
            if not line:
                self._dismiss()
        if not line:
            raise GatewayError("the process that checks bundles could not start, or was killed")
        self._dismissal = asyncio.get_running_loop().call_later(_SECONDS_KEPT_READY, self._dismiss)
        return msgspec.json.decode(line, type=Verdict)

    def _dismiss(self) -> None:
        if process := self._process:
            self._process = None
            end_process(process)
            asyncio.get_running_loop().run_in_executor(None, process.wait)


def _exchange(process: "subprocess.Popen[bytes]", request: bytes) -> bytes:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.write(request + b"\n")
        process.stdin.flush()
    return process.stdout.readline()
