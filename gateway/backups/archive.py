"""The backup file: a ZIP archive with a manifest. Every later release must read what this one writes."""

import hashlib
import os
import stat
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Annotated

import msgspec

from gateway.backups.room import STEP_SIZE
from gateway.errors import ConfigError, GatewayError
from gateway.store import damage
from gateway.times import parse_time

KIND, FORMAT = "edge-gateway backup", 1
MANIFEST = "manifest.json"
# The data folder; the configuration's folder; and files that it names outside that, by their whole paths.
DATA, CONFIG, ELSEWHERE = "data/", "config/", "elsewhere/"
DATABASE = DATA + damage.DATABASE
_LARGEST_MANIFEST = 16 * 2**20
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, msgspec.DecodeError, EOFError, ValueError, RuntimeError, OverflowError)


class Item(msgspec.Struct, frozen=True):
    size: Annotated[int, msgspec.Meta(ge=0)]
    sha256: str
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o777)]


class _Label(msgspec.Struct):
    """All that every format has in common."""

    kind: str
    format: int


class Manifest(_Label):
    release: str
    time: str
    gateway_id: str
    database_format: int
    # The name of the configuration file, under CONFIG.
    configuration: str
    files: dict[str, Item]

    def under(self, folder: str) -> list[str]:
        return [name.removeprefix(folder) for name in self.files if name.startswith(folder)]


class Writer:
    def __init__(self, archive: zipfile.ZipFile, after_step: Callable[[], None]) -> None:
        self._archive, self._after_step = archive, after_step
        self.files: dict[str, Item] = {}

    def add(self, name: str, content: IO[bytes]) -> None:
        status, digest, size = os.fstat(content.fileno()), hashlib.sha256(), 0
        with self._archive.open(_entry(name, status.st_size), "w") as member:
            # A file that is being appended to is taken as it was when it was reached.
            while step := content.read(min(STEP_SIZE, status.st_size - size)):
                member.write(step)
                digest.update(step)
                size += len(step)
                self._after_step()
        self.files[name] = Item(size, digest.hexdigest(), status.st_mode & 0o777)

    def finish(self, manifest: Manifest) -> None:
        text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
        if len(text) > _LARGEST_MANIFEST:
            raise GatewayError(f"data_dir has too many files, {len(self.files):,}\n  Move those of your own elsewhere.")
        self._archive.writestr(_entry(MANIFEST, len(text)), text)


def _entry(name: str, size: int) -> zipfile.ZipInfo:
    # ZIP has no times before 1980, and a box with no clock starts in 1970.
    entry = zipfile.ZipInfo(name, min(max(time.gmtime()[:6], (1980, 1, 1, 0, 0, 0)), (2107, 1, 1, 0, 0, 0)))
    entry.external_attr, entry.file_size = (stat.S_IFREG | 0o600) << 16, size
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry._compresslevel = 1  # type: ignore[attr-defined]  # it has no public name before Python 3.13
    return entry


class Reader:
    """Once made, it has checked all but the files' contents."""

    def __init__(self, file: Path, content: IO[bytes]) -> None:
        self.file = file
        try:
            self._archive = zipfile.ZipFile(content)
        except (*_ZIP_FAULTS, OSError):
            raise self.refusal("it is not a ZIP archive, or it has been cut short") from None
        self.manifest = self._read_manifest()
        for name, item in self.manifest.files.items():
            self._check_entry(name, item)
        listed = {*self.manifest.files, MANIFEST}
        for entry in self._archive.infolist():
            if not entry.is_dir() and entry.filename not in listed:
                raise self.refusal(f"{entry.filename!r} is not in its manifest")

    def refusal(self, cause: str) -> GatewayError:
        return GatewayError(f"{self.file} is not a sound backup: {cause}\n  Use another copy, or an earlier backup.")

    def steps(self, name: str) -> Iterator[bytes]:
        """A file's content, which is sound only if this ends without an error."""
        digest = hashlib.sha256()
        with self._reading(name), self._archive.open(name) as member:
            while step := member.read(STEP_SIZE):
                digest.update(step)
                yield step
        if digest.hexdigest() != self.manifest.files[name].sha256:
            raise self.refusal(f"{name!r} does not match its checksum")

    def verify(self, name: str) -> None:
        for _ in self.steps(name):
            pass

    def _read_manifest(self) -> Manifest:
        if MANIFEST not in self._archive.namelist():
            raise self.refusal(f"it has no {MANIFEST}")
        with self._reading(MANIFEST), self._archive.open(MANIFEST) as member:
            text = member.read(_LARGEST_MANIFEST)
            label = msgspec.json.decode(text, type=_Label)
            if label.kind != KIND:
                raise self.refusal("another program made it")
            if label.format > FORMAT:
                raise self.too_new(f"format {label.format}", FORMAT)
            manifest = msgspec.json.decode(text, type=Manifest)
            parse_time(manifest.time)
        for name in (DATABASE, CONFIG + manifest.configuration):
            if name not in manifest.files:
                raise self.refusal(f"it has no {name!r}")
        return manifest

    def too_new(self, what: str, most: int) -> GatewayError:
        fix = "Install the newer release that wrote it."
        return GatewayError(f"{self.file} has {what}, and this release reads up to {most}\n  {fix}")

    def _check_entry(self, name: str, item: Item) -> None:
        is_plain = all(part not in ("", ".", "..") and "\0" not in part for part in name.split("/"))
        if not (is_plain and name.startswith((DATA, CONFIG, ELSEWHERE))):
            raise self.refusal(f"{name!r} leads out of its folder")
        if any(str(folder) in self.manifest.files for folder in PurePosixPath(name).parents):
            raise self.refusal(f"{name!r} is inside a file")
        try:
            entry = self._archive.getinfo(name)
        except KeyError:
            raise self.refusal(f"it has no {name!r}") from None
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG):
            raise self.refusal(f"{name!r} is a link, or otherwise not a plain file")
        # zipfile gives no more than an entry's stated size.
        if entry.file_size != item.size:
            raise self.refusal(f"{name!r} does not have the size that its manifest gives")
        # Other methods are unpacked in memory that nothing bounds.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self.refusal(f"{name!r} is compressed with another method than deflate")

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (*_ZIP_FAULTS, OSError) as error:
            raise self.refusal(f"{name!r} cannot be read: {error}") from None


@contextmanager
def reading(file: Path) -> Iterator[Reader]:
    try:
        content = file.open("rb")
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}", "Name a file that `gateway backup` wrote.") from None
    with content:
        if not content.seekable():
            raise ConfigError(f"{file} is a pipe, and a backup is read from its end", "Save it as a file first.")
        yield Reader(file, content)
