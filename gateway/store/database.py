"""Opening the database. One connection does every write and every checkpoint.

Before SQLite 3.51.3, a write and a checkpoint on separate connections can race and lose commits.
"""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from gateway.errors import GatewayError
from gateway.store.files import make_folder
from gateway.store.migrations import format_version, migrate

WAL_SIZE_AT_REST = 64 * 2**20
LARGEST_VALUE = 128 * 2**20
# A checkpoint holds up the events behind it. At this spacing they are well under 1 in 100.
PAGES_PER_CHECKPOINT = 4_000
_CACHE_KIB = 4_096


@contextmanager
def claim(data_dir: Path) -> Iterator[None]:
    """Make the folder if need be, and be its only daemon. The kernel frees the lock however we end."""
    try:
        make_folder(data_dir)
        lock = (data_dir / "gateway.lock").open("a+")
    except OSError as error:
        raise GatewayError(f"cannot write to {data_dir}: {error.strerror}\n  Check data_dir and its owner.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise GatewayError(
                f"another gateway (process {lock.read().strip()}) is already running on {data_dir}\n"
                "  Stop it, or set another data_dir."
            ) from None
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        yield


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the database's failures into words for the operator."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        advice = "Check the disk, its free space and the folder's owner. Nothing acknowledged was given up."
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            advice = (
                "The file is damaged, and was left as it is. Restore a copy, or move the folder away to start empty."
            )
        raise GatewayError(f"{path}: {error}\n  {advice}") from None


def open_writer(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False, cached_statements=512)
    try:
        _check_format(db, path)
        if db.execute("PRAGMA journal_mode = WAL").fetchone()[0] != "wal":
            raise GatewayError(f"{path}: its filesystem cannot hold a write-ahead log\n  Use a local disk.")
        db.execute("PRAGMA synchronous = FULL")
        db.execute(f"PRAGMA journal_size_limit = {WAL_SIZE_AT_REST}")
        db.execute(f"PRAGMA wal_autocheckpoint = {PAGES_PER_CHECKPOINT}")
        db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        db.execute("PRAGMA temp_store = MEMORY")
        # Debian builds SQLite to overwrite every freed page, which doubles the wear of deleting.
        db.execute("PRAGMA secure_delete = FAST")
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LARGEST_VALUE)
        migrate(db)
    except BaseException:
        db.close()
        raise
    return db


def lay_out_log(path: Path) -> None:
    """Give the write-ahead log its working size now, if there is room: a sync that grows a file is much slower.

    SQLite ignores the zeros, whose checksums are wrong, and holds no lock on this file for us to disturb.
    """
    size = PAGES_PER_CHECKPOINT * (4_096 + 24)
    with suppress(OSError), path.with_name(path.name + "-wal").open("r+b", buffering=0) as log:
        if shutil.disk_usage(path).free > 16 * size:
            while (at := log.seek(0, os.SEEK_END)) < size:
                log.write(bytes(4_096 - at % 4_096))
            os.fsync(log.fileno())


def reader_uri(path: Path) -> str:
    return f"{path.absolute().as_uri()}?mode=ro"


@contextmanager
def inspecting(path: Path) -> Iterator[sqlite3.Connection | None]:
    """A read-only connection, or None if no gateway has run there yet."""
    if not path.exists():
        yield None
        return
    with explained(path), closing(sqlite3.connect(reader_uri(path), uri=True)) as db:
        yield db if _check_format(db, path) else None


def _check_format(db: sqlite3.Connection, path: Path) -> int:
    try:
        return format_version(db)
    except GatewayError as error:
        raise GatewayError(f"{path}: {error}") from None
