"""A model file bound to named columns: checked once as it loads, then scored a batch at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.errors import ConfigError, EventError
from gateway.scoring.inputs import Columns, plan_feeds
from gateway.scoring.onnx_file import with_lenient_encoders
from gateway.scoring.outputs import Offer, is_supported
from gateway.scoring.runtime import Session, check_self_contained, read_model
from gateway.values import Kind

__all__ = ["Column", "Columns", "Model"]

Column = NDArray[np.float64] | list[Any]

# Two sizes beyond 1, so that an output's width cannot pass for its number of rows.
PROBE_BATCH_SIZES = (1, 2, 3)


class Model:
    """Raises ConfigError if the file cannot be loaded or does not fit the columns."""

    def __init__(
        self,
        onnx: Path | bytes,
        inputs: Sequence[str],
        outputs: Sequence[str] | Mapping[str, str],
        accepts_nan: bool = False,
    ) -> None:
        content = read_model(onnx) if isinstance(onnx, Path) else onnx
        check_self_contained(content)
        # Probe rows cannot know the categories that a one-hot encoder insists on, so they go to a copy.
        lenient_copy = with_lenient_encoders(content)
        self._session = Session(lenient_copy or content)
        self._feeds, self._batch_size = plan_feeds(self._session.inputs, inputs)
        self._picks = self._probe().choose(outputs)
        if lenient_copy:
            del self._session, lenient_copy  # never two copies in memory
            self._session = Session(content)
        self._fetched = list(dict.fromkeys(pick.output for pick in self._picks.values()))
        self._fetched_names = [output.name for output in self._fetched]
        self.accepts_nan = accepts_nan

        self.inputs: list[str] = list(inputs)
        self.text_inputs: frozenset[str] = frozenset(
            name for feed in self._feeds if feed.takes_text for name in feed.columns
        )
        self.outputs: dict[str, Kind] = {name: pick.output.kind for name, pick in self._picks.items()}

    @property
    def references(self) -> dict[str, str]:
        """`outputs`, as a table that picks each one."""
        return {name: pick.reference for name, pick in self._picks.items()}

    def score(self, rows: Columns) -> tuple[dict[str, Column], int]:
        """The output columns, and how many rows were kept from the model because of their inputs.

        NULL is NaN in a float column, which is an array, and None in any other, which is a list.
        Raises EventError if any row makes the model fail.
        """
        count = len(rows)
        matrices = []
        scorable: NDArray[np.bool_] | None = None
        for feed in self._feeds:
            matrix, fits = feed.read(rows, self.accepts_nan)
            matrices.append(matrix)
            if fits is not None:
                scorable = fits if scorable is None else scorable & fits
        if scorable is None and count:
            return self._predict(matrices), 0

        columns: dict[str, NDArray[Any]] = {
            name: np.full(count, np.nan if kind == "float" else None) for name, kind in self.outputs.items()
        }
        scored = 0 if scorable is None else int(np.count_nonzero(scorable))
        if scored:
            for name, values in self._predict([matrix[scorable] for matrix in matrices]).items():
                columns[name][scorable] = values
        return {
            name: column if self.outputs[name] == "float" else column.tolist() for name, column in columns.items()
        }, count - scored

    def _predict(self, matrices: list[NDArray[Any]]) -> dict[str, Column]:
        size = self._batch_size
        results = self._run(matrices) if size is None else self._run_in_chunks(matrices, size)
        columns: dict[str, Column] = {}
        for name, (output, position) in self._picks.items():
            values = results[output.name][:, position]
            if output.kind == "float":
                columns[name] = floats = values.astype(np.float64)
                floats[np.isinf(floats)] = np.nan
            else:
                columns[name] = values.tolist()
        return columns

    def _run(self, matrices: list[NDArray[Any]]) -> dict[str, NDArray[Any]]:
        count = len(matrices[0])
        results = self._session.run(self._fetched_names, self._tensors(matrices))
        return {
            output.name: output.matrix(result, count) for output, result in zip(self._fetched, results, strict=True)
        }

    def _run_in_chunks(self, matrices: list[NDArray[Any]], size: int) -> dict[str, NDArray[Any]]:
        count = len(matrices[0])
        if missing := -count % size:
            # Copies of a real row, because the model may refuse zeros.
            matrices = [np.concatenate([matrix, matrix[[-1] * missing]]) for matrix in matrices]
        chunks = [self._run([m[start : start + size] for m in matrices]) for start in range(0, count, size)]
        return {name: np.concatenate([chunk[name] for chunk in chunks])[:count] for name in chunks[0]}

    def _tensors(self, matrices: list[NDArray[Any]]) -> dict[str, NDArray[Any]]:
        return {
            feed.name: np.ascontiguousarray(matrix).reshape(feed.shape)
            for feed, matrix in zip(self._feeds, matrices, strict=True)
        }

    def _probe(self) -> Offer:
        names = [port.name for port in self._session.outputs if is_supported(port)]
        probes = {}
        for count in (self._batch_size,) if self._batch_size else PROBE_BATCH_SIZES:
            tensors = self._tensors([feed.probe(count) for feed in self._feeds])
            try:
                results = self._session.run(names, tensors) if names else []
            except EventError as error:
                raise ConfigError(
                    f"on a probe batch of {count}, {error}",
                    "Check that `inputs` lists the columns that the model was trained on."
                    if count == 1 or self._batch_size
                    else "It works on one row, so export it with a fixed batch size of 1.",
                ) from error
            probes[count] = dict(zip(names, results, strict=True))
        return Offer(self._session.outputs, probes)
