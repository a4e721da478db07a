"""What systemd is told: that the gateway is ready, how it stands, and that it still makes progress."""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from gateway.daemon.runner import Runner
from gateway.errors import GatewayError

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_STATUSES = 0.5, 5
_MICROSECONDS_TO_GO_ON_STARTING = 90_000_000
# Less processor time than this is waiting, and not work.
_WORK_SECONDS = 0.05


class Manager:
    """Made on the engine's thread. It reports from its own, since one long piece of work may hold up the event loop."""

    def __init__(self, notify: Callable[[str], object]) -> None:
        self._notify = notify
        self._runner: Runner | None = None
        self._work_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._addresses, self._has_ended = "", threading.Event()
        self._counted_at, self._events = time.monotonic(), 0

    def say(self, status: str) -> None:
        """On one line, so an error's indented fixes need a mark between them."""
        self._notify("STATUS=" + " ".join(status.replace("\n  ", " | ").split()))

    def ready(self, runner: Runner, addresses: str) -> None:
        self._addresses, self._counted_at, self._runner = addresses, time.monotonic(), runner
        self._notify(f"READY=1\nSTATUS=Ready at {addresses}")

    @contextmanager
    def reporting(self) -> Iterator[None]:
        thread = threading.Thread(target=self._report, name="systemd", daemon=True)
        thread.start()
        last_words = ""
        try:
            yield
        except GatewayError as error:
            last_words = str(error)
            raise
        finally:
            self._has_ended.set()
            thread.join()
            self.say(last_words)

    def _report(self) -> None:
        seen = self._progress()
        while not self._has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            if seen != (seen := self._progress()):
                self._notify("WATCHDOG=1" if self._runner else f"EXTEND_TIMEOUT_USEC={_MICROSECONDS_TO_GO_ON_STARTING}")
            if self._runner and time.monotonic() - self._counted_at >= _SECONDS_BETWEEN_STATUSES:
                self.say(self._status(self._runner))

    def _progress(self) -> Hashable:
        """Recovery, a reload and a peer's snapshot take long if their data is large, and a restart would not help."""
        runner = self._runner
        if not runner or runner.is_in_job:
            return "working", time.clock_gettime(self._work_clock) // _WORK_SECONDS
        try:
            return runner.turns, runner.engine.db.total_changes
        except sqlite3.ProgrammingError:  # it has closed
            return None

    def _status(self, runner: Runner) -> str:
        now, engine = time.monotonic(), runner.engine
        events = sum(engine.counts[name, "rows"] for name in engine.site.streams)
        rate = max(0, events - self._events) / (now - self._counted_at)
        self._counted_at, self._events = now, events
        if why := runner.why_unacknowledged:
            return f"Acknowledging nothing: {why}"
        return f"Deciding {rate:,.{0 if rate >= 10 or not rate else 1}f} events/s at {self._addresses}"


@contextmanager
def managed() -> Iterator[Manager]:
    """Without systemd, it tells nobody."""
    notify = _notifier()
    if not notify:
        yield Manager(lambda _: None)
        return
    with (manager := Manager(notify)).reporting():
        yield manager


def _notifier() -> Callable[[str], object] | None:
    if not os.environ.get("NOTIFY_SOCKET"):
        return None
    try:
        from systemd.daemon import notify
    except ImportError:
        log.warning("systemd waits to hear from the gateway, which needs `pip install systemd-python` for that")
        return None

    def notify_if_possible(message: str) -> None:
        try:
            notify(message.encode(errors="replace").decode())
        except OSError as error:
            log.warning("cannot reach systemd: %s", error.strerror)

    return notify_if_possible
