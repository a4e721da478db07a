"""Putting a backup in place, or going on without one.

All is unpacked and checked beside the old data first. Files then change places while a note makes every start refuse,
so a power cut leaves the old data, the new, or a request to restore again.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import gateway.sql.functions  # noqa: F401 - the integrity check needs it, by when we may be another user
from gateway.backups import configuration
from gateway.backups.archive import DATA, DATABASE, Reader
from gateway.backups.contents import IDENTITY, OF_THE_DATABASE, OF_THE_GATEWAY, is_held
from gateway.backups.owners import acting_as, owner_of
from gateway.backups.room import Room, scratch_folder, usual_reserve
from gateway.backups.stale import mark_restored
from gateway.config import packaged
from gateway.errors import GatewayError
from gateway.store import damage
from gateway.store.damage import Damaged
from gateway.store.database import examine, explained, first_fault, inspecting, locked, reader_uri
from gateway.store.files import make_folder, sync_folder, write_durably, write_steps
from gateway.store.migrations import APPLICATION_ID, MIGRATIONS

# /tmp is often memory.
_ON_DISK = "/var/tmp"
_OF_THE_SEAL = ("peers/seal", "peers/progress")


@dataclass
class Outcome:
    # Where the former data is now, if there was any.
    moved_to: Path | None = None
    kept_configuration: list[Path] = field(default_factory=list)
    is_member: bool = False


def check(backup: Reader) -> None:
    parent = Path(os.environ.get("TMPDIR") or _ON_DISK)
    with _reported(parent), scratch_folder(parent) as scratch:
        room = Room(parent, usual_reserve(parent), "Set TMPDIR to a folder with room for the database.")
        _unpack(backup, scratch, [damage.DATABASE], room)


def restore(backup: Reader, data_dir: Path, replace: bool, configuration_file: Path | None) -> Outcome:
    """The backup's configuration is placed only if a file is given for it."""
    names = backup.manifest.under(DATA)
    with _owning(data_dir), scratch_folder(data_dir) as scratch:
        if not replace:
            _refuse_if_healthy(data_dir)
        fix = f"The former data is kept too. Make room, or move {data_dir} to another disk first."
        _unpack(backup, staged := scratch / "data", names, Room(data_dir, usual_reserve(data_dir), fix))
        gateway_id = mark_restored(staged / damage.DATABASE)
        write_durably(staged / damage.WITNESS, f"{gateway_id}\n".encode())
        # A backup from before it joined leaves it a member: alone, it would spend every peer's share.
        peers = [f"peers/{each.name}" for each in data_dir.glob("peers/*") if f"peers/{each.name}" != IDENTITY]
        with _changing_places(data_dir, [*OF_THE_DATABASE, *OF_THE_GATEWAY, *peers, *names]) as aside:
            for name in [*names, damage.WITNESS]:
                make_folder((data_dir / name).parent)
                (staged / name).rename(data_dir / name)
                sync_folder((data_dir / name).parent)
            kept = []
            if configuration_file:
                kept = configuration.place(backup, configuration_file, data_dir, f"replaced-{aside.name}")
        return Outcome(aside if aside.exists() else None, kept, (data_dir / IDENTITY).exists())


def start_empty(data_dir: Path, replace: bool) -> Outcome:
    """Models, keys and the membership of a site stay."""
    with _owning(data_dir):
        if not replace:
            _refuse_if_healthy(data_dir)
        with _changing_places(data_dir, list(OF_THE_DATABASE)) as aside:
            return Outcome(aside if aside.exists() else None, [], (data_dir / IDENTITY).exists())


def accept_as_is(data_dir: Path) -> str | None:
    """Let the next start use whatever is there. Gives the first fault that it still has."""
    path = data_dir / damage.DATABASE
    advice = "It cannot be used as it is. Run `gateway restore FILE`, or `gateway restore --empty`."
    with _owning(data_dir):
        if (data_dir / damage.RESTORE_NOTE).exists():
            damage.refuse_if_noted(data_dir)
        try:
            if not damage.size_of(path):
                raise Damaged(path, "there is nothing in it")
            with explained(path), closing(sqlite3.connect(reader_uri(path), uri=True)) as db:
                if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                    raise Damaged(path, "it does not hold a gateway's data")
                fault = first_fault(db)
            mark_restored(path)
            examine(data_dir)
        except Damaged as found:
            # Opening it has wiped the traces of a lost log.
            damage.leave_note(data_dir, found)
            raise Damaged(path, found.cause, advice) from None
        # Without them, a member waits for its peers to confirm it.
        for name in (*_OF_THE_SEAL, damage.DAMAGE_NOTE):
            if (data_dir / name).exists():
                (data_dir / name).unlink()
                sync_folder((data_dir / name).parent)
        return fault


@contextmanager
def _reported(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Mend that, and run the same command again."
        raise GatewayError(f"{error.filename or folder}: {error.strerror}\n  {fix}") from None


@contextmanager
def _owning(data_dir: Path) -> Iterator[None]:
    fix = "Stop it first" + (f": `sudo systemctl stop {packaged.UNIT}`." if data_dir == packaged.DATA_DIR else ".")
    with _reported(data_dir), acting_as(*owner_of(data_dir)), locked(data_dir, fix):
        yield


def _refuse_if_healthy(data_dir: Path) -> None:
    try:
        damage.refuse_if_noted(data_dir)
        examine(data_dir)
        with inspecting(data_dir / damage.DATABASE) as db:
            if db is None or first_fault(db):
                return
    except Damaged:
        return
    except GatewayError:
        pass  # a newer release's, or another program's
    raise GatewayError(
        f"{data_dir / damage.DATABASE} is not damaged, and may hold newer data\n"
        f"  Add --replace to move it to {data_dir / damage.REPLACED} and go on."
    )


def _unpack(backup: Reader, folder: Path, names: list[str], room: Room) -> None:
    """These files of the data folder. All the others are checked too."""
    files = backup.manifest.files
    for name in backup.manifest.under(DATA):
        if not (is_held(name) or name == damage.DATABASE):
            raise backup.refusal(f"{DATA + name!r} is not a file that a backup holds")
    room.require(sum(files[DATA + name].size for name in names))
    for name in files.keys() - {DATA + name for name in names}:
        backup.verify(name)
    for name in names:
        make_folder((folder / name).parent)
        write_steps(folder / name, backup.steps(DATA + name), files[DATA + name].mode | 0o600)
    path = folder / damage.DATABASE
    try:
        with explained(path), closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as db:
            if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise backup.refusal(f"{DATABASE!r} is not a gateway's database")
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > len(MIGRATIONS):
                raise backup.too_new(f"a database of format {version}", len(MIGRATIONS))
            fault = first_fault(db)
    except Damaged as found:
        fault = found.cause
    if fault:
        raise backup.refusal(f"its database is damaged: {fault}")


@contextmanager
def _changing_places(data_dir: Path, leaving: list[str]) -> Iterator[Path]:
    """The old files, and above all the log, are durably gone before any new one comes. Gives their folder."""
    note = data_dir / damage.RESTORE_NOTE
    # A second attempt goes on filling the same folder, so that the old database stays with its log.
    earlier = Path(note.read_text(errors="replace").strip()).name if note.exists() else ""
    aside = data_dir / damage.REPLACED / earlier if earlier[:1].isdigit() else damage.new_aside_folder(data_dir)
    write_durably(note, f"{aside.name}\n".encode())
    damage.move_aside(data_dir, leaving, aside)
    yield aside
    note.unlink()
    sync_folder(data_dir)
