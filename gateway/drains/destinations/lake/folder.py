"""A lake in a folder."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from gateway.drains.destination import Outage, Setup
from gateway.errors import ConfigError
from gateway.store.files import sync_folder, write_durably

FSTAB = Path("/etc/fstab")

_PIECE_BYTES = 64 * 1024
# The disk may be the gateway's own, so twice the reserve that it keeps there is left free.
_SHARE_LEFT, _MOST_BYTES_LEFT = 0.2, 2 * 2**30


class Folder:
    def __init__(self, setup: Setup) -> None:
        path = unquote(setup.config.url.get_secret_value().partition("://")[2])
        if not path or not path.isprintable() or path.startswith("~"):
            fix = "Write file:///ABSOLUTE/PATH, or file://PATH for one that starts beside this file."
            raise ConfigError("it does not name a folder", fix, f"drains.{setup.name}.url")
        self.root, self._spend = (setup.folder / path).absolute(), setup.spend

    def connect(self) -> None:
        with self._explained():
            if not self.root.parent.is_dir():
                raise Outage(f"there is no folder {self.root.parent}: mount its disk, or make it")
            # The rows would land on the disk beneath, and be hidden once the right one is mounted.
            if point := unmounted_above(self.root):
                raise Outage(f"{point} is in {FSTAB} and is not mounted")
            self.root.mkdir(exist_ok=True)

    def read(self, name: str) -> bytes | None:
        with self._explained():
            return (self.root / name).read_bytes() if self.has(name) else None

    def has(self, name: str) -> bool:
        with self._explained():
            try:
                (self.root / name).stat()
            except FileNotFoundError:
                return False
            # Its writer may have been killed before it had done this.
            self._sync_down_to(name)
            return True

    def put(self, name: str, content: bytes | memoryview) -> None:
        for start in range(0, len(content), _PIECE_BYTES):
            self._spend(min(_PIECE_BYTES, len(content) - start))
        self.connect()
        with self._explained():
            self.require_room(len(content))
            for folder in reversed(Path(name).parents[:-1]):
                (self.root / folder).mkdir(exist_ok=True)
            write_durably(self.root / name, bytes(content))
            self._sync_down_to(name)

    def close(self) -> None:
        """Nothing stays open."""

    def require_room(self, size: int) -> None:
        total, _, free = shutil.disk_usage(self.root)
        left = min(int(total * _SHARE_LEFT), _MOST_BYTES_LEFT)
        # Some network filesystems give no size at all.
        if total and free - size < left:
            raise Outage(
                f"the disk of {self.root} is nearly full: {free >> 20:,} MiB are free, and {left >> 20:,} must stay so"
            )

    def _sync_down_to(self, name: str) -> None:
        for folder in Path(name).parents:
            sync_folder(self.root / folder)
        # A parent that we may not read is one in which someone else made the root.
        with suppress(PermissionError):
            sync_folder(self.root.parent)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Outage(f"cannot write to {error.filename or self.root}: {error.strerror or error}") from None


def unmounted_above(root: Path) -> Path | None:
    try:
        lines = FSTAB.read_text(errors="replace").splitlines()
    except OSError:
        return None
    root = Path(os.path.realpath(root))
    for words in (line.split() for line in lines if not line.lstrip().startswith("#")):
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), "".join(words[1:2])))
        if point.is_absolute() and root.is_relative_to(point) and not _is_mounted(point):
            return point
    return None


def _is_mounted(point: Path) -> bool:
    """`is_mount` alone misses a bind mount within one filesystem."""
    written = re.sub(r"[ \t\n\\]", lambda found: f"\\{ord(found[0]):03o}", str(point))
    return point.is_mount() or f" {written} " in Path("/proc/self/mounts").read_text(errors="replace")
