"""Files that must survive a power cut, whole or not at all."""

import os
from collections.abc import Iterable
from pathlib import Path

# A commit on the same disk waits behind a sync, so a large file is synced in pieces.
_BYTES_PER_SYNC = 2**19


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path, mode: int = 0o750) -> None:
    missing = [each for each in [folder, *folder.parents] if not each.exists()]
    folder.mkdir(mode=mode, parents=True, exist_ok=True)
    for each in missing:
        sync_folder(each.parent)


def write_durably(file: Path, content: bytes, is_private: bool = False) -> None:
    draft = file.with_name(f".{file.name}.new")
    try:
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600 if is_private else 0o666)) as out:
            for start in range(0, len(content) or 1, _BYTES_PER_SYNC):
                out.write(content[start : start + _BYTES_PER_SYNC])
                out.flush()
                os.fsync(out.fileno())
        draft.replace(file)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    sync_folder(file.parent)


def write_steps(file: Path, steps: Iterable[bytes], mode: int) -> None:
    """Content of any size, synced. For drafts: a power cut may leave part of it."""
    file.unlink(missing_ok=True)
    with open(file, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as out:
        out.writelines(steps)
        out.flush()
        os.fsync(out.fileno())
