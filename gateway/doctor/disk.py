"""The disk under data_dir: its kind, its room and its speed, and the database on it."""

import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from gateway.config.settings import Settings
from gateway.doctor import advice
from gateway.doctor.daemon import Daemon
from gateway.doctor.finding import Check, Finding, Topic
from gateway.doctor.stored import Stored
from gateway.store.damage import Damaged
from gateway.store.space import Space, shown_size
from gateway.times import format_duration

_FILESYSTEM, _SPACE, _SYNC, _DATABASE = (Topic("disk", each) for each in ("filesystem", "space", "sync", "database"))
_VOLATILE = re.compile(r"tmpfs|ramfs|devtmpfs")
_NETWORK = re.compile(r"nfs4?|cifs|smb3|9p|ceph|afs|lustre|vboxsf|fuse\.(sshfs|glusterfs|rclone|s3fs|gcsfuse)")
_FRAGILE = re.compile(r"vfat|msdos|exfat")
_SYNCS, _SECONDS_OF_SYNCS, _PAGE = 15, 1, 4_096
# In microseconds.
_SLOW_SYNC, _INTERVAL_FOR_CARDS = 20_000, 100_000


def checks(settings: Settings, daemon: Daemon, stored: Future[Stored]) -> Iterator[Check]:
    yield Check(_FILESYSTEM, partial(_check_filesystem, settings))
    yield Check(_SPACE, partial(_check_space, settings, daemon, stored))
    yield Check(_SYNC, partial(_check_sync, settings))
    yield Check(_DATABASE, partial(_check_database, stored))


def mount_of(path: Path, mounts: str) -> tuple[str, str]:
    """Its device and the kind of its filesystem, from the text of /proc/mounts."""
    found = {}
    for device, point, kind, *_ in map(str.split, mounts.splitlines()):
        found[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point))] = device, kind
    return next((found[each] for each in (path, *path.parents) if each in found), ("", "an unknown filesystem"))


def judge_filesystem(kind: str) -> Finding:
    fix = "Set `data_dir` to a folder on a local disk with ext4, XFS or F2FS."
    if _VOLATILE.fullmatch(kind):
        return _FILESYSTEM.problem(f"data_dir is on {kind}, in memory, so a reboot loses all that was stored", fix)
    if _NETWORK.fullmatch(kind):
        return _FILESYSTEM.problem(f"data_dir is on {kind}, over a network, where SQLite's log is not safe", fix)
    if _FRAGILE.fullmatch(kind):
        return _FILESYSTEM.warning(f"data_dir is on {kind}, which a power cut can damage", fix)
    if kind == "overlay":
        found = "data_dir is on an overlay, whose changes may go with the container or at a reboot"
        return _FILESYSTEM.warning(found, "Put `data_dir` on a volume or a partition of its own.")
    return _FILESYSTEM.ok(f"data_dir is on {kind}")


def judge_sync(microseconds: float, commit_interval: int, device: str) -> Finding:
    found = f"a sync takes {microseconds / 1000:,.2f} ms, and commit_interval is {format_duration(commit_interval)}"
    if microseconds > max(_SLOW_SYNC, commit_interval):
        interval = format_duration(int(2 * microseconds // 10_000 + 1) * 10_000)
        fix = f'Use a faster disk. If that wait will do, commit_interval = "{interval}" gives the disk rest.'
        return _SYNC.warning(f"{found}: every acknowledgement waits for a sync", fix)
    if device.startswith("/dev/mmcblk") and commit_interval < _INTERVAL_FOR_CARDS:
        fix = f'Set commit_interval = "{format_duration(_INTERVAL_FOR_CARDS)}", if decisions may wait that long.'
        return _SYNC.warning(f"{found}: under load, so many commits wear out an SD card or eMMC", fix)
    return _SYNC.ok(found)


def _mount(settings: Settings) -> tuple[str, str]:
    return mount_of(advice.nearest(settings.data_dir).resolve(), os.fsdecode(Path("/proc/self/mounts").read_bytes()))


def _check_filesystem(settings: Settings) -> Iterator[Finding]:
    yield judge_filesystem(_mount(settings)[1])


def _check_space(settings: Settings, daemon: Daemon, reading: Future[Stored]) -> Iterator[Finding]:
    stored, (total, _, free) = reading.result(), shutil.disk_usage(advice.nearest(settings.data_dir))
    if not total:
        yield _SPACE.ok("the filesystem does not tell its size")
        return
    space = Space(settings.disk, stored.live_bytes, stored.spare_bytes, stored.wal_bytes, free, total)
    full, low = space.why_full(was_full=False), space.why_low(was_low=False)
    if daemon.status and (said := daemon.status["disk"])["state"] == "full":
        full = said["problem"]
    room = space.used + space.spare + max(0, free - space.reserve)
    if full:
        yield _SPACE.problem(f"{full}, so no event is taken", _to_make_room(full, settings))
    elif low:
        yield _SPACE.warning(low, _to_make_room(low, settings))
    elif space.budget > room:
        found = f"disk.budget is {shown_size(space.budget)}, but the disk can give only {shown_size(room)}"
        yield _SPACE.warning(found, "Lower `disk.budget`, or free some space. A full disk stops events in any case.")
    else:
        budget = f"{shown_size(space.used)} of a budget of {shown_size(space.budget)} is used"
        yield _SPACE.ok(f"{budget}; {shown_size(free)} is free, with a reserve of {shown_size(space.reserve)}")


def _to_make_room(why: str, settings: Settings) -> str:
    if "write-ahead log" in why:
        return "End the backup, the long query or the sqlite3 shell that reads the database."
    first = "Raise `disk.budget`" if "disk.budget" in why else "Free some space, lower `disk.reserve`"
    drains = " Rows also stay until every drain has them." if settings.drains else ""
    return f"{first}, or shorten the streams' `keep`.{drains}"


def _check_sync(settings: Settings) -> Iterator[Finding]:
    try:
        seconds = _time_syncs(advice.nearest(settings.data_dir))
    except OSError as error:
        yield _SYNC.warning(f"it cannot be measured: {error.strerror}", "See to data_dir and its disk first.")
    else:
        yield judge_sync(seconds * 1e6, settings.commit_interval, _mount(settings)[0])


def _time_syncs(folder: Path) -> float:
    """The median. As in the database's log, the file does not grow. It has no name, so nothing can be left behind."""
    times: list[float] = []
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(bytes(_SYNCS * _PAGE))
        os.fsync(file.fileno())
        while len(times) < _SYNCS and sum(times) < _SECONDS_OF_SYNCS:
            os.pwrite(file.fileno(), os.urandom(_PAGE), len(times) * _PAGE)
            began = time.perf_counter()
            os.fdatasync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times)


def _check_database(reading: Future[Stored]) -> Iterator[Finding]:
    stored = reading.result()
    if isinstance(stored.fault, Damaged) and "--as-is" in str(stored.fault):
        fix = "Check the disk. Then `gateway restore FILE` goes back to a backup, and `--as-is` keeps what can be read."
        yield _DATABASE.problem(f"it is damaged: {stored.fault.cause}", fix)
    elif stored.fault:
        yield _DATABASE.failure(stored.fault, "Restore a backup.")
    elif stored.was_read:
        yield _DATABASE.ok(f"it opens, and holds {stored.live_bytes / 2**20:,.1f} MiB")
