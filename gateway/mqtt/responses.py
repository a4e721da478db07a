"""MQTT 5 request-response: an event that names a Response Topic is answered there."""

from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from gateway.core.engine import Engine
from gateway.core.log import Effects, Message, Publication
from gateway.mqtt.packets import ProtocolError
from gateway.mqtt.wire import Property, Reader


class ReturnAddress(NamedTuple):
    topic: bytes
    # The request's Correlation Data as it goes on the wire, or nothing.
    properties: bytes


def return_address(properties: bytes) -> ReturnAddress | None:
    """Other properties are passed over unchecked, since a broker may forward what we would not take."""
    reader, topic, correlation = Reader(properties), None, b""
    with suppress(ProtocolError):
        while reader.has_more:
            name = reader.varint()
            if name == Property.RESPONSE_TOPIC:
                topic = reader.binary()
            elif name == Property.CORRELATION_DATA:
                data = reader.binary()
                correlation = bytes([name]) + len(data).to_bytes(2) + data
            else:
                reader.skip_value(name)
    return None if topic is None else ReturnAddress(topic, correlation)


def correlation_data(response: Message) -> bytes:
    return response.properties[3:]


class Responses:
    """For the requests of the batch in hand. `to` is a source, or None for the built-in listener."""

    def __init__(self, to: str | None) -> None:
        self._to = to
        self._requests: list[tuple[ReturnAddress, range]] = []

    def expect(self, address: ReturnAddress, places: range) -> None:
        """`places` are those of the request in the batch: one for each stream that reads its topic."""
        self._requests.append((address, places))

    def write(self, engine: Engine, effects: Effects) -> None:
        if self._requests:
            seqs = [effects.seqs(places).stop - 1 for _, places in self._requests]
            messages = [
                Message(topic, msgspec.json.encode(_answer(engine, effects, places)), properties=properties)
                for (topic, properties), places in self._requests
            ]
            effects.publications.append(Publication(self._to, seqs, messages))

    def committed(self) -> None:
        self._requests.clear()


def _answer(engine: Engine, effects: Effects, places: range) -> dict[str, Any]:
    answer = engine.answer(places, effects)
    return {"error": answer} if isinstance(answer, str) else answer
