"""TLS contexts from settings, with errors that name the key at fault."""

import base64
import hashlib
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from gateway.config.network import Http, ListenerTls, ServerTls
from gateway.config.packaged import to_read
from gateway.errors import ConfigError

_FIRST_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.*?)-----END", re.DOTALL)


class Certificate(NamedTuple):
    context: ssl.SSLContext
    sha256: str


def http_certificate(config: Http) -> Certificate | None:
    return Certificate(_serving("http.tls", config.tls), fingerprint(config.tls.cert)) if config.tls else None


def fingerprint(file: Path) -> str:
    """By which commands know their own gateway, whatever names and dates its certificate has."""
    with _loading("http.tls", file):
        found = _FIRST_CERTIFICATE.search(file.read_bytes())
    if not found:
        raise ConfigError(f"{file.name} holds no certificate", "Use a PEM file.", "http.tls")
    return hashlib.sha256(base64.b64decode(found[1])).hexdigest()


def _serving(section: str, config: ServerTls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    with _loading(section, config.cert, config.key):
        context.load_cert_chain(config.cert, config.key, password=b"")
    return context


def server_context(config: ListenerTls) -> ssl.SSLContext:
    context = _serving("mqtt.tls", config)
    if config.client_ca:
        with _loading("mqtt.tls.client_ca", config.client_ca):
            context.load_verify_locations(config.client_ca)
        context.verify_mode = ssl.CERT_REQUIRED if config.require_client_cert else ssl.CERT_OPTIONAL
    return context


def client_context(section: str, ca: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext:
    """Without `ca`, the system's authorities are trusted."""
    with _loading(f"{section}.ca", ca):
        context = ssl.create_default_context(cafile=ca)
    if cert:
        with _loading(f"{section}.cert", cert, key):
            context.load_cert_chain(cert, key, password=b"")
    return context


@contextmanager
def _loading(key: str, *files: Path | None) -> Iterator[None]:
    try:
        for file in filter(None, files):
            file.open().close()
        yield
    except ssl.SSLError as error:
        fix = "Use PEM files. A key must belong to its certificate, and have no passphrase."
        names = " and ".join(file.name for file in files if file)
        raise ConfigError(f"{names} cannot be used: {error.reason or 'not PEM'}", fix, key) from None
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}", to_read(error), key) from None
