"""Telling that a data folder must not be started from, before SQLite changes anything in it.

SQLite takes a missing or empty file for a new database, deletes the log of an empty one, and cannot miss a lost log.
"""

import struct
import time
from contextlib import suppress
from pathlib import Path

from gateway.errors import GatewayError
from gateway.store.files import make_folder, sync_folder, write_durably

DATABASE, LOG, LOG_INDEX = "gateway.db", "gateway.db-wal", "gateway.db-shm"
DATABASE_FILES = (DATABASE, LOG, LOG_INDEX, "gateway.db-journal")
# It holds the gateway's id, and shows that there has been a database.
WITNESS = "gateway.id"
DAMAGE_NOTE, RESTORE_NOTE = "gateway.damaged", "gateway.restoring"
REPLACED = "replaced"

_ADVICE = (
    "Nothing was deleted. Check the disk, and then choose:\n"
    "    gateway restore FILE       go back to a backup\n"
    "    gateway restore --as-is    go on with what can still be read\n"
    "    gateway restore --empty    set the database aside, and start with no data"
)
_MAGIC = b"SQLite format 3\0"
# Of the database: the page size, and the count of pages.
_HEADER = struct.Struct(">16xH10xI")
# Of the log's index: the page size, the committed frames, the log's salt, the frames copied back.
_INDEX = struct.Struct("=14xHI12x8s56xI")
_LOG_HEADER_SIZE, _FRAME_HEADER_SIZE = 32, 24


class Damaged(GatewayError):
    """Starting again cannot help: the operator has to choose (exit status 3 from `gateway run`)."""

    def __init__(self, path: Path, cause: str, advice: str = _ADVICE) -> None:
        super().__init__(f"{path} is damaged: {cause}\n  {advice}")
        self.cause = cause


def refuse_if_noted(data_dir: Path) -> None:
    if (data_dir / RESTORE_NOTE).exists():
        raise Damaged(data_dir, "a restore was interrupted", "Run the same `gateway restore` again.")
    with suppress(FileNotFoundError):
        cause = (data_dir / DAMAGE_NOTE).read_text(errors="replace").strip()
        raise Damaged(data_dir / DATABASE, cause or "an earlier run found it so")


def leave_note(data_dir: Path, damage: Damaged) -> None:
    note, when = data_dir / DAMAGE_NOTE, time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    try:
        write_durably(note, f"{damage.cause}, as found at {when}\n".encode())
    except OSError:
        with suppress(OSError):
            note.touch()  # a full disk may still take an empty file


def size_of(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def has_run(data_dir: Path) -> bool:
    return (data_dir / WITNESS).exists() or size_of(data_dir / LOG) > 0


def refuse_if_broken(data_dir: Path) -> None:
    """This process must not have the database open: closing any other handle on its files drops SQLite's locks."""
    path = data_dir / DATABASE
    if not size_of(path):
        if has_run(data_dir):
            raise Damaged(path, f"it is {'empty' if path.exists() else 'missing'}, though a gateway has run here")
        return
    # A power cut in the very first write leaves a journal, with which SQLite undoes it.
    if _head(path, len(_MAGIC)) != _MAGIC and (has_run(data_dir) or not size_of(data_dir / DATABASE_FILES[-1])):
        raise Damaged(path, "its header has been overwritten")
    refuse_if_log_is_lost(data_dir)


def refuse_if_log_is_lost(data_dir: Path) -> None:
    """After a crash, the log's index says what the log held. The next connection resets it."""
    index = _head(data_dir / LOG_INDEX, _INDEX.size)
    if len(index) < _INDEX.size:
        return
    page_size, frames, salt, copied = _INDEX.unpack(index)
    log = data_dir / LOG
    # After a power cut the index may be that of an earlier log, with another salt.
    is_short = size_of(log) < _LOG_HEADER_SIZE + frames * (_FRAME_HEADER_SIZE + page_size)
    if frames > copied and (not log.exists() or (is_short and _head(log, 24)[16:] == salt)):
        fate = "cut short" if log.exists() else "missing"
        raise Damaged(data_dir / DATABASE, f"{LOG}, which held its latest commits, is {fate}")


def is_cut_short(path: Path) -> bool:
    """It is sound even so if a checkpoint was interrupted, and the rest is in the log."""
    if len(header := _head(path, _HEADER.size)) < _HEADER.size:
        return True
    page_size, pages = _HEADER.unpack(header)
    return bool(size_of(path) < page_size * pages)


def new_aside_folder(data_dir: Path) -> Path:
    """Where files go that are replaced. It is not made yet."""
    folder = data_dir / REPLACED / time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    return _unused(folder)


def move_aside(data_dir: Path, names: list[str], folder: Path) -> None:
    """In order, and durably. It overwrites nothing."""
    for name in names:
        if (file := data_dir / name).exists() or file.is_symlink():
            make_folder((folder / name).parent)
            file.rename(_unused(folder / name))
            sync_folder((folder / name).parent)
            sync_folder(file.parent)


def _unused(path: Path) -> Path:
    candidate, number = path, 1
    while candidate.exists() or candidate.is_symlink():
        candidate = path.with_name(f"{path.name}.{(number := number + 1)}")
    return candidate


def _head(file: Path, size: int) -> bytes:
    try:
        with file.open("rb") as content:
            return content.read(size)
    except FileNotFoundError:
        return b""
