"""Settings for serial ports."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from gateway.config.types import Bytes, Count, Microseconds, Section, default
from gateway.times import SECOND

_SILENCE_OF_A_BRIDGE = 10 * SECOND
_POLLS_BEFORE_SILENCE = 5
_ONLY_FOR_LINES = ("terminator", "poll", "request", "first_line", "max_line_size")


class Wiring(Section):
    """How bits go down the wire."""

    baud: Annotated[int, Field(gt=0, le=50_000_000)] = 115_200
    bytesize: Literal[5, 6, 7, 8] = 8
    parity: Literal["none", "even", "odd", "mark", "space"] = "none"
    stopbits: float = 1

    @field_validator("bytesize", mode="before")
    @classmethod
    def _from_the_environment(cls, size: object) -> object:
        return int(size) if isinstance(size, str) and size.isdecimal() else size

    @field_validator("parity", mode="before")
    @classmethod
    def _just_a_letter(cls, parity: object) -> object:
        words = {word[0]: word for word in ("none", "even", "odd", "mark", "space")}
        return words.get(parity.lower(), parity.lower()) if isinstance(parity, str) else parity

    @field_validator("stopbits")
    @classmethod
    def _possible(cls, bits: float) -> float:
        if bits not in (1, 1.5, 2):
            raise ValueError("should be 1, 1.5 or 2")
        return bits

    @property
    def parity_letter(self) -> str:
        return self.parity[0].upper()


class SerialSource(Wiring):
    kind: Literal["serial"]
    port: Annotated[str, Field(min_length=1)]
    framing: Literal["lines", "bridge"] = "lines"
    flow_control: Literal["none", "rtscts", "xonxoff"] = "none"
    silent: Microseconds | None = None
    max_commands: Count = 1_000
    terminator: Annotated[str, Field(min_length=1, max_length=16)] | None = None
    poll: Annotated[Microseconds, Field(ge=10_000)] | None = None
    request: Annotated[str, Field(min_length=1)] | None = None
    first_line: Literal["doubt", "keep"] = "doubt"
    max_line_size: Annotated[Bytes, Field(le=2**20)] = default("64KiB")

    @field_validator("terminator", "request")
    @classmethod
    def _bytes(cls, text: str | None) -> str | None:
        if text and max(text) > "\xff":
            raise ValueError("each character stands for one byte, so none can be above \\u00ff")
        if text and text.endswith(("\\r", "\\n")):
            raise ValueError('it holds a backslash and a letter, not a line break\nWrite "\\r\\n" in double quotes.')
        return text

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.framing == "bridge":
            if key := next((key for key in _ONLY_FOR_LINES if key in self.model_fields_set), None):
                raise ValueError(f'`{key}` belongs to framing = "lines"')
            if self.bytesize != 8 or self.flow_control == "xonxoff":
                raise ValueError("the bridge sends every value of a byte, so needs 8 bits and no xonxoff")
        if (self.poll is None) != (self.request is None):
            raise ValueError('`poll` and `request` go together\nWrite, say, poll = "1s" and request = "P\\r\\n".')
        if self.poll and self.silent and self.silent <= self.poll:
            raise ValueError("`silent` must be longer than `poll`, or the port is reopened between any two answers")
        return self

    @property
    def longest_silence(self) -> int | None:
        """None for a device that may rightly say nothing for days, such as a scanner."""
        if self.silent is not None:
            return self.silent or None
        if self.poll:
            return max(_POLLS_BEFORE_SILENCE * self.poll, _SILENCE_OF_A_BRIDGE)
        return _SILENCE_OF_A_BRIDGE if self.framing == "bridge" else None
