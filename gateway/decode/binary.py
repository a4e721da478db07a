"""Numbers and text at fixed places in bytes."""

import base64
import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from gateway.config.streams import BinaryType, Encoding, StreamField
from gateway.errors import ConfigError, EventError

LAYOUT_KEYS = ("binary", "encoding", "offset", "count", "byte_order", "word_order", "bit", "bits")
_FLOAT_CODES = {2: ">e", 4: ">f", 8: ">d"}
_HEX_SEPARATORS = str.maketrans("", "", ":-")


def shortest_float32(value: float) -> float:
    """0.1 as the device meant it, and not 0.10000000149."""
    return float(str(np.float32(value))) if math.isfinite(value) else value


def decoded(text: str, encoding: Encoding) -> bytes:
    text = text.strip()
    try:
        if encoding == "hex":
            return bytes.fromhex(text.lower().removeprefix("0x").translate(_HEX_SEPARATORS))
        unwrapped = "".join(text.split())
        return base64.b64decode(unwrapped + "=" * (-len(unwrapped) % 4), b"-_", validate=True)
    except ValueError:
        raise EventError(f"{text[:40]!r} is not {encoding}") from None


@dataclass(frozen=True)
class Layout:
    type: BinaryType
    offset: int = 0
    # Whether it is many samples; and how many, or how many bytes of text. None takes all that are left.
    is_block: bool = False
    count: int | None = None
    is_little: bool = False
    # If it is set, the value is made of 16-bit words, and the byte order holds within each.
    word_order: str | None = None
    bit: int | None = None
    bits: int = 1

    @property
    def width(self) -> int:
        """Of one value, in bytes."""
        return 1 if self.type == "text" else int(self.type[-2:].lstrip("t")) // 8

    @property
    def size(self) -> int | None:
        """In bytes. None if it runs to the end."""
        if self.is_block or self.type == "text":
            return None if self.count is None else self.count * self.width
        return self.width

    def read(self, data: bytes) -> Any:
        """An int, a float, text, or for a block a list. Raises EventError."""
        size = self.size
        end = len(data) if size is None else self.offset + size
        if not self.offset <= end <= len(data):
            raise EventError(f"it reaches to byte {max(end, self.offset):,}, and there are only {len(data):,}")
        own = data[self.offset : end]
        if self.type == "text":
            return self._text(own)
        if not self.is_block:
            return self._number(own)
        width = self.width
        if len(own) % width:
            raise EventError(f"{len(own):,} bytes are no whole number of {self.type} samples")
        if width != 3 and self.word_order is None and self.bit is None:
            return np.frombuffer(own, np.dtype(self.type).newbyteorder("<" if self.is_little else ">")).tolist()
        return [self._number(own[at : at + width]) for at in range(0, len(own), width)]

    def _text(self, own: bytes) -> str:
        if self.word_order and self.is_little:
            own = b"".join(own[at : at + 2][::-1] for at in range(0, len(own), 2))
        try:
            return own.partition(b"\0")[0].decode().rstrip()
        except UnicodeDecodeError:
            raise EventError("it is not UTF-8 text") from None

    def _number(self, own: bytes) -> int | float:
        if self.word_order:
            words = [own[at : at + 2][:: -1 if self.is_little else 1] for at in range(0, len(own), 2)]
            own = b"".join(reversed(words) if self.word_order == "low_first" else words)
        elif self.is_little:
            own = own[::-1]
        if self.type.startswith("float"):
            (value,) = struct.unpack(_FLOAT_CODES[len(own)], own)
            return shortest_float32(value) if len(own) == 4 else float(value)
        is_signed = self.type.startswith("int")
        if self.bit is None:
            return int.from_bytes(own, signed=is_signed)
        chosen = int.from_bytes(own) >> self.bit & (1 << self.bits) - 1
        return chosen - (1 << self.bits) if is_signed and self.bits > 1 and chosen >> self.bits - 1 else chosen


def layout_of(field: StreamField, offset: int, byte_order: str | None = None) -> Layout:
    """`offset` and `byte_order` hold unless the field has its own."""
    if field.binary is None:
        raise ConfigError("it does not say how its bytes are read", 'Add `binary`, as in binary = "int16".')
    layout = Layout(
        field.binary,
        offset if field.offset is None else field.offset,
        field.type == "floats",
        field.count,
        (field.byte_order or byte_order) == "little",
        field.word_order,
        field.bit or 0 if field.bits else field.bit,
        field.bits or 1,
    )
    if field.count and not (layout.is_block or field.binary == "text"):
        raise ConfigError('`count` belongs to type = "floats" and to binary = "text"')
    if layout.is_block and field.binary == "text":
        raise ConfigError("samples are numbers, not text")
    if layout.bit is not None and ("int" not in field.binary or layout.bit + layout.bits > 8 * layout.width):
        raise ConfigError(f"its bits do not lie within an integer, as it is {field.binary}", "They count from 0.")
    if field.word_order and layout.width == 3:
        raise ConfigError("three bytes are no whole number of words", "Use `byte_order`.")
    return layout
