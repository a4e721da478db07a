"""`gateway stream`, `rejects`, `alarms` and `reload`."""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from gateway.cli.options import AsJson, ConfigFile
from gateway.errors import GatewayError

stream = typer.Typer(help="Pause, resume or skip a stream.", no_args_is_help=True)
rejects = typer.Typer(help="List rejected events, or run them again.", no_args_is_help=True)
alarms = typer.Typer(help="List alarms or their rules, or acknowledge them.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME")]
OfStream = Annotated[str | None, typer.Option("--stream", metavar="NAME", help="Only this stream's.")]
_LARGEST_NUMBER = 2**63 - 1
_PAYLOAD_SHOWN = 80


@stream.command()
def pause(name: Name, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Stop deciding a stream's events. They are still accepted and stored."""
    outcome = ask(config, f"/v1/streams/{in_path(name)}/pause")
    report(outcome, as_json, f"{name} is paused; {outcome['held']:,} held")


@stream.command()
def resume(name: Name, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Decide the held events, in order, and then new ones."""
    outcome = ask(config, f"/v1/streams/{in_path(name)}/resume")
    report(outcome, as_json, f"{name} is resumed; {outcome['held']:,} held to catch up on")


@stream.command()
def skip(
    name: Name,
    count: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: all.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Move the oldest held events to `rejects`."""
    outcome = ask(config, f"/v1/streams/{in_path(name)}/skip", {"count": count})
    report(outcome, as_json, f"{outcome['skipped']:,} moved to rejects; {outcome['held']:,} still held")


@rejects.command("list")
def list_rejects(
    of_stream: OfStream = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many to show.")] = 20,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the newest rejects, newest first."""
    payload = "payload" if as_json else f"substr(payload, 1, {_PAYLOAD_SHOWN}) AS payload"
    where = "" if of_stream is None else "WHERE stream = '{}'".format(of_stream.replace("'", "''"))
    columns = f"_seq, _time, stream, topic, reason, {payload}"
    _show(
        config, f"SELECT {columns} FROM rejects {where} ORDER BY _seq DESC LIMIT {min(limit, _LARGEST_NUMBER)}", as_json
    )


@rejects.command()
def retry(
    seqs: Annotated[list[int] | None, typer.Argument(metavar="[SEQ]...", min=1, help="Default: all.")] = None,
    of_stream: OfStream = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Run rejected events again. Fails unless all of them pass."""
    outcome = ask(config, "/v1/rejects/retry", {"seqs": seqs or [], "stream": of_stream})
    lines = [f"{outcome['passed']:,} passed, {outcome['failed']:,} rejected again"]
    lines += [f"{count:,} cannot be retried: {reason}" for reason, count in outcome["not_retried"].items()]
    report(outcome, as_json, "\n".join(lines))
    if left := outcome["failed"] + sum(outcome["not_retried"].values()):
        raise GatewayError(f"{left:,} still in rejects\n  `gateway rejects list` gives the reasons.")


@alarms.command("list")
def list_alarms(
    with_cleared: Annotated[bool, typer.Option("--all", help="Those that have cleared too.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the open alarms, oldest first."""
    from gateway.operations.alarms import alarms_query

    _show(config, alarms_query(with_cleared), as_json)


@alarms.command()
def rules(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show the rules of gateway.toml and of the console, as TOML."""
    from gateway.cli.rules import run_rules
    from gateway.config.load import load_settings

    run_rules(load_settings(config), as_json)


@alarms.command()
def ack(
    name: Name,
    key: Annotated[str | None, typer.Argument(metavar="[KEY]", help="Default: every key.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Acknowledge alarms, open or cleared."""
    outcome = ask(config, f"/v1/alarms/{in_path(name)}/ack", {"key": key})
    report(outcome, as_json, f"{outcome['acknowledged']:,} acknowledged")


def reload(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Make the running gateway read its configuration again. If that is bad, the old one goes on."""
    from gateway.cli.client import NotRunning

    try:
        outcome = ask(config, "/v1/reload")
    except NotRunning as error:
        raise GatewayError(f"{error} If you changed data_dir, that needs a restart.") from None
    report(outcome, as_json, f"reloaded {outcome['reloaded']}")


def in_path(name: str) -> str:
    return quote(name, safe="", errors="replace")


def ask(config: Path | None, path: str, body: Any = None) -> Any:
    from gateway.cli.client import operate
    from gateway.config.load import load_settings

    return operate(load_settings(config), path, body or {})


def _show(config: Path | None, query: str, as_json: bool) -> None:
    from gateway.cli.sql import run_sql
    from gateway.config.load import load_settings

    run_sql(load_settings(config), query, as_json)


def report(outcome: Any, as_json: bool, in_words: str) -> None:
    from gateway.cli.output import print_json

    if as_json:
        print_json(outcome)
    else:
        print(in_words)
