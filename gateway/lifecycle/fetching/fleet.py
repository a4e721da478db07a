"""Where a push goes: addresses, and files that list them."""

import os
import ssl
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import Fingerprint
from pydantic import SecretStr

from gateway.config.fetching import FetchKeys, checked_section
from gateway.config.types import Section, resolve_paths
from gateway.errors import ConfigError, located, suggest
from gateway.sources import http
from gateway.sources.mqtt import link

TOKEN_VARIABLE, PASSWORD_VARIABLE = "GATEWAY_TOKEN", "MQTT_PASSWORD"
_SECRETS = ("token", "token_file", "token_env")


class Access(Section):
    """From the command line, the top of a fleet file, or one gateway's table there. The last to say wins."""

    token: SecretStr | None = None
    token_file: Path | None = None
    token_env: str | None = None
    username: str | None = None
    password_file: Path | None = None
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None

    def under(self, other: "Access") -> "Access":
        own = {key: value for key, value in other if value is not None}
        return self.model_copy(update=(dict.fromkeys(_SECRETS) if own.keys() & _SECRETS else {}) | own)


@dataclass(frozen=True)
class Door:
    """A gateway's HTTP port."""

    name: str
    url: str
    headers: dict[str, str] = field(repr=False)
    tls: ssl.SSLContext | Fingerprint | None = None


@dataclass(frozen=True)
class Topic:
    name: str
    topic: str
    login: link.Login


def read_targets(written: list[str], access: Access) -> list[Door | Topic]:
    """All are read before any is sent to, so that a slip does not leave half a fleet updated."""
    targets: list[Door | Topic] = []
    for each in dict.fromkeys(written):
        if "://" in each:
            with located(key="--to"):
                targets.append(_target(each, each, access))
        else:
            with located(file=each):
                targets += _read_fleet(Path(each), access)
    return targets


def _read_fleet(file: Path, access: Access) -> list[Door | Topic]:
    try:
        written = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        fix = "Give --to a fleet file, or an address such as http://HOST:8080."
        raise ConfigError(f"cannot be read: {error.strerror}", fix) from None
    except ValueError as error:
        raise ConfigError(f"not valid TOML: {error}") from None
    gateways = written.pop("gateways", None)
    if not gateways or not isinstance(gateways, dict):
        raise ConfigError("it names no gateway", "Give each a table [gateways.NAME], with `url`.")
    access, targets = access.under(_access(written, file)), []
    for name, keys in gateways.items():
        with located(key=f"gateways.{name}"):
            if not isinstance(keys, dict) or not isinstance(url := keys.pop("url", None), str):
                raise ConfigError("it should be a table with `url`")
            targets.append(_target(name, url, access.under(_access(keys, file))))
    return targets


def _access(keys: dict[str, object], file: Path) -> Access:
    for unknown in sorted(keys.keys() - Access.model_fields.keys()):
        raise ConfigError(f"unknown key `{unknown}`", suggest(unknown, Access.model_fields))
    try:
        access = checked_section(Access, **keys)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    resolve_paths(access, file.parent)
    return access


def _target(name: str, url: str, access: Access) -> Door | Topic:
    scheme = url.partition("://")[0].lower()
    if scheme not in ("http", "https", "mqtt", "mqtts"):
        raise ConfigError("not such an address", "Write http(s)://HOST:PORT, or mqtt(s)://BROKER/TOPIC.")
    tls = {"ca": access.ca, "cert": access.cert, "key": access.key} if scheme.endswith("s") else {}
    try:
        if scheme.startswith("mqtt"):
            password = os.environ.get(PASSWORD_VARIABLE) if access.username else None
            login = {"username": access.username, "password": password, "password_file": access.password_file}
            keys = checked_section(FetchKeys, url=url, **login, **tls)
            return Topic(name, keys.followed_topic, link.Login("", keys.as_mqtt_source()))
        if "?" in url or "#" in url:
            raise ValueError("a gateway's address has no query")
        keys = checked_section(FetchKeys, url=url, token=_token(access), token_file=access.token_file, **tls)
        door = http.Login("", keys.as_http_source())
        return Door(name, url.rstrip("/"), door.headers, door.tls)
    except ValueError as error:
        cause, _, fix = str(error).partition("\n")
        if "holds credentials" in cause:
            fix = "Use --token-file; or for a broker, --username and --password-file."
        raise ConfigError(cause.removeprefix("`url`: "), fix) from None
    except ConfigError as error:
        raise ConfigError(error.cause, "" if error.fix.startswith("Paths") else error.fix) from None


def _token(access: Access) -> SecretStr | str | None:
    if access.token or access.token_file:
        return access.token
    variable = access.token_env or TOKEN_VARIABLE
    if not (token := os.environ.get(variable)):
        raise ConfigError("there is no token for it", f"Set {variable}, or name a file that holds the token.")
    return token
