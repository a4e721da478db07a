"""`format = "binary"`: each field lies at its place in the message's bytes."""

from collections.abc import Mapping

from gateway.config.streams import Encoding
from gateway.decode.binary import Layout, decoded
from gateway.decode.parts import Part, as_text
from gateway.errors import EventError


class Packed:
    def __init__(self, layouts: Mapping[str, Layout], encoding: Encoding) -> None:
        self._layouts, self._encoding = layouts, encoding

    def split(self, payload: bytes, arrived: int, most_events: int) -> list[Part]:
        data = payload if self._encoding == "raw" else decoded(as_text(payload), self._encoding)
        # Reading on lets a filter tell a shorter kind of message from a broken one.
        part = Part({})
        for name, layout in self._layouts.items():
            try:
                part.body[name] = layout.read(data)
            except EventError as error:
                part.fault = part.fault or f"field `{name}`: {error}"
        return [part]
