import random
import zlib

import msgspec
import pytest

from gateway.peers import wire
from gateway.peers.frames import Assembler, cut
from gateway.peers.link import LEAST_WINDOW_BYTES, MOST_PATIENCE_SECONDS, MOST_WINDOW_BYTES, Pace
from gateway.peers.server_config import MOST_PINGS, PING_SECONDS
from tests.peers.network_support import MemoryHost

PIECE = wire.PIECE_BYTES


def make_records(seed):
    chance = random.Random(seed)
    sizes = [0, 1, 150, PIECE - 4, PIECE - 3, PIECE - 1, PIECE, PIECE + 1, 5 * PIECE]
    return [chance.choice([chance.randbytes, bytes])(chance.choice(sizes)) for _ in range(30)]


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize("seed", range(5))
def test_frames_fed_whole_or_repeated_give_the_records(seed, repeats):
    records, host, encoder = make_records(seed), MemoryHost(), wire.Encoder()
    assembler = Assembler(host)
    for frame in cut(7, (1, 0), records):
        data = encoder.encode(frame)
        assert len(data) < PIECE + 50
        assert all(assembler.feed(wire.decode(data)) for _ in range(repeats))
    assert host.logs == {7: records}


@pytest.mark.parametrize("seed", range(20))
def test_after_a_gap_frames_that_were_cut_elsewhere_complete_the_records(seed):
    records, host, chance = make_records(seed), MemoryHost(), random.Random(seed)
    assembler = Assembler(host)
    while host.received(7) < len(records):
        number, offset = assembler.position(7)
        number, offset = chance.choice([(number, offset), (number, offset // 2), (max(number - 2, 1), 0)])
        for frame in cut(7, (number, offset), records[number - 1 :]):
            if chance.random() < 0.8:
                is_next = (frame.number, frame.offset) <= assembler.position(7)
                assert assembler.feed(frame) == is_next
    assert host.logs == {7: records}


def test_half_a_record_is_dropped_once_a_snapshot_has_brought_it():
    host = MemoryHost()
    assembler = Assembler(host)
    assembler.feed(next(cut(7, (1, 0), [bytes(2 * PIECE)])))
    assert assembler.position(7) == (1, PIECE)
    host.logs[7] = [b"merged"]
    assert assembler.feed(wire.Frame(7, 2, 0, [b"next"]))
    assert host.logs[7] == [b"merged", b"next"]


def test_the_format_is_fixed_and_later_fields_are_ignored():
    frame = wire.Frame(7, 1, 0, [b"a"])
    assert wire.encode(frame).hex() == "0100" + "960207010091c40161c2"
    assert wire.decode(b"\1\0" + msgspec.msgpack.encode([2, 7, 1, 0, [b"a"], False, "later"])) == frame


def test_what_is_unknown_damaged_or_too_large_is_not_read():
    plain, compressed = wire.encode(wire.Note(b"a")), wire.encode(wire.Note(bytes(1000)))
    huge = zlib.compress(msgspec.msgpack.encode(wire.Note(bytes(wire.MOST_MESSAGE_BYTES))))
    unknown = [b"\2" + plain[1:], b"\1\0\x91\x7f", b"\1\0\x91\xa1\xff"]
    for data in [b"", b"{}", plain[:-1], compressed[:-1], b"\1\1" + huge, *unknown]:
        assert wire.decode(data) is None


def test_the_pace_follows_the_link_within_its_limits():
    pace = Pace()
    for _ in range(20):
        pace.answered(0.01, filled=pace.window_bytes)
    assert pace.window_bytes == MOST_WINDOW_BYTES
    for _ in range(20):
        pace.answered(3, filled=pace.window_bytes)
    assert (pace.window_bytes, pace.patience_seconds) == (LEAST_WINDOW_BYTES, 6)
    for _ in range(20):
        pace.timed_out()
    assert pace.patience_seconds == MOST_PATIENCE_SECONDS


@pytest.mark.parametrize("round_trip", [0.001, 0.1, 0.3, 0.7])
@pytest.mark.parametrize("bytes_per_second", [32_000, 500_000])
def test_the_pace_keeps_a_long_link_busy_and_its_queue_shorter_than_the_pings_allow(round_trip, bytes_per_second):
    pace = Pace()
    pace.echoed(round_trip)
    pace.echoed(round_trip + 5)  # the peer was busy
    for _ in range(20):
        seconds = round_trip + pace.window_bytes / bytes_per_second
        pace.answered(seconds, filled=pace.window_bytes)
        assert seconds < PING_SECONDS * MOST_PINGS / 1.5
    assert pace.window_bytes / seconds >= bytes_per_second / 2


@pytest.mark.parametrize("round_trip", [0.1, 0.4, 0.7])
@pytest.mark.parametrize("bytes_per_second", [35_000, 115_000, 275_000])
def test_two_pulls_and_a_repair_at_once_keep_within_the_pings_too(round_trip, bytes_per_second):
    pace, asked, free_at, total = Pace(), [], 0.0, 0
    pace.echoed(round_trip)

    def ask(now, part):
        nonlocal free_at, total
        size = part * pace.window_bytes
        free_at, total = max(free_at, now + round_trip) + size / bytes_per_second, total + size
        assert free_at - now < PING_SECONDS * MOST_PINGS
        asked.append((now, free_at, part, pace.window_bytes))

    for part in (0.5, 0.5, 1):
        ask(0, part)
    for _ in range(100):
        began, ended, part, window = asked.pop(0)
        pace.answered(ended - began, filled=window)
        ask(ended, part)
    assert total / free_at >= 0.8 * bytes_per_second
