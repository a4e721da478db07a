"""`format = "value"`: the whole message is one value."""

from gateway.decode.fields import TRUTH
from gateway.decode.parts import Part, as_text
from gateway.values import Kind


class Value:
    def __init__(self, kind: Kind, decimal: str | None) -> None:
        self._kind, self._decimal = kind, decimal

    def split(self, payload: bytes, arrived: int, most_events: int) -> list[Part]:
        text = as_text(payload).strip()
        if self._kind == "text":
            return [Part({"value": text})]
        text = text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text
        if text.lower() == "null":
            return [Part({"value": None})]
        if self._kind in ("int", "float"):
            # A switch and a sensor often share one pattern of topics.
            return [Part({"value": TRUTH.get(text.lower(), plain_number(text, self._decimal))})]
        return [Part({"value": text})]


def plain_number(text: str, decimal: str | None) -> str:
    """Instruments pad between the sign and the digits: `+  1.234`."""
    text = text.strip()
    if text[1:2] == " " and text[0] in "+-":
        text = text[0] + text[1:].lstrip()
    # With a decimal comma, a point may group thousands. Swapping the two has it refused, and not misread.
    return text.translate({ord(","): ".", ord("."): ","}) if decimal == "," else text
