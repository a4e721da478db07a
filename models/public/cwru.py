"""CWRU: train at one load and test at each other; and name the type of a fault whose size was never seen."""

import json
import re
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.public.workspace import Figures, RecipeError, Workspace, files_below, open_text

RATE, WINDOW = 12_000, 1_024
_NAME = re.compile(r"(\d+)_(?:normal|([a-z]+)@?(\d*)_(\d+))_(\d+)k\.", re.IGNORECASE)
_TAPS_PER_STEP = 32
_INPUTS = ("diagnosis", "--input", "windows=windows")
# The outer race is one type of fault, wherever on it the fault lies.
_FAULT_TYPE = ("--label", "rtrim(fault, '0123456789')")


class Recording(NamedTuple):
    rpm: int
    fault: str
    size: int


def run(workspace: Workspace, data: Path) -> Figures:
    recordings = _cut(workspace, data)
    loads, sizes = sorted({each.rpm for each in recordings}), sorted({each.size for each in recordings} - {0})
    across, unseen = {}, {}
    for load in loads:
        known = {each[1:] for each in recordings if each.rpm == load}
        # A class that was not recorded at the training load cannot be asked for.
        others = sorted({each.rpm for each in recordings if each.rpm != load and each[1:] in known})
        if len(known) > 1 and others:
            workspace.model("train", *_INPUTS, "--where", f"rpm = {load}")
            is_known = " OR ".join(f"fault = '{fault}' AND size = {size}" for fault, size in sorted(known))
            for other in others:
                found = workspace.model("evaluate", *_INPUTS, "--where", f"rpm = {other}", "--rows", is_known)
                across[f"{load} to {other}"] = found["metrics"]["accuracy"]
    if not across:
        raise RecipeError(f"it takes the same faults at two loads, and {data} has {len(loads)} load(s)")
    # The healthy recordings have no size, and would be on both sides.
    for size in sizes if len(sizes) > 1 else []:
        workspace.model("train", *_INPUTS, *_FAULT_TYPE, "--where", f"size NOT IN (0, {size})")
        found = workspace.model("evaluate", *_INPUTS, *_FAULT_TYPE, "--where", f"size = {size}")
        unseen[size] = found["metrics"]["accuracy"]
    return {
        "accuracy": mean(across.values()),
        "accuracy_unseen_size": mean(unseen.values()) if unseen else None,
        "across_loads": across,
        "unseen_sizes": unseen,
        "recordings": len(recordings),
    }


def _cut(workspace: Workspace, data: Path) -> list[Recording]:
    """Writes each recording as the windows that a sensor would send."""
    recordings = []
    for file in files_below(data, ".csv"):
        if not (named := _NAME.match(file.name)):
            raise RecipeError(f"{file} is not named as 1797_IR_7_12k.csv or 1797_Normal_48k.csv is")
        rpm, fault, position, size, kilohertz = named.groups()
        recordings.append(
            each := Recording(int(rpm), f"{fault.upper()}{position}" if fault else "Normal", int(size or 0))
        )
        step, rest = divmod(int(kilohertz) * 1_000, RATE)
        if rest or not step:
            raise RecipeError(f"{file}: its sample rate is no multiple of {RATE:,}")
        samples = slowed(_read(file), step)
        folder = workspace.folder / f"windows/rpm={each.rpm}/size={each.size}/fault={each.fault}"
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{len(recordings)}.jsonl").open("w") as lines:
            for start in range(0, len(samples) - WINDOW + 1, WINDOW):
                # By this time, the held-out windows are the end of every recording.
                window = {"ts": start / RATE, "samples": samples[start : start + WINDOW].round(6).tolist()}
                print(json.dumps(window), file=lines)
    return recordings


def _read(file: Path) -> NDArray[np.float64]:
    with open_text(file) as lines:
        try:
            return np.loadtxt(lines, delimiter=",", usecols=lines.readline().strip().split(",").index("DE"), ndmin=1)
        except ValueError as error:
            raise RecipeError(f"{file} should have numbers under the heading DE: {error}") from None


def slowed(samples: NDArray[np.float64], step: int) -> NDArray[np.float64]:
    """Every `step`th sample, after a low-pass filter that reads only earlier ones."""
    if step == 1:
        return samples
    offsets = np.arange(_TAPS_PER_STEP * step + 1) - _TAPS_PER_STEP * step / 2
    taps = np.sinc(0.95 * offsets / step) * np.hamming(len(offsets))
    return np.asarray(np.convolve(samples, taps / taps.sum(), "valid")[::step], np.float64)
