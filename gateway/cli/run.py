"""`gateway run`."""

import logging
import sys
from pathlib import Path

from gateway.config.load import load_settings
from gateway.config.packaged import become_service_user
from gateway.core.site import Site
from gateway.daemon.logs import start_logging
from gateway.daemon.start import serve
from gateway.daemon.systemd import managed
from gateway.errors import GatewayError
from gateway.store.damage import Damaged

log = logging.getLogger(__name__)

# So that a service manager can tell that a restart would not help.
_DAMAGED = 3


def run_daemon(config: Path | None) -> None:
    is_journalled = start_logging()
    try:
        with managed() as manager:
            settings = load_settings(config)
            become_service_user(settings.data_dir)
            serve(Site(settings), manager)
    except GatewayError as error:
        if is_journalled:
            log.error("%s", error)
        else:
            print(f"error: {error}", file=sys.stderr)
        sys.exit(_DAMAGED if isinstance(error, Damaged) else error.exit_status)
