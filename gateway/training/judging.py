"""A model's answers beside the labels, and the metrics that suit its task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.config.training import Task
from gateway.errors import GatewayError
from gateway.scoring.model import Model
from gateway.training import metrics
from gateway.training.rows import LABEL, TIME, Rows, as_objects, count, scored, take

MOST_CLASSES = 100
SCORE, ANSWER = "_score", "_answer"


@dataclass(frozen=True)
class Judge:
    task: Task
    # Those of a classifier, if they are known. Of two, the score is the last one's probability.
    classes: Sequence[Any] = ()
    threshold: float | None = None

    @classmethod
    def of(cls, task: Task, about: Mapping[str, Any], threshold: float | None = None) -> "Judge":
        """`about` is a bundle's, and may hold anything."""
        classes, suggested = about.get("classes"), about.get("threshold")
        if threshold is None and isinstance(suggested, int | float):
            threshold = suggested
        return cls(task, classes if isinstance(classes, list) else (), threshold)

    def answers(self, model: Model, rows: Rows) -> Rows:
        """The time, label, first float output and first other output of each row that the model answers."""
        outputs, nothing = scored(model, rows), [None] * count(rows)
        score = next((outputs[name] for name, kind in model.outputs.items() if kind == "float"), nothing)
        answer = next((outputs[name] for name, kind in model.outputs.items() if kind != "float"), nothing)
        found: Rows = {TIME: rows[TIME], LABEL: rows[LABEL]}
        found |= {SCORE: np.array(score, np.float64), ANSWER: as_objects(list(answer))}
        has_answer = np.not_equal(found[ANSWER], np.array(None)) & (self.task == "classifier")
        return take(found, ~np.isnan(found[SCORE]) | has_answer)

    def is_binary(self, answers: Rows) -> bool:
        if self.task != "classifier":
            return self.task == "anomaly"
        return len(self._classes(answers)) == 2 and not np.isnan(answers[SCORE]).any()

    def truth(self, answers: Rows) -> NDArray[np.bool_]:
        """With no labels, an anomaly detector's rows are taken to be healthy."""
        if self.task == "anomaly":
            return np.nan_to_num(numbers(answers[LABEL], "An anomaly's label is 1 or 0.")).astype(bool)
        classes = self._classes(answers)
        for stray in sorted(set(answers[LABEL].tolist()) - set(classes), key=str):
            raise GatewayError(f"a label is {stray!r:.60}, and the model's classes are {classes[0]!r}, {classes[1]!r}")
        return np.asarray(answers[LABEL] == classes[1], bool)

    def measure(self, answers: Rows) -> metrics.Metrics:
        if self.task == "regressor":
            return metrics.regression(numbers(answers[LABEL], "A regressor's label is a number."), answers[SCORE])
        if self.is_binary(answers):
            if self.threshold is None and self.task == "anomaly":
                raise GatewayError("the model suggests no threshold\n  Give one with --threshold.")
            found = metrics.detection(
                self.truth(answers), answers[SCORE], 0.5 if self.threshold is None else self.threshold
            )
            return found | {"classes": self._classes(answers) if self.task == "classifier" else [0, 1]}
        classes_of(answers[LABEL])
        if answers[ANSWER][0] is None:
            raise GatewayError("the labels are not of two classes, and the model gives no class\n  See its `outputs`.")
        return metrics.classification(answers[LABEL], answers[ANSWER])

    def _classes(self, answers: Rows) -> list[Any]:
        if self.classes:
            return list(self.classes)
        seen = classes_of(np.concatenate([answers[LABEL], answers[ANSWER][answers[ANSWER] != np.array(None)]]))
        return [0, 1] if set(seen) <= {0, 1} else seen


def numbers(labels: NDArray[Any], fix: str) -> NDArray[np.float64]:
    for stray in (each for each in labels.tolist() if isinstance(each, str | bytes) or each in (np.inf, -np.inf)):
        raise GatewayError(f"a label is {stray!r:.60}\n  {fix}")
    return labels.astype(np.float64)


def classes_of(labels: NDArray[Any]) -> list[Any]:
    """In order: all whole numbers, or all text."""
    seen = {int(each) if type(each) is float and each.is_integer() else each for each in set(labels.tolist())}
    if len(seen) > MOST_CLASSES or not (all(isinstance(e, int) for e in seen) or all(type(e) is str for e in seen)):
        cause = f"a classifier's labels are up to {MOST_CLASSES} whole numbers, or as many texts"
        raise GatewayError(f'{cause}; these have {len(seen):,} values\n  For a quantity, set task = "regressor".')
    return sorted(seen)
