"""The wall clock."""

import ctypes
import time
from collections.abc import Iterator
from concurrent.futures import Future

from gateway.access.clock import EARLIEST
from gateway.doctor.finding import Check, Finding, Topic
from gateway.doctor.stored import Stored
from gateway.times import SECOND, format_time

_TOPIC = Topic("clock", "system")
_MOST_BEHIND = 60 * SECOND
_TIME_ERROR, _MORE_THAN_A_TIMEX = 5, 512
_SYNCHRONISE = "Run `sudo timedatectl set-ntp true`, or point chrony at a time server that the site can reach."
_SET = f"{_SYNCHRONISE} With no network, use `sudo date -s TIME`, and fit a real-time clock."


def checks(stored: Future[Stored]) -> Iterator[Check]:
    def run() -> Iterator[Finding]:
        newest = stored.result().newest_arrival
        yield judge_clock(time.time_ns() // 1_000, is_synchronised(), newest)

    yield Check(_TOPIC, run)


def judge_clock(now: int, synchronised: bool | None, newest_arrival: int | None) -> Finding:
    shown = _to_the_second(now)
    if now < EARLIEST:
        return _TOPIC.problem(f"it is not set: it shows {shown}, so rows get wrong times and TLS fails", _SET)
    if newest_arrival and newest_arrival > now + _MOST_BEHIND:
        found = f"it shows {shown}, but stored rows arrived as late as {_to_the_second(newest_arrival)}"
        if synchronised:
            return _TOPIC.warning(found, "It is synchronised now, so it was ahead then. Distrust those rows' times.")
        return _TOPIC.problem(found, _SET)
    if synchronised is False:
        return _TOPIC.warning(f"it shows {shown}, but is not synchronised and will drift", _SYNCHRONISE)
    known = "and is synchronised" if synchronised else "but the kernel does not say whether it is synchronised"
    return _TOPIC.ok(f"it shows {shown}, {known}")


def is_synchronised() -> bool | None:
    # With `modes` zero, it only reads.
    state: int = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(_MORE_THAN_A_TIMEX))
    return None if state < 0 else state != _TIME_ERROR


def _to_the_second(moment: int) -> str | int:
    return format_time(moment - moment % SECOND)
