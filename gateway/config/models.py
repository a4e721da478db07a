"""Settings for models, and for their lives."""

import base64
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gateway.config.fetching import FetchKeys
from gateway.config.training import Train
from gateway.config.types import Count, Microseconds, Name, Section, as_list, default

Share = Annotated[float, Field(ge=0, le=1)]


def _public_key(text: str) -> str:
    kind, _, body = text.strip().partition(":")
    try:
        key = base64.b64decode(body, validate=True)
    except ValueError:
        key = b""
    if kind != "ed25519" or len(key) != 32:
        raise ValueError('this is not a public key\n`gateway model keygen` prints one, as "ed25519:…".')
    return f"{kind}:{base64.b64encode(key).decode()}"


PublicKey = Annotated[str, AfterValidator(_public_key)]


class Updates(FetchKeys):
    trusted_keys: Annotated[list[PublicKey], BeforeValidator(as_list)] = Field(default=[])
    stage: Literal["shadow", "canary", "live"] = "live"
    canary: Annotated[float, Field(gt=0, lt=1)] = 0.1
    promote_after: Microseconds | None = None
    probation: Microseconds = default("10m")
    min_rows: Count = 200
    max_latency: Annotated[Microseconds, Field(gt=0)] = default("10ms")
    max_errors: Share = 0.05
    alarm_when: str | None = None
    alarm_factor: Annotated[float, Field(ge=1)] = 3
    alarm_margin: Share = 0.01
    keep: Annotated[int, Field(ge=1, le=100)] = 5


class Drift(Section):
    window: Microseconds = default("1h")
    min_rows: Annotated[int, Field(ge=100)] = 1_000
    threshold: Annotated[float, Field(gt=0)] = 0.25
    ignore: Annotated[list[str], BeforeValidator(as_list)] = Field(default=[])
    alarm: bool = True


class Retrain(Section):
    pipeline: str | None = None
    every: Annotated[Microseconds, Field(ge=1_000_000)] | None = None
    on_drift: bool = False
    pause: Microseconds = default("1d")
    timeout: Annotated[Microseconds, Field(gt=0)] = default("1h")
    promote: bool = True

    @model_validator(mode="after")
    def _has_a_cause(self) -> Self:
        if self.every is None and not self.on_drift:
            raise ValueError("it would never run\nSet `every`, or on_drift = true.")
        return self


class Model(Section):
    path: Path
    inputs: list[str] = Field(default_factory=list)
    outputs: list[Name] | dict[Name, str] = Field(default_factory=list)
    accepts_nan: bool = False
    train: Train | None = None
    updates: Updates = Field(default_factory=Updates)
    drift: Drift = Field(default_factory=Drift)
    retrain: Retrain | None = None

    @model_validator(mode="after")
    def _can_be_retrained(self) -> Self:
        if self.retrain and not self.train:
            raise ValueError("`retrain` needs a [train] section, which says how")
        return self

    @property
    def output_names(self) -> list[str]:
        return list(self.outputs)
