"""The layouts of frames. Each begins with its kind; bytes after a layout are the frame's data, or are ignored."""

from enum import IntEnum
from struct import Struct
from typing import NamedTuple

from gateway.bridge.frames import encode_frame

VERSION = 1
MASK = 2**32 - 1
HALF = 2**31
FROM_GATEWAY = 0x80

STATUS, ENTRY, DESCRIPTION, TIME, RESULT = range(0x01, 0x06)
_OFFER, _ACK, _DESCRIBE, _SYNC, _COMMAND = range(0x81, 0x86)

STATUS_LAYOUT = Struct("<xBIIIBHHHI")
ENTRY_LAYOUT = Struct("<xIIBBI")  # boot, seq, round, kind of entry, tick
DESCRIPTION_LAYOUT = Struct("<xIH")  # boot, offset
TIME_LAYOUT = Struct("<xIII")  # boot, token, tick
RESULT_LAYOUT = Struct("<xIIHB")  # boot, token, turn, outcome
_OFFER_LAYOUT = Struct("<BI")
_ACK_LAYOUT = Struct("<BIIIHBB")
_DESCRIBE_LAYOUT = Struct("<BIH")
_SYNC_LAYOUT = Struct("<BIIH")
COMMAND_LAYOUT = Struct("<BIIHIB")

# Kinds of entry from here up are not readings.
MAX_KINDS = 240
LOSS = 255
LOSS_LAYOUT = Struct("<II")  # overflowed, invalid


class Status(NamedTuple):
    version: int
    boot: int
    oldest: int
    sending: int
    round: int
    turn: int
    longest_frame: int
    description_size: int
    description_crc: int


class Outcome(IntEnum):
    """Of a command. A device reports the first four."""

    DONE = 1
    FAILED = 2
    UNKNOWN = 3
    EXPIRED = 4
    TOO_LONG = 256
    UNANSWERED = 257


def is_after(one: int, other: int) -> bool:
    return 0 < (one - other) & MASK < HALF


def offer(boot: int) -> bytes:
    return encode_frame(_OFFER_LAYOUT.pack(_OFFER, boot))


def ack(boot: int, stored: int, received: int, window: int, resend_round: int | None = None) -> bytes:
    resend = resend_round is not None
    return encode_frame(_ACK_LAYOUT.pack(_ACK, boot, stored, received, window, resend_round or 0, resend))


def describe(boot: int, offset: int) -> bytes:
    return encode_frame(_DESCRIBE_LAYOUT.pack(_DESCRIBE, boot, offset))


def sync(token: int, wall: int) -> bytes:
    seconds, milliseconds = divmod(wall // 1_000, 1_000)
    return encode_frame(_SYNC_LAYOUT.pack(_SYNC, token, seconds & MASK, milliseconds))


def command(boot: int, token: int, turn: int, deadline: int, name: bytes, payload: bytes) -> bytes:
    return encode_frame(COMMAND_LAYOUT.pack(_COMMAND, boot, token, turn, deadline, len(name)) + name + payload)
