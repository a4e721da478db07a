"""A copy of a set's site in a temporary folder, and the gateway's commands run on it."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

Figures = dict[str, Any]


class RecipeError(Exception):
    """The data does not fit the recipe, or a command failed."""


class Workspace:
    def __init__(self, name: str, folder: Path) -> None:
        self.folder = folder
        shutil.copy(Path(__file__).with_name(f"{name}.toml"), folder / "gateway.toml")

    def link(self, file: Path, name: str) -> str:
        """A plain name for a file, whatever its own path holds."""
        (link := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
        return name

    def model(self, *arguments: str) -> Figures:
        found: Figures = json.loads(self._run("model", *arguments, "--json").splitlines()[-1])
        return found

    def batch(self, output: str, *arguments: str) -> Iterator[dict[str, Any]]:
        self._run("batch", *arguments, "--output", f"{output}={output}.jsonl")
        with (self.folder / f"{output}.jsonl").open() as lines:
            yield from map(json.loads, lines)

    def _run(self, *arguments: str) -> str:
        shown = (f'"{each}"' if " " in each else each for each in arguments)
        print("$ gateway", *shown, file=sys.stderr, flush=True)
        # Variables that are meant for a real site must not reach this one.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("GATEWAY_")}
        command = [sys.executable, "-m", "gateway", *arguments]
        variables["TMPDIR"] = str(self.folder)
        done = subprocess.run(command, cwd=self.folder, env=variables, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise RecipeError("that command failed")
        return done.stdout


def files_below(folder: Path, ending: str) -> list[Path]:
    """Gzipped or not; and if a file is there both ways, only once."""
    found = {
        str(file).removesuffix(".gz"): file
        for file in sorted(Path(each) / name for each, _, names in os.walk(folder, followlinks=True) for name in names)
        if file.name.lower().removesuffix(".gz").endswith(ending) and not file.name.startswith(".")
    }
    return list(found.values())


def open_text(file: Path) -> TextIO:
    if file.suffix == ".gz":
        return gzip.open(file, "rt", encoding="utf-8-sig", errors="replace")
    return file.open(encoding="utf-8-sig", errors="replace")
