"""Which Hive folder a row goes to."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gateway.times import EARLIEST, LATEST, SPANS

Grain = Literal["month", "day", "hour"]

# Of one span. A broken clock could otherwise make a file of every row.
MOST_PARTITIONS = 1_000
# The number of the partition that takes the rows for which there is no other. Readers give its keys as NULL.
ELSEWHERE = -(2**62)

_NULL = "__HIVE_DEFAULT_PARTITION__"
_EPOCH = datetime(1970, 1, 1)
# Readers pass over folders that begin with `_`, so these cannot be named as our columns are.
_KEYS: dict[Grain, list[str]] = {"month": ["event_month"], "day": ["event_date"], "hour": ["event_date", "event_hour"]}


def keys_beside(grain: Grain, columns: Iterable[str]) -> list[str]:
    """A key would hide a column of the same name."""
    taken, keys = {name.lower() for name in columns}, []
    for key in _KEYS[grain]:
        while key in taken:
            key += "_"
        keys.append(key)
    return keys


def numbers_of(grain: Grain, times: NDArray[np.int64]) -> NDArray[np.int64]:
    """Months, days or hours since 1970."""
    if grain == "month":
        numbers = times.view("datetime64[us]").astype("datetime64[M]").view(np.int64)
    else:
        numbers = times // SPANS[grain]
    return np.where((times >= EARLIEST) & (times <= LATEST), numbers, ELSEWHERE)


def folder_of(grain: Grain, keys: list[str], number: int) -> str:
    if number == ELSEWHERE:
        values = [_NULL] * len(keys)
    elif grain == "month":
        values = [f"{1970 + number // 12:04}-{number % 12 + 1:02}"]
    else:
        moment = _EPOCH + timedelta(microseconds=number * SPANS[grain])
        # With a leading zero, DuckDB would take the hour for text.
        values = [moment.date().isoformat(), str(moment.hour)]
    return "/".join(f"{key}={value}" for key, value in zip(keys, values, strict=False))
