"""The files that a path, a folder or a pattern names, and what their paths say about their rows."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gateway.errors import ConfigError, GatewayError

_WILDCARD = re.compile(r"(\{\w+\}|\*\*/|\*|\?)")
_AS_REGEX = {"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# What Spark, Hadoop, editors, file managers and filesystems leave beside the data.
_NOT_DATA = re.compile(
    r"[._][^=]*|\..*|~\$.*|.*(~|\.(crc|tmp|bak|md)|_\$folder\$)|readme(\.\w+)?|thumbs\.db|desktop\.ini|lost\+found",
    re.IGNORECASE,
)


def captured_names(pattern: str) -> list[str]:
    return [] if _is_literal(pattern) else [part[1:-1] for part in _WILDCARD.findall(pattern) if part[0] == "{"]


def find_files(pattern: str) -> list[tuple[Path, dict[str, str]]]:
    """Each with the values of the pattern's `{captures}`. A folder stands for all that is in it."""
    try:
        return _find_files(pattern)
    except OSError as error:
        fix = "\n  Run this with sudo, or as a user who can read it." * isinstance(error, PermissionError)
        raise GatewayError(f"{error.filename} cannot be read: {error.strerror}{fix}") from None


def _find_files(pattern: str) -> list[tuple[Path, dict[str, str]]]:
    path = Path(pattern).expanduser()
    if path.is_file():
        return [(path, {})]
    if not pattern:
        raise ConfigError("a path is missing after =")
    parts = [str(path)] if path.is_dir() else _WILDCARD.split(str(path))
    wildcards = "".join(glob.escape(p) if at % 2 == 0 else p if p in _AS_REGEX else "*" for at, p in enumerate(parts))
    regex = re.compile("".join(_AS_REGEX.get(p, "([^/]+)") if at % 2 else re.escape(p) for at, p in enumerate(parts)))
    names, written, found = captured_names(pattern), set(path.parts), {}
    _try_folders(Path(wildcards), written)
    for name in _glob(wildcards):
        if match := regex.fullmatch(name):
            for file in _files_at(Path(name), written):
                found[file] = dict(zip(names, match.groups(), strict=True))
    if not found:
        raise ConfigError(f"no file matches {pattern}")
    return sorted(found.items(), key=lambda pair: _natural(str(pair[0])))


def partition_of(path: Path) -> dict[str, str | None]:
    """The keys and values of the folders that are named as Hive does it: `date=2024-05-09`."""
    pairs = (folder.partition("=") for folder in path.parent.parts)
    return {
        unquote(key): None if value in ("", _NULL_PARTITION) else unquote(value)
        for key, has_equals, value in pairs
        if key and has_equals
    }


def _is_literal(pattern: str) -> bool:
    return os.path.exists(Path(pattern).expanduser())  # noqa: PTH110 - Path.exists raises in a closed folder


def _glob(wildcards: str) -> list[str]:
    return glob.glob(wildcards, recursive=True)  # noqa: PTH207 - the pattern may be absolute


def _is_data(path: Path, written: set[str]) -> bool:
    return not any(_NOT_DATA.fullmatch(part) for part in set(path.parts) - written)


def _try_folders(wildcards: Path, written: set[str]) -> None:
    """glob passes over a folder that it may not read, which would leave rows out without a word."""
    for step in (wildcards, *wildcards.parents):
        if glob.has_magic(str(step)):
            for folder in map(Path, _glob(f"{step.parent}/")):
                if _is_data(folder, written):
                    os.scandir(folder).close()


def _files_at(path: Path, written: set[str]) -> Iterator[Path]:
    if not _is_data(path, written):
        return
    if path.is_file():
        yield path
    elif path.is_dir():
        for each in path.iterdir():
            if not (each.is_symlink() and each.is_dir()):
                yield from _files_at(each, written)


def _natural(name: str) -> list[Any]:
    """2.csv before 10.csv."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]
