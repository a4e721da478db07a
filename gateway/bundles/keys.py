"""Ed25519 keys. `cryptography` is loaded only to use one, which the daemon itself never does."""

import base64
import secrets
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.bundles.format import Bundle, Refusal, Signature
from gateway.errors import ConfigError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

PREFIX = "ed25519:"
# So that a signature that the key made for any other purpose cannot pass for one on a bundle.
_PURPOSE = b"edge-gateway model bundle\n"
# RFC 8410: a private key is these bytes, and then 32 random ones.
_PKCS8_HEAD = bytes.fromhex("302e020100300506032b657004220420")


def own_key_file(data_dir: Path) -> Path:
    """A gateway trusts what was signed with its own key."""
    return data_dir / "model.key"


def new_private_key() -> bytes:
    body = base64.b64encode(_PKCS8_HEAD + secrets.token_bytes(32))
    return b"-----BEGIN PRIVATE KEY-----\n" + body + b"\n-----END PRIVATE KEY-----\n"


def public_key(private_file: Path) -> str:
    return PREFIX + base64.b64encode(_private_key(private_file).public_key().public_bytes_raw()).decode()


def signed(bundle: Bundle, private_file: Path) -> Bundle:
    signature = _private_key(private_file).sign(_PURPOSE + bundle.manifest_bytes)
    return replace(bundle, signature=Signature(public_key(private_file), signature))


def verify(bundle: Bundle, trusted: list[str]) -> None:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    if bundle.signature is None:
        raise Refusal("it is not signed\n  Make it with --key.")
    if (key := bundle.signature.key) not in trusted:
        fix = "If that is yours, add it to the model's `updates.trusted_keys`."
        raise Refusal(f"it is signed with a key that is not trusted, {key[:60]!r}\n  {fix}")
    try:
        signer = Ed25519PublicKey.from_public_bytes(base64.b64decode(key.removeprefix(PREFIX)))
        signer.verify(bundle.signature.signature, _PURPOSE + bundle.manifest_bytes)
    except InvalidSignature:
        raise Refusal("its signature is wrong: it has been changed since it was signed") from None


def _private_key(file: Path) -> "Ed25519PrivateKey":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        key = load_pem_private_key(file.read_bytes(), None)
    except OSError as error:
        raise ConfigError(f"cannot read the key {file}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        cause = f"{file} is not an Ed25519 private key in PEM, without a passphrase"
        raise ConfigError(cause, "Make one with `gateway model keygen FILE`.")
    return key
