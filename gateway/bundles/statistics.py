"""What a column looked like in training, and how far other rows are from that."""

import msgspec
import numpy as np
from numpy.typing import NDArray

MOST_EDGES = 18
_QUANTILES = np.linspace(0.1, 0.9, 9)
# An empty bin would otherwise make the index infinite.
_LEAST_SHARE = 1e-4


class Summary(msgspec.Struct):
    """Bin 0 has values up to and including the first edge, and so on. The last of `shares` is that of NULLs."""

    count: int
    mean: float | None
    deviation: float | None
    edges: list[float]
    shares: list[float]

    def __post_init__(self) -> None:
        if len(self.edges) > MOST_EDGES or len(self.shares) != len(self.edges) + 2 or self.edges != sorted(self.edges):
            raise ValueError(f"a summary has up to {MOST_EDGES} rising edges, and two more shares")


def summarise(values: NDArray[np.float64]) -> Summary:
    """NaN stands for NULL."""
    values = np.where(np.isfinite(values), values, np.nan)
    present = values[~np.isnan(values)]
    if not len(present):
        return Summary(len(values), None, None, [], [0.0, 1.0])
    deciles, repeats = np.unique(np.quantile(present, _QUANTILES, method="lower"), return_counts=True)
    # A value that is common gets a bin of its own, so that a move to either side of it shows.
    common = deciles[repeats > 1]
    slack = np.maximum(abs(deciles), 1e-30) * 1e-6
    edges = np.unique([*deciles + slack, *common - slack[repeats > 1]]).tolist()
    counts = count_bins(values[None], edge_matrix([edges]))[0]
    shares = np.append(counts[: len(edges) + 1], counts[-1]) / len(values)
    with np.errstate(all="ignore"):
        mean, deviation = (float(each) if np.isfinite(each) else None for each in (present.mean(), present.std()))
    return Summary(len(values), mean, deviation, edges, shares.round(6).tolist())


def edge_matrix(edges: list[list[float]]) -> NDArray[np.float64]:
    return np.array([each + [np.inf] * (MOST_EDGES - len(each)) for each in edges])


def count_bins(columns: NDArray[np.float64], edges: NDArray[np.float64]) -> NDArray[np.int64]:
    """Both have a line for each column. The counts' last place is for NULLs."""
    width = MOST_EDGES + 2
    bins = (columns[:, :, None] > edges[:, None, :]).sum(axis=2)
    bins[np.isnan(columns)] = width - 1
    bins += np.arange(len(columns))[:, None] * width
    return np.bincount(bins.ravel(), minlength=len(columns) * width).reshape(-1, width)


def stability_index(summary: Summary, counts: NDArray[np.int64]) -> float:
    """The population stability index: under 0.1 is usually taken as no change, and over 0.25 as a large one."""
    seen = np.maximum(np.append(counts[: len(summary.edges) + 1], counts[-1]) / counts.sum(), _LEAST_SHARE)
    trained = np.maximum(summary.shares, _LEAST_SHARE)
    return float(((seen - trained) * np.log(seen / trained)).sum())
