"""A waveform as it is stored: little-endian float32 samples, with NaN for a missing one."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

SAMPLE = np.dtype("<f4")

_PLAIN_TYPES = {int, float, type(None)}
_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_MISSING = re.compile(r"null|[+-]?(?:nan|inf|infinity)", re.IGNORECASE)
_EXACT_POWERS = np.array([float(10**power) for power in range(23)])
_TOO_LARGE = "a sample is too large for a 32-bit float"


def pack(values: Any) -> bytes:
    """From a list, an array, or text such as "[1, 2]", "1,2", "1 2" or "1;2". Anything else is a ValueError."""
    wide = _numbers(_from_text(values) if isinstance(values, str) else values)
    with np.errstate(all="ignore"):
        samples = wide.astype(SAMPLE)
    missing = ~np.isfinite(samples)
    if missing.any():
        if np.isfinite(wide[missing]).any():
            raise ValueError(_TOO_LARGE)
        samples[missing] = np.nan
    return samples.tobytes()


def unpack(blob: bytes) -> NDArray[np.float32]:
    """A read-only view of the samples."""
    return np.frombuffer(blob, SAMPLE)


def as_list(blob: bytes) -> list[float | None]:
    """Each sample in the fewest digits that give the same float32, so that 0.1 is shown as 0.1."""
    samples = unpack(blob)
    is_present = np.isfinite(samples)
    numbers: list[float | None] = _shortest(np.where(is_present, samples, 0)).tolist()
    for at in np.flatnonzero(~is_present):
        numbers[at] = None
    return numbers


def _shortest(samples: NDArray[np.float32]) -> NDArray[np.float64]:
    """Rounding them all to 6, 7, 8 and 9 digits is several times as quick as printing each."""
    numbers = samples.astype(np.float64)
    size, is_open = np.abs(numbers), samples != 0
    left = np.flatnonzero((size > 1e-13) & (size < 1e6))
    for digits in (6, 7, 8, 9):
        scale = _EXACT_POWERS[digits - 1 - np.floor(np.log10(size[left])).astype(int)]
        rounded = np.rint(numbers[left] * scale) / scale
        fits = rounded.astype(SAMPLE) == samples[left]
        numbers[left[fits]], is_open[left[fits]] = rounded[fits], False
        if not len(left := left[~fits]):
            break
    numbers[is_open] = samples[is_open].astype(str).astype(np.float64)
    return numbers


def _numbers(values: Any) -> NDArray[Any]:
    if isinstance(values, np.ndarray):
        if values.ndim != 1:
            raise ValueError(f"an array of {values.ndim} dimensions is not a list of numbers")
        if values.dtype.kind in "iuf":
            return values
        values = values.tolist()
    if not isinstance(values, list | tuple):
        raise ValueError(f"{values!r:.40} is not a list of numbers")
    if not set(map(type, values)) <= _PLAIN_TYPES:
        for at, value in enumerate(values):
            if type(value) not in _PLAIN_TYPES and not isinstance(value, np.integer | np.floating):
                raise ValueError(f"sample {at} is {value!r:.40}, which is not a number")
    try:
        return np.array(values, np.float64)
    except OverflowError:
        raise ValueError(_TOO_LARGE) from None


def _from_text(text: str) -> list[float]:
    text = text.strip()
    if not text:
        raise ValueError("empty text is not a list of numbers")
    if text[0] == "[" and text[-1] == "]":
        text = text[1:-1].strip()
    # One separator only, or decimal commas as in "1,5;2,5" would be read as four samples.
    separator = next((mark for mark in ";," if mark in text), None)
    words = text.removesuffix(separator or "").split(separator)
    return [_from_word(at, word.strip()) for at, word in enumerate(words)]


def _from_word(at: int, word: str) -> float:
    if _NUMBER.fullmatch(word):
        if math.isinf(number := float(word)):
            raise ValueError(_TOO_LARGE)
        return number
    if _MISSING.fullmatch(word):
        return math.nan
    raise ValueError(f"sample {at} is {word!r:.40}, which is not a number")
