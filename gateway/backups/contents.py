"""Which files a backup holds, besides the database."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from gateway.backups.archive import CONFIG, DATA, ELSEWHERE
from gateway.config.settings import Settings
from gateway.config.types import paths_in
from gateway.errors import GatewayError
from gateway.store import damage
from gateway.store.database import LOCK

IDENTITY = "peers/identity.json"
# What belongs to one run, or to one copy of the database.
OF_THE_DATABASE = (*damage.DATABASE_FILES, damage.WITNESS, damage.DAMAGE_NOTE, "gateway.running", "gateway.json")
# What a restore replaces whole.
OF_THE_GATEWAY = ("models", "model.key", "alarm-rules.json", "token", "access")

_NEVER_HELD = {*OF_THE_DATABASE, LOCK, damage.RESTORE_NOTE, damage.REPLACED, "peers", "lost+found"}
_DATED_BACKUP = re.compile(r"gateway-\w+-\d{8}T\d{6}Z\.zip")
_SHELF_ATTEMPTS = 20


def is_held(name: str) -> bool:
    """Of a path inside data_dir. The peers' seal and streams vouch for this very disk, so no copy may have them."""
    top = name.partition("/")[0]
    return name == IDENTITY or not (top in _NEVER_HELD or top.startswith("."))


class Contents:
    def __init__(self, settings: Settings, target: Path | None) -> None:
        self.warnings: list[str] = []
        # By their names in the archive.
        self.files: dict[str, Path] = {}
        self._data_dir = data_dir = _plain(settings.data_dir)
        self._target, folder = target and _plain(target), _plain(settings.file.parent)
        named = [_plain(file) for file in (settings.file, *paths_in(settings), *_python_files(settings))]
        self._shelves = sorted(state.parent for state in data_dir.glob("models/*/state.json"))
        for file in self._walk(data_dir):
            name = str(file.relative_to(data_dir))
            if not (file in named and file.is_relative_to(folder)) or name.partition("/")[0] in OF_THE_GATEWAY:
                self._add(DATA + name, file)
        if (data_dir / IDENTITY).exists():
            self._add(DATA + IDENTITY, data_dir / IDENTITY)
        for file in dict.fromkeys(named):
            if not (os.access(file, os.R_OK) and file.is_file()):
                self.warnings.append(f"{file}, which the configuration names, cannot be read and is left out")
            elif file.is_relative_to(folder):
                self._add(CONFIG + str(file.relative_to(folder)), file)
            else:
                self._add(ELSEWHERE + str(file).lstrip("/"), file)

    @property
    def size(self) -> int:
        shelved = [file for shelf in self._shelves for file in shelf.iterdir()]
        return sum(map(damage.size_of, [*self.files.values(), *shelved]))

    def opened(self) -> Iterator[tuple[str, IO[bytes]]]:
        for shelf in self._shelves:
            with ExitStack() as stack:
                for file, content in _open_shelf(shelf, stack).items():
                    yield DATA + str(file.relative_to(self._data_dir)), content
        for name, file in self.files.items():
            try:
                content = file.open("rb")
            except FileNotFoundError:
                self.warnings.append(f"{file} was deleted meanwhile, and is left out")
                continue
            with content:
                yield name, content

    def _add(self, name: str, file: Path) -> None:
        if name.isprintable():
            self.files[name] = file
        else:
            self.warnings.append(f"{str(file)!r} has a name that is not plain text, and is left out")

    def _walk(self, folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            is_backup = path == self._target or _DATED_BACKUP.fullmatch(path.name)
            if is_backup or path in self._shelves or path.name.startswith("."):
                continue
            name = str(path.relative_to(self._data_dir))
            if not is_held(name):
                continue
            if path.is_symlink() and name not in OF_THE_GATEWAY:
                self.warnings.append(f"{path} is a link, and is left out")
            elif path.is_dir():
                yield from self._walk(path)
            elif path.is_file():
                yield path


def _open_shelf(shelf: Path, stack: ExitStack) -> dict[Path, IO[bytes]]:
    """A bundle is deleted only after the state has been replaced, and an open file outlives its name."""
    state_file = shelf / "state.json"
    for _ in range(_SHELF_ATTEMPTS):
        with ExitStack() as attempt, suppress(FileNotFoundError):
            state = attempt.enter_context(state_file.open("rb"))
            files = {file: attempt.enter_context(file.open("rb")) for file in sorted(shelf.glob("*.bundle"))}
            if os.path.samestat(os.fstat(state.fileno()), state_file.stat()):
                stack.push(attempt.pop_all())
                return {state_file: state, **files}
    raise GatewayError(f"{shelf} kept changing while it was read\n  Try again.")


def _plain(path: Path) -> Path:
    """With no `..`, and links as they are."""
    return Path(os.path.normpath(path.absolute()))


def _python_files(settings: Settings) -> Iterator[Path]:
    """Procedures, and the modules beside them, which they may import."""
    for pipeline in settings.pipelines.values():
        name = (pipeline.procedure or "").strip().rpartition(":")[0]
        if name.endswith(".py") and "\n" not in name:
            yield (file := settings.file.parent / name)
            yield from sorted(file.parent.glob("*.py"))
