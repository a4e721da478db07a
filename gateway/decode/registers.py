"""A Modbus stream's register map: where its fields lie, which requests fetch them, and what the answers mean."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gateway.config.polling import ModbusFieldKeys, ModbusSource, Table
from gateway.config.streams import Stream, StreamField
from gateway.decode.binary import LAYOUT_KEYS, Layout, layout_of
from gateway.errors import ConfigError, EventError, located

MOST_BITS = 2_000
_ADDRESSES = 65_536
_DIGITS: dict[Table, str] = {"coil": "0", "discrete": "1", "input": "3", "holding": "4"}
_TABLES = {digit: table for table, digit in _DIGITS.items()}
_BOTH_WAYS = (
    'Write the manual\'s five or six digits, as in register = 40001 or "00001", which count from 1; '
    'or table = "holding" and address = 0, which counts from 0.'
)


class Span(NamedTuple):
    """Registers or bits that follow each other. The address is the wire's, counted from 0."""

    table: Table
    address: int
    length: int

    @property
    def end(self) -> int:
        return self.address + self.length

    @property
    def holds_bits(self) -> bool:
        return self.table in ("coil", "discrete")

    @property
    def size(self) -> int:
        """Of the data in an answer, in bytes."""
        return (self.length + 7) // 8 if self.holds_bits else 2 * self.length

    def __str__(self) -> str:
        ends = sorted({self.address, self.end - 1})
        numbers = (f"{_DIGITS[self.table]}{each + 1:0{4 if self.end < 10_000 else 5}}" for each in ends)
        return f"{self.table} address {' to '.join(map(str, ends))} (register {' to '.join(numbers)})"


class _Value(NamedTuple):
    name: str
    span: Span
    # None for a coil or a discrete input.
    layout: Layout | None


class RegisterMap:
    """Raises ConfigError."""

    def __init__(self, name: str, config: Stream, source: ModbusSource) -> None:
        self.name, self.config = name, config
        _check_stream(f"streams.{name}", config, source)
        values, self._unplaced = [], set()
        for field_name, field in config.fields.items():
            with located(f"streams.{name}.fields.{field_name}"):
                if field.model_fields_set & {*ModbusFieldKeys.model_fields, *LAYOUT_KEYS}:
                    values.append(_value(field_name, field, config))
                elif field_name in ("unit", config.time) or field.default is not None:
                    self._unplaced.add(field_name)
                else:
                    raise ConfigError("it does not say where it lies", _BOTH_WAYS)
        if not values:
            raise ConfigError("no field has a register", _BOTH_WAYS, f"streams.{name}.fields")
        if len(config.unit) > 1 and "unit" not in self._unplaced:
            fix = 'Add the field unit = "int", with no register.'
            raise ConfigError("the readings of its units could not be told apart", fix, f"streams.{name}.fields")
        self._groups = _merged(values, config)
        self.requests = [span for span, _ in self._groups]

    def read(self, unit: int, time: str, answers: Sequence[bytes]) -> dict[str, Any]:
        """Unscaled values by field, from the data that each of `requests` gave. Raises EventError."""
        given = {"unit": unit, self.config.time or "": time}
        reading: dict[str, Any] = {name: value for name, value in given.items() if name in self._unplaced}
        for (request, values), data in zip(self._groups, answers, strict=True):
            for name, span, layout in values:
                at = span.address - request.address
                try:
                    reading[name] = layout.read(data[2 * at :]) if layout else data[at // 8] >> at % 8 & 1
                except EventError as error:
                    raise EventError(f"unit {unit}, field `{name}`: {error}") from None
        return reading


def _check_stream(key: str, config: Stream, source: ModbusSource) -> None:
    with located(f"{key}.unit"):
        if not config.unit:
            raise ConfigError("is missing", "Add the device's id, as in unit = 1, or several: unit = [1, 2, 3].")
        if len(set(config.unit)) < len(config.unit):
            raise ConfigError("it names a unit twice")
        if source.is_rtu and 0 in config.unit:
            raise ConfigError("0 addresses the whole bus, and no unit answers it", "Ids begin at 1.")
    for name in sorted(config.model_fields_set & {"explode", "zip"}):
        raise ConfigError("a poll gives one event", "Leave it out.", f"{key}.{name}")


def _place(field: StreamField) -> tuple[Table, int]:
    if field.register is None:
        if field.table is None or field.address is None:
            raise ConfigError("it needs `register`, or both `table` and `address`", _BOTH_WAYS)
        return field.table, field.address
    if field.table is not None or field.address is not None:
        raise ConfigError("`register` already says the table and the address", _BOTH_WAYS)
    found = re.fullmatch(r"([0134])(\d{4,5})", field.register, re.ASCII)
    if not found or not 1 <= int(found[2]) <= _ADDRESSES:
        raise ConfigError(f"register {field.register} could be read in more ways than one", _BOTH_WAYS)
    return _TABLES[found[1]], int(found[2]) - 1


def _value(name: str, field: StreamField, stream: Stream) -> _Value:
    span = Span(*_place(field), 1)
    if span.holds_bits:
        if field.model_fields_set & set(LAYOUT_KEYS) or field.type not in ("bool", "int"):
            raise ConfigError(f"{span} is a single bit", 'Give it type = "bool", and nothing about bytes.')
        return _Value(name, span, None)
    layout = _layout(field, stream)
    span = span._replace(length=((layout.size or 0) + 1) // 2)
    if span.length > stream.max_registers:
        raise ConfigError(f"it takes {span.length} registers, and one request reads at most {stream.max_registers}")
    if span.end > _ADDRESSES:
        raise ConfigError("it runs past the last register")
    return _Value(name, span, layout)


def _layout(field: StreamField, stream: Stream) -> Layout:
    for key in sorted(field.model_fields_set & {"offset", "encoding"}):
        raise ConfigError(f"`{key}` is not for registers", "For part of a register, use `bit` and `bits`.")
    if field.binary is None and (field.bit is not None or field.bits):
        field = field.model_copy(update={"binary": "uint16"})
    layout = layout_of(field, 0, stream.byte_order)
    word_order = field.word_order or stream.word_order
    if layout.size is None:
        raise ConfigError("it does not say how long it is", "Add `count`: bytes of text, or samples.")
    if layout.type == "text" and layout.is_little and layout.size % 2:
        raise ConfigError("text with swapped bytes fills whole registers", "Make `count` even.")
    if layout.type != "text" and layout.width % 2:
        fix = 'For the high byte of one, write binary = "uint16", bit = 8, bits = 8.'
        raise ConfigError(f"{layout.type} is no whole number of registers", fix)
    if layout.width > 2 and not word_order:
        fix = 'Add word_order = "high_first" or "low_first", here or to the stream. The manual says which.'
        raise ConfigError("makers differ on which register comes first, and the wrong order can look plausible", fix)
    # With a word order, `byte_order` holds within each register.
    return replace(layout, word_order=word_order or "high_first")


def _merged(values: Iterable[_Value], stream: Stream) -> list[tuple[Span, list[_Value]]]:
    groups: list[tuple[Span, list[_Value]]] = []
    for value in sorted(values, key=lambda value: value.span):
        if groups and (last := groups[-1][0]).table == value.span.table:
            length = max(last.end, value.span.end) - last.address
            most = MOST_BITS if last.holds_bits else stream.max_registers
            if value.span.address - last.end <= stream.max_gap and length <= most:
                groups[-1] = (last._replace(length=length), [*groups[-1][1], value])
                continue
        groups.append((value.span, [value]))
    return groups
