"""Which rows are held out. Neighbouring rows are nearly copies of each other, so never a random few."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.config.training import Train
from gateway.errors import GatewayError
from gateway.training.rows import SEED, TIME, Rows, count


def groups_of(values: NDArray[Any]) -> dict[str, NDArray[np.intp]]:
    """The places of each value's rows, in order of its text."""
    places: dict[str, list[int]] = {}
    for place, value in enumerate(values.tolist()):
        places.setdefault(str(value), []).append(place)
    return {key: np.array(places[key]) for key in sorted(places)}


def held_out(rows: Rows, train: Train) -> NDArray[np.bool_]:
    is_held = np.zeros(count(rows), bool)
    if train.split == "time":
        # Each machine needs early rows of its own for a baseline.
        for places in groups_of(rows[train.key]).values() if train.key else [np.arange(count(rows))]:
            in_time = places[np.argsort(rows[TIME][places], kind="stable")]
            is_held[in_time[round(len(places) * (1 - train.holdout)) :]] = True
        return is_held
    groups = list(groups_of(rows[train.split]).values())
    if len(groups) < 2:
        raise GatewayError(f'`{train.split}` has one value, so cannot split the rows\n  Set split = "time".')
    for chosen in np.random.default_rng(SEED).permutation(len(groups))[: max(1, round(len(groups) * train.holdout))]:
        is_held[groups[chosen]] = True
    return is_held
