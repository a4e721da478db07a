"""The gateway's side of the firmware bridge.

Random bytes never pass a CRC, so the input is cut into a description and frames, and each is given a sound one.
"""

import random
from zlib import crc32

import msgspec

from gateway.bridge import messages
from gateway.bridge.boots import Boots
from gateway.bridge.frames import FrameReader, encode_frame
from gateway.bridge.session import Session
from hil.fuzz.inputs import pieces

_BETWEEN = b"\xfe\xfe"
_BOOT = 77
_BOOT_BYTES = _BOOT.to_bytes(4, "little")


def _status(description: bytes, oldest: int = 0, sending: int = 0) -> bytes:
    size = len(description) % 2**16
    return b"\x01" + messages.STATUS_LAYOUT.pack(1, _BOOT, oldest, sending, 0, 0, 32, size, crc32(description))[1:]


def _entry(seq: int, kind: int, values: bytes) -> bytes:
    return b"\x02" + messages.ENTRY_LAYOUT.pack(_BOOT, seq, 0, kind, seq)[1:] + values


def _opened(description: bytes) -> Session:
    boots = Boots()
    boots.chance = random.Random(0)
    session = Session(boots)
    session.receive(encode_frame(_status(description)) + encode_frame(b"\x03" + _BOOT_BYTES + b"\0\0" + description), 0)
    for _ in range(3):
        for question in FrameReader().feed(session.outgoing(0))[:1]:
            session.receive(encode_frame(b"\x04" + _BOOT_BYTES + question[1:5] + bytes(4)), 0)
    return session


def run(data: bytes) -> None:
    whole, cut = FrameReader(), FrameReader()
    assert whole.feed(data) == [frame for piece in pieces(data) for frame in cut.feed(piece)]

    description, *frames = data.split(_BETWEEN)
    session, listener = _opened(description), FrameReader()
    for number, frame in enumerate(filter(None, frames)):
        now = number**4 * 1_000
        session.receive(encode_frame(frame), now)
        listener.feed(session.outgoing(now))
        if number % 3 == 2 or frame is frames[-1]:
            inbox = session.take()
            for _, payload, fault in inbox.readings:
                assert fault or type(msgspec.json.decode(payload)["_time"]) is int
            session.stored(inbox)
    assert not listener.damaged


def seeds() -> list[bytes]:
    def record(tag: int, name: bytes, *more: int) -> bytes:
        return bytes([tag, 1 + len(name) + len(more), len(name), *name, *more])

    description = record(1, b"pump") + record(2, b"1.0") + record(5, b"stop")
    description += record(3, b"state") + record(4, b"word", 9, 0) + record(4, b"wave", 0x87, 1)
    description += record(3, b"plain") + record(4, b"n", 6, 0xFF) + record(4, b"on", 8, 0) + record(4, b"x", 7, 0)
    state, plain = b"\2ok\2\0\0\0\xc0\x7f\0\0\xc0\x3f", bytes(range(9))
    conversations = [
        [_entry(0, 0, state), _entry(1, 1, plain), _entry(2, 255, bytes([3, 0, 0, 0, 1, 0, 0, 0]))],
        [
            _entry(2, 1, plain),
            _status(description, 0, 3),
            _entry(0, 1, plain),
            _entry(1, 240, b""),
            _entry(0, 1, plain),
        ],
        [
            _status(description, 9, 9),
            _entry(9, 0, state),
            b"\5" + _BOOT_BYTES + bytes(7),
            b"\4" + _BOOT_BYTES + bytes(8),
        ],
    ]
    on_the_wire = b"".join(map(encode_frame, [_status(description), _entry(0, 0, b"\1" * 300)]))
    return [on_the_wire, *(_BETWEEN.join([description, *frames]) for frames in conversations)]
