"""How far a model's inputs and outputs are from those that it was trained on."""

from contextlib import suppress

import numpy as np

from gateway.bundles.statistics import MOST_EDGES, count_bins, edge_matrix, stability_index
from gateway.config.models import Drift
from gateway.core.frame import Frame
from gateway.errors import EventError
from gateway.scoring.slot import Slot, Version
from gateway.times import SECOND

# Under load it looks at a sample. A batch costs as much as some rows.
_ROWS_A_SECOND, _MOST_ROWS_AT_ONCE, _ROWS_PER_BATCH = 1_000, 5_000, 20
_MOST_ROWS_OF_A_BATCH = 512


class DriftWatch:
    def __init__(self, slot: Slot, version: Version, config: Drift, age: int) -> None:
        self.label, self.config, self._outputs = version.label, config, slot.outputs
        # Every second row could be always the same machine's.
        self._chance = np.random.default_rng(0)
        numbers = [name for name in version.model.inputs if name not in version.model.text_inputs]
        numbers += [name for name, kind in slot.outputs.items() if kind != "text"]
        self._summaries = {name: each for name, each in version.manifest.statistics.items() if name in numbers}
        self.columns = list(self._summaries)
        self._edges = edge_matrix([each.edges for each in self._summaries.values()])
        # Of the last whole window.
        self.indexes: dict[str, float] | None = None
        self._allowance, self._allowed_at = float(_MOST_ROWS_AT_ONCE), age
        self._begin(age)

    def follows(self, slot: Slot, config: Drift) -> bool:
        """A reload that changes none of these leaves the window running."""
        label = slot.live and slot.live.label
        if (label, slot.outputs, config) != (self.label, self._outputs, self.config):
            return False
        self.config = config  # this runs for every batch, and an object is compared with itself at no cost
        return True

    def see(self, frame: Frame, age: int) -> None:
        earned = (age - self._allowed_at) * _ROWS_A_SECOND / SECOND
        self._allowance, self._allowed_at = min(self._allowance + earned, _MOST_ROWS_AT_ONCE), age
        if self._allowance <= 0:
            return
        with suppress(EventError):
            columns = frame.matrix(self.columns)
            if len(frame) > _MOST_ROWS_OF_A_BATCH:
                columns = columns[:, self._chance.choice(len(frame), _MOST_ROWS_OF_A_BATCH, replace=False)]
            self._counts += count_bins(columns, self._edges)
            self.rows += columns.shape[1]
        self._allowance -= len(frame) + _ROWS_PER_BATCH

    def tick(self, age: int) -> None:
        """A window that has too few rows goes on until it has enough."""
        if age - self._began >= self.config.window and self.rows >= self.config.min_rows:
            pairs = zip(self._summaries.items(), self._counts, strict=True)
            self.indexes = {name: round(stability_index(summary, counts), 4) for (name, summary), counts in pairs}
            self._begin(age)

    @property
    def drifted(self) -> list[str]:
        """The furthest first."""
        indexes = {name: index for name, index in (self.indexes or {}).items() if name not in self.config.ignore}
        return sorted((name for name in indexes if indexes[name] > self.config.threshold), key=lambda n: -indexes[n])

    def _begin(self, age: int) -> None:
        self._began, self.rows, self._counts = age, 0, np.zeros((len(self.columns), MOST_EDGES + 2), np.int64)
