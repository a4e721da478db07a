"""`gateway table load`."""

import os
import time
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gateway.cli.client import NotRunning, operate
from gateway.cli.output import print_json
from gateway.config import packaged
from gateway.config.settings import Settings
from gateway.errors import ConfigError, located


def run_load(settings: Settings, name: str, file: Path, as_json: bool) -> None:
    try:
        content = file.open("rb")
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    with content:
        try:
            path = f"/v1/tables/{quote(name, safe='', errors='replace')}?file={quote(str(file), errors='replace')}"
            outcome = operate(settings, path, content)
        except NotRunning:
            outcome = _on_the_file(settings, name, file)
    if as_json:
        print_json(outcome)
    else:
        print(f"{name}: {outcome['inserted']:,} inserted, {outcome['skipped']:,} skipped as known or repeated keys")


def _on_the_file(settings: Settings, name: str, file: Path) -> dict[str, Any]:
    from gateway.core.engine import Engine
    from gateway.core.log import Instant
    from gateway.core.site import Site
    from gateway.files.tables import load_initial_tables
    from gateway.operations.tables import load_table
    from gateway.peers.operations import open_peering
    from gateway.rules.book import RuleBook
    from gateway.store.database import claim, explained, writing

    site = RuleBook.load(Site(settings)).site
    packaged.become_service_user(settings.data_dir)
    if not os.access(file, os.R_OK):
        cause = f"the gateway is stopped, so this runs as {packaged.USER}, who cannot read {file}"
        raise ConfigError(cause, f"Run `{packaged.start_command(settings.file)}`, and then this again.")
    with claim(settings.data_dir), explained(settings.database), writing(settings.database) as db:
        # As at a start, which makes the tables. For a site, it is a run that no peer hears.
        peering = open_peering(site, db)
        with closing(peering) if peering else nullcontext():
            with located(file=str(settings.file)):
                engine = Engine(site, db, time.monotonic, replicate=peering.replicate if peering else None)
                load_initial_tables(site, db)
            outcome = load_table(site, db, name, file)
            if peering:
                engine.finish(effects := engine.begin_aside(Instant(time.time_ns() // 1_000, engine.saved_age)))
                db.execute("COMMIT")
                engine.committed(effects)
        return outcome
