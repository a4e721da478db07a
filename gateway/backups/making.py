"""Taking a backup. It only ever reads the live database: a second writer or checkpointer can lose commits."""

import os
import sqlite3
import time
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from gateway import __version__
from gateway.backups import archive
from gateway.backups.archive import Manifest, Writer
from gateway.backups.contents import IDENTITY, Contents
from gateway.backups.room import STEP_SIZE, Room, scratch_folder, usual_reserve
from gateway.config.settings import Settings
from gateway.core.meta import read_meta
from gateway.errors import ConfigError, GatewayError
from gateway.peers.identity import read_identity
from gateway.store import damage
from gateway.store.database import explained, first_fault, inspecting
from gateway.store.files import sync_folder
from gateway.store.migrations import format_version
from gateway.times import SECOND, format_time

_DAMAGE_ADVICE = "No backup was made. Keep the earlier ones, check the disks, and see `gateway restore --help`."


@dataclass
class Made:
    manifest: Manifest
    warnings: list[str]
    snapshot_seconds: float
    file: Path | None = None


class _Snapshot(NamedTuple):
    file: Path
    time: int
    seconds: float
    gateway_id: str
    format: int


def back_up(settings: Settings, target: Path, force: bool) -> Made:
    """A folder as the target gets a file with a dated name."""
    try:
        folder = target if target.is_dir() else target.parent
        if not folder.is_dir():
            raise ConfigError(f"there is no folder {folder}", "Make it, or mount its disk.")
        if folder != target:
            _check_target(settings, target, force)
        room = _room(settings, folder)
        with scratch_folder(folder) as scratch:
            draft = scratch / "backup.zip"
            with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:

                def after_step() -> None:
                    out.flush()
                    os.fdatasync(out.fileno())
                    room.require(STEP_SIZE)

                made = _write(settings, Contents(settings, target), scratch, room, out, after_step)
                out.flush()
                os.fsync(out.fileno())
                # So that the check below reads the disk, and not the cache.
                os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with archive.reading(draft) as written:
                for name in written.manifest.files:
                    written.verify(name)
            made.file = folder / _dated_name(made.manifest) if folder == target else target
            _publish(settings, draft, made.file, force)
        return made
    except OSError as error:
        raise _failure(error, target) from None


def back_up_to_stream(settings: Settings, out: IO[bytes]) -> Made:
    """The database's copy is made in data_dir."""
    try:
        _refuse_unless_there(settings)
        with scratch_folder(settings.data_dir) as scratch:
            room = _room(settings, settings.data_dir)
            made = _write(settings, Contents(settings, None), scratch, room, out, out.flush)
        out.flush()
        return made
    except OSError as error:
        raise _failure(error, "standard output") from None


def _failure(error: OSError, target: Path | str) -> GatewayError:
    fix = "\n  Run this as the gateway's user, into a folder that it can write." * isinstance(error, PermissionError)
    return GatewayError(f"no backup was made: {error.filename or target}: {error.strerror}{fix}")


def _check_target(settings: Settings, target: Path, force: bool) -> None:
    place = target.parent.resolve() / target.name
    if place.parent == settings.data_dir.resolve() or place == settings.file.resolve():
        raise ConfigError(f"{target} is among the gateway's own files", "Name a file on another disk.")
    if os.path.lexists(target) and not target.is_file():
        raise ConfigError(f"{target} is not a plain file", "Name a file or a folder, or - for standard output.")
    if target.exists() and not force:
        raise GatewayError(f"{target} exists\n  Choose another name, or add --force.")


def _refuse_unless_there(settings: Settings) -> None:
    damage.refuse_if_noted(settings.data_dir)
    damage.refuse_if_broken(settings.data_dir)
    if not damage.size_of(settings.database):
        raise GatewayError(f"there is no database at {settings.database} yet\n  `gateway run` makes it.")


