"""Settings for streams and their fields."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gateway.config.polling import ModbusFieldKeys, ModbusStreamKeys
from gateway.config.types import Microseconds, Moment, Name, Names, Pattern, Section, Zone, as_list, default
from gateway.times import TimeUnit

FieldType = Literal["int", "float", "text", "bool", "time", "floats"]
Format = Literal["json", "csv", "value", "regex", "influx", "senml", "sparkplug", "binary"]
Encoding = Literal["raw", "hex", "base64"]
ByteOrder = Literal["big", "little"]
BinaryType = Literal[
    "int8", "uint8", "int16", "uint16", "int24", "uint24", "int32", "uint32", "int64", "uint64",
    "float16", "float32", "float64", "text",
]  # fmt: skip
Scalar = bool | int | float | str
Finite = Annotated[float, Field(allow_inf_nan=False)]


class StreamField(ModbusFieldKeys, Section):
    type: FieldType
    path: str | None = None
    required: bool = False
    default: Scalar | None = None
    unit: TimeUnit | None = None
    zone: Zone | None = None
    column: int | str | None = None
    scale: Finite | None = None
    add: Finite | None = None
    # Where and how it lies in bytes.
    binary: BinaryType | None = None
    encoding: Literal["hex", "base64"] | None = None
    offset: Annotated[int, Field(ge=0)] | None = None
    count: Annotated[int, Field(gt=0)] | None = None
    byte_order: ByteOrder | None = None
    word_order: Literal["high_first", "low_first"] | None = None
    bit: Annotated[int, Field(ge=0, lt=64)] | None = None
    bits: Annotated[int, Field(gt=0, le=64)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _just_a_type(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _options_fit_the_type(self) -> Self:
        if (self.unit or self.zone) and self.type != "time":
            raise ValueError("`unit` and `zone` belong to fields of type time")
        if isinstance(self.column, int) and self.column < 1:
            raise ValueError("columns are counted from 1")
        if (self.scale is not None or self.add is not None) and self.type not in ("int", "float", "floats"):
            raise ValueError("`scale` and `add` belong to fields of type int, float or floats")
        return self


class Stream(ModbusStreamKeys, Section):
    source: str | None = None
    topic: Pattern | None = None
    format: Format = "json"
    time: str | None = None
    earliest: Moment = default("1980-01-01")
    id: Names = Field(default_factory=list)
    keep: Microseconds = default("7d")
    remember: Microseconds | None = None
    lateness: Microseconds = default("0s")
    idle: Microseconds | None = None
    replicate: bool = False
    wait_for_peer: Microseconds | None = None
    # Which messages count.
    ignore: Annotated[list[Pattern], BeforeValidator(as_list)] = Field(default_factory=list)
    match: dict[str, Annotated[list[Scalar], BeforeValidator(as_list)]] = Field(default_factory=dict)
    has: Names = Field(default_factory=list)
    # How one message gives several events.
    explode: str | None = None
    zip: Names = Field(default_factory=list)
    pivot: bool | None = None
    # For one format or another.
    regex: str | None = None
    encoding: Encoding | None = None
    byte_order: ByteOrder | None = None
    rebirth: bool = True
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    header: bool = True
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    fields: dict[Name, StreamField] = Field(default_factory=dict)
