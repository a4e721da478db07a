"""Running rigs at once. Most of a rig's time is spent waiting."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import IO


def side_by_side(plays: Sequence[Callable[[], bool]], most: int) -> list[bool]:
    """Each has a process of its own, and its output is shown whole when it ends."""
    waiting, passed = list(plays), []
    running: dict[int, tuple[BaseProcess, IO[str]]] = {}
    while waiting or running:
        while waiting and len(running) < most:
            output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - closed once it is shown
            started = multiprocessing.get_context("fork").Process(target=_play, args=(waiting.pop(0), output))
            started.start()
            running[started.sentinel] = started, output
        ended = wait(list(running))
        for process, shown in [running.pop(sentinel) for sentinel in list(running) if sentinel in ended]:
            process.join()
            with shown:
                shown.seek(0)
                print(shown.read(), end="", flush=True)
            passed.append(process.exitcode == 0)
    return passed


def _play(play: Callable[[], bool], output: IO[str]) -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
    sys.exit(0 if play() else 1)
