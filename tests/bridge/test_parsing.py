"""The gateway's side, given what no sound device would send."""

import json
import random
import tracemalloc
from zlib import crc32

import pytest

from gateway.bridge import messages
from gateway.bridge.clock import DeviceClock
from gateway.bridge.description import Unfit, parse_description
from gateway.bridge.frames import CRC_SIZE, MAX_FRAME_SIZE, FrameReader, encode_frame
from gateway.bridge.session import Session

BOOT = 77


def record(tag, name, *more):
    return bytes([tag, 1 + len(name) + len(more), len(name), *name, *more])


NAMED = record(1, b"pump") + record(3, b"state")
DESCRIPTION = (
    NAMED + record(4, b"word", 9, 0) + record(4, b"wave", 0x87, 1) + record(3, b"new") + record(4, b"x", 99, 0)
)


def status(description):
    layout = messages.STATUS_LAYOUT.pack(1, BOOT, 0, 0, 0, 0, 32, len(description), crc32(description))
    return b"\x01" + layout[1:]


def entry(seq, kind, values):
    return b"\x02" + messages.ENTRY_LAYOUT.pack(BOOT, seq, 0, kind, 0)[1:] + values


def opened(description=DESCRIPTION):
    session, boot = Session(), BOOT.to_bytes(4, "little")
    session.receive(encode_frame(status(description)) + encode_frame(b"\x03" + boot + b"\0\0" + description), 0)
    for _ in range(3):
        token = FrameReader().feed(session.outgoing(0))[0][1:5]
        session.receive(encode_frame(b"\x04" + boot + token + bytes(4)), 0)
    return session


def test_frames_survive_any_cutting_and_damage_costs_only_its_own():
    chance = random.Random(1)
    sizes = [*range(1, 600), MAX_FRAME_SIZE - CRC_SIZE]
    frames = [bytes(chance.choices(chance.choice([b"\0", b"\xff", b"\0\1\xff", range(256)]), k=size)) for size in sizes]
    wire, reader, found = bytearray(), FrameReader(), []
    for frame in frames:
        damaged = bytearray(encode_frame(frame))
        damaged[chance.randrange(1, len(damaged) - 2)] ^= 1 << chance.randrange(8)
        wire += damaged + encode_frame(frame)
    while wire:
        found += reader.feed(bytes(wire[: (size := chance.choice([1, 7, 300]))]))
        del wire[:size]
    assert found == frames
    assert reader.damaged >= len(frames)


@pytest.mark.parametrize("filler", [b"\0", b"\1"])
def test_a_frame_that_is_too_long_is_damaged(filler):
    reader = FrameReader()
    assert (reader.feed(encode_frame(filler * (MAX_FRAME_SIZE - CRC_SIZE + 1))), reader.damaged) == ([], 1)


