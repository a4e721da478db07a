"""Training a pipeline's model: gather rows, validate on some that are held out, and fit again on them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gateway.bundles.format import Bundle
from gateway.bundles.make import make_bundle
from gateway.config.settings import Settings
from gateway.config.training import Train
from gateway.errors import ConfigError, EventError, GatewayError, located
from gateway.scoring.slot import Version
from gateway.times import format_time
from gateway.training import wording
from gateway.training.acceptance import flaw, verdict
from gateway.training.fitting import Recipe, load_trees
from gateway.training.gather import Gathering, Source
from gateway.training.judging import Judge, classes_of
from gateway.training.metrics import Metrics
from gateway.training.rows import LABEL, TIME, Rows, as_columns, count, sampled, take
from gateway.training.selection import Expression
from gateway.training.sites import model_name, site_for_training
from gateway.training.splits import held_out

LEAST_ROWS = 50
_REASONS = ("skipped_in_alarm", "unlabelled", "incomplete")


@dataclass(frozen=True)
class Choices:
    """What the command line may say in place of the configuration."""

    rows: str | None = None
    label: str | None = None
    skips_alarms: bool | None = None
    against_live: bool = False


class Training:
    """All that can be checked before any row is read is checked as this is made."""

    def __init__(self, settings: Settings, pipeline: str, source: Source, choices: Choices) -> None:
        self.name = name = model_name(settings, pipeline)
        config, key = settings.models[name], f"models.{name}"
        if not (train := config.train) or not config.inputs:
            fix = f"Give it `inputs`, and a [{key}.train] section with its `task`."
            raise ConfigError("it does not say how it is trained", fix, key, str(settings.file))
        site = site_for_training(settings, name, source.warn)
        target, self._train, self._source, self._pipeline = site.pipelines[pipeline], train, source, pipeline
        self._against_live, self._live = choices.against_live, site.models[name].live
        features = [column for column in config.inputs if column != train.key]
        texts = [column for column in (train.key, train.split != "time" and train.split) if column]
        with located(key, str(settings.file)):
            self.outputs = train.output_kinds(config.output_names)
            _check_inputs(train, features, site.models[name].offered[pipeline], len(self.outputs))
        if self._live and any(site.models[name].outputs.get(each) != kind for each, kind in self.outputs.items()):
            source.warn("its outputs will differ from those of the model in effect, so it cannot be pushed")
        self._recipe = Recipe(train, features, list(self.outputs), config.accepts_nan)
        if train.task != "anomaly":
            load_trees()
        if self._live and choices.against_live:
            model = self._live.model
            texts += model.text_inputs
            features = list(dict.fromkeys([*features, *(each for each in model.inputs if each not in texts)]))

        def compiled(given: str | None, option: str, configured: str | None, own_key: str) -> Expression | None:
            text, origin = (configured, f"{key}.train.{own_key}") if given is None else (given, option)
            return None if text is None else Expression(text, origin, site, target)

        label = compiled(choices.label, "--label", train.label, "label") if train.task != "anomaly" else None
        condition = compiled(choices.rows, "--rows", train.where, "where")
        skips = train.task == "anomaly" and not source.inputs if choices.skips_alarms is None else choices.skips_alarms
        self._gathering = Gathering(site, target, train, source, features, texts, label, condition, skips)

    def run(self, version: int, revision: int) -> tuple[Bundle, dict[str, Any]]:
        """The bundle; and its `about`, with the verdict if one was asked for."""
        train, left_out = self._train, self._gathering.left_out
        rows, total = sampled(self._complete(), train.max_rows)
        if count(rows) < LEAST_ROWS:
            others = wording.left_out(left_out)
            raise GatewayError(f"there are {count(rows)} rows to train on, and it takes {LEAST_ROWS}{others}")
        is_held = held_out(rows, train)
        early, late = take(rows, ~is_held), take(rows, is_held)
        if not count(late):
            raise GatewayError("there are too few rows to hold any out\n  Raise `holdout`, or check `key`.")
        if train.task == "classifier":
            self._check_classes(rows, early)
        trial = self._recipe.fit(early)
        judge = Judge.of(train.task, trial.about)
        found = judge.measure(judge.answers(trial.model, late))
        del early, trial
        final = self._recipe.fit(rows)
        about = {
            "task": train.task,
            "pipeline": self._pipeline,
            "source": self._gathering.origin,
            "rows": count(rows),
            "sampled_from": total,
            **{why: left_out[why] for why in _REASONS},
            "first_time": format_time(int(rows[TIME].min())),
            "last_time": format_time(int(rows[TIME].max())),
            "split": train.split,
            "held_out_rows": count(late),
            "metrics": found,
            "refitted_on_all_rows": True,
            **final.about,
        }
        columns = as_columns({name: rows[name] for name in final.model.inputs})
        bundle = make_bundle(self.name, version, final.onnx, final.model, columns, about, revision)
        if not self._against_live:
            if cause := flaw(train.task, found):
                self._source.warn(cause)
            return bundle, about
        live = self._measure(self._live, judge, late) if self._live else "no model is live"
        is_accepted, why = verdict(train.task, found, live)
        compared = {"live_metrics": None if isinstance(live, str) else live, "accepted": is_accepted, "why": why}
        return bundle, about | compared

    def _complete(self) -> Iterator[Rows]:
        """Only the rows that the model would be given."""
        recipe, key = self._recipe, self._train.key
        for rows in self._gathering.pieces():
            with np.errstate(over="ignore"):
                values = np.array([rows[name] for name in recipe.features], np.float32)
            is_complete = np.asarray((~np.isinf(values) if recipe.accepts_nan else np.isfinite(values)).all(axis=0))
            if key:
                is_complete &= np.not_equal(rows[key], np.array(None))
            self._gathering.left_out["incomplete"] += int((~is_complete).sum())
            yield take(rows, is_complete)

    def _check_classes(self, rows: Rows, early: Rows) -> None:
        classes = classes_of(rows[LABEL])
        if len(classes) < 2:
            raise GatewayError(f"every label is {classes[0]!r:.60}, and a classifier needs two classes")
        kind = "text" if isinstance(classes[0], str) else "int"
        if len(self.outputs) == 1 and len(classes) > 2:
            fix = "List two names in `outputs`: for the class, and for its probability."
            raise GatewayError(f"there are {len(classes)} classes, so one probability would say little\n  {fix}")
        if len(self.outputs) > 1 and kind != self._train.label_type:
            raise GatewayError(
                f'the labels are of type {kind}\n  Set label_type = "{kind}" in [models.{self.name}.train].'
            )
        known = classes_of(early[LABEL])
        if len(known) < 2:
            fix = "Gather more rows, or change `split` or `holdout`."
            raise GatewayError(f"apart from the rows that are held out, every label is {known[0]!r:.60}\n  {fix}")
        if len(known) == 2 < len(classes):
            raise GatewayError("some classes are only in the rows that are held out\n  Change `split` or `holdout`.")

    def _measure(self, live: Version, own: Judge, rows: Rows) -> Metrics | str:
        judge = Judge.of(own.task, {"classes": list(own.classes), "threshold": own.threshold} | live.manifest.about)
        try:
            answers = judge.answers(live.model, rows)
            return judge.measure(answers) if count(answers) else "the live model answers none of them"
        except (EventError, GatewayError) as error:
            return f"the live model cannot be measured: {str(error).splitlines()[0]}"


def _check_inputs(train: Train, features: list[str], offered: dict[str, Any], outputs: int) -> None:
    for column in (column for column in [*features, *filter(None, [train.key])] if column not in offered):
        raise ConfigError(f"it takes `{column}`, which the pipeline's sql does not select")
    for column in (column for column in features if offered[column] == "text"):
        fix = "Name it as the `key`." if train.task == "anomaly" else "Make numbers of it in the sql, with = or CASE."
        raise ConfigError(f"`{column}` is text, and a model is trained on numbers", fix)
    if train.split in features:
        raise ConfigError(f"`{train.split}` splits the rows, so cannot be an input too")
    if len(features) < max(1, outputs - 1 if train.task == "anomaly" else 1):
        raise ConfigError("`inputs` has too few channels for its `outputs`")
