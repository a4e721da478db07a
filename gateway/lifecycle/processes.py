"""Work that must not hold up a decision: each piece in a process of its own, at the lowest priority."""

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

# The limit is on the processor's time, of which a busy box gives it little. This is for one that gets stuck otherwise.
_WAIT_PER_SECOND_OF_WORK = 30


async def run_module(arguments: list[str], seconds: float, given: bytes = b"") -> tuple[int, bytes, str]:
    """Gives its exit status, its output and its last complaint. Raises TimeoutError."""
    pipe = subprocess.PIPE
    # Unlike the event loop's own way, this copies no page tables. -P keeps the working folder off the import path.
    process = subprocess.Popen(  # noqa: ASYNC220
        [sys.executable, "-P", "-m", *arguments], stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, 19)
            os.sched_setscheduler(process.pid, os.SCHED_BATCH, os.sched_param(0))
        async with asyncio.timeout(seconds):
            output, errors = await asyncio.to_thread(process.communicate, given)
    finally:
        process.kill()
    complaint = errors.decode(errors="replace").strip()
    return process.returncode, output, complaint.rpartition("error: ")[2][-500:]


async def checked(request: Request) -> Verdict:
    """Raises Refusal, or GatewayError if the fault is the box's."""
    too_slow = f"checking it took over limits.model_check_time, {request.seconds_limit} s; it may never finish"
    seconds = request.seconds_limit * _WAIT_PER_SECOND_OF_WORK
    try:
        status, output, complaint = await run_module(["gateway.bundles.checker"], seconds, msgspec.json.encode(request))
    except TimeoutError:
        raise GatewayError(f"the box was too busy to check it within {seconds} s") from None
    if -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        raise GatewayError("the process that checked it was killed, perhaps because the box is short of memory")
    if status == -signal.SIGXCPU:
        raise Refusal(too_slow)
    if status:
        how = signal.strsignal(-status) if status < 0 else complaint.rpartition("\n")[2]
        raise Refusal(f"it brought down the process that checked it: {how}")
    if (verdict := msgspec.json.decode(output, type=Verdict)).refusal:
        raise Refusal(verdict.refusal)
    return verdict
