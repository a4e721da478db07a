"""Signals for a board's sensor, among them the simulated vibration of a motor's bearing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RATE = 4_000
_IMPACTS_A_TURN = 3.58  # of a ball on a flaw in the outer race
_RING_SECONDS = 0.0012


@dataclass(frozen=True)
class Signal:
    """Played in a loop."""

    samples: NDArray[np.int16]
    rate: int = RATE


def simulate(dice: np.random.Generator, damage: float, count: int) -> NDArray[np.int16]:
    """One motor, in ADC counts. With `damage`, from 0 to 1, each impact on the flaw makes the housing ring."""
    seconds = np.arange(count) / RATE
    turns_a_second = dice.integers(24, 31)  # whole, or the seam of a loop would look like an impact
    wave = dice.normal(0, dice.uniform(4, 12), count)
    for harmonic, counts in ((1, dice.uniform(20, 80)), (2, dice.uniform(5, 30)), (12, dice.uniform(0, 15))):
        wave += counts * np.sin(2 * np.pi * (harmonic * turns_a_second * seconds + dice.random()))
    since_impact = (seconds + dice.random()) % (1 / (_IMPACTS_A_TURN * turns_a_second))
    ringing = np.exp(-since_impact / _RING_SECONDS) * np.sin(2 * np.pi * dice.uniform(1_000, 1_500) * since_impact)
    return np.array(np.clip(np.round(wave + 300 * damage * ringing), -512, 511), np.int16)


def simulated_signals(seed: int) -> dict[str, Signal]:
    """The same motor, before and after the damage."""
    damages = {"healthy": 0.0, "bearing-fault": 0.8}
    return {name: Signal(simulate(np.random.default_rng(seed), damage, 2 * RATE)) for name, damage in damages.items()}
