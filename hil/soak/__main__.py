"""Three gateways with everything on, under random kills. It fails if an event is lost, or a resource keeps growing."""

import argparse
import io
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Error as BrowserError

from hil.failure import Failure
from hil.soak.rig import run

_LEAST_MINUTES = 1


def main() -> int:
    options = _options()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    folder = Path(tempfile.mkdtemp(prefix="gateway-soak-", dir=options.dir.absolute()))
    print(f"soak of {options.minutes:g} minutes, seed {options.seed}, in {folder}")
    try:
        run(folder, options.minutes * 60, options.seed)
    except (Failure, OSError, RuntimeError, BrowserError) as failure:
        print(f"FAILED: {failure}\nThe logs, databases and Parquet files are left in {folder}")
        return 1
    shutil.rmtree(folder)
    print("passed")
    return 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m hil.soak", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=30, help="a short run may end before the levels have settled (default: 30)")
    add("--seed", type=int, default=1, help="draws the kills and their times (default: 1)")
    add("--dir", type=Path, default=Path("/var/tmp"), help="where to make its folder (default: /var/tmp)")
    options = parser.parse_args()
    if not options.minutes >= _LEAST_MINUTES:
        parser.error(f"--minutes must be at least {_LEAST_MINUTES}")
    if not options.dir.is_dir():
        parser.error(f"--dir: {options.dir} is not a folder")
    return options


if __name__ == "__main__":
    sys.exit(main())
