"""What a model gives, learnt from probe rows, and which part of it fills which named column.

Declared output shapes are no guide: LightGBM declares one label for any number of rows, and a ZipMap
declares no width at all.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gateway.errors import ConfigError, EventError
from gateway.scoring.runtime import Port
from gateway.values import Kind

# Loose enough for a softmax in float16.
PROBABILITY_SUM_TOLERANCE = 2e-3

_KINDS: dict[str, Kind] = {
    "tensor(float)": "float",
    "tensor(double)": "float",
    "tensor(float16)": "float",
    "seq(map(int64,tensor(float)))": "float",
    "seq(map(string,tensor(float)))": "float",
    "tensor(string)": "text",
    "tensor(bool)": "bool",
    "tensor(int8)": "int",
    "tensor(int16)": "int",
    "tensor(int32)": "int",
    "tensor(int64)": "int",
    "tensor(uint8)": "int",
    "tensor(uint16)": "int",
    "tensor(uint32)": "int",
}


@dataclass(frozen=True, slots=True)
class Output:
    """One output of the model, which has `width` values for each row."""

    name: str
    kind: Kind
    width: int
    sums_to_one: bool

    def __str__(self) -> str:
        positions = f"[0] to {self.name}[{self.width - 1}]" if self.width > 1 else ""
        return f"{self.name}{positions} ({self.kind})"

    def matrix(self, result: Any, count: int) -> NDArray[Any]:
        array = _as_array(result)
        if array.size != count * self.width:
            raise EventError(f"the model's output `{self.name}` does not have one row for each input row")
        return array.reshape(count, self.width)


class Pick(NamedTuple):
    """One column of one output."""

    output: Output
    position: int

    @property
    def reference(self) -> str:
        return f"{self.output.name}[{self.position}]" if self.output.width > 1 else self.output.name


def is_supported(port: Port) -> bool:
    return port.type in _KINDS


def _as_array(result: Any) -> NDArray[Any]:
    if isinstance(result, np.ndarray):
        return result
    # A ZipMap gives a dictionary for each row, sorted by class label.
    return np.array([list(row.values()) for row in result], np.float64)


class Offer:
    """The outputs that can fill columns, and the reason why each of the others cannot."""

    def __init__(self, ports: Sequence[Port], probes: Mapping[int, Mapping[str, Any]]) -> None:
        """`probes` holds the results of some runs by output name, under the number of rows in each run."""
        self._usable: dict[str, Output] = {}
        self._unusable: dict[str, ConfigError] = {}
        for port in ports:
            if not is_supported(port):
                self._unusable[port.name] = ConfigError(
                    f"the model's output `{port.name}` has the unsupported type {port.type}",
                    "Export it with tensors of floats, signed integers, booleans or strings as its outputs.",
                )
            elif output := _measure(port, {n: _as_array(run[port.name]) for n, run in probes.items()}):
                self._usable[port.name] = output
            else:
                self._unusable[port.name] = ConfigError(
                    f"the model's output `{port.name}` does not have one row for each input row",
                    "Export it with the rows as the first dimension of every input and output.",
                )

    def choose(self, wanted: Sequence[str] | Mapping[str, str]) -> dict[str, Pick]:
        if isinstance(wanted, Mapping):
            return {name: self._find(reference) for name, reference in wanted.items()}
        if repeated := [name for name in wanted if wanted.count(name) > 1]:
            raise ConfigError(f"`outputs` lists `{repeated[0]}` twice", "Give each output its own name.")
        everything = [pick for output in self._usable.values() for pick in _picks(output)]
        classes = self._class_scores()
        for picks in (everything, classes, classes[-1:]):
            if picks and len(picks) == len(wanted):
                return dict(zip(wanted, picks, strict=True))
        if not everything:
            raise next(iter(self._unusable.values()), ConfigError("the model has no outputs"))
        counts = sorted({len(everything), len(classes), len(classes[-1:])} - {0})
        raise ConfigError(
            f"`outputs` lists {len(wanted)}, but the model gives {self._listing()}",
            f"List {' or '.join(map(str, counts))}, or choose by name: "
            f'outputs = {{ {wanted[0] if wanted else "score"} = "{everything[-1].reference}" }}.',
        )

    def _class_scores(self) -> list[Pick]:
        """A column for each class if the model is a classifier, else none."""
        scores = [output for output in self._usable.values() if output.kind == "float"]
        labels = [output for output in self._usable.values() if output.kind != "float"]
        labelled = len(labels) == 1 and labels[0].width == 1
        if len(scores) == 1 and (labelled or scores[0].sums_to_one):
            return _picks(scores[0])
        return []

    def _find(self, reference: str) -> Pick:
        name, position = reference, None
        if reference not in self._usable and (indexed := re.fullmatch(r"(.+)\[([0-9]{1,9})\]", reference)):
            name, position = indexed[1], int(indexed[2])
        if name in self._unusable:
            raise self._unusable[name]
        output = self._usable.get(name)
        fix = f"The model gives {self._listing()}."
        if output is None or (position or 0) >= output.width:
            raise ConfigError(f"the model has no output `{reference}`", fix)
        if position is None and output.width > 1:
            raise ConfigError(f"the model's output `{name}` has {output.width} columns: choose one", fix)
        return Pick(output, position or 0)

    def _listing(self) -> str:
        unusable = [f"{name} (unusable)" for name in self._unusable]
        return ", ".join([*map(str, self._usable.values()), *unusable])


def _measure(port: Port, arrays: Mapping[int, NDArray[Any]]) -> Output | None:
    """None unless each run gave a line of the same width for each of its rows."""
    widths = set()
    for count, array in arrays.items():
        leading = next((size for size in array.shape if size != 1), 1)
        if array.size == 0 or count not in (1, leading):
            return None
        widths.add(array.size // count)
    if len(widths) != 1:
        return None
    kind, width = _KINDS[port.type], widths.pop()
    lines = np.concatenate([array.reshape(-1, width) for array in arrays.values()])
    return Output(port.name, kind, width, sums_to_one=kind == "float" and _are_probabilities(lines))


def _are_probabilities(lines: NDArray[Any]) -> bool:
    if not ((lines >= 0) & (lines <= 1 + PROBABILITY_SUM_TOLERANCE)).all():
        return False
    return bool((abs(lines.sum(axis=1) - 1) <= PROBABILITY_SUM_TOLERANCE).all())


def _picks(output: Output) -> list[Pick]:
    return [Pick(output, position) for position in range(output.width)]
