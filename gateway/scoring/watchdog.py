"""Stops a run that has gone on too long. A model with a loop may pass every check, and hang on one odd row."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

RUN_SECONDS = 2.0
# For each run: the clock of its thread, the deadline by that clock, and its options.
_runs: dict[int, tuple[int, float, Any]] = {}
_has_runs = threading.Event()


@contextmanager
def watched(options: Any) -> Iterator[None]:
    """`options` are the run's RunOptions. onnxruntime looks at their `terminate` between two operators."""
    _start()
    # The processor's time, so that a box that is busy or suspended is not held against the model.
    clock = time.pthread_getcpuclockid(threading.get_ident())
    _runs[id(options)] = (clock, time.clock_gettime(clock) + RUN_SECONDS, options)
    _has_runs.set()
    try:
        yield
    finally:
        del _runs[id(options)]


@cache
def _start() -> None:
    threading.Thread(target=_watch, name="model watchdog", daemon=True).start()


def _watch() -> None:
    while _has_runs.wait():
        _has_runs.clear()
        time.sleep(RUN_SECONDS / 8)
        for clock, deadline, options in list(_runs.values()):
            with suppress(OSError):  # its thread has just ended
                options.terminate |= time.clock_gettime(clock) > deadline
            _has_runs.set()
