"""Running all the checks at once."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

from gateway.config.settings import Settings
from gateway.core.site import Site
from gateway.doctor import certificates, clock, disk, drains, folder, models, peers, ports, serial, sources
from gateway.doctor.daemon import ask_daemon
from gateway.doctor.finding import Check, Finding
from gateway.doctor.stored import read_stored
from gateway.doctor.waiting import begin
from gateway.errors import GatewayError, located

SECONDS_FOR_CHECKS = 6


def examine(settings: Settings) -> Iterator[Finding]:
    """In a fixed order. Raises ConfigError before the first, or not at all."""
    Site(settings)  # with a fault in its SQL it would not start, however well all else is
    daemon = ask_daemon(settings)
    stored = begin(partial(read_stored, settings, daemon.may_run))
    with located(file=str(settings.file)):
        checks = [
            *clock.checks(stored),
            *folder.checks(settings),
            *disk.checks(settings, daemon, stored),
            *ports.checks(settings, daemon),
            *serial.checks(settings, daemon),
            *certificates.checks(settings),
            *sources.checks(settings, daemon),
            *models.checks(settings, daemon),
            *peers.checks(settings, daemon),
            *drains.checks(settings, daemon),
        ]
    deadline = time.monotonic() + SECONDS_FOR_CHECKS
    running = [(check, begin(partial(_run, check))) for check in checks]
    yield daemon.finding
    for check, future in running:
        yield from _outcome(check, future, deadline)


def _run(check: Check) -> list[Finding]:
    try:
        return list(check.run())
    except GatewayError as error:
        return [check.topic.failure(error, "Mend that, and run this again.")]
    except OSError as error:
        cause = ": ".join(str(part) for part in (error.filename, error.strerror or "it failed") if part)
        return [check.topic.problem(f"it cannot be checked: {cause}", "Mend that, and run this again.")]


def _outcome(check: Check, future: Future[list[Finding]], deadline: float) -> list[Finding]:
    try:
        return future.result(max(0, deadline - time.monotonic()))
    except TimeoutError:
        fix = "Run this again. If it stays so, look for a hung disk, mount or server."
        return [check.topic.problem(f"the check did not end within {SECONDS_FOR_CHECKS} s", fix)]
