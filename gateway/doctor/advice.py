"""The commands that fixes name, which differ on the packaged site."""

import grp
import os
import pwd
import shlex
from pathlib import Path

from gateway.config.load import DEFAULT_FILES
from gateway.config.packaged import CONFIG_FILE, UNIT
from gateway.config.settings import Settings

PACKAGED_FOLDER = CONFIG_FILE.parent


def is_packaged(settings: Settings) -> bool:
    return Path(os.path.normpath(settings.file.absolute())).is_relative_to(PACKAGED_FOLDER)


def command(settings: Settings, words: str) -> str:
    option = "" if settings.file in DEFAULT_FILES else f" -c {quoted(settings.file)}"
    return f"gateway {words}{option}"


def restart(settings: Settings) -> str:
    return f"run `sudo systemctl restart {UNIT}`" if is_packaged(settings) else "restart the gateway"


def its_log(settings: Settings) -> str:
    return f"`journalctl -u {UNIT}`" if is_packaged(settings) else "the gateway's log"


def quoted(path: Path | str) -> str:
    return shlex.quote(str(path))


def user_name(uid: int | None = None) -> str:
    """By default, the user as whom permissions are judged."""
    uid = os.geteuid() if uid is None else uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


def nearest(path: Path) -> Path:
    """The path, or else the first folder above it that can be seen."""
    return next(each for each in (path, *path.absolute().parents) if os.access(each, os.F_OK))


def closed_folder(path: Path) -> Path | None:
    """The folder above it that this user may not enter."""
    above = nearest(path)
    return above if above != path and above.is_dir() and not os.access(above, os.X_OK) else None


def to_enter(folder: Path) -> str:
    return f"Let {user_name()} enter {folder}, as with `sudo chmod o+x {quoted(folder)}`, or use a path outside it."


def to_read(file: Path, key: str) -> str:
    """For a file that cannot be opened."""
    if folder := closed_folder(file):
        return to_enter(folder)
    if not file.is_file():
        return f"Put the file there, or correct `{key}`. A path is relative to the configuration file."
    group, path = group_name(os.getegid()), quoted(file)
    return f"Let {user_name()} read it: `sudo chgrp {group} {path} && sudo chmod g+r {path}`."


def to_make(folder: Path) -> str:
    return f"`sudo install -d -m 750 -o {user_name()} {quoted(folder)}`"


def is_read_only(path: Path) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
