"""Which member this gateway is: its key, and enough of its peers to find the site again with no database."""

import base64
import binascii
import ipaddress
import re
from pathlib import Path
from typing import Literal

import msgspec

from gateway.errors import ConfigError, GatewayError
from gateway.mesh.members import Member
from gateway.store.files import make_folder, write_durably

DEFAULT_PORT = 7422
_INVITATION_HEAD = "edge-gateway-invitation-1:"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_HOST_NAME = re.compile(r"(?!.*\.\.|.*[^.]{64})[A-Za-z0-9](?:[A-Za-z0-9.-]{0,251}[A-Za-z0-9])?")

Entry = Literal["create", "merge", "replace"]


class Identity(msgspec.Struct):
    me: Member
    key: str
    others: list[Member] = []
    # How it enters the site, until the database has taken that in.
    entry: Entry | None = None


def identity_file(data_dir: Path) -> Path:
    return data_dir / "peers" / "identity.json"


def read_identity(data_dir: Path) -> Identity | None:
    file = identity_file(data_dir)
    try:
        return msgspec.json.decode(file.read_bytes(), type=Identity)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise GatewayError(
            f"cannot read {file}: {error}\n  Restore it, or delete it and join the site again."
        ) from None


def write_identity(data_dir: Path, identity: Identity) -> None:
    file = identity_file(data_dir)
    try:
        make_folder(file.parent)
        write_durably(file, msgspec.json.encode(identity), is_private=True)
    except OSError as error:
        raise GatewayError(f"cannot write {file}: {error.strerror}") from None


def as_invitation(identity: Identity) -> str:
    return _INVITATION_HEAD + base64.urlsafe_b64encode(msgspec.json.encode(identity)).decode()


def from_invitation(text: str) -> Identity:
    from gateway.peers.certificates import is_sound, matches

    text, fix = "".join(text.removeprefix("\ufeff").split()), "Copy the file that `gateway peer invite` wrote, whole."
    if not text.startswith(_INVITATION_HEAD):
        raise ConfigError("this is not an invitation", fix)
    try:
        identity = msgspec.json.decode(base64.urlsafe_b64decode(text[len(_INVITATION_HEAD) :]), type=Identity)
    except (binascii.Error, ValueError):
        raise ConfigError("the invitation is damaged", fix) from None
    if not (matches(identity.me, identity.key) and identity.others and all(map(is_sound, identity.others))):
        raise ConfigError("the invitation is damaged", fix)
    return identity


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ConfigError(
            f"{name[:100]!r} cannot name a gateway", "Use up to 63 letters, digits, and - _ . after the first."
        )
    return name


def parse_address(text: str) -> tuple[str, int]:
    wrong = ConfigError(
        f"{text[:100]!r} is not an address at which peers can reach a gateway",
        f"Write a host name or an IP address, and perhaps a port: till-2.shop.lan, 10.0.0.2:{DEFAULT_PORT}, [fd00::2].",
    )
    found = re.fullmatch(r"\[([^%]+)\](?::([0-9]{1,5}))?|([^:]+)(?::([0-9]{1,5}))?|([0-9a-fA-F:.]+)", text)
    if not found or not 0 < (port := int(found[2] or found[4] or DEFAULT_PORT)) < 2**16:
        raise wrong
    host = found[1] or found[3] or found[5]
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if found[1] or not _HOST_NAME.fullmatch(host) or host.rpartition(".")[2].isdigit():
            raise wrong from None
        return host.lower(), port
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_unspecified or address.is_multicast or str(address) == "255.255.255.255":
        raise wrong
    return str(address), port
