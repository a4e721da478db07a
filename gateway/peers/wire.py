"""What gateways send each other. Free of I/O.

A message is a version byte, a byte that says whether the rest is compressed, and a MessagePack array that begins with
its tag. Releases must understand each other: add fields at the end and with defaults, and never reuse a tag.
"""

import zlib

import msgspec

VERSION = 1
PIECE_BYTES = 16_000
MOST_MESSAGE_BYTES = 4 << 20
LEAST_COMPRESSED_BYTES = 400
# After a message that did not shrink, so many are sent as they are.
SKIPPED_COMPRESSIONS = 16
_PLAIN, _COMPRESSED = bytes([VERSION, 0]), bytes([VERSION, 1])

# A record's number, and an offset in that record.
Position = tuple[int, int]


class _Message(msgspec.Struct, array_like=True):
    pass


class Note(_Message, tag=1):
    note: bytes
    # Of the sender's server. When it changes, the stream's consumers are gone.
    starts: int = 0


class Frame(_Message, tag=2):
    """Consecutive records. The first part continues record `number` at `offset`."""

    origin: int
    number: int
    offset: int
    parts: list[bytes]
    # The last record goes on in the next frame.
    is_cut: bool = False


class Follow(_Message, tag=3):
    """Asks an origin for a consumer of its stream. The answer is Consumer or Missing."""

    origin: int
    number: int
    offset: int


class Consumer(_Message, tag=4):
    name: str


class Missing(_Message, tag=5):
    pass


class Repair(_Message, tag=6):
    """Asks a holder for records from its log. The answer is any number of frames and End, or else Missing."""

    origin: int
    number: int
    offset: int
    most_bytes: int


class End(_Message, tag=7):
    pass


class SnapshotRequest(_Message, tag=8):
    """The answer is Writing, Missing, or any number of pieces and SnapshotEnd. A new token asks for a new snapshot."""

    token: int
    offset: int
    most_bytes: int


class Writing(_Message, tag=9):
    pass


class SnapshotPiece(_Message, tag=10):
    offset: int
    data: bytes


class SnapshotEnd(_Message, tag=11):
    """Of the whole file."""

    size: int
    sha256: bytes


class SnapshotDone(_Message, tag=12):
    token: int


Request = Follow | Repair | SnapshotRequest | SnapshotDone
Answer = Frame | Consumer | Missing | End | Writing | SnapshotPiece | SnapshotEnd
Message = Note | Request | Answer
_encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class Encoder:
    """For one flow of similar messages, which it compresses while that pays."""

    def __init__(self) -> None:
        self._skips = 0

    def encode(self, message: Message) -> bytes:
        body = _encode(message)
        if len(body) < LEAST_COMPRESSED_BYTES:
            return _PLAIN + body
        if self._skips:
            self._skips -= 1
            return _PLAIN + body
        compressed = zlib.compress(body, 1)
        if len(compressed) > 0.9 * len(body):
            self._skips = SKIPPED_COMPRESSIONS
            return _PLAIN + body
        return _COMPRESSED + compressed


def encode(message: Message) -> bytes:
    return Encoder().encode(message)


def decode(data: bytes) -> Message | None:
    """None if it is damaged, or of a version or kind that this release does not know."""
    head, body = data[:2], data[2:]
    try:
        if head == _COMPRESSED:
            inflater = zlib.decompressobj()
            body = inflater.decompress(body, MOST_MESSAGE_BYTES)
            if not inflater.eof:
                return None
        elif head != _PLAIN:
            return None
        return _decoder.decode(body)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
