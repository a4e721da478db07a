"""Making a bundle, and holding a model to its bundle's test rows."""

import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gateway.bundles.format import Bundle, Manifest, Refusal, TestRow
from gateway.bundles.statistics import summarise
from gateway.core.frame import Column, Frame
from gateway.errors import EventError
from gateway.scoring.model import Model
from gateway.times import SECOND, format_time

TEST_ROWS = 32
# Processors round differently, float32 above all.
_TOLERANCE = 1e-4
_ROWS_AT_ONCE = 8_192


def model_of(bundle: Bundle) -> Model:
    manifest = bundle.manifest
    return Model(bundle.onnx, manifest.inputs, manifest.outputs, manifest.accepts_nan)


def make_bundle(
    name: str,
    version: int,
    onnx: bytes,
    model: Model,
    rows: Mapping[str, Column],
    about: Mapping[str, Any] | None = None,
    revision: int = 0,
    has_statistics: bool = True,
) -> Bundle:
    """`model` is `onnx`, loaded. `rows` has a column for each input, from which come statistics and test rows."""
    count = len(rows[model.inputs[0]])
    frame = Frame({"_seq": range(count)} | {column: rows[column] for column in model.inputs})
    frame = frame.plus(score_all(model, frame))
    numbers = [column for column in model.inputs if column not in model.text_inputs]
    numbers += [column for column, kind in model.outputs.items() if kind != "text"]
    manifest = Manifest(
        name=name,
        version=version,
        revision=revision,
        created=str(format_time(time.time_ns() // 10**9 * SECOND)),
        sha256=hashlib.sha256(onnx).hexdigest(),
        inputs=model.inputs,
        outputs=model.references,
        accepts_nan=model.accepts_nan,
        tests=_test_rows(model, frame),
        statistics={column: summarise(frame.floats(column)) for column in numbers if has_statistics},
        about=dict(about or {}),
    )
    return Bundle.of(manifest, onnx)


def score_all(model: Model, frame: Frame) -> dict[str, Column]:
    """In pieces, so that any number of rows takes little memory."""
    places = (range(at, min(at + _ROWS_AT_ONCE, len(frame))) for at in range(0, len(frame), _ROWS_AT_ONCE))
    pieces = [model.score(frame.take(each))[0] for each in places]
    return {
        name: np.concatenate([each[name] for each in pieces] or [[]])
        if kind == "float"
        else [value for each in pieces for value in each[name]]
        for name, kind in model.outputs.items()
    }


def rows_of_tests(manifest: Manifest, tests: Sequence[TestRow]) -> Frame:
    inputs = {name: [test.inputs.get(name) for test in tests] for name in manifest.inputs}
    return Frame({"_seq": range(len(tests)), **inputs})


def reproduce(manifest: Manifest, model: Model) -> None:
    """All at once, as under load, and the first few one at a time."""
    tests = manifest.tests
    for first, chosen in [(0, tests), *((at, [test]) for at, test in enumerate(tests[:TEST_ROWS]))]:
        frame = rows_of_tests(manifest, chosen)
        try:
            frame = frame.plus(model.score(frame)[0])
        except EventError as error:
            raise Refusal(f"on its own test rows, {error}") from None
        for at, test in enumerate(chosen):
            for name, expected in test.outputs.items():
                if not _agrees(expected, found := frame.values(name)[at] if name in model.outputs else None):
                    shown = f"{found:.7g}" if type(found) is float else f"{found!r:.60}"
                    row = f"its test row {first + at + 1}"
                    raise Refusal(f"{row} expects `{name}` to be {expected!r:.60}, and its model gives {shown}")


def _test_rows(model: Model, frame: Frame) -> list[TestRow]:
    """Spread over the range of the first output, so that rare answers are among them."""
    answers = frame.values(next(iter(model.outputs)))
    scored = sorted((at for at, answer in enumerate(answers) if answer is not None), key=answers.__getitem__)
    places = dict.fromkeys(scored[round(each)] for each in np.linspace(0, len(scored) - 1, TEST_ROWS) if scored)
    rows = (frame.take([at]) for at in places)
    return [TestRow(*({n: row.values(n)[0] for n in names} for names in (model.inputs, model.outputs))) for row in rows]


def _agrees(expected: Any, found: Any) -> bool:
    if type(found) is float and isinstance(expected, int | float):
        return math.isclose(expected, found, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(expected == found)
