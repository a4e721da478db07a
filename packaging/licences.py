"""The licences of what the package bundles, as its makers ship them."""

import re
from collections.abc import Iterator
from importlib.metadata import PathDistribution
from pathlib import Path

_LICENCE_FILE = re.compile(r"(licen[cs]e|copying|notice|thirdpartynotices|[ea][dp]l-v)[^/]*(?<!\.py)", re.IGNORECASE)
_NOT_IN_THEIR_WHEELS = Path(__file__).with_name("debian") / "other-licences.txt"
_HEAD = """\
edge-gateway
Copyright 2026 the edge-gateway authors.

It bundles the libraries below, unchanged but for the tests, headers and
other unused parts that are left out, in /usr/lib/edge-gateway. Each keeps its
own copyright and licence. The texts that their makers ship are in
third-party-licences.txt.gz. Common ones, such as Apache-2.0 and LGPL-3, are
also in /usr/share/common-licenses.

"""


def summary(packages: Path) -> str:
    return _HEAD + "".join(f"{line}\n" for line in [*_libraries(packages), "uPlot, in the console: MIT"])


def texts(packages: Path) -> str:
    files = sorted(file for file in packages.rglob("*") if file.is_file() and _is_licence(file))
    found = (f"==> {file.relative_to(packages)} <==\n\n{file.read_text(errors='replace')}\n\n" for file in files)
    return "".join(found) + _NOT_IN_THEIR_WHEELS.read_text()


def _is_licence(file: Path) -> bool:
    is_declared = any(folder.name == "licenses" and folder.parent.suffix == ".dist-info" for folder in file.parents)
    return is_declared or bool(_LICENCE_FILE.fullmatch(file.name))


def _libraries(packages: Path) -> Iterator[str]:
    for folder in sorted(packages.glob("*.dist-info"), key=lambda path: path.name.lower()):
        about = PathDistribution(folder).metadata
        classes = [each.rpartition(" :: ")[2] for each in about.get_all("Classifier", []) if each.startswith("License")]
        stated = [*about.get_all("License-Expression", []), *about.get_all("License", [])]
        # Some give the whole text in place of its name.
        licence = next((each for each in stated if "\n" not in each), None) or " or ".join(classes) or "see its text"
        yield f"{about['Name']} {about['Version']}: {licence}"