def test_endless_garbage_takes_bounded_memory():
    session, garbage = opened(), b"x" * 65_536
    tracemalloc.start()
    assert not any(session.receive(garbage, 0) for _ in range(200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    assert session.receive(encode_frame(status(DESCRIPTION)), 0)


def test_an_echo_is_not_a_device():
    session = Session()
    assert not session.receive(session.outgoing(0), 0)
    assert (session.damaged, session.counts) == (0, {})


@pytest.mark.parametrize(
    ("description", "reason"),
    [
        (record(1, b"a/b"), "'a/b' cannot be the device's name"),
        (record(1, b"pump\n"), r"'pump\n' cannot be the device's name"),
        (NAMED + record(2, b"\x1b[2J"), r"'\x1b[2J' cannot be a firmware version"),
        (NAMED + record(3, b"#"), "'#' cannot be the name of a kind"),
        (NAMED + record(4, b"_time", 1, 0), "'_time' cannot be a field's name"),
        (NAMED + record(4, b"x", 1, 0) * 2, "more than one field of state is named x"),
        (NAMED + record(3, b"state"), "more than one kind of reading is named state"),
        (NAMED + record(4, b"x", 1, 10), "the scale of x is 10"),
        (NAMED + record(4, b"x", 1), "has no type or scale"),
        (record(4, b"x", 1, 0), "a field comes before any kind"),
        (record(3, b"state"), "the device has no name"),
        (NAMED[:-1], "cut short"),
        (NAMED + b"".join(record(3, b"%d" % n) for n in range(240)), "241 kinds"),
        (b"", "has 0 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_description_is_named_and_nothing_is_acknowledged(description, reason):
    session = opened(description)
    session.receive(encode_frame(entry(0, 0, b"")), 0)
    assert reason in session.problem
    assert (session.outgoing(0), session.inbox.cursors) == (b"", {})


def test_a_description_may_grow():
    grown = NAMED + record(200, b"anything") + record(4, b"x", 1, 0, 42, 42)
    assert parse_description(grown).summary()["readings"] == {"state": {"x": "u8"}}


@pytest.mark.parametrize(
    ("kind", "values", "reason"),
    [
        (0, b"\5ab", "ends before its field word"),
        (0, b"\0\2\0" + bytes(7), "ends before its field wave"),
        (0, b"\1\xff\0\0", "word is not UTF-8"),
        (0, b"\0\0\0xy", "2 bytes more"),
        (1, b"", "type 99, which needs a newer gateway"),
        (2, b"", "described no kind 2"),
        (255, b"\1", "report of loss is cut short"),
    ],
)
def test_a_reading_that_does_not_fit_costs_only_itself(kind, values, reason):
    session = opened()
    frames = [entry(0, kind, values), entry(1, 240, b"for later"), entry(2, 0, b"\2ok\2\0\0\0\xc0\x7f\0\0\xc0\x3f")]
    session.receive(b"".join(map(encode_frame, frames)), 0)
    (_, raw, fault), (topic, payload, _) = session.inbox.readings
    assert (raw, reason in fault) == (values, True)
    assert (topic, json.loads(payload)) == (b"pump/state", {"word": "ok", "wave": [None, 15], "_time": 0})
    assert (session.boot.received, session.counts["unknown_frames"]) == (3, 1)


def mutated(chance, data):
    data = bytearray(data)
    for _ in range(chance.randrange(3)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([1, 1, 1, 50])] = chance.randbytes(chance.choice([1, 1, 1, 6]))
    return bytes(data)


def test_any_description_is_parsed_or_refused():
    chance, parsed = random.Random(2), 0
    for _ in range(5_000):
        try:
            for kind in parse_description(mutated(chance, DESCRIPTION)).kinds[:1]:
                assert json.loads(kind.json(mutated(chance, b"\2ok\1\0abcd"), 0, 5))["_time"] == 5
                parsed += 1
        except Unfit:
            pass
    assert 500 < parsed < 4_000


def test_no_frame_with_a_sound_crc_raises():
    chance, taken = random.Random(3), 0
    for _ in range(300):
        session, now = opened(), 0
        for _ in range(30):
            seq = (session.boot.received if session.boot else 0) + chance.choice([0, 0, 1, 2**31])
            boot = BOOT.to_bytes(4, "little")
            frames = [entry(seq % 2**32, kind, b"\2ok\1\0abcd") for kind in (0, 0, 0, 1, 255)]
            frames += [status(DESCRIPTION), *(bytes([kind]) + boot + chance.randbytes(8) for kind in (3, 4, 5))]
            session.receive(encode_frame(mutated(chance, chance.choice(frames))), now := now + chance.randrange(10**5))
            session.outgoing(now)
        taken += len(session.inbox.readings)
    assert taken > 300


def test_the_clock_trusts_quick_exchanges_and_never_reorders_readings():
    chance, clock, times = random.Random(4), DeviceClock(), []

    def tick_at(time):
        return (2**32 - 100_000 + int(time * 1.003) // 1_000) % 2**32

    for second in range(300):
        now = second * 1_000_000
        clock.add(now - 1_000, tick_at(now), now + (1_000 if chance.random() < 0.2 else chance.randrange(400_000)))
        for taken in range(now, now + 1_000_000, 250_000):
            times.append(clock.time_of(tick_at(taken), taken + 500_000))
            assert second < 30 or abs(times[-1] - taken) < 4_000
        assert not messages.is_after(clock.tick_by(now + 2_000_000), tick_at(now + 2_000_000))
    assert times == sorted(times)
    assert clock.drift_ppm == pytest.approx(3_000, abs=20)


def test_a_clock_that_stood_still_is_set_afresh():
    clock = DeviceClock()
    clock.add(0, 0, 0)
    clock.add(60_000_000, 1_000, 60_020_000)
    assert (clock.time_of(1_500, 10**9), clock.drift_ppm) == (60_510_000, 0)
