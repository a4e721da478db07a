"""How commands find a running daemon: its ports and its token, kept in the data folder."""

import secrets
from pathlib import Path

import msgspec

from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.store.files import write_durably


class Contact(msgspec.Struct):
    pid: int
    http_host: str
    http_port: int
    mqtt_host: str
    mqtt_port: int | None
    # The SHA-256 of the certificate that HTTP is served with.
    http_certificate: str | None = None

    @property
    def http_url(self) -> str:
        return url("https" if self.http_certificate else "http", self.http_host, self.http_port)


def reachable(host: str) -> str:
    """The address at which this machine reaches its own listener."""
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def contact_file(settings: Settings) -> Path:
    return settings.data_dir / "gateway.json"


def announce(settings: Settings, contact: Contact) -> None:
    write_durably(contact_file(settings), msgspec.json.encode(contact), is_private=True)


def find_daemon(settings: Settings) -> Contact | None:
    """None unless the process that announced itself is still there."""
    try:
        contact = msgspec.json.decode(contact_file(settings).read_bytes(), type=Contact)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    except OSError as error:
        raise GatewayError(
            f"cannot read {error.filename}: {error.strerror}\n  Run this as the gateway's user."
        ) from None
    return contact if Path(f"/proc/{contact.pid}").exists() else None


def token(settings: Settings, create: bool = False) -> str:
    if settings.http.token:
        return settings.http.token.get_secret_value()
    file = settings.data_dir / "token"
    if create and not (file.exists() and file.read_text().strip()):
        write_durably(file, secrets.token_urlsafe(32).encode(), is_private=True)
    try:
        return file.read_text().strip()
    except OSError as error:
        raise GatewayError(f"cannot read the token in {file}: {error.strerror}\n  Set GATEWAY_TOKEN.") from None
