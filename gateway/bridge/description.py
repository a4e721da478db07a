"""What a device says about itself, and its readings as JSON."""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from gateway.bridge.messages import MAX_KINDS
from gateway.decode.binary import shortest_float32

MAX_DESCRIPTION_SIZE = 8_192

_DEVICE, _FIRMWARE, _KIND, _FIELD, _COMMAND = range(1, 6)
_FLOAT, _BOOL, _TEXT, _SAMPLES = 7, 8, 9, 0x80
_NUMBERS = {1: "u8", 2: "i8", 3: "u16", 4: "i16", 5: "u32", 6: "i32", 7: "f32"}
_CODES = dict(zip([*_NUMBERS, _BOOL], "BbHhIif?", strict=True))
_TYPE_NAMES = _NUMBERS | {_BOOL: "bool", _TEXT: "text"} | {_SAMPLES | n: f"{name}[]" for n, name in _NUMBERS.items()}
_SCALES = range(-18, 10)
_NAME = re.compile(rb"[A-Za-z0-9_.-]{1,32}")
_FIELD_NAME = re.compile(rb"[A-Za-z][A-Za-z0-9_]{0,31}")
_VERSION = re.compile(rb"[ -~]{0,32}")

_encode = msgspec.json.Encoder().encode


class Unfit(ValueError):
    """The device sent something that passed its CRC and still makes no sense."""


class Field(NamedTuple):
    name: str
    type: int
    scale: int

    def __str__(self) -> str:
        scale = f" x 1e{self.scale}" if self.scale else ""
        return _TYPE_NAMES.get(self.type, f"type {self.type}") + scale


class Kind:
    """A kind of reading."""

    def __init__(self, device: str, name: str, fields: Sequence[Field]) -> None:
        self.name, self.topic, self.fields = name, f"{device}/{name}".encode(), fields
        _refuse_repeats([field.name for field in fields], f"field of {name}")
        self._keys = (*(field.name for field in fields), "_time")
        is_fixed = all(field.type in _CODES for field in fields)
        self._layout = struct.Struct("<" + "".join(_CODES[field.type] for field in fields)) if is_fixed else None
        self._floats = [field.name for field in fields if field.type == _FLOAT]
        # Dividing by 100 gives 21.7 where multiplying by 0.01 may not.
        numbers = [field for field in fields if field.type in _NUMBERS]
        self._divisors = [(field.name, 10**-field.scale) for field in numbers if field.scale < 0]
        self._factors = [(field.name, 10**field.scale) for field in numbers if field.scale > 0]

    def json(self, frame: bytes | bytearray, start: int, time: int) -> bytes:
        """Of the values that fill the frame from `start`."""
        layout = self._layout
        if layout and len(frame) - start == layout.size:
            row = dict(zip(self._keys, (*layout.unpack_from(frame, start), time)))  # noqa: B905 - strict is slower
        else:
            row = dict(zip(self._keys, (*self._values(frame, start), time), strict=True))
        for name in self._floats:
            row[name] = shortest_float32(row[name])
        for name, divisor in self._divisors:
            row[name] /= divisor
        for name, factor in self._factors:
            row[name] *= factor
        return _encode(row)

    def _values(self, frame: bytes | bytearray, at: int) -> Iterator[Any]:
        for field in self.fields:
            try:
                value, at = _value(field, frame, at)
            except struct.error:
                raise Unfit(f"the reading ends before its field {field.name} does") from None
            except UnicodeDecodeError:
                raise Unfit(f"the field {field.name} is not UTF-8") from None
            yield value
        if at < len(frame):
            raise Unfit(f"the reading has {len(frame) - at} bytes more than the device described")


def _value(field: Field, frame: bytes | bytearray, at: int) -> tuple[Any, int]:
    """Also gives where the next one begins."""
    if field.type not in _TYPE_NAMES:
        raise Unfit(f"the field {field.name} has type {field.type}, which needs a newer gateway")
    if field.type == _TEXT:
        (size,) = struct.unpack_from("B", frame, at)
        return struct.unpack_from(f"{size}s", frame, at + 1)[0].decode(), at + 1 + size
    if field.type in _CODES:
        layout = "<" + _CODES[field.type]
        return struct.unpack_from(layout, frame, at)[0], at + struct.calcsize(layout)
    (count,) = struct.unpack_from("<H", frame, at)
    layout = f"<{count}{_CODES[field.type - _SAMPLES]}"
    samples: Sequence[float] = struct.unpack_from(layout, frame, at + 2)
    if field.scale:
        power = 10 ** abs(field.scale)
        samples = [each / power for each in samples] if field.scale < 0 else [each * power for each in samples]
    return samples, at + 2 + struct.calcsize(layout)


@dataclass(frozen=True)
class Description:
    device: str
    firmware: str
    kinds: list[Kind]
    commands: list[str]

    def summary(self) -> dict[str, Any]:
        readings = {kind.name: {field.name: str(field) for field in kind.fields} for kind in self.kinds}
        return {"name": self.device, "firmware": self.firmware, "readings": readings, "commands": self.commands}


def parse_description(data: bytes) -> Description:
    device = firmware = ""
    kinds: list[tuple[str, list[Field]]] = []
    commands: list[str] = []
    for tag, record in _records(data):
        if tag == _DEVICE:
            device = _name(record, _NAME, "the device's name")
        elif tag == _FIRMWARE:
            firmware = _name(record, _VERSION, "a firmware version")
        elif tag == _KIND:
            kinds.append((_name(record, _NAME, "the name of a kind of reading"), []))
        elif tag == _COMMAND:
            commands.append(_name(record, _NAME, "a command's name"))
        elif tag == _FIELD:
            if not kinds:
                raise Unfit("a field comes before any kind of reading")
            kinds[-1][1].append(_field(record))
    if not device:
        raise Unfit("the device has no name")
    if len(kinds) > MAX_KINDS:
        raise Unfit(f"it has {len(kinds)} kinds of reading, and the limit is {MAX_KINDS}")
    _refuse_repeats([name for name, _ in kinds], "kind of reading")
    return Description(device, firmware, [Kind(device, name, fields) for name, fields in kinds], commands)


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        if at + 2 > len(data) or (end := at + 2 + data[at + 1]) > len(data):
            raise Unfit("its last record is cut short")
        yield data[at], data[at + 2 : end]
        at = end


def _name(record: bytes, pattern: re.Pattern[bytes], what: str) -> str:
    if not record or record[0] >= len(record):
        raise Unfit(f"{what} is cut short")
    name = record[1 : 1 + record[0]]
    if not pattern.fullmatch(name):
        raise Unfit(f"{repr(name)[1:]} cannot be {what}")
    return name.decode()


def _field(record: bytes) -> Field:
    name = _name(record, _FIELD_NAME, "a field's name")
    if len(record) < len(name) + 3:
        raise Unfit(f"the field {name} has no type or scale")
    field = Field(name, *struct.unpack_from("Bb", record, len(name) + 1))
    if field.scale not in _SCALES:
        raise Unfit(f"the scale of {name} is {field.scale}, outside {_SCALES[0]} to {_SCALES[-1]}")
    return field


def _refuse_repeats(names: Sequence[str], what: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise Unfit(f"more than one {what} is named {name}")
        seen.add(name)
