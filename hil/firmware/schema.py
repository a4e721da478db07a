"""The keys of a scenario, and of the rig.toml beside it."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from gateway.config.types import Count, Microseconds, Name, Section, default

Target = Literal["cortex-m3", "uno", "port"]
Lasting = Literal["noise", "cut", "unplug", "gateway-kill"]
Fault = Literal[Lasting, "device-reset"]


def _rows(value: object) -> object:
    if not isinstance(value, list):
        value = [[value]]
    for row in value:
        if not isinstance(row, list) or not all(isinstance(cell, str | int | float) for cell in row):
            raise ValueError('should be a number, a text, true or false, or rows of them, as in [["motor-1", 0]]')
    return value


def _pin_of(ports: str) -> AfterValidator:
    def check(pin: str) -> str:
        if not re.fullmatch(f"P[{ports}][0-7]", pin):
            raise ValueError(f"should be a pin from P{ports[0]}0 to P{ports[-1]}7")
        return pin

    return AfterValidator(check)


class Expectation(Section):
    sql: str | None = None
    equals: Annotated[list[list[JsonValue]], BeforeValidator(_rows)] | None = None
    pin: Literal["high", "low"] | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.sql is None) != (self.equals is None) or (self.sql is None) == (self.pin is None):
            raise ValueError("takes either `sql` and `equals`, or `pin`")
        return self


class Post(Section):
    stream: Name
    event: dict[str, JsonValue]


class RoundTrip(Section):
    kind: str
    field: str
    sql: str


class Step(Section):
    stimulus: str | None = None
    fault: Fault | None = None
    share: Annotated[float, Field(gt=0, le=1)] = 0.001
    mend: Lasting | None = None
    post: Post | None = None
    wait: Microseconds = 0
    expect: Expectation | None = None
    deadline: Microseconds = default("60s")
    hold: Microseconds = 0
    round_trip: RoundTrip | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = self.model_fields_set
        if not given:
            raise ValueError("is empty")
        if "share" in given and self.fault != "noise":
            raise ValueError('`share` needs fault = "noise"')
        if not self.expect and (orphans := sorted(given & {"deadline", "hold"})):
            raise ValueError(f"`{orphans[0]}` needs an `expect`")
        if self.round_trip and not (self.expect and self.expect.pin):
            raise ValueError("`round_trip` ends at the pin, so it needs expect.pin")
        return self


class Scenario(Section):
    description: str = ""
    targets: list[Target] | None = None
    repeat: Count = 1
    step: Annotated[list[Step], Field(min_length=1)]


class Recording(Section):
    file: Path
    rate: Annotated[int, Field(gt=0, le=1_000_000)]


class Uno(Section):
    firmware: Path | None = None
    pin: Annotated[str, _pin_of("BCD")] = "PB0"


class CortexM3(Section):
    firmware: Path | None = None
    pin: Annotated[str, _pin_of("ABCDEFG")] = "PF0"


class Rig(Section):
    site: Path = Path(__file__).with_name("site") / "gateway.toml"
    source: str | None = None
    uno: Uno = Uno()
    cortex_m3: CortexM3 = Field(CortexM3(), alias="cortex-m3")
    signals: dict[str, Recording] = Field(default_factory=dict)
    setup: list[Step] = Field(default_factory=list)
