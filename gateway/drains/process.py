"""The daemon's hold on one drain's process: it starts it, hears it, and starts it again if it dies."""

import asyncio
import logging
import pickle
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gateway.drains.backoff import Backoff
from gateway.drains.messages import EXPLAINED, LENGTH, Hurry, Order, Progress, Report, Stop, Stored, framed
from gateway.lifecycle.processes import end_process, start_module

log = logging.getLogger(__name__)

SECONDS_TO_FINISH, _SECONDS_TO_EXIT = 5, 0.5
_SECONDS_OF_A_HEALTHY_LIFE = 60


# It is handed the drain's name, and what to call once the progress is on disk.
OnProgress = Callable[[str, Progress, Callable[[], None]], None]


class DrainProcess:
    def __init__(self, order: Order, on_progress: OnProgress, before: "DrainProcess | None") -> None:
        """It takes over from `before`, once that has ended."""
        self.order, self._on_progress = order, on_progress
        self.report = Report()
        self.failing_since: float | None = None
        self._is_hurried = False
        self._writer: asyncio.StreamWriter | None = None
        self._stopped = asyncio.Event()
        self._life: asyncio.Timeout | None = None
        self.task = asyncio.create_task(self._run(before))

    def hurry(self) -> None:
        self._is_hurried = self._writer is None
        self._tell(Hurry())

    def stop(self) -> None:
        """`task` ends soon after."""
        self._stopped.set()
        self._tell(Stop())
        if self._life and self._life.when() is None:
            self._life.reschedule(asyncio.get_running_loop().time() + SECONDS_TO_FINISH)

    async def _run(self, before: "DrainProcess | None") -> None:
        if before:
            await asyncio.wait([before.task])
            before = None
        backoff = Backoff()
        while not self._stopped.is_set():
            began = time.monotonic()
            try:
                status = await self._live()
                ending = (status == EXPLAINED and self.report.problem) or f"its process ended with status {status}"
            except OSError as error:
                ending = f"its process cannot start: {error.strerror}"
            if self._stopped.is_set():
                return
            if time.monotonic() - began > _SECONDS_OF_A_HEALTHY_LIFE:
                backoff.succeed()
            self._note(replace(self.report, problem=ending))
            backoff.fail(ending, 0)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), backoff.until)

    async def _live(self) -> int:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = start_module(["gateway.drains.worker"], theirs.fileno(), subprocess.DEVNULL)
            try:
                reader, self._writer = await asyncio.open_unix_connection(sock=ours)
                self._tell(self.order)
                if self._is_hurried:
                    self.hurry()
                with suppress(asyncio.IncompleteReadError, ConnectionError, TimeoutError):
                    async with asyncio.timeout(0 if self._stopped.is_set() else None) as self._life:
                        await self._listen(reader, self._writer)
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(process.wait, _SECONDS_TO_EXIT)
            finally:
                if self._writer:
                    self._writer.close()
                self._writer = self._life = None
                end_process(process)
        return await asyncio.to_thread(process.wait)

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def answer(is_urgent: bool) -> Callable[[], None]:
            return lambda: None if writer.is_closing() else writer.write(framed(Stored(is_urgent)))

        while True:
            message = pickle.loads(await reader.readexactly(*LENGTH.unpack(await reader.readexactly(LENGTH.size))))
            if isinstance(message, Progress):
                self._on_progress(self.order.name, message, answer(message.is_urgent))
            else:
                self._note(message)

    def _note(self, report: Report) -> None:
        name, problem = self.order.name, report.problem
        if not (problem or report.has_tried):
            report = replace(report, problem=(problem := self.report.problem))
        if problem and problem != self.report.problem:
            log.warning("drain %s: %s; trying again", name, problem)
        elif self.report.problem and not problem:
            log.info("drain %s goes on", name)
        self.failing_since = (self.failing_since or time.monotonic()) if problem else None
        self.report = report

    def _tell(self, message: Order | Hurry | Stop) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(framed(message))
