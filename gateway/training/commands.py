"""What `gateway model train` and `evaluate` do, and what they say."""

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.batch.run import Observer
from gateway.bundles.writing import check_replaceable, next_version, signing_key, write_bundle
from gateway.cli.batch import prepare_process
from gateway.cli.batch_report import BatchReport
from gateway.cli.faults import warn
from gateway.cli.output import Table, as_cell, print_json
from gateway.config import packaged
from gateway.config.load import load_settings
from gateway.errors import ConfigError, GatewayError
from gateway.files.recordings import Recording
from gateway.store.files import write_durably
from gateway.training import wording
from gateway.training.evaluate import Question, evaluate
from gateway.training.gather import Source
from gateway.training.report import report_page
from gateway.training.train import Choices, Training

_MOST_CLASSES_PRINTED = 20


@dataclass(frozen=True)
class Writing:
    output: Path | None
    version: int | None
    revision: int
    key: Path | None


def source_of(inputs: Sequence[str], where: str | None, delays: Sequence[str], must_replay: bool) -> Source:
    return Source(inputs, where, delays, must_replay, warn, _watch)


def run_train(
    config: Path | None, pipeline: str, source: Source, choices: Choices, writing: Writing, as_json: bool
) -> None:
    prepare_process()
    settings = load_settings(config)
    training = Training(settings, pipeline, source, choices)
    name, path = training.name, settings.models[training.name].path
    output, key = writing.output or _default_output(name, path), signing_key(writing.key, settings)
    check_replaceable(output)
    _check_folder(output)
    version = next_version(name, settings, output) if writing.version is None else writing.version
    bundle, found = training.run(version, writing.revision)
    if len(bundle.onnx) > settings.limits.model_size:
        cause = f"the model has {len(bundle.onnx):,} bytes, and limits.model_size is {settings.limits.model_size:,}"
        raise GatewayError(f"{cause}\n  Lower `trees` or `depth`, or raise the limit.")
    write_bundle(bundle, output, key)
    if as_json:
        written = {"version": version, "revision": writing.revision, "output": str(output), "signed": bool(key)}
        print_json({"model": name, **written, **found})
        return
    print(f"Trained `{name}` ({found['task']}) on {wording.rows_used(found)}.")
    split = "the latest" if found["split"] == "time" else f"split by {found['split']}"
    print(f"On {found['held_out_rows']:,} rows that were held out ({split}), before it was fitted again on all:")
    _print_metrics(found["metrics"] | {"threshold": None}, found["task"] == "classifier")
    if "threshold" in found:
        print(f"Suggested alarm: {next(iter(training.outputs))} > {found['threshold']:g}")
    if len(found.get("classes", ())) == 2:
        print(f"`{list(training.outputs)[-1]}` is the probability of class {as_cell(found['classes'][1])}.")
    if "accepted" in found:
        print(f"{'Accepted' if found['accepted'] else 'Not accepted'}: {as_cell(found['why'])}.")
    print(f"Wrote version {bundle.manifest.label} to {output}{'' if key else ', unsigned'}.")
    option = f" -c {shlex.quote(str(config))}" if config else ""
    sudo = "sudo " * packaged.is_its_config(settings.file)
    if output.resolve() == path.resolve():
        print(f"Next: {sudo}gateway reload{option}   (or start the gateway, if it is not running)")
    elif key:
        print(f"Next: {sudo}gateway model push {shlex.quote(str(output))}{option}")
    else:
        print(f"Next: make it the `path` of [models.{name}]; or, to push it, train with --key.")


def run_evaluate(
    config: Path | None, pipeline: str, source: Source, question: Question, report: Path | None, as_json: bool
) -> None:
    prepare_process()
    if question.threshold is not None and not math.isfinite(question.threshold):
        raise ConfigError("--threshold must be a number")
    if report:
        if report.suffix.lower() not in (".html", ".htm"):
            raise ConfigError(f"{report} would be a web page", "End its name in .html.", "--report")
        _check_folder(report)
    evaluation = evaluate(load_settings(config), pipeline, source, question)
    found = evaluation.summary
    if report:
        try:
            write_durably(report, report_page(evaluation).encode())
        except OSError as error:
            raise GatewayError(f"cannot write {report}: {error.strerror}") from None
    if as_json:
        print_json(found | {"report": report and str(report)})
        return
    print(f"`{found['model']}`, version {as_cell(found['version'])}, on {wording.rows_used(found)}:")
    _print_metrics(found["metrics"], found["has_labels"])
    for note in evaluation.notes:
        print(note)
    if report:
        print(f"Wrote {report}.")


def _print_metrics(metrics: dict[str, Any], has_classes: bool) -> None:
    for name, value in wording.figures(metrics):
        print(f"  {name:<24}{value:>10}")
    if has_classes and 0 < len(classes := metrics.get("classes", ())) <= _MOST_CLASSES_PRINTED:
        lines = [[str(each), *line] for each, line in zip(classes, metrics["confusion"], strict=True)]
        print()
        Table(["label \\ answer", *map(str, classes)]).print(lines)
        print()


def _default_output(name: str, path: Path) -> Path:
    try:
        check_replaceable(path)
    except GatewayError:
        return Path(f"{name}.bundle")
    return path


def _check_folder(file: Path) -> None:
    """Before the work, which may be long."""
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        raise GatewayError(f"cannot write {file}\n  Name a file in a folder that exists, and that you may write to.")


@contextmanager
def _watch(recordings: Sequence[Recording]) -> Iterator[Observer]:
    with BatchReport(recordings, prints_rows=False) as report:
        yield report
    report.summarise()
