"""`gateway backup` and `gateway restore`."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.options import AsJson, ConfigFile
from gateway.cli.output import as_cell, discard_output, print_json
from gateway.errors import ConfigError, GatewayError

if TYPE_CHECKING:
    from gateway.backups.archive import Manifest
    from gateway.backups.restoring import Outcome

# Not the lowest priority: the gateway's log grows for as long as the copy takes.
_NICENESS = 10
_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60), ("second", 1))


def backup(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A folder gets a dated name. - is standard output.")],
    config: ConfigFile = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite FILE.")] = False,
    as_json: AsJson = False,
) -> None:
    """Copy the data, models, keys and configuration into one verified file. The gateway may be running."""
    _give_way()
    from gateway.backups.making import back_up, back_up_to_stream
    from gateway.backups.room import in_mebibytes
    from gateway.config.load import load_settings

    if file == "-" and (as_json or sys.stdout.isatty()):
        raise ConfigError("- writes the backup itself to standard output", "Redirect it, and leave out --json.")
    if not file or (file.endswith("/") and not os.access(file, os.F_OK)):
        raise ConfigError(f"there is no folder {file!r}", "Make it, or mount its disk.")
    settings = load_settings(config)
    try:
        made = back_up_to_stream(settings, sys.stdout.buffer) if file == "-" else back_up(settings, Path(file), force)
    except GatewayError:
        if file == "-":
            discard_output()
        raise
    for warning in made.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if made.file and as_json:
        report = {"file": str(made.file), "bytes": made.file.stat().st_size} | _described(made.manifest)
        print_json(report | {"snapshot_seconds": round(made.snapshot_seconds, 3), "warnings": made.warnings})
    elif made.file:
        size = made.file.stat().st_size
        shown = in_mebibytes(size) if size >= 2**20 else f"{size / 2**10:,.0f} KiB"
        print(f"wrote {made.file}: {shown}, verified, as of {made.manifest.time}")
        print("It holds the gateway's keys: keep it private, and on another disk.")


def restore(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", show_default=False)] = None,
    config: ConfigFile = None,
    check: Annotated[bool, typer.Option("--check", help="Only verify FILE.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Even if the present database is healthy.")] = False,
    with_config: Annotated[
        bool, typer.Option("--with-config", help="Also the configuration and its files. The default if there is none.")
    ] = False,
    empty: Annotated[bool, typer.Option("--empty", help="No FILE: let the next start begin with no data.")] = False,
    as_is: Annotated[bool, typer.Option("--as-is", help="No FILE: go on with the database that is there.")] = False,
    as_json: AsJson = False,
) -> None:
    """Put a backup in place while the gateway is stopped. What was there is moved to data_dir/replaced."""
    if (file is not None) + empty + as_is != 1:
        raise ConfigError("give one of FILE, --empty and --as-is")
    if (not file and (check or with_config)) or (replace and (check or as_is)) or (check and with_config):
        raise ConfigError("these options do not go together", "See `gateway restore --help`.")
    _give_way()
    if file:
        report, lines = _check(file) if check else _restore(file, config, replace, with_config)
    else:
        report, lines = _go_on(config, empty, replace)
    if as_json:
        print_json(report)
    else:
        print(*map(as_cell, lines), sep="\n")


def _give_way() -> None:
    """To the gateway, and to a service manager's request to stop, for which scratch files are deleted first."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, max(_NICENESS, os.nice(0)))
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda *_: sys.exit("error: stopped before it was finished"))


def _check(file: Path) -> tuple[dict[str, Any], list[str]]:
    from gateway.backups import archive, restoring

    with archive.reading(file) as reader:
        restoring.check(reader)
    report = {"file": str(file)} | _described(reader.manifest) | {"age_seconds": _age(reader.manifest)}
    return report, [f"{file} is sound: {_origin(reader.manifest)}"]


def _restore(file: Path, config: Path | None, replace: bool, with_config: bool) -> tuple[dict[str, Any], list[str]]:
    from gateway.backups import archive, configuration, restoring
    from gateway.config import packaged
    from gateway.config.load import default_file, load_settings

    config = config or default_file()
    placed = config if with_config or not os.access(config, os.F_OK) else None
    with archive.reading(file) as reader:
        if placed:
            configuration.refuse_unless_writable(placed)
        data_dir = configuration.data_dir_in(reader, placed) if placed else load_settings(config).data_dir
        differs = not placed and configuration.differs(reader, config)
        outcome = restoring.restore(reader, data_dir, replace, placed)
    manifest = reader.manifest
    absent = [f"/{name}" for name in manifest.under(archive.ELSEWHERE) if not os.access(f"/{name}", os.F_OK)]
    report = {"file": str(file)} | _described(manifest) | {"age_seconds": _age(manifest)} | _moves(data_dir, outcome)
    report |= {
        "configuration": placed and str(placed),
        "kept_configuration": [str(each) for each in outcome.kept_configuration],
        "not_placed": absent,
    }
    lines = [f"restored {data_dir}: {_origin(manifest)}", *_told(outcome)]
    lines += [f"wrote {placed}, and the files beside it that it names"] if placed else []
    lines += [f"{config} was kept; the backup's differs, and --with-config puts that in place"] * differs
    lines += [f"kept a former file as {each}" for each in outcome.kept_configuration]
    lines += [f"{name} is missing here; the backup has it as {archive.ELSEWHERE}{name[1:]}" for name in absent]
    return report, [*lines, f"Next: {packaged.start_command(config)}"]


def _go_on(config: Path | None, empty: bool, replace: bool) -> tuple[dict[str, Any], list[str]]:
    from gateway.backups import restoring
    from gateway.config.load import load_settings

    data_dir = load_settings(config).data_dir
    if empty:
        outcome = restoring.start_empty(data_dir, replace)
        return _moves(data_dir, outcome), [f"the next start on {data_dir} begins with no data", *_told(outcome)]
    fault = restoring.accept_as_is(data_dir)
    verdict = "It passes the integrity check."
    if fault:
        verdict = f"It is still damaged ({fault}), and the gateway will stop again when it meets that."
    return {"data_dir": str(data_dir), "fault": fault}, [f"the next start uses {data_dir} as it is", verdict]


def _moves(data_dir: Path, outcome: "Outcome") -> dict[str, Any]:
    moved_to = outcome.moved_to and str(outcome.moved_to)
    return {"data_dir": str(data_dir), "moved_to": moved_to, "is_member": outcome.is_member}


def _told(outcome: "Outcome") -> list[str]:
    lines = [f"the former data is in {outcome.moved_to}; delete that once all is well"] if outcome.moved_to else []
    return lines + ["it is a member of a site, and spends no escrow until its peers confirm it"] * outcome.is_member


def _described(manifest: "Manifest") -> dict[str, Any]:
    return {"time": manifest.time, "gateway_id": manifest.gateway_id, "release": manifest.release}


def _age(manifest: "Manifest") -> int:
    from gateway.times import SECOND, parse_time

    return int(time.time()) - parse_time(manifest.time) // SECOND


def _origin(manifest: "Manifest") -> str:
    if (age := _age(manifest)) < 0:
        ago = "which is in the future: one of the clocks is wrong"
    else:
        unit, seconds = next((each for each in _UNITS if age >= 2 * each[1]), _UNITS[-1])
        ago = f"{age // seconds:,} {unit}{'s' * (age != 1)} ago"
    return f"gateway {manifest.gateway_id} as of {manifest.time}, {ago}"
