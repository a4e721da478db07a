"""`gateway drain`."""

from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any

import typer

from gateway.cli.operations import Name, ask, in_path, report
from gateway.cli.options import AsJson, ConfigFile
from gateway.errors import ConfigError, suggest

drain = typer.Typer(help="Watch the drains, hurry them, and see to rows that upstream refused.", no_args_is_help=True)

_COUNTS = ("waiting", "delivered", "set_aside", "dropped")


@drain.command("list")
def list_drains(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show how far each drain has come with each of its sources."""
    from gateway.cli.client import call
    from gateway.cli.output import Table, print_json
    from gateway.config.load import load_settings

    (status,) = call(load_settings(config), "/v1/status")
    for name, each in status["drains"].items():
        if as_json:
            print_json({"name": name} | each)
        else:
            print(in_a_line(name, each))
    if not as_json:
        print("" if status["drains"] else "There is no drain. Add [drains.NAME] to the configuration.")
        feeds = [(name, *feed) for name, each in status["drains"].items() for feed in each["from"].items()]
        if rows := [[name, source, *map(counts.get, _COUNTS)] for name, source, counts in feeds]:
            Table(["drain", "from", *(name.replace("_", " ") for name in _COUNTS)]).print(rows)


@drain.command()
def flush(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Default: every drain.")] = None,
    timeout: Annotated[float, typer.Option(min=0, max=1e9, metavar="SECONDS", help="Fail after this long.")] = 60,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Send all that is waiting now, and return once upstream has it."""
    outcome = ask(config, "/v1/drains/flush", {"drain": name, "timeout_seconds": timeout})
    report(outcome, as_json, f"flushed {', '.join(outcome['flushed']) or 'nothing: there is no drain'}")


@drain.command("set-aside")
def set_aside(name: Name, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show the rows that upstream would not take, oldest first. --json gives the rows themselves."""
    from gateway.cli.output import Table, print_json
    from gateway.config.load import load_settings
    from gateway.drains.aside import listed
    from gateway.store.database import inspecting

    settings, columns = load_settings(config), ["time", "source", "row_id", "reason"]
    with inspecting(settings.database) as db:
        entries = listed(db, name) if db else iter(())
        if (first := next(entries, None)) is None and name not in settings.drains:
            raise ConfigError(f"there is no drain `{name}`", suggest(name, settings.drains))
        entries = chain([first] if first else [], entries)
        if as_json:
            for entry in entries:
                print_json(entry)
        else:
            Table(columns).print([[entry[column] for column in columns] for entry in entries])


@drain.command()
def retry(name: Name, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Send the rows that were set aside again."""
    outcome = ask(config, f"/v1/drains/{in_path(name)}/retry")
    report(outcome, as_json, f"{outcome['retrying']:,} will be sent again")


@drain.command()
def discard(name: Name, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Delete the rows that were set aside, for good."""
    outcome = ask(config, f"/v1/drains/{in_path(name)}/discard")
    report(outcome, as_json, f"{outcome['discarded']:,} discarded")


def in_a_line(name: str, status: Mapping[str, Any]) -> str:
    from gateway.cli.output import as_cell

    totals = {key: sum(counts[key] for counts in status["from"].values()) for key in _COUNTS}
    counts = "".join(f", {key.replace('_', ' ')}: {n:,}" for key, n in totals.items() if n or key == "waiting")
    state = ""
    if status["problem"]:
        state = f", FAILING for {status['failing_seconds']:,.0f} s ({as_cell(status['problem'])})"
    return f"{name}, {status['url']}{state}{counts}"
