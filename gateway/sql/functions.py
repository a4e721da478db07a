"""The functions that we add to SQLite's."""

import hashlib
import math
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from gateway.aggregates.catalog import FUNCTIONS, SYNONYMS, Accumulator, Setup
from gateway.times import parse_time, wall_clock
from gateway.waveforms import functions as waveforms

VARYING_FUNCTIONS = {"now", "random", "randomblob", "changes", "total_changes", "last_insert_rowid"}
VARYING_FUNCTIONS |= {"current_date", "current_time", "current_timestamp"}
# They can make megabytes of a few characters.
LARGE_VALUE_FUNCTIONS = {"zeroblob", "printf", "format", "replace", "hex", "quote", "json_quote", "json_array"}


class Faults:
    """Why one of our functions failed on a connection. SQLite passes on only that some function did."""

    def __init__(self) -> None:
        self._last: str | None = None

    def explain(self, error: Exception) -> str:
        last, self._last = self._last, None
        return last if last and str(error).startswith("user-defined") else str(error)

    def note(self, name: str, cause: str) -> None:
        self._last = f"{name}(): {cause}"

    def noting(self, name: str, function: Callable[..., Any], cause: str = "") -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except Exception as error:
                self.note(name, cause or str(error))
                raise

        return call


def as_time(value: Any) -> Any:
    """Text that is compared with a time. Like SQLite's date functions, it gives NULL for nonsense."""
    try:
        return parse_time(value) if isinstance(value, str) else value
    except ValueError:
        return None


def local(time: Any, zone: Any) -> str | None:
    time = as_time(time)
    return None if time is None or zone is None else wall_clock(int(time), ZoneInfo(zone))


def sample(share: Any, value: Any) -> bool | None:
    """True for about that share of all values, and always for the same ones."""
    if share is None or value is None:
        return None
    return int.from_bytes(hashlib.blake2b(str(value).encode(), digest_size=6).digest()) < float(share) * 2**48


def _aggregate(name: str, faults: Faults, takes_constant: bool) -> Any:
    """For plain queries, which SQLite runs by itself. Rows count in the order in which it reads them."""
    kind, read = FUNCTIONS[SYNONYMS.get(name, name)]

    class Aggregate:
        def __init__(self) -> None:
            self._accumulator: Accumulator | None = None
            self._rows = 0

        def step(self, *values: Any) -> None:
            if type(values[0]) is bytes:
                faults.note(name, "it takes numbers, not a BLOB; floats() marks one as a waveform")
                raise TypeError
            inputs, parameter = (values[:1], values[1]) if takes_constant else (values, 0.5)
            self._accumulator = self._accumulator or kind(Setup((2, 3)[: len(inputs)], parameter, only_adds=True))
            self._rows += 1
            numbers = (value if isinstance(value, int | float) and math.isfinite(value) else None for value in inputs)
            self._accumulator.add((0, self._rows, *numbers))

        def finalize(self) -> Any:
            return read(self._accumulator) if self._accumulator else None

    return Aggregate


_OF_ONE_VALUE = "stddev stddev_pop stddev_samp var variance var_pop var_samp kurtosis kurtosis_samp median increase"


def add_functions(db: sqlite3.Connection, faults: Faults | None = None) -> None:
    faults = faults or Faults()
    noting = faults.noting
    db.create_function("_as_time", 1, as_time, deterministic=True)
    db.create_function("local", 2, noting("local", local, "it cannot read the time or the zone"), deterministic=True)
    db.create_function("sample", 2, noting("sample", sample, "the share is not a number"), deterministic=True)
    db.create_function("floats", 1, noting("floats", waveforms.floats), deterministic=True)
    for name, function in waveforms.FUNCTIONS.items():
        for form in function.forms:
            call = noting(name.removeprefix("_"), partial(function.call, form))
            db.create_function(name, 1 + len(form), call, deterministic=True)
    db.create_aggregate("regr_slope", 2, _aggregate("regr_slope", faults, takes_constant=False))
    for name in _OF_ONE_VALUE.split():
        db.create_aggregate(name, 1, _aggregate(name, faults, takes_constant=False))
    for name in ("quantile", "percentile_cont", "ewma", "baseline"):
        db.create_aggregate(name, 2, _aggregate(name, faults, takes_constant=True))
