"""Writing large files on a disk that a running gateway may depend on."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gateway.errors import GatewayError

SCRATCH_PREFIX = ".gateway-backup-"
# Syncing this often keeps a backlog of our writes from forming ahead of the gateway's own sync.
STEP_SIZE = 4 * 2**20
_MOST_RESERVED = 2**30


def in_mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def usual_reserve(folder: Path) -> int:
    return min(shutil.disk_usage(folder).total // 10, _MOST_RESERVED)


class Room:
    def __init__(self, folder: Path, reserve: int, fix: str) -> None:
        self._folder, self._reserve, self._fix = folder, reserve, fix

    def require(self, size: int) -> None:
        if (free := shutil.disk_usage(self._folder).free) < size + self._reserve:
            reserved = f", and {in_mebibytes(self._reserve)} must stay free for the gateway" if self._reserve else ""
            raise GatewayError(
                f"there is no room in {self._folder}: it has {in_mebibytes(free)} free, "
                f"{in_mebibytes(size)} more are needed{reserved}\n  {self._fix}"
            )


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Private, and deleted afterwards. Those of runs that were killed are deleted first."""
    for old in parent.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError), (old / "lock").open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(old)
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
    try:
        with (folder / "unlocked").open("wb") as lock:
            with suppress(OSError):  # a network share may have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
                Path(lock.name).rename(folder / "lock")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
