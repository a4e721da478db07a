"""Frames on the wire: COBS between zeros, with a CRC-32."""

from zlib import crc32

MAX_FRAME_SIZE = 8_192
CRC_SIZE = 4
_FULL_BLOCK = 255
_MAX_ENCODED_SIZE = MAX_FRAME_SIZE + MAX_FRAME_SIZE // (_FULL_BLOCK - 1) + 1
# The CRC of any bytes that end in their own CRC.
_RESIDUE = 0x2144DF1C


def encode_frame(content: bytes) -> bytes:
    encoded = bytearray(1)
    for run in (content + crc32(content).to_bytes(CRC_SIZE, "little")).split(b"\0"):
        while len(run) >= _FULL_BLOCK - 1:
            encoded += b"\xff" + run[: _FULL_BLOCK - 1]
            run = run[_FULL_BLOCK - 1 :]
        encoded += bytes([len(run) + 1]) + run
    return bytes(encoded) + b"\0"


class FrameReader:
    def __init__(self) -> None:
        self._unfinished = b""
        self.damaged = 0

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._unfinished)

    def forget(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[bytearray]:
        """The contents of the sound frames that these bytes complete."""
        *pieces, unfinished = (self._unfinished + data).split(b"\0")
        # One byte too many is enough to condemn it when it ends.
        self._unfinished = unfinished[: _MAX_ENCODED_SIZE + 1]
        frames = []
        for piece in filter(None, pieces):
            size = len(piece)
            if size < _FULL_BLOCK:
                # With no full block, decoding is putting zeros where the codes were.
                frame, at = bytearray(piece), piece[0]
                while at < size:
                    frame[at] = 0
                    at += piece[at]
                del frame[0]
                is_whole = at == size and size > CRC_SIZE + 1
            else:
                frame = _decode_long(piece) if size <= _MAX_ENCODED_SIZE else bytearray()
                is_whole = CRC_SIZE < len(frame) <= MAX_FRAME_SIZE
            if is_whole and crc32(frame) == _RESIDUE:
                del frame[-CRC_SIZE:]
                frames.append(frame)
            else:
                self.damaged += 1
        return frames


def _decode_long(piece: bytes) -> bytearray:
    """Empty if the blocks do not add up."""
    frame, size, at, no_zero_at = bytearray(piece), len(piece), 0, [0]
    while at < size:
        code, frame[at] = piece[at], 0
        at += code
        if code == _FULL_BLOCK and at < size:
            no_zero_at.append(at)
    for place in reversed(no_zero_at):
        del frame[place]
    return frame if at == size else bytearray()
