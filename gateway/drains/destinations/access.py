"""The keys with which a drain reaches a server and logs in: their checks, and their files."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import SplitResult, urlsplit

from gateway.drains.destination import Outage, Setup
from gateway.errors import ConfigError
from gateway.logins import read_secret
from gateway.tls import client_context


def wrong(setup: Setup, key: str, cause: str, fix: str = "") -> ConfigError:
    return ConfigError(cause, fix, f"drains.{setup.name}.{key}")


def split_address(setup: Setup, key: str, url: str, schemes: tuple[str, ...], fix: str) -> SplitResult:
    """Its error never quotes the address, which may hold a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in schemes and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or not set(parts.hostname or "").isdisjoint(" {}"):
        raise wrong(setup, key, "not such an address", fix)
    return parts


def check_tls(setup: Setup, uses_tls: bool, tls_scheme: str) -> None:
    config = setup.config
    if config.key and not config.cert:
        raise wrong(setup, "key", "it is set without `cert`")
    if config.ca or config.cert:
        if not uses_tls:
            cause = "certificates are set, but the address is not TLS"
            raise wrong(setup, "ca" if config.ca else "cert", cause, f"Begin it with {tls_scheme}://.")
        read_tls(setup)


def check_password(setup: Setup, has_user: bool) -> None:
    config = setup.config
    if (config.password or config.password_file) and not has_user:
        raise wrong(setup, "username", "a password is set without it")
    if "\0" in read_password(setup):
        raise wrong(setup, "password_file" if config.password_file else "password", "a password cannot hold a NUL")


def read_tls(setup: Setup) -> ssl.SSLContext:
    return client_context(f"drains.{setup.name}", setup.config.ca, setup.config.cert, setup.config.key)


def read_password(setup: Setup) -> str:
    return read_secret(f"drains.{setup.name}.password", setup.config.password, setup.config.password_file)


@contextmanager
def rereading() -> Iterator[None]:
    """A file that was sound at the start may be in the middle of its renewal."""
    try:
        yield
    except ConfigError as error:
        raise Outage(f"{error.key}: {error.cause}") from None
