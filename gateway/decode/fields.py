"""A stream's fields, and the rules by which a value takes a field's type."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from fractions import Fraction
from typing import Any

import msgspec

from gateway.config.streams import Encoding
from gateway.decode import spellings
from gateway.decode.binary import Layout, decoded
from gateway.decode.paths import JsonPath
from gateway.errors import EventError
from gateway.times import EARLIEST, LATEST, NANOSECONDS, TimeUnit, from_datetime, guess_unit, parse_time
from gateway.values import INT_MAX, INT_MIN, Kind
from gateway.waveforms.samples import pack, unpack

# Where a payload has nothing at all, which is not the same as null.
ABSENT: Any = msgspec.UNSET

_NOTHING = frozenset({"", "nan", "-nan", "+nan", "inf", "-inf", "+inf", "infinity", "-infinity", "+infinity"})
TRUTH = {"true": 1, "on": 1, "yes": 1, "false": 0, "off": 0, "no": 0}
_INTEGER = re.compile(r"([+-]?\d{1,30})(\.0*)?", re.ASCII)
_DECIMAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_LONGEST_TIME = 100
# For cells that are joined, each with a line feed after it.
WHOLE_COLUMN = re.compile(r"(?>(?:-?\d{1,18}\n)*)", re.ASCII)
DECIMAL_COLUMN = re.compile(r"(?>(?:-?\d{1,30}(?:\.\d+)?\n)*)", re.ASCII)
_WANTED = {
    "int": "a whole number of 64 bits",
    "float": "a number",
    "text": "text",
    "bool": "true or false",
    "time": "a time",
    "floats": "a list of numbers",
}


class Scaling:
    """In exact decimals, so that 3 at a scale of 0.1 is 0.3."""

    def __init__(self, scale: float | None, add: float | None) -> None:
        self._scale, self._add = Fraction(str(1 if scale is None else scale)), Fraction(str(add or 0))
        self._divisor = self._scale.denominator * self._add.denominator
        self._factor, self._term = int(self._scale * self._divisor), int(self._add * self._divisor)

    def __repr__(self) -> str:
        return f"* {self._scale} + {self._add}"

    def apply(self, kind: Kind, value: Any) -> Any:
        if kind == "floats":
            return unpack(pack(value)).astype(float) * float(self._scale) + float(self._add)
        if type(value) is not int:
            value = int(value) if type(value) is str and value.strip().isdecimal() else _to_float(value)
        above, below = (value, 1) if type(value) is int else Fraction(repr(value)).as_integer_ratio()
        total, divisor = above * self._factor + self._term * below, self._divisor * below
        return total / divisor if total % divisor else total // divisor


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    path: JsonPath
    required: bool = False
    unit: TimeUnit | None = None
    zone: tzinfo = UTC
    default: Any = None
    scaling: Scaling | None = None
    # For a value that is bytes, written as text.
    packed: tuple[Encoding, Layout] | None = None
    # The repr tells whether stored rows were read by another definition, and this only lets more be read.
    date_order: str | None = dataclasses.field(default=None, repr=False)

    @property
    def is_plain(self) -> bool:
        """Whether a well-typed JSON value is the field's value as it stands."""
        return self.kind not in ("time", "floats") and self.default is None and not self.scaling and not self.packed

    def convert(self, value: Any) -> Any:
        """The value in the field's type; None if it is null or NaN, or is absent and has no default."""
        if value is ABSENT:
            return self.default
        if self.packed and value not in (None, ""):
            value = self._unpacked(value, *self.packed)
        if value is None or (type(value) is float and not math.isfinite(value)):
            return None
        if type(value) is str and self.kind != "text" and value.strip().lower() in _NOTHING:
            return None
        try:
            if self.kind == "time":
                return self._time(value)
            return _CONVERTERS[self.kind](self.scaling.apply(self.kind, value) if self.scaling else value)
        except (ValueError, OverflowError):
            shown = msgspec.json.encode(value)[:60].decode(errors="ignore")
            scaled = ", once scaled," if self.scaling else ""
            raise EventError(f"field `{self.name}`: {shown}{scaled} is not {_WANTED[self.kind]}") from None

    def _time(self, value: Any) -> int:
        # Patterns for times take seconds over a long run of digits.
        if type(value) is str and len(value := value.strip()) > _LONGEST_TIME:
            raise ValueError
        try:
            return parse_time(value, self.unit, self.zone)
        except ValueError:
            if not self.date_order or type(value) is not str:
                raise
            return parse_time(spellings.time(value, self.date_order), self.unit, self.zone)

    def _unpacked(self, value: Any, encoding: Encoding, layout: Layout) -> Any:
        try:
            if type(value) is not str:
                raise EventError(f"it is not {encoding} text")
            return layout.read(decoded(value, encoding))
        except EventError as error:
            raise EventError(f"field `{self.name}`: {error}") from None

    def convert_python(self, value: Any) -> Any:
        """As `convert`, for what users' code returns, which may be a datetime, a Decimal or numpy's."""
        if self.kind == "floats" and value is not None:
            try:
                return value if type(value) is bytes and not len(value) % 4 else pack(value)
            except ValueError:
                raise EventError(f"field `{self.name}` is not {_WANTED[self.kind]}") from None
        if isinstance(value, datetime) and self.kind == "time":
            return from_datetime(value)
        if type(value) is int and self.kind == "time":
            return replace(self, unit="us").convert(value)
        value = value.item() if hasattr(value, "item") and getattr(value, "ndim", 1) == 0 else value
        if not isinstance(value, int | float | str | None):
            value = str(value)
        return self.convert(value.encode(errors="replace").decode() if isinstance(value, str) else value)

    def convert_counts(self, values: Sequence[Any]) -> Sequence[int] | None:
        """A whole column of times at once, if they are all whole counts of one unit."""
        if set(map(type, values)) != {int}:
            return None
        low, high = min(values), max(values)
        if low < 0 or (not self.unit and guess_unit(low) != guess_unit(high)):
            return None
        factor = NANOSECONDS[self.unit or guess_unit(high)] // 1_000
        return [value * factor for value in values] if factor and EARLIEST < high * factor < LATEST else None


