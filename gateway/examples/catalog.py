"""Each example is a folder: a gateway.toml, the files that it names, and a `devices.py`."""

import importlib
import shlex
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from gateway.config import packaged
from gateway.errors import ConfigError, GatewayError, suggest

_FOLDER = Path(__file__).parent
_NOT_COPIED = ("__init__.py", "devices.py")


class Reading(NamedTuple):
    """What a simulated device sends, this many seconds after the start."""

    seconds: float
    topic: str
    body: dict[str, Any]


class Devices(Protocol):
    """What a `devices.py` offers."""

    STORY: str
    QUERY: str

    def simulate(self, start_ms: int, seed: int) -> Iterator[Reading]:
        """One that runs faster than real time replays the past, and ends when it reaches `start_ms`."""

    def narrate(self, topic: str, decision: dict[str, Any]) -> str | None:
        """A line for the demo to print, if the decision is worth one."""


def example_names() -> list[str]:
    return sorted(file.parent.name.replace("_", "-") for file in _FOLDER.glob("*/gateway.toml"))


def example_folder(name: str) -> Path:
    if name not in example_names():
        raise ConfigError(f"there is no example `{name}`", suggest(name, example_names()))
    return _FOLDER / name.replace("-", "_")


def devices_of(name: str) -> Devices:
    return cast(Devices, importlib.import_module(f"{__package__}.{example_folder(name).name}.devices"))


def next_commands(name: str, folder: Path) -> list[str]:
    """What to try on a new site. An example that comes with `simulated-STREAM.csv` is meant for batch."""
    config = f"-c {shlex.quote(str(folder / 'gateway.toml'))}"
    for file in example_folder(name).glob("simulated-*.csv"):
        source = shlex.quote(f"{file.stem.removeprefix('simulated-')}={folder / file.name}")
        pipeline = next(iter(tomllib.loads(file.with_name("gateway.toml").read_text())["pipelines"]))
        return [f"gateway batch {config} --input {source} --output {pipeline}"]
    return [f"gateway run {config}", f"gateway demo {config} --example {name} --devices-only   # in another terminal"]


def copy_example(name: str, folder: Path) -> list[Path]:
    files = sorted(file for file in example_folder(name).iterdir() if file.is_file() and file.name not in _NOT_COPIED)
    is_packaged = packaged.is_its_config(folder / "gateway.toml")
    for file in files:
        if (folder / file.name).exists():
            fix = "Choose another folder" + (f", and copy its files into {folder}." if is_packaged else ".")
            raise GatewayError(f"{folder / file.name} already exists, and was left alone\n  {fix}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return [Path(shutil.copyfile(file, folder / file.name)) for file in files]
    except OSError as error:
        raise GatewayError(f"cannot write to {folder}: {error.strerror}") from None
