"""Each module here is a target, named after its file: `run(data)` and `seeds()`, as `Target` describes."""

import importlib
import pkgutil
from collections.abc import Iterable
from typing import Protocol, cast


class Target(Protocol):
    def run(self, data: bytes) -> None:
        """Raises on a crash or a broken invariant. The same bytes must always do the same."""

    def seeds(self) -> Iterable[bytes]:
        """Mostly valid inputs, from which the others are bred."""


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))


def load(name: str) -> Target:
    return cast(Target, importlib.import_module(f"{__name__}.{name}"))
