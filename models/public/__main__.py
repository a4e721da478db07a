"""models/evaluate SET FOLDER. Its last line is a JSON object with the figures."""

import argparse
import json
import signal
import sys
import tempfile
from datetime import date
from pathlib import Path

from models.public import cmapss, cwru, fraud, skab
from models.public.workspace import RecipeError, Workspace


def main() -> None:
    parser = argparse.ArgumentParser("models/evaluate", description="Reproduce a public data set's figures.")
    parser.add_argument("set", choices=["skab", "cmapss", "fraud", "cwru"])
    parser.add_argument("folder", type=Path, help="where its files are; nothing is written there")
    parser.add_argument(
        "--train-start", type=date.fromisoformat, metavar="DATE", help="for fraud (default: 2018-07-25)"
    )
    given = parser.parse_args()
    if not given.folder.is_dir():
        parser.error(f"{given.folder} is not a folder")
    if given.train_start and given.set != "fraud":
        parser.error("--train-start is for fraud")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="gateway-evaluate-") as folder:
            workspace, data = Workspace(given.set, Path(folder)), given.folder.resolve()
            if given.set == "fraud":
                figures = fraud.run(workspace, data, given.train_start or fraud.STANDARD_WEEK)
            else:
                figures = {"skab": skab.run, "cmapss": cmapss.run, "cwru": cwru.run}[given.set](workspace, data)
    except RecipeError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(json.dumps(figures))


main()
