"""How well answers match labels. A figure that the rows cannot give is None."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Metrics = dict[str, Any]


class Curve(NamedTuple):
    """For each score, from the highest down: how many rows of each kind have that score or more."""

    scores: Floats
    hits: NDArray[np.int64]
    false_alarms: NDArray[np.int64]


def curve(truth: Flags, scores: Floats) -> Curve:
    order = np.argsort(-scores, kind="stable")
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(scores) - 1)
    hits = np.cumsum(truth[order])[ends]
    return Curve(scores[order][ends], hits, ends + 1 - hits)


def ranking(truth: Flags, scores: Floats) -> Metrics:
    if truth.all() or not truth.any():
        return {"average_precision": None, "roc_auc": None}
    _, hits, false_alarms = curve(truth, scores)
    recall = np.append(0, hits / hits[-1])
    return {
        "average_precision": float((np.diff(recall) * hits / (hits + false_alarms)).sum()),
        "roc_auc": float(np.trapezoid(recall, np.append(0, false_alarms / false_alarms[-1]))),
    }


def detection(truth: Flags, scores: Floats, threshold: float) -> Metrics:
    """A row alarms if its score is above the threshold."""
    alarms = scores > threshold
    hits, false_alarms = int((alarms & truth).sum()), int((alarms & ~truth).sum())
    missed, quiet = int(truth.sum()) - hits, int((~truth).sum()) - false_alarms
    return {
        "threshold": threshold,
        "f1": _share(2 * hits, 2 * hits + false_alarms + missed) if truth.any() else None,
        "false_alarm_rate": _share(false_alarms, false_alarms + quiet),
        "missed_alarm_rate": _share(missed, missed + hits),
        "precision": _share(hits, hits + false_alarms) if truth.any() else None,
        "recall": _share(hits, hits + missed),
        "accuracy": _share(hits + quiet, len(truth)) if truth.any() else None,
        **ranking(truth, scores),
        "confusion": [[quiet, false_alarms], [missed, hits]],
    }


def classification(truth: NDArray[Any], predicted: NDArray[Any]) -> Metrics:
    """`confusion` has a line for each true class, and a column for each predicted one."""
    pairs = Counter(zip(truth.tolist(), predicted.tolist(), strict=True))
    classes = sorted({each for pair in pairs for each in pair}, key=lambda each: (isinstance(each, str), each))
    matrix = np.array([[pairs[one, other] for other in classes] for one in classes])
    return {
        "accuracy": float(matrix.trace() / matrix.sum()),
        "macro_f1": float((2 * matrix.diagonal() / (matrix.sum(axis=0) + matrix.sum(axis=1))).mean()),
        "classes": classes,
        "confusion": matrix.tolist(),
    }


def regression(truth: Floats, predicted: Floats) -> Metrics:
    errors, variance = predicted - truth, float(truth.var())
    squared = float((errors**2).mean())
    return {
        "rmse": squared**0.5,
        "mae": float(abs(errors).mean()),
        "bias": float(errors.mean()),
        "r2": 1 - squared / variance if variance else None,
    }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
