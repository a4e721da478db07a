"""Stops a run that has gone on too long. A model with a loop may pass every check, and hang on one odd row."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

RUN_SECONDS = 2.0
_runs: dict[int, tuple[float, Any]] = {}
_has_runs = threading.Event()


@contextmanager
def watched(options: Any) -> Iterator[None]:
    """`options` are the run's RunOptions. onnxruntime looks at their `terminate` between two operators."""
    _start()
    _runs[id(options)] = (time.monotonic() + RUN_SECONDS, options)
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
        for deadline, options in list(_runs.values()):
            options.terminate |= time.monotonic() > deadline
            _has_runs.set()
