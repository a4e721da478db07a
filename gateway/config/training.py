"""Settings for training a model."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gateway.config.types import Count, Microseconds, Section, default
from gateway.errors import ConfigError
from gateway.values import Columns, Kind

Task = Literal["anomaly", "classifier", "regressor"]

_FOR_ANOMALY = ("key", "score")
_FOR_TREES = ("algorithm", "trees", "depth", "min_leaf", "learning_rate")


class Train(Section):
    task: Task
    # Which rows, and what they should have been answered with.
    where: str | None = None
    label: str | None = None
    label_delay: Microseconds = default("0s")
    label_type: Literal["int", "text"] = "int"
    before_alarm: Microseconds = default("1m")
    max_rows: Count = 200_000
    max_hot_rows: Count = 2_000_000
    # "time", or a column whose values are each on one side.
    split: str = "time"
    holdout: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    key: str | None = None
    score: Literal["deviations", "risk"] = "deviations"
    algorithm: Literal["boosting", "forest"] = "boosting"
    trees: Annotated[int, Field(ge=1, le=2_000)] = 100
    depth: Count | None = None
    min_leaf: Count | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.1

    @model_validator(mode="after")
    def _keys_fit_the_task(self) -> Self:
        if self.task != "anomaly" and self.label is None:
            raise ValueError(f"a {self.task} needs a `label`\nIt is SQL that gives each row's right answer.")
        foreign = _FOR_TREES if self.task == "anomaly" else _FOR_ANOMALY
        for key in (key for key in foreign if key in self.model_fields_set):
            fix = "\nTo validate on other machines, name their column in `split`." * (key == "key")
            raise ValueError(f'`{key}` does not go with task = "{self.task}"{fix}')
        if self.algorithm == "forest" and "learning_rate" in self.model_fields_set:
            raise ValueError("`learning_rate` belongs to boosting")
        return self

    def output_kinds(self, names: Sequence[str]) -> Columns:
        """What a model trained by these settings gives. `names` are the model's `outputs`, if it lists any."""
        kinds: list[Kind]
        if self.task == "anomaly":
            names = names or ["score", "driver"]
            kinds = ["text" if place else "float" for place in range(len(names))]
        elif self.task == "classifier":
            names = names or ["prediction", "probability"]
            kinds = ["float"] if len(names) == 1 else [self.label_type, "float"]
        else:
            names, kinds = names or ["prediction"], ["float"]
        if len(names) != len(kinds):
            gives = "its class and then a probability" if self.task == "classifier" else "one number"
            raise ConfigError(f"`outputs` lists {len(names)}, but a trained {self.task} gives {gives}")
        return dict(zip(names, kinds, strict=True))
