"""`gateway token`, `console`, `audit` and `openapi`."""

import sys
from typing import Annotated, Any

import typer

from gateway.access.roles import Role
from gateway.cli.operations import Name, ask, in_path, report
from gateway.cli.options import AsJson, ConfigFile

token = typer.Typer(help="Make, list or revoke tokens for the HTTP API.", no_args_is_help=True)

_MOST_ENTRIES = 10_000


@token.command()
def create(
    name: Name,
    role: Annotated[Role, typer.Option(help="read sees all data; operate also runs the site; admin may do all.")],
    expires: Annotated[str | None, typer.Option(metavar="90d", help="Default: never.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    made = ask(config, "/v1/tokens", {"name": name, "role": role, "expires": expires})
    report(made, as_json, made["token"])
    if not as_json:
        until = f" until {made['expires_at']}" if made["expires_at"] else ""
        print(f"`{name}` has the role {role}{until}. Keep the token now: it cannot be shown again.", file=sys.stderr)


@token.command("list")
def list_tokens(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show the tokens that `create` made."""
    from gateway.cli.client import call
    from gateway.cli.output import Table, print_json
    from gateway.config.load import load_settings

    (tokens,) = call(load_settings(config), "/v1/tokens")
    if as_json:
        for each in tokens:
            print_json(each)
    else:
        rows = [[each["name"], each["role"], each["created_at"], _expiry(each), each["sessions"]] for each in tokens]
        Table(["name", "role", "created", "expires", "sessions"]).print(rows)


@token.command()
def revoke(name: Name, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Refuse a token from now on, and end its sessions and subscriptions."""
    from gateway.cli.client import operate
    from gateway.config.load import load_settings

    report(operate(load_settings(config), f"/v1/tokens/{in_path(name)}", None, "DELETE"), as_json, f"{name} is revoked")


def console(
    role: Annotated[Role | None, typer.Option(help="Default: that of the token in use.")] = None,
    reusable: Annotated[bool, typer.Option("--reusable", help="Let it work until the gateway stops.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Print a link that signs in to the console. It works once, within 10 minutes."""
    link = ask(config, "/v1/session/links", {"role": role, "reusable": reusable})
    report(link, as_json, link["url"])


def audit(
    limit: Annotated[int, typer.Option(min=1, max=_MOST_ENTRIES, metavar="N", help="How many to show.")] = 50,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, newest first: through the daemon if it runs, else from the files."""
    import msgspec

    from gateway.access.audit import read_trail
    from gateway.cli.client import NotRunning, call
    from gateway.cli.output import Table, print_json
    from gateway.config.load import load_settings

    settings = load_settings(config)
    try:
        (entries,) = call(settings, f"/v1/audit?limit={limit}")
    except NotRunning:
        entries = msgspec.to_builtins(read_trail(settings.data_dir, limit))
    if as_json:
        for entry in entries:
            print_json(entry)
    else:
        columns = ["time", "name", "role", "address", "action", "target", "outcome"]
        rows = [[*(entry[column] or "-" for column in columns), _details(entry)] for entry in entries]
        Table([*columns, "details"]).print(rows)


def openapi(config: ConfigFile = None) -> None:
    """Print the OpenAPI description of this site's HTTP API."""
    import msgspec

    from gateway.api.openapi import description
    from gateway.config.load import load_settings
    from gateway.core.site import Site

    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(description(Site(load_settings(config))))) + b"\n")


def _expiry(listed: dict[str, Any]) -> str:
    return "EXPIRED" if listed["expired"] else listed["expires_at"] or "never"


def _details(entry: dict[str, Any]) -> str:
    from gateway.cli.output import as_cell

    given = [f"{name}={as_cell(value)}" for name, value in entry["details"].items()]
    return " ".join([*given, *(entry["error"] or "").split()])
