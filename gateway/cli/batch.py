"""`gateway batch`."""

from typing import Annotated

import typer

from gateway.cli.options import ConfigFile
from gateway.errors import ConfigError


def batch(
    inputs: Annotated[
        list[str],
        typer.Option(
            "--input", "-i", metavar="STREAM=PATH...", help="A file, a folder or a pattern. It may also fill a table."
        ),
    ],
    outputs: Annotated[
        list[str],
        typer.Option(
            "--output",
            "-o",
            metavar="NAME[=PATH]",
            help="A pipeline, table or stream, or alarms, rejects or _late. PATH ends in .jsonl, .csv or .parquet.",
        ),
    ],
    more_inputs: Annotated[list[str] | None, typer.Argument(metavar="[STREAM=PATH]...", hidden=True)] = None,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="A condition on fields and partition keys.")] = None,
    delay: Annotated[list[str] | None, typer.Option(metavar="STREAM=7d", help="Postpone a stream's arrival.")] = None,
    config: ConfigFile = None,
) -> None:
    """Run the pipelines over CSV, JSON Lines or Parquet files, on scratch state."""
    from gateway.batch.run import plan_batch, run_batch
    from gateway.cli.batch_report import BatchReport
    from gateway.cli.faults import warn
    from gateway.config.load import load_settings
    from gateway.core.site import Site
    from gateway.core.tables import BUILT_IN

    site = Site(load_settings(config))
    for argument in more_inputs or []:
        if argument.partition("=")[0] in (*site.pipelines, *BUILT_IN):
            raise ConfigError(f'"{argument}" is not an input', "Write --output before each output.")
    planned = plan_batch(site, inputs + (more_inputs or []), where, outputs, delay or [], warn)
    prepare_process()
    with BatchReport(planned.recordings, any(each.is_log and not each.path for each in planned.outputs)) as report:
        run_batch(planned, report)
    report.summarise()


def prepare_process() -> None:
    import gc
    import signal

    from gateway.files.recordings import allow_many_open_files

    allow_many_open_files()
    # As for Ctrl-C, so that the scratch database and half-written outputs are removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    # Rows make no cycles, and there are too many of them to search for any at the usual rate.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
