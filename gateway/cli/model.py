"""`gateway model`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gateway.cli.model_push import push
from gateway.cli.model_training import evaluate, train
from gateway.cli.operations import Name, ask, in_path, report
from gateway.cli.options import AsJson, ConfigFile
from gateway.errors import GatewayError

model = typer.Typer(help="Train, sign and update models.", no_args_is_help=True)
model.command()(train)
model.command()(evaluate)


@model.command()
def keygen(file: Annotated[Path, typer.Argument(metavar="FILE")]) -> None:
    """Make a private key for signing bundles, unless the file exists, and print its public key."""
    from gateway.bundles.keys import new_private_key, public_key
    from gateway.store.files import write_durably

    try:
        if not file.exists():
            write_durably(file, new_private_key(), is_private=True)
    except OSError as error:
        raise GatewayError(f"cannot write {file}: {error.strerror}") from None
    print(public_key(file))


@model.command()
def pack(
    name: Name,
    onnx: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="ONNX, or a bundle to sign anew. Default: the model's path.")
    ] = None,
    inputs: Annotated[str | None, typer.Option(metavar="A,B", help="Default: as configured.")] = None,
    outputs: Annotated[str | None, typer.Option(metavar="A,B=OUTPUT", help="Default: as configured.")] = None,
    accepts_nan: Annotated[bool, typer.Option("--accepts-nan", help="Pass NULL to it as NaN.")] = False,
    rows: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Inputs that it was trained on, and perhaps the answers.")
    ] = None,
    version: Annotated[int | None, typer.Option(min=1, max=2**53, help="Default: one more than the last.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: this gateway's own.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: NAME.bundle.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Make a signed bundle of a model that was trained elsewhere."""
    from gateway.cli.model_pack import Packing, run_pack

    run_pack(Packing(name, onnx, inputs, outputs, accepts_nan, rows, version, key, output), config, as_json)


model.command()(push)


@model.command("list")
def list_models(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="With a name, its history too.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show each model's versions, the trial in progress, and drift."""
    from gateway.cli.model_list import run_list
    from gateway.config.load import load_settings

    run_list(load_settings(config), name, as_json)


@model.command()
def promote(
    name: Name,
    canary: Annotated[float | None, typer.Option(metavar="SHARE", help="Let it decide only this share.")] = None,
    version: Annotated[str | None, typer.Option(help="One that is kept. Default: the one in trial.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Make the version in shadow or canary the live one."""
    if canary is not None and not 0 < canary < 1:
        raise GatewayError("--canary is a share between 0 and 1\n  For half of the rows, write 0.5.")
    _tell(ask(config, f"/v1/models/{in_path(name)}/promote", {"canary": canary, "version": version}), as_json)


@model.command()
def rollback(name: Name, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Drop the version in shadow or canary; or if there is none, go back to the one that was live before."""
    _tell(ask(config, f"/v1/models/{in_path(name)}/rollback"), as_json)


def _tell(status: dict[str, Any], as_json: bool) -> None:
    from gateway.cli.model_list import in_a_line

    report(status, as_json, in_a_line(status))
