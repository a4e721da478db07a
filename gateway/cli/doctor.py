"""`gateway doctor`."""

import sys
from collections import Counter

import typer

from gateway.cli.options import AsJson, ConfigFile


def doctor(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Check the clock, the disk, ports, certificates, sources, peers and drains, and say what to do."""
    from msgspec.structs import asdict

    from gateway.cli.output import as_cell, print_json
    from gateway.config.load import load_settings
    from gateway.config.packaged import become_service_user
    from gateway.doctor.examine import examine

    counts: Counter[str] = Counter()
    become_service_user((settings := load_settings(config)).data_dir)
    for each in examine(settings):
        counts[each.state] += 1
        if as_json:
            # A file's name need not be UTF-8.
            print_json({key: text and text.encode(errors="replace").decode() for key, text in asdict(each).items()})
        else:
            fix = f". {each.fix}" if each.fix else ""
            print(as_cell(f"{each.state:<8} {each.check} {each.subject}: {each.finding.rstrip('.')}{fix}"))
        sys.stdout.flush()
    if not as_json:
        totals = (f"{counts[state]} {state}{'s' * (counts[state] != 1)}" for state in ("problem", "warning"))
        print(", ".join(totals), file=sys.stderr)
    if counts["problem"]:
        raise typer.Exit(1)
