"""Measuring a model on a pipeline's rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from gateway.bundles.format import Refusal, is_bundle, read_bundle
from gateway.bundles.make import model_of
from gateway.config.settings import Settings
from gateway.config.training import Task, Train
from gateway.errors import ConfigError, EventError, GatewayError
from gateway.scoring.model import Model
from gateway.scoring.runtime import read_model
from gateway.times import parse_time
from gateway.training.gather import Gathering, Source
from gateway.training.judging import Judge
from gateway.training.rows import TIME, Rows, count, sampled
from gateway.training.selection import Expression
from gateway.training.sites import model_name, site_for_training

# Only a time, a label and an answer are held for each.
MOST_ROWS = 2_000_000


@dataclass(frozen=True)
class Question:
    """What the command line may say in place of the configuration."""

    file: Path | None = None
    rows: str | None = None
    label: str | None = None
    task: str | None = None
    threshold: float | None = None


@dataclass(frozen=True)
class Evaluation:
    summary: dict[str, Any]
    judge: Judge
    answers: Rows

    @property
    def notes(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        notes = [] if self.summary["has_labels"] else ["There is no label, so every row is taken to be healthy."]
        if seen := self.summary["rows_in_training_period"]:
            notes.append(
                f"{seen:,} of the rows lie between the first and last times of its training, so it may know them."
            )
        return notes


def evaluate(settings: Settings, pipeline: str, source: Source, question: Question) -> Evaluation:
    name = model_name(settings, pipeline)
    site, configured = site_for_training(settings, name, source.warn), settings.models[name].train
    if question.file:
        model, version, about = _from_file(question.file, name, settings)
    elif live := site.models[name].live:
        model, version, about = live.model, live.label, live.manifest.about
    else:
        raise GatewayError(
            f"model `{name}` has not been trained\n  Run `gateway model train {pipeline}`, or give --model."
        )
    task: Any = question.task or about.get("task") or (configured and configured.task)
    if task not in get_args(Task):
        raise ConfigError("the model's task is not known", f"Give --task, as one of {', '.join(get_args(Task))}.")
    text = question.label if question.label is not None else configured.label if configured else None
    if text is None and task != "anomaly":
        raise ConfigError(f"a {task} is measured against labels", "Give --label, as SQL for each row's right answer.")
    target, judge = site.pipelines[pipeline], Judge.of(task, about, question.threshold)
    origin = f"models.{name}.train.label" if question.label is None else "--label"
    label = None if text is None else Expression(text, origin, site, target)
    condition = None if question.rows is None else Expression(question.rows, "--rows", site, target)
    numbers = [each for each in model.inputs if each not in model.text_inputs]
    train = configured or Train(task="anomaly")
    gathering = Gathering(site, target, train, source, numbers, sorted(model.text_inputs), label, condition)
    left_out = gathering.left_out

    def answered() -> Iterator[Rows]:
        for rows in gathering.pieces():
            try:
                answers = judge.answers(model, rows)
            except EventError as error:
                raise GatewayError(str(error)) from None
            left_out["unscored"] += count(rows) - count(answers)
            yield answers

    answers, total = sampled(answered(), MOST_ROWS)
    if not total:
        reasons = (
            f"{left_out['unlabelled']:,} have no label yet, and the model answers {left_out['unscored']:,} with NULL"
        )
        raise GatewayError(f"there are no rows to measure it on: {reasons}")
    summary = {
        "model": name,
        "version": version,
        "task": task,
        "pipeline": pipeline,
        "source": gathering.origin,
        "rows": count(answers),
        "sampled_from": total,
        "unlabelled": left_out["unlabelled"],
        "unscored": left_out["unscored"],
        "has_labels": label is not None,
        "rows_in_training_period": _in_training_period(answers, about),
        "metrics": judge.measure(answers),
    }
    return Evaluation(summary, judge, answers)


def _from_file(file: Path, name: str, settings: Settings) -> tuple[Model, str, dict[str, Any]]:
    content, config = read_model(file), settings.models[name]
    if not is_bundle(content):
        return Model(content, config.inputs, config.outputs, config.accepts_nan), file.name, {}
    try:
        bundle = read_bundle(content, settings.limits.model_size)
    except Refusal as error:
        raise GatewayError(f"{file}: {error}") from None
    return model_of(bundle), bundle.manifest.label, bundle.manifest.about


def _in_training_period(answers: Rows, about: dict[str, Any]) -> int:
    try:
        first, last = parse_time(about["first_time"]), parse_time(about["last_time"])
    except (KeyError, ValueError, OverflowError):
        return 0
    return int(((answers[TIME] >= first) & (answers[TIME] <= last)).sum())
