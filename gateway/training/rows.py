"""Rows in memory, a column at a time, and never more than a limit."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.bundles.make import score_all
from gateway.core.frame import Column, Frame
from gateway.scoring.model import Model

SEED = 0
TIME, LABEL = "_time", "_label"

# Numbers are floats with NaN for NULL, times are integers, and anything else is an object.
Rows = dict[str, NDArray[Any]]


def count(rows: Rows) -> int:
    return len(rows[TIME]) if rows else 0


def take(rows: Rows, chosen: NDArray[Any]) -> Rows:
    return {name: column[chosen] for name, column in rows.items()}


def as_objects(values: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def as_columns(rows: Rows) -> dict[str, Column]:
    return {name: column if column.dtype == np.float64 else column.tolist() for name, column in rows.items()}


def scored(model: Model, rows: Rows) -> dict[str, Column]:
    inputs = as_columns({name: rows[name] for name in model.inputs})
    return score_all(model, Frame({"_seq": range(count(rows)), **inputs}))


def sampled(pieces: Iterable[Rows], most: int) -> tuple[Rows, int]:
    """Up to `most` rows, each as likely as any other, in their order; and how many there were."""
    dice, held, total, size = np.random.default_rng(SEED), list[Rows](), 0, 0

    def thinned() -> Rows:
        rows = {name: np.concatenate([each.pop(name) for each in held]) for name in list(held[0])}
        return take(rows, np.sort(np.argpartition(rows["_lot"], most)[:most])) if count(rows) > most else rows

    for piece in pieces:
        total, size = total + count(piece), size + count(piece)
        held.append(piece | {"_lot": dice.random(count(piece))})
        if size > 1.5 * most:
            held, size = [thinned()], most
    return {name: column for name, column in thinned().items() if name != "_lot"} if held else {}, total
