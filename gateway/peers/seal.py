"""Telling a restart from a restore or a clone. A copy of a disk holds a share that the original may have spent."""

import hashlib
import os
import sqlite3
import struct
from contextlib import suppress
from pathlib import Path

import msgspec

from gateway.core.meta import read_meta, write_meta
from gateway.store.files import make_folder, write_durably

_MACHINE_FILES = ("/etc/machine-id", "/proc/device-tree/serial-number")
_DOT = struct.Struct(">QQ")
_TEXT = b"The gateway tells by this file whether its folder is a copy.\n"


class _Print(msgspec.Struct):
    # No copy of a file can be given these.
    inode: int
    changed: int
    machine: str
    # Of the network cards. An image of a whole disk differs from its original in these alone.
    cards: set[str]
    progress_inode: int = 0


class Seal:
    def __init__(self, folder: Path) -> None:
        self._file, self._progress_file = folder / "seal", folder / "progress"
        make_folder(folder)
        if not self._file.exists():
            write_durably(self._file, _TEXT)
        self._progress = os.open(self._progress_file, os.O_RDWR | os.O_CREAT, 0o600)

    def breach(self, db: sqlite3.Connection) -> str | None:
        """Why the database may not be the one that last ran as this member."""
        now, stored = self._print(), read_meta(db, "seal")
        was = msgspec.json.decode(stored, type=_Print) if stored else now
        if was.machine != now.machine or (was.cards and now.cards and not was.cards & now.cards):
            return "its data comes from another machine"
        # rsync leaves the seal alone, as it has not changed. It replaces the progress, or sets its time back.
        progress = os.fstat(self._progress)
        is_replaced = was.progress_inode != now.progress_inode or progress.st_mtime_ns != progress.st_ctime_ns
        if is_replaced or (was.inode, was.changed) != (now.inode, now.changed):
            return "its data folder was copied or restored"
        origin, number = _DOT.unpack(os.pread(self._progress, _DOT.size, 0).ljust(_DOT.size, b"\0"))
        query = "SELECT max(number) FROM _mesh_origins WHERE origin = ?"
        if (db.execute(query, (origin % 2**63,)).fetchone()[0] or 0) < number:
            return "its database is older than the one that last ran here"
        return None

    def renew(self, db: sqlite3.Connection) -> None:
        """No database that was sealed before fits any more, however often it is restored."""
        write_durably(self._file, _TEXT)
        os.pwrite(self._progress, _DOT.pack(0, 0), 0)
        os.fsync(self._progress)
        self.stamp(db)

    def stamp(self, db: sqlite3.Connection) -> None:
        write_meta(db, "seal", msgspec.json.encode(self._print()).decode())

    def note_progress(self, origin: int, number: int) -> None:
        """It needs no sync: after a power cut it lags, which only makes it miss a restore that peers will tell of."""
        with suppress(OSError):
            os.pwrite(self._progress, _DOT.pack(origin, number), 0)

    def close(self) -> None:
        os.close(self._progress)

    def _print(self) -> _Print:
        status = self._file.stat()
        cards = {_digest(device.parent / "address") for device in Path("/sys/class/net").glob("*/device")}
        machine = _digest(*map(Path, _MACHINE_FILES))
        return _Print(status.st_ino, status.st_ctime_ns, machine, cards, os.fstat(self._progress).st_ino)


def _digest(*files: Path) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for file in files:
        with suppress(OSError):
            digest.update(file.read_bytes())
    return digest.hexdigest()
