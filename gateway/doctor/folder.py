"""Whether data_dir and what is in it can be used, and whether the service sees the files that are named."""

import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from gateway.config import packaged
from gateway.config.settings import Settings
from gateway.config.types import paths_in
from gateway.doctor import advice
from gateway.doctor.advice import quoted, user_name
from gateway.doctor.finding import Check, Finding, Topic
from gateway.store.damage import DATABASE_FILES
from gateway.store.database import LOCK

_TOPIC, _SANDBOX = Topic("disk", "data_dir"), Topic("disk", "sandbox")
# A folder drain inside it may hold any number.
_MOST_FILES = 20_000
_NAMES_SHOWN = 3
_READ_WRITE = os.R_OK | os.W_OK


def checks(settings: Settings) -> Iterator[Check]:
    yield Check(_TOPIC, lambda: [_judge_folder(settings) or _judge_files(settings)])
    if hidden := packaged.hidden(settings.file, paths_in(settings)):
        yield Check(_SANDBOX, lambda: [_SANDBOX.warning(*hidden)])


def _judge_folder(settings: Settings) -> Finding | None:
    """None if it is there to be written to."""
    folder, me = settings.data_dir, user_name()
    if closed := advice.closed_folder(folder):
        return _TOPIC.problem(f"{me} cannot reach {folder}", advice.to_enter(closed))
    there = advice.nearest(folder)
    if not there.is_dir():
        return _TOPIC.problem(f"{there} is not a folder", "Move it away, or set another `data_dir`.")
    if there != folder and folder.is_symlink():
        return _TOPIC.problem(f"{folder} is a link that leads nowhere", "Mount its disk, or mend the link.")
    if advice.is_read_only(there):
        fix = "Mount it for writing, or set another `data_dir`. If it became so by itself, see `dmesg` for disk errors."
        return _TOPIC.problem(f"{folder} is on a read-only filesystem", fix)
    if there != folder:
        if os.access(there, os.W_OK | os.X_OK):
            return _TOPIC.ok(f"{folder} will be made at the first start")
        return _TOPIC.problem(f"there is no {folder}, and {me} cannot make it", f"Run {advice.to_make(folder)}.")
    if os.access(folder, _READ_WRITE | os.X_OK):
        return None
    owner = folder.stat().st_uid
    if owner == os.geteuid():
        return _TOPIC.problem(f"{me} cannot write to {folder}", f"Run `chmod u+rwx {quoted(folder)}`.")
    fix = f"If the gateway runs as {me}, run {_hand_over(folder, me)}. Otherwise run {_as_user(settings, owner)}."
    return _TOPIC.problem(f"{me} cannot write to {folder}, which belongs to {user_name(owner)}", fix)


def _judge_files(settings: Settings) -> Finding:
    folder = settings.data_dir
    # Root can use any file, but a gateway that runs as the folder's owner cannot.
    uid = os.geteuid() or folder.stat().st_uid
    user = user_name(uid)
    strays = {path: found for path, found in islice(_walk(folder), _MOST_FILES) if uid and found.st_uid != uid}
    if strays:
        unusable = [path for path, found in strays.items() if not _is_open_to_user(path, found)]
        paths = unusable or list(strays)
        names = ", ".join(str(path.relative_to(folder)) for path in paths[:_NAMES_SHOWN])
        names += f" and {len(paths) - _NAMES_SHOWN:,} more" * (len(paths) > _NAMES_SHOWN)
        owners = " or ".join(sorted({user_name(strays[path].st_uid) for path in paths}))
        found = f"{folder} holds files of {owners}{f', which {user} cannot write to' * bool(unusable)}: {names}"
        fix = f"Run {_hand_over(folder, user)}, and from now on run the gateway's commands as {user}."
        return (_TOPIC.problem if unusable else _TOPIC.warning)(found, fix)
    for file in (folder / name for name in (*DATABASE_FILES, LOCK)):
        if file.exists() and not os.access(file, _READ_WRITE):
            return _TOPIC.problem(f"{user} cannot write to {file}", f"Run `chmod u+rw {quoted(file)}`.")
    if uid != os.geteuid():
        found = f"{folder} belongs to {user}, but permissions were judged as root"
        return _TOPIC.warning(found, f"Run {_as_user(settings, uid)}.")
    if folder.stat().st_mode & stat.S_IWOTH:
        return _TOPIC.warning(f"every user can write to {folder}", f"Run `sudo chmod o-rwx {quoted(folder)}`.")
    return _TOPIC.ok(f"{user} can write to {folder}")


def _walk(top: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The nearest first. No file is opened."""
    folders = deque([top])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name != "lost+found" and not entry.is_symlink():
                        yield Path(entry.path), entry.stat()
                        folders.extend([Path(entry.path)] * entry.is_dir())


def _is_open_to_user(path: Path, found: os.stat_result) -> bool:
    return os.access(path, _READ_WRITE) if os.geteuid() else bool(found.st_mode & stat.S_IWOTH)


def _hand_over(folder: Path, user: str) -> str:
    # The slash makes it follow a data_dir that is a link.
    return f"`sudo chown -R {user} {quoted(f'{folder}/')}`"


def _as_user(settings: Settings, uid: int) -> str:
    return f"`sudo {f'-u {user_name(uid)} ' * bool(uid)}{advice.command(settings, 'doctor')}`"
