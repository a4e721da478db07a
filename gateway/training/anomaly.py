"""The anomaly detector: how many standard deviations a row's furthest channel is from its machine's usual value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from gateway.training.rows import Rows, count
from gateway.training.splits import groups_of

# A machine with fewer rows gets the pooled baseline.
LEAST_ROWS_FOR_BASELINE = 30
_LEAST_THRESHOLD, _THRESHOLD_QUANTILE, _THRESHOLD_MARGIN = 3.0, 0.999, 1.25
# A channel that never moved anywhere is taken to vary by this share of its value, or of 1 if that is more.
_SPREAD_OF_A_CONSTANT = 0.01
_ROUNDING = 1e-9
# A value that lies beyond the middle 98% by this many times their range is a glitch.
_GLITCH = 3

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Detector:
    channels: list[str]
    key: str | None
    machines: list[str]
    # A line for each machine, and a last one for any other.
    means: Floats
    spreads: Floats
    threshold: float

    def deviations(self, rows: Rows) -> Floats:
        lines = np.full(count(rows), len(self.machines))
        if self.key:
            known = {machine: line for line, machine in enumerate(self.machines)}
            lines[:] = [known.get(str(each), len(known)) for each in rows[self.key].tolist()]
        values = np.column_stack([rows[name] for name in self.channels])
        largest: Floats = np.nan_to_num(abs(values - self.means[lines]) / self.spreads[lines]).max(axis=1)
        return largest

    def as_risk(self, deviations: Floats) -> Floats:
        return 1 - 1 / (1 + (deviations / self.threshold) ** 2)

    def to_onnx(self, drivers: int, gives_risk: bool) -> bytes:
        """It gives `score`, and in `drivers` the names of that many channels, the furthest first."""
        node, port = helper.make_node, helper.make_tensor_value_info
        constants: dict[str, NDArray[Any]] = {
            "means": self.means,
            "spreads": self.spreads,
            "names": np.array(self.channels, object),
            "count": np.array([max(drivers, 1)]),
            "zero": np.array(0.0),
        }
        inputs, nodes = [port("_channels", TensorProto.DOUBLE, [None, len(self.channels)])], []
        if self.key:
            inputs.insert(0, port("_key", TensorProto.STRING, [None]))
            # The encoder needs at least one key, and "" then leads to the pooled line.
            keys, other = self.machines or [""], len(self.machines)
            lines: dict[str, Any] = {"keys_strings": keys, "values_int64s": range(len(keys)), "default_int64": other}
            nodes.append(node("LabelEncoder", ["_key"], ["line"], domain="ai.onnx.ml", **lines))
        else:
            constants["line"] = np.array([0])
        nodes += [
            node("Gather", ["means", "line"], ["mean"]),
            node("Gather", ["spreads", "line"], ["spread"]),
            node("Sub", ["_channels", "mean"], ["difference"]),
            node("Div", ["difference", "spread"], ["signed"]),
            node("Abs", ["signed"], ["distance"]),
            node("IsNaN", ["distance"], ["is_missing"]),
            node("Where", ["is_missing", "zero", "distance"], ["known"]),
            node("ReduceMax", ["known"], ["largest" if gives_risk else "score"], axes=[1]),
            node("TopK", ["known", "count"], ["furthest", "places"]),
            node("Gather", ["names", "places"], ["drivers"]),
        ]
        if gives_risk:
            constants |= {"threshold": np.array(self.threshold), "one": np.array(1.0)}
            nodes += [
                node("Div", ["largest", "threshold"], ["ratio"]),
                node("Mul", ["ratio", "ratio"], ["odds"]),
                node("Add", ["odds", "one"], ["whole"]),
                node("Div", ["one", "whole"], ["rest"]),
                node("Sub", ["one", "rest"], ["score"]),
            ]
        outputs = [port("score", TensorProto.DOUBLE, [None, 1]), port("drivers", TensorProto.STRING, [None, None])]
        weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
        graph = helper.make_graph(nodes, "anomaly", inputs, outputs, weights)
        onnx.checker.check_model(model := helper.make_model(graph, opset_imports=opsets, ir_version=8))
        content: bytes = model.SerializeToString()
        return content


def fit_detector(rows: Rows, channels: Sequence[str], key: str | None) -> Detector:
    values = np.column_stack([rows[name] for name in channels])
    groups = groups_of(rows[key]) if key else {}
    groups = {machine: places for machine, places in groups.items() if len(places) >= LEAST_ROWS_FOR_BASELINE}
    for places in groups.values() or [np.arange(len(values))]:
        values[places] = _without_glitches(values[places])
    lines = [_moments(values[places]) for places in groups.values()] + [_moments(values)]
    means, spreads = (np.array(each) for each in zip(*lines, strict=True))
    for mean, spread in zip(means.T, spreads.T, strict=True):
        is_unseen = np.isnan(mean)
        mean[is_unseen], spread[is_unseen] = mean[-1], spread[-1]
        moves = spread > _ROUNDING * abs(mean)
        # Where it never moved, it is allowed what it does on the other machines.
        elsewhere = spread[:-1][moves[:-1]]
        nominal = _SPREAD_OF_A_CONSTANT * np.maximum(abs(mean[~moves]), 1)
        spread[~moves] = np.median(elsewhere) if len(elsewhere) else nominal
    cleaned = rows | dict(zip(channels, values.T, strict=True))
    scores = Detector(list(channels), key, list(groups), means, spreads, _LEAST_THRESHOLD).deviations(cleaned)
    threshold = max(_LEAST_THRESHOLD, _THRESHOLD_MARGIN * float(np.quantile(scores, _THRESHOLD_QUANTILE)))
    return Detector(list(channels), key, list(groups), means, spreads, float(f"{threshold:.3g}"))


def _without_glitches(values: Floats) -> Floats:
    """One reading of 9999 would otherwise blind its channel."""
    for column in values.T:
        if len(present := column[~np.isnan(column)]):
            low, high = np.quantile(present, 0.01, method="higher"), np.quantile(present, 0.99, method="lower")
            if high > low:
                column[(column < low - _GLITCH * (high - low)) | (column > high + _GLITCH * (high - low))] = np.nan
    return values


def _moments(values: Floats) -> tuple[list[float], list[float]]:
    columns = [column[~np.isnan(column)] for column in values.T]
    return [c.mean() if len(c) else np.nan for c in columns], [c.std() if len(c) else np.nan for c in columns]
