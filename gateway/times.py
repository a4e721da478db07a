"""Times are integer microseconds since 1970 UTC. This is where they are read and written."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Literal

TimeUnit = Literal["s", "ms", "us", "ns"]

SECOND = 1_000_000
DAY = 86_400 * SECOND
SPANS = {
    "microsecond": 1,
    "millisecond": 1_000,
    "second": SECOND,
    "minute": 60 * SECOND,
    "hour": 3_600 * SECOND,
    "day": DAY,
    "week": 7 * DAY,
}
NANOSECONDS: dict[TimeUnit, int] = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
EARLIEST = (datetime(1, 1, 2, tzinfo=UTC) - _EPOCH) // _MICROSECOND
LATEST = (datetime(9999, 12, 30, tzinfo=UTC) - _EPOCH) // _MICROSECOND

_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d++)([eE][+-]?\d+)?", re.ASCII)
# 20240509, perhaps with a time of day. As a count it would fall in the 1970s or after 2500.
COMPACT_DATE = re.compile(
    r"((?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01]))((?:[01]\d|2[0-3])(?:[0-5]\d){1,2})?", re.ASCII
)
_SHORT_SPANS = {"us": 1, "ms": 1_000, "s": SECOND, "m": 60 * SECOND, "h": 3_600 * SECOND, "d": DAY, "w": 7 * DAY}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*", re.ASCII)


def guess_unit(number: float) -> TimeUnit:
    """The one unit in which a count since 1970 falls between 1973 and 5138; smaller counts are seconds."""
    size = abs(number)
    return "s" if size < 1e11 else "ms" if size < 1e14 else "us" if size < 1e17 else "ns"


def parse_time(value: object, unit: TimeUnit | None = None, zone: tzinfo = UTC) -> int:
    """Read a count since 1970, or ISO 8601 text. Raises ValueError."""
    if isinstance(value, str):
        text = value.strip()
        if not unit and (compact := COMPACT_DATE.fullmatch(text)):
            text = f"{compact[1]}T{compact[2] or '00'}"
        if ":" in text or not _NUMBER.fullmatch(text):
            return _in_range(from_datetime(datetime.fromisoformat(text.upper()), zone))
        value = int(text) if text.lstrip("+-").isdigit() else float(text)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e22:
        raise ValueError("not a time")
    nanoseconds = NANOSECONDS[unit or guess_unit(value)]
    if isinstance(value, int):
        return _in_range(value * nanoseconds // 1_000)
    return _in_range(round(value * (nanoseconds / 1_000)))


def from_datetime(moment: datetime, zone: tzinfo = UTC) -> int:
    return ((moment if moment.tzinfo else moment.replace(tzinfo=zone)) - _EPOCH) // _MICROSECOND


def _in_range(time: int) -> int:
    if not EARLIEST <= time <= LATEST:
        raise ValueError("outside the years 1 to 9999")
    return time


def format_time(time: int) -> str | int:
    """RFC 3339 in UTC. A number too large for that, which only arithmetic can make, stays a number."""
    if not EARLIEST <= time <= LATEST:
        return time
    moment = _NAIVE_EPOCH + timedelta(microseconds=time)
    return moment.isoformat("T", _precision(time)) + "Z"


def wall_clock(time: int, zone: tzinfo) -> str:
    """What a clock in the zone shows, in the form that SQLite's date functions read."""
    moment = (_EPOCH + timedelta(microseconds=time)).astimezone(zone).replace(tzinfo=None)
    return moment.isoformat(" ", "milliseconds" if time % SECOND else "seconds")


def _precision(time: int) -> str:
    return "microseconds" if time % 1_000 else "milliseconds" if time % SECOND else "seconds"


def format_duration(span: int) -> str:
    """In the largest unit, up to days, that gives a whole number."""
    unit = next(unit for unit in ("d", "h", "m", "s", "ms", "us") if span % _SHORT_SPANS[unit] == 0)
    return f"{span // _SHORT_SPANS[unit]}{unit}" if span else "0s"


def parse_duration(text: str) -> int:
    """Read "250ms", "1h30m" or "7 days" as microseconds. Raises ValueError."""
    text = text.strip().lower()
    parts = _DURATION.findall(text)
    spans = [_SHORT_SPANS.get(unit) or SPANS.get(unit.removesuffix("s")) for _, unit in parts]
    if text == "0":
        return 0
    if not parts or _DURATION.sub("", text) or None in spans:
        raise ValueError(f'"{text}" is not a duration such as "250ms", "30s", "5m", "12h" or "7d"')
    total = sum(round(float(count) * span) for (count, _), span in zip(parts, spans, strict=True) if span)
    if total > 1_000 * 365 * DAY:
        raise ValueError(f'"{text}" is longer than 1,000 years')
    return total
