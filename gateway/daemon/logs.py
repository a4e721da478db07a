"""The daemon's log, which no misbehaving device can flood."""

import logging
import os
import sys
import time

from gateway import __version__

LINES_PER_KIND = 10
SECONDS_PER_PERIOD = 60


class _RateLimit(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._periods: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        now, kind = time.monotonic(), (record.pathname, record.lineno)
        began, lines = self._periods.get(kind, (now, 0))
        if now - began > SECONDS_PER_PERIOD:
            if lines > LINES_PER_KIND:
                record.msg = f"{record.msg} ({lines - LINES_PER_KIND} lines like this were left out)"
            began, lines = now, 0
        self._periods[kind] = (began, lines + 1)
        return lines < LINES_PER_KIND


def start_logging() -> bool:
    """Says whether the log goes to the journal, with fields, in place of standard error."""
    journal = _journal()
    handler = journal or logging.StreamHandler()
    handler.addFilter(_RateLimit())
    layout = "%(message)s" if journal else "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(level=logging.INFO, format=layout, handlers=[handler])
    return journal is not None


def _journal() -> logging.Handler | None:
    """The variable is inherited by shells too, so it counts only if standard error is what it names."""
    stream = os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") != f"{stream.st_dev}:{stream.st_ino}":
        return None
    try:
        from systemd import journal
    except ImportError:
        return None

    class Journal(logging.Handler):
        """The library's handler would also send each of a record's arguments as a field."""

        def emit(self, record: logging.LogRecord) -> None:
            try:
                journal.send(
                    self.format(record).encode(errors="backslashreplace").decode(),
                    PRIORITY=str(journal.JournalHandler.map_priority(record.levelno)),
                    CODE_FILE=record.pathname,
                    CODE_LINE=record.lineno,
                    CODE_FUNC=record.funcName,
                    SYSLOG_IDENTIFIER="edge-gateway",
                    GATEWAY_PART=record.name.removeprefix("gateway.").partition(".")[0],
                    GATEWAY_VERSION=__version__,
                )
            except Exception:  # noqa: BLE001 - as in every handler: a log must not stop its caller
                self.handleError(record)

    return Journal()
