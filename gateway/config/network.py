"""Settings for what the gateway listens on and connects to."""

import ipaddress
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator

from gateway.config.types import Bytes, Count, Microseconds, Port, Section, as_list, default
from gateway.passwords import is_hash
from gateway.topics import TopicPattern


def _permitted(text: str) -> str:
    if set(TopicPattern(text).names) - {"user"}:
        raise ValueError("only {user} can stand in a permission; use + for any other level")
    return text


MqttVersion = Annotated[Literal["5", "3.1.1"], BeforeValidator(lambda given: "5" if given == 5 else given)]
Filters = Annotated[list[Annotated[str, AfterValidator(_permitted)]], BeforeValidator(as_list)]


class Permissions(Section):
    publish: Filters = Field(default=["#"])
    subscribe: Filters = Field(default=["#"])


class User(Permissions):
    password_hash: SecretStr | None = None

    @field_validator("password_hash")
    @classmethod
    def _hashed(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is not None and not is_hash(secret.get_secret_value()):
            raise ValueError("this is not a password hash; make one with `gateway password`")
        return secret


class ServerTls(Section):
    cert: Path
    key: Path


class ListenerTls(ServerTls):
    client_ca: Path | None = None
    require_client_cert: bool = True


class Mqtt(Section):
    enabled: bool = True
    host: str = "127.0.0.1"
    port: Port = 1883
    tls: ListenerTls | None = None
    users: dict[str, User] = Field(default_factory=dict)
    allow_anonymous: bool | None = None
    anonymous: Permissions = Field(default_factory=Permissions)
    # A message must fit in one database value.
    max_packet_size: Annotated[Bytes, Field(le=64 * 2**20)] = default("1MiB")
    max_connections: Count = 4_096
    max_inflight: Annotated[int, Field(gt=0, le=32_768)] = 4_096
    max_queue_size: Bytes = default("16MiB")
    max_total_queue_size: Bytes = default("64MiB")
    max_session_queue_size: Bytes = default("256MiB")
    max_total_session_queue_size: Bytes = default("1GiB")
    max_sessions: Count = 10_000
    max_subscriptions: Count = 1_000
    max_retained_size: Bytes = default("32MiB")
    session_expiry: Microseconds = default("30d")
    connect_timeout: Annotated[Microseconds, Field(gt=0)] = default("10s")

    @property
    def has_credentials(self) -> bool:
        return bool(self.users or (self.tls and self.tls.client_ca))

    @property
    def admits_anonymous(self) -> bool:
        return not self.has_credentials if self.allow_anonymous is None else self.allow_anonymous

    @model_validator(mode="after")
    def _guarded(self) -> Self:
        if self.enabled and not (is_loopback(self.host) or self.has_credentials or self.allow_anonymous):
            raise ValueError(
                f'listening on "{self.host}" would let anyone on the network publish and subscribe\n'
                "Add [mqtt.users.NAME] or mqtt.tls.client_ca, or set mqtt.allow_anonymous = true."
            )
        return self


class Http(Section):
    host: str = "127.0.0.1"
    port: Port = 8080
    token: Annotated[SecretStr, Field(min_length=1)] | None = None
    tls: ServerTls | None = None
    max_body_size: Bytes = default("4MiB")
    max_connections: Count = 2_048
    header_timeout: Annotated[Microseconds, Field(gt=0)] = default("10s")
    max_sessions: Count = 256
    session_time: Annotated[Microseconds, Field(gt=0)] = default("7d")
    audit_size: Annotated[Bytes, Field(ge=64 * 2**10)] = default("16MiB")

    @property
    def warning(self) -> str | None:
        if self.tls or is_loopback(self.host):
            return None
        return f'HTTP listens on "{self.host}" without TLS, so the network can read tokens and data. Add [http.tls].'


class MqttSource(Section):
    kind: Literal["mqtt"]
    url: str
    username: str | None = None
    password: SecretStr | None = None
    password_file: Path | None = None
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    client_id: str | None = None
    version: MqttVersion | None = None
    response_topics: Filters = Field(default=["#"])
    keep_alive: Microseconds = default("30s")
    max_queue_size: Bytes = default("256MiB")

    @field_validator("url")
    @classmethod
    def _broker_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username or parts.password:
            raise ValueError("the address holds credentials\nMove them to `username` and `password`.")
        if parts.scheme not in ("mqtt", "mqtts") or not parts.hostname or parts.port == 0:
            raise ValueError("not a broker's address\nWrite mqtt://HOST:1883, or mqtts://HOST:8883 for TLS.")
        return url

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.ca or self.cert) and not self.uses_tls:
            raise ValueError("certificates are set, but the address is not TLS\nBegin it with mqtts://.")
        if self.key and not self.cert:
            raise ValueError("`key` is set without `cert`")
        if (self.password or self.password_file) and self.username is None:
            raise ValueError("a password is set without `username`")
        return self

    @property
    def uses_tls(self) -> bool:
        return urlsplit(self.url).scheme == "mqtts"

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or (8883 if self.uses_tls else 1883)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
