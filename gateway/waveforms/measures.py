"""The measures of one waveform. Each is taken about the mean, so that gravity or a sensor's bias is in none."""

import math
from collections import deque
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gateway.waveforms.samples import SAMPLE, unpack

Reals = NDArray[np.float64]
Number = TypeVar("Number", np.float64, np.complex128)

# Enough for a row with three axes and an envelope of each.
WAVEFORMS_REMEMBERED = 6
FEWEST_SAMPLES_FOR_SPECTRUM = 4
_ENVELOPES_REMEMBERED = 4
_WINDOWS_REMEMBERED = 4


class Signal:
    """At least one sample, and none missing. Sums avoid BLAS, whose rounding can vary with memory alignment."""

    def __init__(self, blob: bytes) -> None:
        self.blob = blob
        wide = unpack(blob).astype(np.float64)
        self.count = len(wide)
        self.mean = float(wide.sum()) / self.count
        self._centred = wide - self.mean
        self._variance = float(np.square(self._centred).sum()) / self.count
        self._envelopes: dict[range, bytes] = {}

    def rms(self) -> float:
        return math.sqrt(self._variance)

    def peak(self) -> float:
        return float(np.abs(self._centred).max())

    def crest_factor(self) -> float | None:
        return self.peak() / self.rms() if self._variance else None

    def kurtosis(self) -> float | None:
        fourth = float(np.square(np.square(self._centred)).sum()) / self.count
        return fourth / self._variance**2 - 3 if self._variance else None

    def spectrum(self) -> bytes | None:
        if self.count < FEWEST_SAMPLES_FOR_SPECTRUM:
            return None
        # A Hann window halves a sine's amplitude.
        return _stored(self._both_sides(self._magnitudes) * (2 / self.count))

    def band_energy(self, rate: float, low: float, high: float) -> float | None:
        """The band's share of the windowed spectrum, times the variance: so bands add up exactly."""
        if not (lines := self._lines(rate, low, high)):
            return None
        total = float(self._powers.sum())
        return float(self._powers[lines.start : lines.stop].sum()) / total * self._variance if total else 0.0

    def peak_frequency(self, rate: float, low: float = 0, high: float = math.inf) -> float | None:
        lines, magnitudes = self._lines(rate, low, high), self._magnitudes
        if not (lines := range(max(1, lines.start), lines.stop)):
            return None
        line = lines.start + int(magnitudes[lines.start : lines.stop].argmax())
        if not magnitudes[line]:
            return None
        offset = 0.0
        if line + 1 < len(magnitudes):
            below, top, above = magnitudes[line - 1 : line + 2].tolist()
            if top >= max(below, above):
                # Where a lone sine lies between the lines, from the shape of the Hann window's main lobe.
                offset = 2 * (above - below) / (below + 2 * top + above)
        return float(min(max((line + offset) / self.count * rate, low), high))

    def envelope(self, rate: float, low: float, high: float) -> bytes | None:
        """The magnitude of the analytic signal of one band."""
        if not (lines := self._lines(rate, low, high)):
            return None
        if (found := self._envelopes.get(lines)) is None:
            analytic = np.zeros(self.count, np.complex128)
            analytic[lines.start : lines.stop] = self._one_sided[lines.start : lines.stop]
            if len(self._envelopes) >= _ENVELOPES_REMEMBERED:
                self._envelopes.clear()
            found = self._envelopes[lines] = _stored(np.abs(np.fft.ifft(analytic)))
        return found

    def envelope_spectrum(self, rate: float, low: float, high: float) -> bytes | None:
        envelope = signal_of(self.envelope(rate, low, high) or b"")
        return envelope.spectrum() if envelope else None

    @cached_property
    def _magnitudes(self) -> Reals:
        return np.abs(np.fft.rfft(self._centred * _hann(self.count)))

    @cached_property
    def _powers(self) -> Reals:
        return self._both_sides(np.square(self._magnitudes))

    @cached_property
    def _one_sided(self) -> NDArray[np.complex128]:
        return self._both_sides(np.fft.rfft(self._centred))

    def _both_sides(self, lines: NDArray[Number]) -> NDArray[Number]:
        """Each line together with its mirror image, which those at 0 and at half the rate lack."""
        doubled = lines.copy()
        doubled[1 : (self.count + 1) // 2] += lines[1 : (self.count + 1) // 2]
        return doubled

    def _lines(self, rate: float, low: float, high: float) -> range:
        """Those from `low` up to, but not including, `high`. A band that reaches half the rate includes it."""
        if self.count < FEWEST_SAMPLES_FOR_SPECTRUM:
            return range(0)
        stop = self.count // 2 + 1 if high >= rate / 2 else self._line_from(high / rate)
        return range(self._line_from(low / rate), stop)

    def _line_from(self, share_of_rate: float) -> int:
        # Rounded, or an edge that lies on a line could fall on either side of it.
        return math.ceil(round(share_of_rate * self.count, 6))


_recent: deque[Signal] = deque(maxlen=WAVEFORMS_REMEMBERED)


def signal_of(blob: bytes) -> Signal | None:
    """None if it is empty or lacks a sample. The functions of one row find the same Signal, and share its FFT."""
    # Comparing bytes is much quicker than hashing them. The copy is because queries run in other threads.
    for signal in tuple(_recent):
        if signal.blob == blob:
            return signal
    if not blob or not np.isfinite(unpack(blob)).all():
        return None
    _recent.appendleft(signal := Signal(blob))
    return signal


@lru_cache(_WINDOWS_REMEMBERED)
def _hann(count: int) -> Reals:
    return np.hanning(count + 1)[:-1]


def _stored(values: Reals) -> bytes:
    return np.where(values <= np.finfo(SAMPLE).max, values, np.nan).astype(SAMPLE).tobytes()
