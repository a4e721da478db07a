"""Putting a backup's configuration, and the files that it names, in place."""

import filecmp
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from gateway.backups.archive import CONFIG, Reader
from gateway.backups.owners import acting_as, owner_of
from gateway.config.load import load_settings
from gateway.errors import ConfigError
from gateway.store.files import make_folder, sync_folder, write_steps


def data_dir_in(backup: Reader, file: Path) -> Path:
    """Where the backup's configuration will keep its data, once it is that file."""
    name = CONFIG + backup.manifest.configuration
    with tempfile.TemporaryDirectory() as folder:
        write_steps(copy := Path(folder, "gateway.toml"), backup.steps(name), 0o600)
        try:
            return load_settings(file, copy).data_dir.resolve()
        except ConfigError as error:
            error.file = f"{name} in {backup.file}"
            raise


def differs(backup: Reader, file: Path) -> bool:
    return b"".join(backup.steps(CONFIG + backup.manifest.configuration)) != file.read_bytes()


def refuse_unless_writable(file: Path) -> None:
    folder = next(each for each in file.absolute().parents if each.exists())
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"cannot write to {folder}", "Run this as its owner, or name another file with -c.")


def place(backup: Reader, file: Path, data_dir: Path, suffix: str) -> list[Path]:
    """Gives the copies that it kept of files that differed, whose names end in the suffix."""
    main, kept, (user, group) = backup.manifest.configuration, [], owner_of(data_dir)
    # The main file goes last, so that a second attempt finds either all of them or no configuration.
    for name in sorted(backup.manifest.under(CONFIG), key=lambda name: name == main):
        path, mode = file if name == main else file.parent / name, backup.manifest.files[CONFIG + name].mode
        with acting_as(*owner_of(file.parent)):
            make_folder(path.parent, mode=0o755)
            write_steps(draft := path.with_name(f".{path.name}.new"), backup.steps(CONFIG + name), mode)
            if not path.exists():
                if os.geteuid() == 0 and not mode & stat.S_IROTH:
                    # A secret in root's folder, which the gateway must read. libpq takes a key that its group can
                    # read only if it is root's.
                    os.chown(draft, 0 if mode & stat.S_IRGRP else user, group)
            elif filecmp.cmp(path, draft, shallow=False):
                draft.unlink()
                continue
            else:
                kept.append(_keep(path, suffix))
                shutil.copymode(path, draft)
                with suppress(PermissionError):
                    os.chown(draft, *owner_of(path))
            draft.replace(path)
            sync_folder(path.parent)
    return kept


def _keep(file: Path, suffix: str) -> Path:
    """A copy, so that there is no moment with no configuration."""
    copy = file.with_name(f"{file.name}.{suffix}")
    with file.open("rb") as old:
        write_steps(copy, old, file.stat().st_mode & 0o777)
    return copy
