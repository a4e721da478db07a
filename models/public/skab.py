"""SKAB: fit on each file's first rows, without labels, and judge every later row."""

import re
from pathlib import Path

from models.public.workspace import Figures, RecipeError, Workspace, files_below, open_text

HEALTHY_ROWS = 400


def run(workspace: Workspace, data: Path) -> Figures:
    files = [file for file in files_below(data, ".csv") if _has_labels(file)]
    if not files:
        raise RecipeError(f"no CSV file below {data} has an `anomaly` column")
    for number, file in enumerate(files):
        workspace.link(file, f"experiments/{number}.csv")
    inputs = ("health", "--input", "readings=experiments/{experiment}.csv")
    workspace.model("train", *inputs)
    found = workspace.model("evaluate", *inputs, "--rows", f"place > {HEALTHY_ROWS}")
    names = ("f1", "false_alarm_rate", "missed_alarm_rate", "threshold")
    return {name: found["metrics"][name] for name in names} | {"files": len(files), "rows": found["rows"]}


def _has_labels(file: Path) -> bool:
    with open_text(file) as lines:
        return "anomaly" in re.split(r"\W+", lines.readline())
