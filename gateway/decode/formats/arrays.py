"""JSON messages that are filtered, or whose lists hold an event in each place."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from gateway.decode.json_format import parse_json
from gateway.decode.parts import Part, check_spread
from gateway.decode.paths import JsonPath, follow, replaced
from gateway.errors import EventError


def whole(payload: bytes, arrived: int, most_events: int) -> list[Part]:
    body = parse_json(payload)
    return [Part(body) if isinstance(body, dict | list) else Part(None, fault="the payload is not a JSON object")]


class Lists:
    """Each event is the message, with every list replaced by its item in that place."""

    def __init__(self, paths: Mapping[str, JsonPath], lifted: Sequence[str] = ()) -> None:
        """`lifted` are the names that are looked for in the item first."""
        self._paths, self._lifted = paths, lifted

    def split(self, payload: bytes, arrived: int, most_events: int) -> list[Part]:
        message = parse_json(payload)
        found = {text: follow(message, path) for text, path in self._paths.items()}
        # Some devices leave out the brackets around a single item.
        lists = {text: value if type(value) is list else [value] for text, value in found.items() if value is not None}
        if not lists:
            return [Part(message, fault=f"there is no list at `{'` or `'.join(self._paths)}`")]
        if len(lengths := {len(items) for items in lists.values()}) > 1:
            shown = ", ".join(f"`{text}` has {len(items):,}" for text, items in lists.items())
            return [Part(message, fault=f"its lists differ in length: {shown}")]
        paths = [self._paths[text] for text in lists]
        try:
            shared = msgspec.json.encode(_with(message, paths, [None] * len(paths)))
        except RecursionError:
            raise EventError("the JSON is nested too deeply") from None
        check_spread(lengths.pop(), most_events, len(shared))
        return [self._part(message, paths, items) for items in zip(*lists.values(), strict=True)]

    def _part(self, message: Any, paths: Sequence[JsonPath], items: Sequence[Any]) -> Part:
        body = _with(message, paths, items)
        if self._lifted and type(items[0]) is dict and type(body) is dict:
            body = body | {name: items[0][name] for name in self._lifted if name in items[0]}
        elif self._lifted and not isinstance(body, dict | list):
            body = {"value": body}
        return Part(body, partial(_alone, message, paths, items))


def _with(message: Any, paths: Sequence[JsonPath], values: Sequence[Any]) -> Any:
    for path, value in zip(paths, values, strict=True):
        message = replaced(message, path, value)
    return message


def _alone(message: Any, paths: Sequence[JsonPath], items: Sequence[Any]) -> bytes:
    try:
        return msgspec.json.encode(_with(message, paths, [[item] for item in items]))
    except RecursionError:
        return b""
