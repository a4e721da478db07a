"""Settings for drains, and for the disk that holds what they have yet to deliver."""

from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from gateway.config.network import MqttVersion
from gateway.config.polling import HttpAccessKeys, Period
from gateway.config.s3 import S3Keys
from gateway.config.types import Bytes, Microseconds, Names, Section, default
from gateway.times import SECOND

Way = Literal["file", "s3", "postgresql", "mqtt", "http"]

SMALLEST_BUDGET = 64 * 2**20

_WAYS: dict[str, Way] = {
    "file": "file",
    "s3": "s3",
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mqtt": "mqtt",
    "mqtts": "mqtt",
    "http": "http",
    "https": "http",
}
_COMMON = ("sources", "url", "where", "first", "peers", "gateway")
_TIMING = ("every", "batch_size", "bandwidth", "timeout", "alarm_after")
_TLS, _LOGIN = ("ca", "cert", "key"), ("username", "password", "password_file")
_S3 = (*S3Keys.model_fields, "proxy")
_KEYS: dict[Way, tuple[str, ...]] = {
    "file": ("partition", "compression"),
    "s3": ("partition", "compression", *_S3, *_TLS),
    "postgresql": ("table", *_LOGIN, *_TLS),
    "mqtt": ("topic", "client_id", "version", "format", "compression", "message_size", *_LOGIN, *_TLS),
    "http": ("format", "compression", "message_size", "token", "token_file", "headers", "proxy", *_LOGIN, *_TLS),
}
# How long rows may wait for company, and how many bytes of them make a parcel.
_PARCELS: dict[Way, tuple[int, int]] = {
    "file": (600 * SECOND, 64 * 2**20),
    "s3": (600 * SECOND, 64 * 2**20),
    "postgresql": (SECOND, 4 * 2**20),
    "mqtt": (SECOND, 2**18),
    "http": (SECOND, 2**18),
}


class Drain(HttpAccessKeys, S3Keys):
    sources: Annotated[Names, Field(alias="from", min_length=1)]
    # Keys often travel in the query.
    url: SecretStr
    where: str | dict[str, str] = Field(default_factory=dict)
    first: Names = Field(default=["alarms"])
    peers: bool = False
    gateway: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    every: Microseconds | None = None
    batch_size: Annotated[Bytes, Field(le=2**30)] | None = None
    bandwidth: Bytes | None = None
    alarm_after: Microseconds = default("5m")
    timeout: Period = default("30s")

    compression: Literal["zstd", "gzip", "snappy", "none"] | None = None
    partition: Literal["month", "day", "hour"] = "day"

    table: str = "{from}"

    format: Literal["object", "array", "lines"] | None = None
    message_size: Bytes | None = None
    topic: str = "{gateway}/{from}"
    client_id: str | None = None
    version: MqttVersion | None = None

    @field_validator("url")
    @classmethod
    def _known_scheme(cls, url: SecretStr) -> SecretStr:
        if _scheme(url) not in _WAYS or not url.get_secret_value().isprintable():
            raise ValueError("not such an address\nBegin it with file://, s3://, postgresql://, mqtts:// or https://.")
        return url

    @model_validator(mode="after")
    def _fits_the_address(self) -> Self:
        if stray := sorted(self.model_fields_set - {*_COMMON, *_TIMING, *_KEYS[self.way]}):
            raise ValueError(
                f"`{stray[0]}` does not go with {_scheme(self.url)}://\nIts own keys are: {', '.join(_KEYS[self.way])}."
            )
        return self

    @property
    def way(self) -> Way:
        return _WAYS[_scheme(self.url)]

    @property
    def place(self) -> str:
        """A cursor holds for one. Each folder is its own, as its marks must form a chain; a server may just move."""
        return self.shown_url.rstrip("/") if self.writes_files else self.way

    @property
    def writes_files(self) -> bool:
        return self.way in ("file", "s3")

    @property
    def longest_wait(self) -> int:
        return _PARCELS[self.way][0] if self.every is None else self.every

    @property
    def parcel_size(self) -> int:
        return self.batch_size or _PARCELS[self.way][1]

    @property
    def shown_url(self) -> str:
        """Without a login, a query, or the path of an HTTP address: any of them may be a secret."""
        rest = self.url.get_secret_value().partition("://")[2]
        if not self.writes_files:
            rest = rest.rpartition("@")[2].partition("?")[0].partition("#")[0]
        return f"{_scheme(self.url)}://{rest.partition('/')[0] if self.way == 'http' else rest}"


class Disk(Section):
    budget: Bytes | None = None
    when_full: Literal["push_back", "drop_drained", "drop_oldest"] = "push_back"
    alarm_at: Annotated[float, Field(gt=0, le=1)] = 0.8
    reserve: Bytes | None = None
    wal_size: Bytes = default("1GiB")

    @field_validator("budget", "wal_size")
    @classmethod
    def _workable(cls, size: int | None) -> int | None:
        if size is not None and size < SMALLEST_BUDGET:
            raise ValueError(f"should be at least {SMALLEST_BUDGET // 2**20} MiB")
        return size

    @model_validator(mode="after")
    def _drops_only_at_a_budget(self) -> Self:
        # Otherwise another program that filled the disk would cost all the rows.
        if self.when_full != "push_back" and self.budget is None:
            raise ValueError(f'when_full = "{self.when_full}" needs a `budget`\nAdd one, such as budget = "8GB".')
        return self


def _scheme(url: SecretStr) -> str:
    scheme, slashes, _ = url.get_secret_value().partition("://")
    return scheme.lower() if slashes else ""
