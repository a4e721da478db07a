"""Settings for where a gateway looks for new versions of a model."""

import re
from typing import Any, Literal, Self, TypeVar
from urllib.parse import unquote

from pydantic import SecretStr, ValidationError, field_validator, model_validator

from gateway.config.network import MqttSource
from gateway.config.polling import HttpAccessKeys, HttpSource, Period
from gateway.config.s3 import S3Keys
from gateway.config.types import Section, default
from gateway.topics import is_topic

Way = Literal["http", "s3", "mqtt", "source"]
_Made = TypeVar("_Made", bound=Section)

_WAYS: dict[str, Way] = {"http": "http", "https": "http", "s3": "s3", "mqtt": "mqtt", "mqtts": "mqtt"}
_TLS, _LOGIN = ("ca", "cert", "key"), ("username", "password", "password_file")
_POLLING, _FOLLOWING = ("url", "poll", "timeout", "proxy", *_TLS), ("topic", "status_topic", "client_id")
_S3 = tuple(S3Keys.model_fields)
_KEYS: dict[Way | None, tuple[str, ...]] = {
    "http": (*_POLLING, *_LOGIN, "token", "token_file", "headers"),
    "s3": (*_POLLING, *_S3),
    "mqtt": ("url", *_TLS, *_LOGIN, *_FOLLOWING),
    "source": ("source", *_FOLLOWING),
    None: (),
}
_S3_ADDRESS = re.compile(r"s3://([\w.-]+)/(.+)", re.ASCII | re.IGNORECASE)


class FetchKeys(HttpAccessKeys, S3Keys):
    """They stand under [models.NAME.updates]."""

    # A presigned address has its secret in the query.
    url: SecretStr | None = None
    poll: Period = default("5m")
    timeout: Period = default("1m")
    source: str | None = None
    topic: str | None = None
    status_topic: str | Literal[False] | None = None
    client_id: str | None = None

    @field_validator("status_topic", mode="before")
    @classmethod
    def _off_in_the_environment(cls, topic: object) -> object:
        return False if topic == "false" else topic

    @field_validator("url")
    @classmethod
    def _known_scheme(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and _scheme(url) not in _WAYS:
            raise ValueError("not such an address\nWrite https://HOST/PATH, s3://BUCKET/KEY or mqtts://HOST/TOPIC.")
        return url

    @model_validator(mode="after")
    def _fits_the_address(self) -> Self:
        way = self.way
        if stray := sorted(self.model_fields_set & FetchKeys.model_fields.keys() - {*_KEYS[way]}):
            if way is None:
                raise ValueError(f"`{stray[0]}` is set without `url` or `source`")
            what = f"an {_scheme(self.url)}:// address" if self.url else "`source`"
            raise ValueError(f"`{stray[0]}` does not go with {what}\nThat takes: {', '.join(_KEYS[way])}.")
        if way == "s3":
            self._check_s3()
        if way in ("http", "s3"):
            self.as_http_source()
        elif way:
            self._check_topics()
        return self

    @property
    def way(self) -> Way | None:
        return _WAYS[_scheme(self.url)] if self.url else None if self.source is None else "source"

    @property
    def bucket_and_key(self) -> tuple[str, str]:
        found = _S3_ADDRESS.fullmatch(self._address)
        if not found or not found[2].isprintable() or {"", ".", ".."} & {*found[2].split("/")}:
            raise ValueError("`url` does not name an object\nWrite s3://BUCKET/KEY.")
        return found[1], found[2]

    @property
    def followed_topic(self) -> str:
        return self.topic or unquote("".join(self._address.split("/", 3)[3:]))

    def as_http_source(self) -> HttpSource:
        """For S3, only the scheme of its address counts."""
        keys = self._values("url", *HttpAccessKeys.model_fields)
        if self.way == "s3":
            keys["url"] = self.endpoint or "https://s3.amazonaws.com"
        return checked_section(HttpSource, kind="http", **keys)

    def as_mqtt_source(self) -> MqttSource:
        broker = "/".join(self._address.split("/")[:3])
        return checked_section(MqttSource, kind="mqtt", url=broker, **self._values(*_LOGIN, *_TLS))

    @property
    def _address(self) -> str:
        return self.url.get_secret_value() if self.url else ""

    def _values(self, *keys: str) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys}

    def _check_s3(self) -> None:
        _ = self.bucket_and_key
        if fault := self.s3_fault():
            raise ValueError(fault[1])

    def _check_topics(self) -> None:
        if self.url:
            self.as_mqtt_source()
        if self.topic and "".join(self._address.split("/", 3)[3:]):
            raise ValueError("both `url` and `topic` name a topic\nKeep one.")
        if not is_topic(self.followed_topic):
            raise ValueError("it needs one topic, without + or #\nWrite mqtts://HOST/TOPIC, or set `topic`.")
        if isinstance(own := self.status_topic, str) and (not is_topic(own) or own == self.followed_topic):
            raise ValueError("`status_topic` must be a topic of its own, without + or #, or else false")


def checked_section(kind_of_section: type[_Made], /, **keys: Any) -> _Made:
    """Raises a ValueError that, unlike pydantic's, quotes no value."""
    try:
        return kind_of_section(**keys)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"`{key}`: " for key in first["loc"][:1])
        raise ValueError(where + first["msg"].removeprefix("Value error, ")) from None


def _scheme(url: SecretStr | None) -> str:
    return url.get_secret_value().partition("://")[0].lower() if url else ""
