"""`gateway model train` and `gateway model evaluate`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import AsJson, ConfigFile

# Beside a busy core this gets a tenth of it. At 19 it would get a seventieth, and might never finish.
_NICENESS = 10

Pipeline = Annotated[str, typer.Argument(metavar="PIPELINE")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="STREAM=PATH...", help="As for `gateway batch`. Default: the hot rows."),
]
MoreInputs = Annotated[list[str] | None, typer.Argument(metavar="[STREAM=PATH]...", hidden=True)]
Where = Annotated[str | None, typer.Option(metavar="SQL", help="A condition on the input, as for `gateway batch`.")]
Delays = Annotated[list[str] | None, typer.Option("--delay", metavar="STREAM=7d", help="Postpone a stream's arrival.")]
Label = Annotated[str | None, typer.Option(metavar="SQL", help="In place of the configured `label`.")]
Replay = Annotated[bool, typer.Option("--replay", help="Compute the features anew, even if they are stored.")]


def train(
    pipeline: Pipeline,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    where: Where = None,
    delays: Delays = None,
    rows: Annotated[str | None, typer.Option(metavar="SQL", help="In place of the configured `where`.")] = None,
    label: Label = None,
    replay: Replay = False,
    skip_alarms: Annotated[
        bool | None,
        typer.Option("--skip-alarms/--keep-alarms", help="Default: skip them for an anomaly detector on hot rows."),
    ] = None,
    against_live: Annotated[bool, typer.Option("--against-live", help="Say whether it is as good.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: the model's path, or NAME.bundle.")
    ] = None,
    version: Annotated[int | None, typer.Option(min=0, max=2**53, help="Default: one more than the last.")] = None,
    revision: Annotated[int, typer.Option(min=0, max=2**53, hidden=True)] = 0,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: this gateway's own.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Train a pipeline's model, on files or on the hot rows, and write it as a bundle."""
    _give_way()
    from gateway.training.commands import Writing, run_train, source_of
    from gateway.training.train import Choices

    source = source_of((inputs or []) + (more_inputs or []), where, delays or [], replay)
    choices = Choices(rows, label, skip_alarms, against_live)
    run_train(config, pipeline, source, choices, Writing(output, version, revision, key), as_json)


def evaluate(
    pipeline: Pipeline,
    more_inputs: MoreInputs = None,
    inputs: Inputs = None,
    where: Where = None,
    delays: Delays = None,
    rows: Annotated[str | None, typer.Option(metavar="SQL", help="Which of the pipeline's rows. Default: all.")] = None,
    label: Label = None,
    replay: Replay = False,
    file: Annotated[Path | None, typer.Option("--model", metavar="FILE", help="Default: the live model.")] = None,
    task: Annotated[str | None, typer.Option(help="anomaly, classifier or regressor, if nothing else says.")] = None,
    threshold: Annotated[float | None, typer.Option(help="Scores above it alarm. Default: the model's.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page with plots.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Measure a pipeline's model, on files or on the hot rows."""
    _give_way()
    from gateway.training.commands import run_evaluate, source_of
    from gateway.training.evaluate import Question

    source = source_of((inputs or []) + (more_inputs or []), where, delays or [], replay)
    run_evaluate(config, pipeline, source, Question(file, rows, label, task, threshold), report, as_json)


def _give_way() -> None:
    """Linux's disk schedulers that have priorities take them from this one too."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, max(_NICENESS, os.nice(0)))
    os.environ["OMP_NUM_THREADS"] = "1"
