"""`format = "influx"`: InfluxDB's line protocol, an event on each line."""

import re
from typing import Any

from gateway.decode.parts import Part, as_text, check_spread
from gateway.errors import EventError
from gateway.times import TimeUnit, parse_time

_WORD = r"(?>(?:\\.|[^,= \\]++)+)"
_MEASUREMENT = re.compile(r"(?>(?:\\.|[^, \\]++)+)")
_TAG = re.compile(rf",({_WORD})=((?>(?:\\.|[^, \\]++)+))")
_FIELD = re.compile(rf'({_WORD})=(?:"((?>(?:\\.|[^"\\]++)*))"|([^, "]++))')
_GAP = re.compile(" ++")
_TIMESTAMP = re.compile(r" ++(-?\d{1,20})", re.ASCII)
_INTEGER = re.compile(r"-?\d{1,20}i|\d{1,20}u", re.ASCII)
_FLOAT = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|nan|inf)", re.ASCII | re.IGNORECASE)
_TRUTH = {word: word[0] in "tT" for word in ("t", "T", "true", "True", "TRUE", "f", "F", "false", "False", "FALSE")}
_ESCAPE_IN_NAME, _ESCAPE_IN_STRING = re.compile(r"\\([,= \\])"), re.compile(r'\\(["\\])')


class Influx:
    def __init__(self, unit: TimeUnit | None) -> None:
        self._unit = unit

    def split(self, payload: bytes, arrived: int, most_events: int) -> list[Part]:
        lines = [line for line in map(str.strip, as_text(payload).split("\n")) if line and not line.startswith("#")]
        check_spread(len(lines), most_events)
        parts = []
        for line in lines:
            try:
                body, time = self._read(line)
                parts.append(Part(body, line.encode, time))
            except EventError as error:
                parts.append(Part(None, line.encode, fault=f"not line protocol: {error}"))
        return parts

    def _read(self, line: str) -> tuple[dict[str, Any], int | None]:
        if not (found := _MEASUREMENT.match(line)):
            raise EventError("it has no measurement")
        name, at = _unescaped(found[0]), found.end()
        body: dict[str, Any] = {"measurement": name}
        while tag := _TAG.match(line, at):
            body[_unescaped(tag[1])], at = _unescaped(tag[2]), tag.end()
        if not (gap := _GAP.match(line, at)):
            raise EventError("it has no fields" if at == len(line) else f"the tag at character {at + 2} has no value")
        at = gap.end() - 1
        while at == gap.end() - 1 or line[at : at + 1] == ",":
            if not (field := _FIELD.match(line, at + 1)):
                raise EventError(f"there is no NAME=VALUE at character {at + 2}")
            value = _bare(field[3]) if field[2] is None else _ESCAPE_IN_STRING.sub(r"\1", field[2])
            body[_unescaped(field[1])], at = value, field.end()
        if at == len(line):
            return body, None
        if not (stamp := _TIMESTAMP.fullmatch(line, at)):
            raise EventError(f"{line[at:].strip()[:40]!r} is not a timestamp")
        try:
            return body, parse_time(int(stamp[1]), self._unit)
        except ValueError as error:
            raise EventError(f"its timestamp is {error}") from None


def _unescaped(name: str) -> str:
    return _ESCAPE_IN_NAME.sub(r"\1", name) if "\\" in name else name


def _bare(text: str) -> Any:
    if _FLOAT.fullmatch(text):
        return float(text)
    if _INTEGER.fullmatch(text):
        return int(text[:-1])
    if text not in _TRUTH:
        raise EventError(f"{text[:40]!r} is no number or truth value, and has no quotes")
    return _TRUTH[text]
