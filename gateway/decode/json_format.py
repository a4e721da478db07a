"""JSON payloads. Well-typed ones are decoded straight into their fields; the rest value by value."""

import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from gateway.decode.fields import ABSENT, Field, convert_each
from gateway.decode.paths import follow
from gateway.errors import EventError
from gateway.values import INT_MAX, INT_MIN

Row = tuple[Any, ...]

_UNREADABLE = (ValueError, RecursionError)
_EXACT_TYPES: dict[str, Any] = {
    "int": Annotated[int, msgspec.Meta(ge=INT_MIN, le=INT_MAX)] | None,
    "float": float | None,
    "text": str | None,
    "bool": bool | None,
}
# Strings are matched, to their end or the payload's, so that the words inside them are left alone.
_STRING_OR_NAN = re.compile(rb'("(?>(?:[^"\\]++|\\.)*)"?)|[+-]?\b(?:nan|inf(?:inity)?)\b', re.IGNORECASE | re.DOTALL)


def as_strict_json(payload: bytes) -> bytes:
    """Firmware prints NaN and infinity as bare words, and Windows adds a byte order mark."""
    payload = payload.removeprefix(b"\xef\xbb\xbf").rstrip(b"\x00")
    if b"nan" not in (lower := payload.lower()) and b"inf" not in lower:
        return payload
    # `sub` would hold some 200 bytes for each match, of which there can be one in every two bytes.
    mended, at = bytearray(), 0
    for found in _STRING_OR_NAN.finditer(payload):
        if not found.lastindex:
            mended += payload[at : found.start()] + b"null"
            at = found.end()
    return bytes(mended) + payload[at:]


def parse_json(payload: bytes) -> Any:
    try:
        try:
            return msgspec.json.decode(payload)
        except msgspec.DecodeError:
            return msgspec.json.decode(as_strict_json(payload))
    except RecursionError:
        raise EventError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise EventError(f"not JSON: {str(error).removeprefix('JSON is malformed: ')}") from None


class JsonFormat:
    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._is_list = bool(fields) and all(field.path[:1] and isinstance(field.path[0], int) for field in fields)
        self._typed = _typed_decoder(fields)

    def decode(self, payloads: Sequence[bytes], faults: dict[int, str]) -> list[Sequence[Any]]:
        """One column per field. A payload that cannot be read gets NULLs, and its reason in `faults`."""
        rows: list[Row] | None = None
        if self._typed:
            decode, flatten = self._typed
            try:
                rows = list(map(flatten, map(decode, payloads)))
            except _UNREADABLE:
                rows = None
        if rows is None:
            rows = [self._row(at, payload, faults) for at, payload in enumerate(payloads)]
        columns: list[Sequence[Any]] = list(zip(*rows, strict=True))
        for place, field in enumerate(self._fields):
            if not field.is_plain:
                columns[place] = convert_each(field, columns[place], faults)
            elif field.kind == "bool":
                columns[place] = [None if value is None else int(value) for value in columns[place]]
        return columns

    def _row(self, at: int, payload: bytes, faults: dict[int, str]) -> Row:
        if self._typed:
            decode, flatten = self._typed
            try:
                return flatten(decode(payload))
            except _UNREADABLE:
                pass
        try:
            value = parse_json(payload)
            if type(value) is not (list if self._is_list else dict):
                raise EventError(f"the payload is not a JSON {'list' if self._is_list else 'object'}")
            found = ((field, follow(value, field.path, ABSENT)) for field in self._fields)
            return tuple(field.convert(raw) if field.is_plain else raw for field, raw in found)
        except EventError as error:
            faults.setdefault(at, str(error))
            return (None,) * len(self._fields)


def _typed_decoder(fields: Sequence[Field]) -> tuple[Callable[[bytes], Any], Callable[[Any], Row]] | None:
    """A decoder into nested structs, if every path is a chain of keys and none leads into another."""
    paths = [field.path for field in fields]
    if not fields or () in paths:
        return None
    if any(isinstance(step, int) or re.search(r'["\\\x00-\x1f]', step) for p in paths for step in p):
        return None
    if any(one[: len(other)] == other for i, one in enumerate(paths) for j, other in enumerate(paths) if i != j):
        return None
    attributes: dict[str, str] = {}
    decode = msgspec.json.Decoder(_struct(fields, 0, "", attributes)).decode
    if all(len(path) == 1 for path in paths):
        return decode, msgspec.structs.astuple
    getter = attrgetter(*(attributes[field.name] for field in fields))
    return decode, getter if len(fields) > 1 else lambda struct: (getter(struct),)


def _struct(fields: Sequence[Field], depth: int, prefix: str, attributes: dict[str, str]) -> Any:
    members: list[tuple[str, Any, Any]] = []
    for number, key in enumerate(dict.fromkeys(str(field.path[depth]) for field in fields)):
        inside, member = [field for field in fields if field.path[depth] == key], f"m{number}"
        if len(inside[0].path) == depth + 1:
            attributes[inside[0].name] = prefix + member
            kind, absent = (_EXACT_TYPES[inside[0].kind], None) if inside[0].is_plain else (Any, ABSENT)
            members.append((member, kind, msgspec.field(default=absent, name=key)))
        else:
            nested = _struct(inside, depth + 1, f"{prefix}{member}.", attributes)
            members.append((member, nested, msgspec.field(default_factory=nested, name=key)))
    return msgspec.defstruct("Payload", members, gc=False)
