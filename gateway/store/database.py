"""Opening the database. One connection does every write and every checkpoint.

Before SQLite 3.51.3, a write and a checkpoint on separate connections can race and lose commits.
"""

import fcntl
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from gateway.errors import GatewayError
from gateway.store import damage
from gateway.store.damage import Damaged
from gateway.store.files import make_folder, write_durably
from gateway.store.migrations import APPLICATION_ID, format_version, migrate

log = logging.getLogger(__name__)

WAL_SIZE_AT_REST = 24 * 2**20
LARGEST_VALUE = 128 * 2**20
# A checkpoint holds up the events behind it. At this spacing they are well under 1 in 100.
PAGES_PER_CHECKPOINT = 4_000
_CACHE_KIB = 4_096
LOCK = "gateway.lock"

# The folders that this process has locked.
_locked: set[Path] = set()
_inspected: set[Path] = set()


@contextmanager
def claim(data_dir: Path) -> Iterator[None]:
    """Lock the folder, and refuse it if it is damaged. Damage that is found inside leaves a note for the next start."""
    with locked(data_dir):
        try:
            damage.refuse_if_noted(data_dir)
            if not damage.size_of(data_dir / damage.DATABASE) and damage.has_run(data_dir) and _has_peers(data_dir):
                log.warning("the database is gone: replicated tables will come from the peers, and all else is lost")
                names = [*damage.DATABASE_FILES, damage.WITNESS]
                damage.move_aside(data_dir, names, damage.new_aside_folder(data_dir))
            examine(data_dir)
        except OSError as error:
            raise GatewayError(f"cannot use {error.filename}: {error.strerror}\n  Check its owner.") from None
        try:
            yield
        except Damaged as found:
            damage.leave_note(data_dir, found)
            raise


def _has_peers(data_dir: Path) -> bool:
    from gateway.peers.identity import read_identity

    identity = read_identity(data_dir)
    return bool(identity and not identity.me.is_removed and any(not each.is_removed for each in identity.others))


def examine(data_dir: Path) -> None:
    """The quick checks, which change neither the database nor its log. Nobody may have the database open."""
    damage.refuse_if_broken(data_dir)
    path = data_dir / damage.DATABASE
    if not (damage.size_of(path) and damage.has_run(data_dir)):
        return
    is_short = damage.is_cut_short(path)
    if is_short and not damage.size_of(data_dir / damage.LOG):
        raise Damaged(path, "it has been cut short")
    with explained(path), closing(sqlite3.connect(reader_uri(path), uri=True)) as db:
        is_witnessed = (data_dir / damage.WITNESS).exists()
        if is_witnessed and db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise Damaged(path, "it does not hold the data of the gateway that has run here")
        _check_format(db, path)
        if is_short and first_fault(db, "quick_check"):
            raise Damaged(path, "it has been cut short")


def first_fault(db: sqlite3.Connection, check: str = "integrity_check") -> str | None:
    """Reads the whole database. Only `integrity_check` also compares indexes with their tables."""
    from gateway.sql.functions import add_functions

    add_functions(db)  # for generated columns
    try:
        # What a peer has committed stands, whatever our CHECK says.
        db.execute("PRAGMA ignore_check_constraints = ON")
        verdict: str = db.execute(f"PRAGMA {check}(1)").fetchone()[0]
    except sqlite3.Error as error:
        if not _is_damage(error):
            raise
        return str(error)
    return None if verdict == "ok" else verdict.splitlines()[-1]


@contextmanager
def locked(data_dir: Path, fix: str = "Stop it, or set another data_dir.") -> Iterator[None]:
    """Make the folder if need be, and be its only daemon. The kernel frees the lock however we end."""
    try:
        make_folder(data_dir)
        lock = (data_dir / LOCK).open("a+")
    except OSError as error:
        raise GatewayError(f"cannot write to {data_dir}: {error.strerror}\n  Check data_dir and its owner.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise GatewayError(
                f"another gateway (process {lock.read().strip()}) is already running on {data_dir}\n  {fix}"
            ) from None
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        _locked.add(data_dir)
        try:
            yield
        finally:
            _locked.discard(data_dir)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the database's failures into words for the operator."""
    try:
        yield
    except sqlite3.Error as error:
        if _is_damage(error):
            raise Damaged(path, str(error)) from None
        advice = "Check the disk, its free space and the folder's owner. Nothing acknowledged was given up."
        raise GatewayError(f"{path}: {error}\n  {advice}") from None


def _is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, Damaged) or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def writing(path: Path) -> Iterator[sqlite3.Connection]:
    """The writer of a claimed folder."""
    with closing(open_writer(path)) as db:
        if not (witness := path.with_name(damage.WITNESS)).exists():
            (gateway_id,) = db.execute("SELECT value FROM _meta WHERE key = 'gateway_id'").fetchone()
            with suppress(OSError):  # a full disk must not stop the start
                write_durably(witness, f"{gateway_id}\n".encode())
        try:
            yield db
        except (sqlite3.Error, Damaged) as error:
            if _is_damage(error):
                _close_without_checkpoint(db, path)
            raise


def _close_without_checkpoint(db: sqlite3.Connection, path: Path) -> None:
    """The last connection to close copies the log into the file and deletes it, unless it is read-only."""
    with closing(sqlite3.connect(reader_uri(path), uri=True)) as last:
        with suppress(sqlite3.Error):
            last.execute("PRAGMA user_version")
        db.close()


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
    with suppress(OSError), path.with_name(path.name + "-wal").open("r+b", buffering=0) as wal:
        if shutil.disk_usage(path).free > 16 * size:
            while (at := wal.seek(0, os.SEEK_END)) < size:
                wal.write(bytes(4_096 - at % 4_096))
            os.fsync(wal.fileno())


def reader_uri(path: Path) -> str:
    return f"{path.absolute().as_uri()}?mode=ro"


@contextmanager
def inspecting(path: Path) -> Iterator[sqlite3.Connection | None]:
    """A read-only connection, or None if no gateway has run there yet."""
    # Opening an empty file would delete its log, and opening one whose log is lost would hide that.
    try:
        is_there = damage.size_of(path) > 0
        if is_there and path.parent not in _locked and _may_look_at_log(path):
            damage.refuse_if_log_is_lost(path.parent)
    except OSError as error:
        raise GatewayError(f"cannot read {error.filename}: {error.strerror}\n  Run this as its owner.") from None
    if not is_there:
        yield None
        return
    with explained(path), closing(sqlite3.connect(reader_uri(path), uri=True)) as db:
        yield db if _check_format(db, path) else None


def _may_look_at_log(path: Path) -> bool:
    """Not while it is being written, nor once we may have it open: closing its index would drop SQLite's locks."""
    is_first = path not in _inspected
    _inspected.add(path)
    if not path.with_name(damage.LOG).exists():
        return True
    if is_first:
        with suppress(OSError), (path.parent / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    return False


def _check_format(db: sqlite3.Connection, path: Path) -> int:
    try:
        return format_version(db)
    except GatewayError as error:
        raise GatewayError(f"{path}: {error}") from None
