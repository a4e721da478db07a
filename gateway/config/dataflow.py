"""Settings for tables and pipelines."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gateway.config.peers import Rule
from gateway.config.streams import FieldType
from gateway.config.types import Microseconds, Name, Names, Pattern, Section, as_list, default


class _Topical(Section):
    @model_validator(mode="before")
    @classmethod
    def _just_a_topic(cls, value: Any) -> Any:
        return {"topic": value} if isinstance(value, str) else value


class Mirror(_Topical):
    topic: Pattern
    to: str | None = None


class Table(Section):
    columns: str
    load: Path | None = None
    replicate: bool | dict[str, Rule] = False
    mirror: Mirror | None = None


class Publish(_Topical):
    # A serial port that takes lines needs none.
    topic: Pattern | None = None
    to: str | None = None
    payload: list[str] | str | None = None
    when: str | None = None
    on: Literal["raise", "clear"] | None = None
    alarm: str | None = None
    retain: bool = False
    expires: Microseconds | None = None


class PatternStep(Section):
    when: str | None = None
    unless: str | None = None
    times: Annotated[int, Field(ge=1, le=1_000)] = 1
    name: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _just_a_condition(cls, value: Any) -> Any:
        return {"when": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.when is None) == (self.unless is None) or (self.unless and (self.times > 1 or self.name)):
            raise ValueError("a step has `when`, and perhaps `times` and `name`; or else only `unless`")
        return self


class Sequence(Section):
    key: Names = Field(default_factory=list)
    within: Microseconds
    steps: Annotated[list[PatternStep], Field(min_length=1)]

    @model_validator(mode="after")
    def _begins_with_an_event(self) -> Self:
        if self.steps[0].unless:
            raise ValueError("the first step must be a `when`")
        return self


class Alarm(Section):
    name: Name | None = None
    key: Names = Field(default_factory=list)
    when: str | None = None
    clear: str | None = None
    hold: Microseconds = default("0s")
    silent: Microseconds | None = None
    severity: Literal["info", "warning", "critical"] = "warning"

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.when is None) == (self.silent is None) or (self.silent is not None and (self.clear or self.hold)):
            raise ValueError("an alarm has `when`, and perhaps `clear` and `hold`; or else only `silent`")
        return self


class Pipeline(Section):
    sql: str
    every: Annotated[Microseconds, Field(ge=1_000_000)] | None = None
    pattern: Sequence | None = None
    model: str | None = None
    procedure: str | None = None
    returns: dict[Name, FieldType] = Field(default_factory=dict)
    reads: Names = Field(default_factory=list)
    writes: Names | None = None
    alarm: Annotated[list[Alarm], BeforeValidator(as_list)] = Field(default_factory=list)
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    publish: Annotated[list[Publish], BeforeValidator(as_list)] = Field(default_factory=list)
    keep: Microseconds | None = None
    forget: Microseconds = default("400d")
