"""The SQL functions of a waveform: their names, their arguments, and what each refuses."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from gateway.values import Kind, is_waveform
from gateway.waveforms.measures import Signal, signal_of
from gateway.waveforms.samples import SAMPLE, as_list, pack

# SQLite cannot have a scalar and an aggregate of one name, so `kurtosis` of a waveform is rewritten to this.
KURTOSIS = "_kurtosis"
_BAND = ("rate", "low", "high")


@dataclass(frozen=True)
class Function:
    compute: Callable[..., Any]
    gives: Kind = "float"
    # The names of the numbers that follow the waveform, for each way to call it.
    forms: tuple[tuple[str, ...], ...] = ((),)

    def call(self, parameters: tuple[str, ...], waveform: Any, *numbers: Any) -> Any:
        """Raises ValueError, with the cause, for arguments that make no sense."""
        if waveform is not None and not is_waveform(waveform):
            raise ValueError(f"{_shown(waveform)} is not a waveform")
        if numbers:
            check_numbers(dict(zip(parameters, numbers, strict=True)))
        return None if waveform is None or None in numbers else self.compute(waveform, *numbers)


def check_numbers(numbers: Mapping[str, Any]) -> None:
    """None stands for one that is NULL, or not known yet."""
    for name, value in numbers.items():
        if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
            raise ValueError(f"`{name}` is {_shown(value)}, not a number")
    rate, low, high, index = map(numbers.get, (*_BAND, "index"))
    if index is not None and index != int(index):
        raise ValueError(f"`index` is {index}, not a whole number")
    if rate is not None and rate <= 0:
        raise ValueError(f"`rate` is {rate:g}, but samples a second must be above 0")
    if low is not None and low < 0:
        raise ValueError(f"the band begins at {low:g} Hz, below 0")
    if high is not None and high <= (low or 0):
        raise ValueError(f"the band ends at {high:g} Hz, which is not above its beginning")
    if low is not None and rate is not None and low >= rate / 2:
        raise ValueError(f"the band begins at {low:g} Hz, but {rate:g} samples a second reach only {rate / 2:g} Hz")


def floats(value: Any) -> bytes | None:
    """A waveform from a list in text, or from a value whose kind SQL cannot tell."""
    if value is None:
        return None
    return value if is_waveform(value) else pack(value)


def _shown(value: Any) -> str:
    return f"a BLOB of {len(value)} bytes" if isinstance(value, bytes) else f"{value!r:.40}"


def _count(blob: bytes) -> int:
    return len(blob) // SAMPLE.itemsize


def _sample_at(blob: bytes, index: float) -> float | None:
    if not -_count(blob) <= index < _count(blob):
        return None
    start = int(index) % _count(blob) * SAMPLE.itemsize
    return as_list(blob[start : start + SAMPLE.itemsize])[0]


def _measured(measure: Callable[..., Any]) -> Callable[..., Any]:
    return lambda blob, *numbers: measure(signal, *numbers) if (signal := signal_of(blob)) else None


FUNCTIONS = {
    "sample_count": Function(_count, "int"),
    "sample_at": Function(_sample_at, forms=(("index",),)),
    "mean": Function(_measured(attrgetter("mean"))),
    "rms": Function(_measured(Signal.rms)),
    "peak": Function(_measured(Signal.peak)),
    "crest_factor": Function(_measured(Signal.crest_factor)),
    KURTOSIS: Function(_measured(Signal.kurtosis)),
    "band_energy": Function(_measured(Signal.band_energy), forms=(_BAND,)),
    "peak_frequency": Function(_measured(Signal.peak_frequency), forms=(("rate",), _BAND)),
    "spectrum": Function(_measured(Signal.spectrum), "floats"),
    "envelope": Function(_measured(Signal.envelope), "floats", (_BAND,)),
    "envelope_spectrum": Function(_measured(Signal.envelope_spectrum), "floats", (_BAND,)),
}
