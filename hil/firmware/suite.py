"""Reading a folder of scenarios, and explaining what is wrong with them before any is played."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, ValidationError

from gateway.config.load import load_settings
from gateway.config.serial import SerialSource
from gateway.config.settings import Settings
from gateway.config.types import resolve_paths
from gateway.errors import ConfigError, located, suggest
from hil.firmware.schema import Recording, Rig, Scenario, Step
from hil.firmware.vibration import Signal, simulated_signals

SHIPPED = Path(__file__).with_name("scenarios")
MAX_SAMPLES = 2**20  # as in uno_runner.c

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Suite:
    rig: Rig
    source: str
    baud: int
    signals: dict[str, Signal]
    scenarios: dict[str, Scenario]

    def steps(self, scenario: Scenario) -> list[Step]:
        return [*self.rig.setup, *scenario.step]

    def firmware(self, target: str) -> Path | None:
        return self.rig.uno.firmware if target == "uno" else self.rig.cortex_m3.firmware


def load_suite(path: Path, seed: int, any_stimulus: bool = False) -> Suite:
    """`path` is one scenario, or a folder of them. On a physical board, the user's command knows the stimuli."""
    folder = path if path.is_dir() else path.parent
    files = [file for file in (sorted(path.glob("*.toml")) if path.is_dir() else [path]) if file.name != "rig.toml"]
    rig_file = folder / "rig.toml" if (folder / "rig.toml").exists() else SHIPPED / "rig.toml"
    with located(file=str(rig_file)):
        rig = _read(rig_file, Rig)
        _check_files(rig)
        settings = load_settings(rig.site)
        source, baud = _serial_source(settings, rig.source)
        signals = simulated_signals(seed) | {name: _recorded(name, each) for name, each in rig.signals.items()}
    stimuli, scenarios = None if any_stimulus else list(signals), {}
    with located(file=str(rig_file)):
        after_setup = _check_steps("setup", rig.setup, set(), settings, stimuli)
    for file in files:
        if file.resolve() != rig.site.resolve():
            with located(file=str(file)):
                scenario = scenarios[file.stem] = _read(file, Scenario)
                faults = _check_steps("step", scenario.step, after_setup, settings, stimuli)
                if scenario.repeat > 1:
                    _check_steps("step", scenario.step, faults, settings, stimuli)
                if not any(step.expect for step in scenario.step):
                    raise ConfigError("no step has an `expect`, so nothing could fail", key="step")
    if not scenarios:
        raise ConfigError("there is no scenario here", "Name a scenario's file, or a folder of them.", file=str(path))
    return Suite(rig, source, baud, signals, scenarios)


def _read(file: Path, model: type[Model]) -> Model:
    try:
        read = model.model_validate(tomllib.loads(file.read_text("utf-8-sig")))
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"not valid TOML: {error}") from None
    except ValidationError as error:
        raise _explain(error, model) from None
    resolve_paths(read, file.absolute().parent)
    return read


def _explain(errors: ValidationError, model: type[BaseModel]) -> ConfigError:
    """A misspelled key explains a missing one."""
    error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = "".join(f" {part + 1}" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] == "extra_forbidden":
        for part in error["loc"][:-1]:
            fields = {field.alias or name: field for name, field in model.model_fields.items()}
            if part in fields:
                model = next(_sections_in(fields[str(part)].annotation), model)
        known = [field.alias or name for name, field in model.model_fields.items()]
        return ConfigError("unknown key", suggest(str(error["loc"][-1]), known), key)
    plainer = {"missing": "is missing", "model_type": "should be a table"}
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return ConfigError(plainer.get(error["type"], cause), key=key)


def _sections_in(kind: Any) -> Iterator[type[BaseModel]]:
    for inner in get_args(kind):
        yield from _sections_in(inner)
    if not get_args(kind) and isinstance(kind, type) and issubclass(kind, BaseModel):
        yield kind


def _check_files(rig: Rig) -> None:
    firmware = {"uno.firmware": rig.uno.firmware, "cortex-m3.firmware": rig.cortex_m3.firmware}
    for key, file in {"site": rig.site, **firmware}.items():
        if file and not file.is_file():
            raise ConfigError(f"there is no file {file}", key=key)
        if file and key in firmware and not file.read_bytes().startswith(b"\x7fELF"):
            raise ConfigError(f"{file} is not an ELF file", key=key)


def _serial_source(settings: Settings, name: str | None) -> tuple[str, int]:
    bauds = {name: source.baud for name, source in settings.sources.items() if isinstance(source, SerialSource)}
    if name is None and len(bauds) == 1:
        (name,) = bauds
    if name is None or name not in bauds:
        raise ConfigError("should name a serial source of the site", suggest(name or "", bauds), "source")
    return name, bauds[name]


def _recorded(name: str, recording: Recording) -> Signal:
    key = f"signals.{name}.file"
    try:
        samples = np.array([int(word) for word in recording.file.read_text("utf-8-sig").split()], np.int16)
    except OSError as error:
        raise ConfigError(f"{recording.file} cannot be read: {error.strerror}", key=key) from None
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"should hold a 16-bit integer a line: {error}", key=key) from None
    if not 0 < len(samples) <= MAX_SAMPLES:
        raise ConfigError(f"should hold from 1 to {MAX_SAMPLES:,} samples", key=key)
    return Signal(samples, recording.rate)


def _check_steps(key: str, steps: list[Step], faults: set[str], site: Settings, stimuli: list[str] | None) -> set[str]:
    """Gives the faults that are in force after them."""
    faults = set(faults)
    for number, step in enumerate(steps, 1):
        at = f"{key} {number}"
        if step.stimulus is not None and stimuli is not None and step.stimulus not in stimuli:
            raise ConfigError(
                f"there is no signal `{step.stimulus}`", suggest(step.stimulus, stimuli), f"{at}.stimulus"
            )
        if step.fault in faults - {"noise"}:
            raise ConfigError(f"`{step.fault}` is in force already", "Mend it first.", f"{at}.fault")
        if step.fault and step.fault != "device-reset":
            faults.add(step.fault)
        if step.mend:
            if step.mend not in faults:
                raise ConfigError(f"`{step.mend}` is not in force", key=f"{at}.mend")
            faults.remove(step.mend)
        if step.post and (stream := step.post.stream) not in site.streams:
            raise ConfigError(f"the site has no stream `{stream}`", suggest(stream, site.streams), f"{at}.post.stream")
        if "gateway-kill" in faults and (step.post or step.round_trip or (step.expect and step.expect.sql)):
            raise ConfigError("needs the gateway, which has been killed", 'Add mend = "gateway-kill".', at)
    return faults
