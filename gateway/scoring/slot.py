"""The place in a pipeline where one version of a model or another scores."""

from dataclasses import dataclass, field
from mmap import mmap
from typing import TYPE_CHECKING

import msgspec

from gateway.values import Columns

if TYPE_CHECKING:
    from gateway.bundles.format import Bundle, Manifest
    from gateway.scoring.model import Model


@dataclass(frozen=True, eq=False)
class Version:
    label: str
    model: "Model"
    manifest: "Manifest"


class Needs(msgspec.Struct):
    """What any version must fit."""

    outputs: Columns
    # Whether it may give further outputs, which are left out.
    allows_more: bool = False
    # For each pipeline that uses it, the columns that come before the model.
    offered: dict[str, Columns] = {}


class Comparison(msgspec.Struct):
    """Sums over the rows that two versions have both been given."""

    rows: int = 0
    # Rows that the old one answered and the new one did not.
    errors: int = 0
    runs: int = 0
    slow_runs: int = 0
    new_seconds: float = 0
    old_seconds: float = 0
    # Rows for which an alarm's condition was tried; and those for which it held.
    judged: int = 0
    new_alarms: int = 0
    old_alarms: int = 0
    both_alarms: int = 0
    # Of the first output that is a number, over the rows that both answered.
    compared: int = 0
    new_total: float = 0
    old_total: float = 0
    difference: float = 0

    def add(self, other: "Comparison") -> None:
        for name, more in zip(self.__struct_fields__, msgspec.structs.astuple(other), strict=True):
            setattr(self, name, getattr(self, name) + more)


@dataclass(eq=False)
class Trial:
    """Both versions score every row. The new one decides a `share` of them: none in shadow, and all on probation."""

    new: Version
    old: Version | None
    share: float
    # Microseconds a row.
    latency_limit: int
    so_far: Comparison = field(default_factory=Comparison)
    last_error: str = ""
    has_hung: bool = False
    # Only the old version is called from now on.
    is_stopped: bool = False
    # Its first byte is set while the new version runs, for the next start to see.
    note: mmap | bytearray = field(default_factory=lambda: bytearray(1))


@dataclass(eq=False)
class Slot:
    name: str
    # None until one is trained.
    live: Version | None
    outputs: Columns
    trial: Trial | None = None
    # Whether something wants to see the rows that it scores.
    is_watched: bool = False
    offered: dict[str, Columns] = field(default_factory=dict)
    # The configured file's digest and content, if the shelf does not have it yet.
    fresh_file: "tuple[str, Bundle] | None" = None


def misfit(model: "Model", needs: Needs) -> str | None:
    """Why the model cannot take this place."""
    for pipeline, columns in needs.offered.items():
        for name in model.inputs:
            if name not in columns:
                return f"it takes `{name}`, which pipeline `{pipeline}` does not select"
            if columns[name] == "floats" or (columns[name] == "text" and name not in model.text_inputs):
                return f"it takes a number for `{name}`, which in pipeline `{pipeline}` is {columns[name]}"
    for name, kind in needs.outputs.items():
        if model.outputs.get(name) != kind:
            given = ", ".join(f"`{each}` ({its_kind})" for each, its_kind in model.outputs.items())
            return f"it should give `{name}` ({kind}), and gives {given[:300]}"
    if not needs.allows_more and (more := [name for name in model.outputs if name not in needs.outputs]):
        return f"it also gives `{more[0]}`, which would add a column\n  List those that are wanted in `outputs`."
    return None