def _room(settings: Settings, folder: Path) -> Room:
    _refuse_unless_there(settings)
    is_shared = folder.stat().st_dev == settings.database.stat().st_dev
    reserve = max(usual_reserve(folder), settings.disk.reserve or 0) if is_shared else 0
    return Room(folder, reserve, "It needs room for a copy of the database, and for the backup. Use another disk.")


def _write(
    settings: Settings, contents: Contents, scratch: Path, room: Room, out: IO[bytes], after_step: Callable[[], None]
) -> Made:
    member = _member(settings.data_dir)
    snapshot = _snapshot(settings.database, scratch / damage.DATABASE, room, contents.size)
    with zipfile.ZipFile(out, "w") as zipped:
        writer = Writer(zipped, after_step)
        for name, content in contents.opened():
            writer.add(name, content)
        if member != _member(settings.data_dir) or bool(member) != (archive.DATA + IDENTITY in writer.files):
            raise GatewayError("the gateway joined a site meanwhile, so no backup was made\n  Try again.")
        _verify(snapshot.file, settings.database)
        with snapshot.file.open("rb") as content:
            writer.add(archive.DATABASE, content)
        manifest = Manifest(
            kind=archive.KIND,
            format=archive.FORMAT,
            release=__version__,
            time=str(format_time(snapshot.time)),
            gateway_id=snapshot.gateway_id,
            database_format=snapshot.format,
            configuration=settings.file.name,
            files=writer.files,
        )
        writer.finish(manifest)
    snapshot.file.unlink()
    return Made(manifest, contents.warnings, snapshot.seconds)


def _member(data_dir: Path) -> int | None:
    identity = read_identity(data_dir)
    return identity.me.id if identity else None


def _snapshot(database: Path, copy: Path, room: Room, other_bytes: int) -> _Snapshot:
    """Page for page. That is the quickest way, and VACUUM may renumber the rowids by which some tables are ordered."""
    with inspecting(database) as live, copy.open("xb") as copied:
        if live is None:
            raise GatewayError(f"{database} holds nothing yet\n  `gateway run` fills it.")
        taken, began = time.time_ns() // 1_000 // SECOND * SECOND, time.monotonic()
        # Outside a transaction, each of the gateway's commits would make the copy start again.
        live.execute("BEGIN")
        gateway_id, version = str(read_meta(live, "gateway_id")), format_version(live)
        page_size, pages = (live.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_size", "page_count"))
        room.require(page_size * pages + other_bytes + STEP_SIZE)

        def after_step(_: int, pages_left: int, __: int) -> None:
            os.fdatasync(copied.fileno())
            room.require(pages_left * page_size)

        try:
            with closing(sqlite3.connect(f"{copy.absolute().as_uri()}?nolock=1", uri=True)) as target:
                target.execute("PRAGMA journal_mode = OFF")
                live.backup(target, pages=STEP_SIZE // page_size, progress=after_step)
        except sqlite3.OperationalError as error:
            fix = "Check both disks. A FAT32 disk holds no file of over 4 GiB."
            raise GatewayError(f"cannot copy {database} to {copy.parent.parent}: {error}\n  {fix}") from None
    return _Snapshot(copy, taken, time.monotonic() - began, gateway_id, version)


def _verify(copy: Path, database: Path) -> None:
    with explained(copy), closing(sqlite3.connect(f"{copy.absolute().as_uri()}?immutable=1", uri=True)) as db:
        if fault := first_fault(db):
            raise damage.Damaged(database, f"its copy fails the integrity check: {fault}", _DAMAGE_ADVICE)


def _dated_name(manifest: Manifest) -> str:
    return f"gateway-{manifest.gateway_id}-{manifest.time.replace('-', '').replace(':', '')}.zip"


def _publish(settings: Settings, draft: Path, file: Path, force: bool) -> None:
    is_linked = False
    if not force:
        # Unlike a rename, this cannot overwrite. FAT has no links.
        with suppress(OSError):
            os.link(draft, file)
            is_linked = True
    if not is_linked:
        _check_target(settings, file, force)
        draft.replace(file)
    sync_folder(file.parent)
