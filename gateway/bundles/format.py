"""The bundle: a zip archive of `manifest.json`, `model.onnx` and perhaps `signature.json`.

The signature covers the manifest's bytes, and the manifest has the model's digest.
"""

import hashlib
import io
import zipfile
import zlib
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from gateway.bundles.statistics import Summary
from gateway.errors import GatewayError

FORMAT = 1
LARGEST_MANIFEST = 4 * 2**20
LARGEST_VERSION = 2**53
_MANIFEST, _MODEL, _SIGNATURE = "manifest.json", "model.onnx", "signature.json"
_LARGEST_SIGNATURE = 4_096
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError, RuntimeError, OverflowError)

Name = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z", max_length=200)]
Value = bool | int | float | str | None


class Refusal(GatewayError):
    """A bundle cannot be used. The message says why."""


class TestRow(msgspec.Struct):
    __test__ = False

    inputs: dict[Name, Value]
    outputs: dict[Name, Value]


class Manifest(msgspec.Struct, kw_only=True):
    """Keys that a reader does not know are passed over, so only a change of meaning needs a new `format`."""

    format: int = FORMAT
    name: Name
    version: Annotated[int, msgspec.Meta(ge=0, le=LARGEST_VERSION)]
    # Counts a gateway's own retrainings of that version.
    revision: Annotated[int, msgspec.Meta(ge=0, le=LARGEST_VERSION)] = 0
    created: str = ""
    sha256: str
    inputs: Annotated[list[Name], msgspec.Meta(min_length=1)]
    # Each column, to the ONNX output that fills it.
    outputs: Annotated[dict[Name, str], msgspec.Meta(min_length=1)]
    accepts_nan: bool = False
    tests: list[TestRow] = []
    # Of inputs and outputs, over the rows that it was trained on.
    statistics: dict[Name, Summary] = {}
    # For people: how it was made, and how well it did.
    about: dict[str, Any] = {}

    @property
    def label(self) -> str:
        return f"{self.version}.{self.revision}" if self.revision else str(self.version)


class Signature(msgspec.Struct):
    # As in `trusted_keys`.
    key: str
    signature: bytes


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    manifest_bytes: bytes
    onnx: bytes
    signature: Signature | None = None

    @classmethod
    def of(cls, manifest: Manifest, onnx: bytes) -> "Bundle":
        text = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
        return cls(_manifest(text), text, onnx)

    @property
    def digest(self) -> str:
        """Equal for the same bundle, whoever signed it."""
        return hashlib.sha256(self.manifest_bytes).hexdigest()

    def to_bytes(self) -> bytes:
        members = {_MANIFEST: self.manifest_bytes, _MODEL: self.onnx}
        if self.signature:
            members[_SIGNATURE] = msgspec.json.encode(self.signature)
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name, data in members.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o644 << 16
                archive.writestr(member, data, zipfile.ZIP_DEFLATED)
        return content.getvalue()


class _Versioned(msgspec.Struct):
    format: int


def is_bundle(content: bytes) -> bool:
    return content.startswith(b"PK\x03\x04")


def read_bundle(content: bytes, size_limit: int) -> Bundle:
    """It is whole, and its model is the one that its manifest names. Who signed it is not looked at."""
    if len(content) > size_limit:
        raise Refusal(too_large(size_limit))
    if not is_bundle(content):
        raise Refusal("it is not a bundle\n  Make one of an ONNX file with `gateway model pack`.")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            text = _member(archive, _MANIFEST, LARGEST_MANIFEST, "its manifest is over 4 MiB")
            manifest = _manifest(text)
            onnx = _member(archive, _MODEL, size_limit, too_large(size_limit))
            signature = None
            if _SIGNATURE in archive.namelist():
                written = _member(archive, _SIGNATURE, _LARGEST_SIGNATURE, "its signature is too long")
                signature = msgspec.json.decode(written, type=Signature)
    except (*_DAMAGE, RecursionError) as error:
        raise Refusal(f"it is cut short or damaged: {str(error)[:200]}") from None
    if hashlib.sha256(onnx).hexdigest() != manifest.sha256:
        raise Refusal("its model is not the one that its manifest names: it has been changed")
    return Bundle(manifest, text, onnx, signature)


def too_large(size_limit: int) -> str:
    return f"it is over limits.model_size, {size_limit:,} bytes"


def _member(archive: zipfile.ZipFile, name: str, size_limit: int, if_larger: str) -> bytes:
    if archive.namelist().count(name) != 1:
        raise Refusal(f"it should hold one {name}")
    member = archive.getinfo(name)
    if member.file_size > size_limit:
        raise Refusal(if_larger)
    # Only these two can be unpacked a bounded piece at a time.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Refusal(f"its {name} is packed by another method than deflate")
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)


def _manifest(text: bytes) -> Manifest:
    try:
        if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise Refusal(f"it has format {found}, and this release reads up to {FORMAT}\n  Upgrade the gateway.")
        return msgspec.json.decode(text, type=Manifest)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"its manifest is not valid: {str(error)[:200]}") from None
