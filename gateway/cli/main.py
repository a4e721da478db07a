"""The commands. Each imports what it needs as it runs, so that all of them start quickly."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gateway import __version__
from gateway.cli import access, operations
from gateway.cli.backup import backup, restore
from gateway.cli.batch import batch
from gateway.cli.doctor import doctor
from gateway.cli.drain import drain
from gateway.cli.model import model
from gateway.cli.options import AsJson, ConfigFile
from gateway.cli.output import discard_output
from gateway.cli.peer import peer
from gateway.cli.watch import watch
from gateway.errors import ConfigError, GatewayError

app = typer.Typer(
    help="An MQTT broker, stream processor and database in one: acknowledged means decided and on disk.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"edge-gateway {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    example: Annotated[
        str | None, typer.Option(metavar="NAME", help="The example to run. Default: pump, or stores with --peers.")
    ] = None,
    peers: Annotated[
        int | None, typer.Option(min=2, max=9, metavar="N", help="Run N gateways as one site, and cut one off.")
    ] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop the devices after this long.")] = None,
    devices_only: Annotated[
        bool, typer.Option("--devices-only", help="Send to your own running gateway, made by `gateway init`.")
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Run an example with simulated devices, in a temporary folder."""
    from gateway.cli.demo import run_demo, run_devices
    from gateway.config.load import load_settings

    if peers and (devices_only or config):
        raise ConfigError("--peers makes its own gateways", "Leave out --devices-only and --config.")
    if peers:
        from gateway.cli.demo_story import run_story

        run_story(example, peers, seconds)
    elif devices_only:
        run_devices(example or "pump", load_settings(config), seconds)
    elif config:
        raise ConfigError("a demo makes its own site", "Add --devices-only to send simulated events to yours.")
    else:
        run_demo(example or "pump", seconds)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path(),
    example: Annotated[str, typer.Option(metavar="NAME", help="The example to start from.")] = "pump",
) -> None:
    """Start a site from an example."""
    from gateway.examples.catalog import copy_example, next_commands

    for file in copy_example(example, folder):
        print(f"wrote {file}")
    print("Next:", *next_commands(example, folder), sep="\n  ")


@app.command()
def check(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Validate the configuration, its SQL and its models, and say how each pipeline will run."""
    from gateway.cli.check import run_check
    from gateway.config import packaged
    from gateway.config.load import load_settings

    settings = load_settings(config)
    if packaged.is_its_config(settings.file):
        # Root can read files that the service cannot, the configuration itself among them.
        packaged.become_service_user(settings.data_dir)
        settings = load_settings(packaged.CONFIG_FILE)
    run_check(settings, as_json)


@app.command()
def run(config: ConfigFile = None) -> None:
    """Serve until SIGINT or SIGTERM. SIGHUP reloads the configuration."""
    from gateway.cli.run import run_daemon

    run_daemon(config)


@app.command()
def status(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Report on the running gateway."""
    from gateway.cli.status import run_status
    from gateway.config.load import load_settings

    run_status(load_settings(config), as_json)


@app.command()
def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY")], config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Run read-only SQL: through the daemon if it runs, else on the file."""
    from gateway.cli.sql import run_sql
    from gateway.config.load import load_settings

    run_sql(load_settings(config), query, as_json)


@app.command()
def replay(
    recordings: Annotated[list[str], typer.Argument(metavar="STREAM=PATH...", help="A PATH may hold * and {field}.")],
    config: ConfigFile = None,
    speed: Annotated[float, typer.Option(min=0, help="Times real time. 0 is as fast as it is acknowledged.")] = 0,
    delay: Annotated[list[str] | None, typer.Option(metavar="STREAM=7d", help="Postpone a stream's arrival.")] = None,
    username: Annotated[str | None, typer.Option(help="A user of the built-in listener.")] = None,
    password: Annotated[str | None, typer.Option(envvar="MQTT_PASSWORD", help="Or set MQTT_PASSWORD.")] = None,
    cert: Annotated[Path | None, typer.Option(metavar="FILE", help="A client certificate.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its key.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play CSV, JSON Lines or Parquet recordings into the running gateway over MQTT."""
    from gateway.cli.publisher import Credentials
    from gateway.cli.replay import run_replay
    from gateway.config.load import load_settings

    run_replay(
        load_settings(config), recordings, speed, delay or [], Credentials(username, password, cert, key), as_json
    )


@app.command()
def password() -> None:
    """Hash a password for [mqtt.users]. It is asked for, or read from standard input."""
    from gateway.passwords import hash_password

    if sys.stdin.isatty():
        secret = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True).encode()
    else:
        secret = sys.stdin.buffer.readline().rstrip(b"\r\n")
    if not secret:
        raise ConfigError("the password is empty")
    print(hash_password(secret))


table = typer.Typer(help="Fill a table from a file.", no_args_is_help=True)


@table.command()
def load(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Insert the rows whose keys are missing: all of them, or none if one is bad."""
    from gateway.cli.table import run_load
    from gateway.config.load import load_settings

    run_load(load_settings(config), name, file, as_json)


app.command()(batch)
app.command()(watch)
app.command()(doctor)
app.command()(backup)
app.command()(restore)
app.command()(operations.reload)
app.command()(access.console)
app.command()(access.audit)
app.command()(access.openapi)
app.add_typer(access.token, name="token")
app.add_typer(table, name="table")
app.add_typer(operations.stream, name="stream")
app.add_typer(operations.rejects, name="rejects")
app.add_typer(operations.alarms, name="alarms")
app.add_typer(model, name="model")
app.add_typer(peer, name="peer")
app.add_typer(drain, name="drain")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that cannot show a device's text
    if "_GATEWAY_COMPLETE" in os.environ:
        from typer._completion_classes import completion_init

        completion_init()
    try:
        app(prog_name="gateway")
    except GatewayError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:
        discard_output()
        sys.exit(1)
