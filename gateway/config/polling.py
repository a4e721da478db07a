"""Settings for what the gateway polls: Modbus units and HTTP endpoints."""

import re
import warnings
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from gateway.config.serial import Wiring
from gateway.config.types import Microseconds, Section, as_list, default

Period = Annotated[Microseconds, Field(ge=10_000)]
Table = Literal["holding", "input", "coil", "discrete"]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONNECTIONS_BY_DEFAULT = 4


def _address(url: str, schemes: tuple[str, ...], fix: str) -> SplitResult:
    """Its errors never quote the address, which may hold a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in schemes and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise ValueError(f"not such an address\n{fix}")
    return parts


class ModbusSource(Wiring):
    kind: Literal["modbus"]
    url: str | None = None
    port: Annotated[str, Field(min_length=1)] | None = None
    framing: Literal["tcp", "rtu"] | None = None
    baud: Annotated[int, Field(gt=0, le=50_000_000)] = 9_600
    poll: Period = default("1s")
    timeout: Annotated[Period, Field(le=30_000_000)] = default("1s")
    pause: Annotated[Microseconds, Field(le=10_000_000)] = default("0s")
    connections: Annotated[int, Field(gt=0, le=256)] | None = None

    @field_validator("url")
    @classmethod
    def _device_address(cls, url: str | None) -> str | None:
        if url is not None:
            parts = _address(url, ("tcp",), 'Write tcp://HOST:502. For a serial device server, add framing = "rtu".')
            if "@" in parts.netloc or parts.path.strip("/") or parts.query:
                raise ValueError("it holds more than a host and a port\nThe unit id goes in the stream's `unit`.")
        return url

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.url is None) == (self.port is None):
            raise ValueError('it needs either `url` or `port`\nWrite url = "tcp://HOST:502", or port = "/dev/ttyUSB0".')
        if self.url and (keys := sorted(self.model_fields_set & Wiring.model_fields.keys())):
            raise ValueError(f"`{keys[0]}` belongs to a serial `port`\nBehind `url`, set it on the device server.")
        if self.port and (self.framing == "tcp" or self.bytesize != 8):
            raise ValueError("a serial port speaks Modbus RTU, with 8 bits a byte")
        if self.is_rtu and (self.connections or 1) > 1:
            raise ValueError("RTU carries one request at a time, so `connections` can only be 1")
        return self

    @property
    def is_rtu(self) -> bool:
        return self.port is not None or self.framing == "rtu"

    @property
    def most_connections(self) -> int:
        return self.connections or (1 if self.is_rtu else _CONNECTIONS_BY_DEFAULT)

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url or "")
        return parts.hostname or "", parts.port or 502


class HttpAccessKeys(Section):
    """How a server is reached, and logged in to."""

    headers: dict[str, SecretStr] = Field(default_factory=dict)
    username: str | None = None
    password: SecretStr | None = None
    password_file: Path | None = None
    token: SecretStr | None = None
    token_file: Path | None = None
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    proxy: SecretStr | None = None


class HttpSource(HttpAccessKeys):
    kind: Literal["http"]
    # Keys often travel in the query.
    url: SecretStr
    poll: Period = default("10s")
    timeout: Period = default("10s")

    @field_validator("url")
    @classmethod
    def _endpoint(cls, url: SecretStr) -> SecretStr:
        if "@" in _address(url.get_secret_value(), ("http", "https"), "Write http://HOST/PATH or https://….").netloc:
            raise ValueError("the address holds credentials\nMove them to `username` and `password`.")
        return url

    @field_validator("proxy")
    @classmethod
    def _proxy_address(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None:
            _address(url.get_secret_value(), ("http",), "Write http://HOST:PORT.")
        return url

    @field_validator("headers")
    @classmethod
    def _sendable(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name):
                raise ValueError('a header\'s name holds a space, a colon or the like\nWrite { Name = "value" }.')
            if not value.get_secret_value().isprintable():
                raise ValueError(f"`{name}` holds a line break or another control character")
        return headers

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.ca or self.cert) and not self.uses_tls:
            raise ValueError("certificates are set, but the address is not TLS\nBegin it with https://.")
        if self.key and not self.cert:
            raise ValueError("`key` is set without `cert`")
        if (self.password or self.password_file) and self.username is None:
            raise ValueError("a password is set without `username`")
        if ":" in (self.username or ""):
            raise ValueError("`username` cannot hold a colon")
        has_header = any(name.lower() == "authorization" for name in self.headers)
        if (self.username is not None) + bool(self.token or self.token_file) + has_header > 1:
            raise ValueError("it has two ways to log in\nKeep one of `username`, `token` and an Authorization header.")
        return self

    @property
    def uses_tls(self) -> bool:
        return urlsplit(self.url.get_secret_value()).scheme == "https"


class ModbusStreamKeys(Section):
    """What a stream may say if its source is Modbus."""

    unit: Annotated[list[Annotated[int, Field(ge=0, le=255)]], BeforeValidator(as_list)] = Field(default_factory=list)
    poll: Period | None = None
    word_order: Literal["high_first", "low_first"] | None = None
    max_gap: Annotated[int, Field(ge=0)] = 0
    max_registers: Annotated[int, Field(gt=0, le=125)] = 125


# What it shadows is ABCMeta.register, which nothing calls on settings.
warnings.filterwarnings("ignore", 'Field name "register" in "ModbusFieldKeys"', UserWarning)


class ModbusFieldKeys(Section):
    """What a field may say if its stream's source is Modbus."""

    # Text, as a coil's number begins with a zero that counts.
    register: str | None = None
    table: Table | None = None
    address: Annotated[int, Field(ge=0, le=65_535)] | None = None

    @field_validator("register", mode="before")
    @classmethod
    def _absent(cls, register: object) -> object:
        """In a subclass, pydantic takes the metaclass's method `register` for this key's default."""
        return None if callable(register) else register