def _to_int(value: Any) -> int:
    if type(value) is str:
        whole = _INTEGER.fullmatch(value.strip())
        value = int(whole[1]) if whole else _to_float(value)
    if type(value) is float and value.is_integer() and abs(value) <= 2**53:
        value = int(value)
    if not isinstance(value, int) or not INT_MIN <= value <= INT_MAX:
        raise ValueError
    return int(value)


def _to_float(value: Any) -> float:
    if not (isinstance(value, int | float) or (type(value) is str and _DECIMAL.fullmatch(value.strip()))):
        raise ValueError
    if not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _to_text(value: Any) -> str:
    return value if type(value) is str else msgspec.json.encode(value).decode()


def _to_bool(value: Any) -> int:
    truth = TRUTH.get(value.strip().lower()) if type(value) is str else None
    if truth is not None:
        return truth
    if (number := _to_float(value)) not in (0, 1):
        raise ValueError
    return int(number)


_CONVERTERS: dict[Kind, Callable[[Any], Any]] = {
    "int": _to_int,
    "float": _to_float,
    "text": _to_text,
    "bool": _to_bool,
    "floats": pack,
}


def convert_each(field: Field, values: Sequence[Any], faults: dict[int, str]) -> Sequence[Any]:
    """A value that cannot be converted gives NULL, and its reason in `faults`."""
    if field.kind == "time" and not field.packed and (times := field.convert_counts(values)):
        return times
    if field.is_plain and (numbers := _plain_numbers(field.kind, values)):
        return numbers
    converted = []
    for at, value in enumerate(values):
        try:
            converted.append(field.convert(value))
        except (EventError, RecursionError) as error:
            faults.setdefault(at, str(error) if isinstance(error, EventError) else "the JSON is nested too deeply")
            converted.append(None)
    return converted


def _plain_numbers(kind: Kind, values: Sequence[Any]) -> list[Any] | None:
    """A whole column at once, if it is all plainly written numbers."""
    if kind not in ("int", "float") or set(map(type, values)) != {str}:
        return None
    pattern, convert = (WHOLE_COLUMN, int) if kind == "int" else (DECIMAL_COLUMN, float)
    joined = "\n".join(values) + "\n"
    return list(map(convert, values)) if joined.count("\n") == len(values) and pattern.fullmatch(joined) else None
