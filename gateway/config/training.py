"""Settings for training a model."""

from collections.abc import Sequence
from typing import Literal

from gateway.config.types import Section
from gateway.values import Columns


class Train(Section):
    task: Literal["anomaly", "classifier", "regressor"]

    def output_kinds(self, names: Sequence[str]) -> Columns:
        """What a model trained by these settings gives. `names` are the model's `outputs`, if it lists any."""
        return dict.fromkeys(names or ["score"], "float")
