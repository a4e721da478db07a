"""`gateway peer`."""

import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from gateway.cli.operations import ask, report
from gateway.cli.options import AsJson, ConfigFile
from gateway.errors import ConfigError, GatewayError

peer = typer.Typer(
    help="Make gateways into one site, which shares what is marked `replicate`. "
    "Run `create` at the first, `invite` at any member, and `join` at the newcomer.",
    short_help="Make gateways into one site, and list or remove its members.",
    no_args_is_help=True,
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="What the site calls the gateway.")]
Address = Annotated[
    str, typer.Argument(metavar="ADDRESS[:PORT]", help="Where the other gateways reach it. The default port is 7422.")
]
_STANDARD_STREAM = Path("-")
_LARGEST_INVITATION = 2**20
_SECONDS_BETWEEN_LOOKS = 0.1


@peer.command()
def create(name: Name, address: Address, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Start a site with this gateway as its first member. The rows that it has become the site's."""
    site = ask(config, "/v1/peers/create", {"name": name, "address": address})
    lines = [
        f"{site['name']} is the first gateway of a new site, at {site['address']}",
        _firewall_advice(site),
        "Next, for each other gateway:",
        f"  gateway peer invite NAME ADDRESS{_config_option(config)}",
    ]
    report(site, as_json, "\n".join(lines))


@peer.command()
def invite(
    name: Name,
    address: Address,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: NAME.invitation. - is standard output."),
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Write an invitation for another gateway. It is a secret: whoever has it can join."""
    if output is None and "/" in name:
        raise ConfigError(f"`{name}` cannot be a gateway's name", "Use letters, digits and hyphens.")
    file = output or Path(f"{name}.invitation")
    with nullcontext() if file == _STANDARD_STREAM else _new_secret(file) as descriptor:
        outcome = ask(config, "/v1/peers/invite", {"name": name, "address": address})
        if descriptor is None:
            report(outcome, as_json, outcome["invitation"].rstrip())
            return
        try:
            with open(descriptor, "w", closefd=False) as out:
                print(outcome["invitation"].rstrip(), file=out)
            os.fsync(descriptor)
        except OSError as error:
            fix = f"Run `gateway peer remove {name}`, and invite it again."
            raise GatewayError(f"{name} is invited, but {file} cannot be written: {error.strerror}\n  {fix}") from None
    lines = [
        f"wrote {file}. Whoever has it can join as {name}: copy it privately, and delete it afterwards.",
        f"Next, at {name}, with its gateway running:",
        f"  gateway peer join {shlex.quote(file.name)}",
    ]
    report({"name": name, "file": str(file)}, as_json, "\n".join(lines))


@peer.command()
def join(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="From `gateway peer invite`. - is standard input.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop this gateway's replicated rows, and leave any site that it is in.")
    ] = False,
    merge: Annotated[
        bool, typer.Option("--merge", help="Add this gateway's rows to the site's. Counters and balances add up.")
    ] = False,
    wait: Annotated[int, typer.Option(min=0, metavar="SECONDS", help="For the site's data. 0 does not wait.")] = 60,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Join the site that made an invitation, and fetch its data."""
    from gateway.cli.peer_list import in_a_line

    if replace and merge:
        raise ConfigError("--replace and --merge exclude each other", "Choose what becomes of this gateway's rows.")
    rows = "replace" if replace else "merge" if merge else None
    site = ask(config, "/v1/peers/join", {"invitation": _read_invitation(file), "rows": rows})
    deadline = time.monotonic() + wait
    while site["state"] == "joining" and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        site = _site(config) or site | {"state": "removed"}
    lines = [in_a_line(site), _firewall_advice(site)]
    lines += [f"Delete {file}, and every copy of it."] * (file != _STANDARD_STREAM)
    report(site, as_json, "\n".join([*lines, "Next:", f"  gateway peer list{_config_option(config)}"]))
    if site["state"] == "removed":
        raise GatewayError("the invitation has been withdrawn\n  Ask for another, and join with --replace.")
    if site["state"] == "joining" and wait:
        addresses = ", ".join(member["address"] for member in site["members"].values())
        raise GatewayError(
            f"the site's data has not arrived after {wait} s; the gateway goes on trying\n"
            f"  Check that it can reach {addresses}, that it can be reached at {site['address']}, "
            f"and that `gateway peer list` there still has {site['name']}."
        )


@peer.command("list")
def list_peers(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show each peer's state, and how far behind it is."""
    from gateway.cli.peer_list import print_site

    site = _site(config)
    if site and not as_json:
        print_site(site)
    else:
        report(site, as_json, "This gateway is in no site. Start one with `gateway peer create NAME ADDRESS`.")


@peer.command()
def remove(
    name: Name,
    force: Annotated[bool, typer.Option("--force", help="Even if it is connected.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Lock a gateway out for good, and take back its escrow shares.

    If it still runs, do this at that gateway, which then leaves in good order. If it is only cut off, it may go on
    spending the shares that are taken back: stop it first.
    """
    site = ask(config, "/v1/peers/remove", {"name": name, "force": force})
    lines = [
        f"{name} is removed. The eldest member inherits its escrow shares once all the others have seen that.",
        "To bring it back, run `gateway peer invite` at a member, and `gateway peer join --replace` there.",
    ]
    report(site, as_json, "\n".join(lines))


def _site(config: Path | None) -> Any:
    from gateway.cli.client import call
    from gateway.config.load import load_settings

    (site,) = call(load_settings(config), "/v1/peers")
    return site


def _firewall_advice(site: dict[str, Any]) -> str:
    return (
        f"In the firewall, open TCP port {site['address'].rpartition(':')[2]} to the site's gateways and no one else."
    )


def _config_option(config: Path | None) -> str:
    return f" -c {shlex.quote(str(config))}" if config else ""


@contextmanager
def _new_secret(file: Path) -> Iterator[int]:
    """Made before the invitation is asked for, since that adds a member. It stays only if all goes well."""
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise GatewayError(f"{file} already exists, and was left alone\n  Delete it, or give -o FILE.") from None
    except OSError as error:
        raise GatewayError(f"cannot write {file}: {error.strerror}\n  Give -o another place.") from None
    try:
        yield descriptor
    except BaseException:
        file.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)


def _read_invitation(file: Path) -> str:
    try:
        with nullcontext(sys.stdin.buffer) if file == _STANDARD_STREAM else file.open("rb") as source:
            content = source.read(_LARGEST_INVITATION + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}", "`gateway peer invite` makes the file.") from None
    if len(content) > _LARGEST_INVITATION:
        raise ConfigError(f"{file} is too large to be an invitation", "`gateway peer invite` makes the file.")
    return content.decode("utf-8-sig", errors="replace").strip()
