"""C-MAPSS: train on engines that ran to failure, and predict once for each test engine, at its last row."""

import re
from pathlib import Path

import numpy as np

from gateway.training.metrics import Floats, regression
from models.public.workspace import Figures, RecipeError, Workspace, files_below, open_text

CAP = 125


def run(workspace: Workspace, data: Path) -> Figures:
    """With several sets in the folder, each has its own model, and the figures are over all their engines."""
    sets: dict[str, dict[str, Path]] = {}
    for file in files_below(data, ".txt"):
        if named := re.match(r"(train|test|rul)_(fd\d+)\.", file.name.lower()):
            sets.setdefault(named[2].upper(), {})[named[1]] = file
    if not sets:
        raise RecipeError(f"there is no train_FD….txt below {data}")
    results = {name: _predict(workspace, name, files) for name, files in sorted(sets.items())}
    each = {name: _figures(*result[:2]) | {"held_out_rmse": result[2]} for name, result in results.items()}
    truth, predicted = (np.concatenate([result[place] for result in results.values()]) for place in (0, 1))
    return _figures(truth, predicted) | {"sets": each}


def _predict(workspace: Workspace, name: str, files: dict[str, Path]) -> tuple[Floats, Floats, float]:
    for missing in sorted({"train", "test", "rul"} - files.keys()):
        raise RecipeError(f"{name} has no {missing.replace('rul', 'RUL')}_{name}.txt")
    train, test = (workspace.link(files[part], f"{name}/{part}.txt") for part in ("train", "test"))
    if not list(workspace.batch("averages", "--input", f"cycles={train}")):
        raise RecipeError(f"{files['train']} has no rows")
    trained = workspace.model("train", "wear", "--input", f"cycles={train}", "usual=averages.jsonl")
    rows = workspace.batch("wear", "--input", f"cycles={test}", "usual=averages.jsonl")
    last = {row["engine"]: row["cycles_left"] for row in rows}
    with open_text(files["rul"]) as lines:
        truth = np.array(lines.read().split(), float)
    if sorted(last) != list(range(1, len(truth) + 1)):
        raise RecipeError(f"{files['rul']} has {len(truth)} lines, which do not match the {len(last)} test engines")
    return truth, np.array([last[engine] for engine in sorted(last)]), trained["metrics"]["rmse"]


def _figures(truth: Floats, predicted: Floats) -> Figures:
    capped = np.minimum(truth, CAP)
    return {
        "rmse": regression(capped, predicted)["rmse"],
        "score": nasa_score(predicted - capped),
        "rmse_uncapped": regression(truth, predicted)["rmse"],
        "score_uncapped": nasa_score(predicted - truth),
        "engines": len(truth),
    }


def nasa_score(errors: Floats) -> float:
    """A late prediction costs more than an early one."""
    return float(np.expm1(np.where(errors < 0, -errors / 13, errors / 10)).sum())
