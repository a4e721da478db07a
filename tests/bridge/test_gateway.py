"""A real gateway process, and the C library at the far end of a pseudo-terminal."""

import os
import pty
import select
import time
import tty
from contextlib import suppress

import pytest

from gateway.bridge.frames import FrameReader, encode_frame
from gateway.bridge.messages import ENTRY, ENTRY_LAYOUT, STATUS
from gateway.times import parse_time
from hil.harness import wait_until
from tests.bridge.device import COUNT, EVERY, FULL, OK, WAVE

CONFIG = """
[sources.motor]
kind = "serial"
framing = "bridge"
port = "{port}"

[streams.counts]
source = "motor"
topic = "{{device}}/count"
fields = {{ n = "int", celsius = "float", volts = "float" }}

[streams.waves]
source = "motor"
topic = "+/wave"
fields = {{ n = "int", g = "floats" }}

[streams.orders]
fields = {{ name = "text", word = "text" }}

[pipelines.order]
sql = "SELECT name, word FROM orders"
publish = {{ to = "motor", topic = "{{name}}", payload = "{{word}}", expires = "60s" }}

[pipelines.too_hot]
sql = "SELECT n FROM counts WHERE celsius > 90"
publish = {{ to = "motor", topic = "stop", payload = "hot {{n}}", expires = "60s" }}
"""


class Board:
    """It runs only while a test waits. `tamper` may change what it sends, and `is_deaf` loses what it is sent."""

    def __init__(self, device):
        self.device, self.tamper, self.is_deaf = device, None, False
        self._near, self._far = pty.openpty()
        tty.setraw(self._far)
        os.set_blocking(self._near, False)
        self.port = os.ttyname(self._far)
        self.reset()

    def reset(self):
        self.device.ask(f"tick {self._tick()}")
        assert self.device.boot() == OK

    def record(self, kind, values):
        self.device.ask(f"tick {self._tick()}")
        return self.device.record(kind, values)

    def run_until(self, condition):
        def step():
            for _ in range(10):
                received = os.read(self._near, 65536) if select.select([self._near], [], [], 0.002)[0] else b""
                sent = self.device.step(self._tick(), b"" if self.is_deaf else received)
                if self.tamper:
                    sent = b"".join(encode_frame(self.tamper(bytes(frame))) for frame in FrameReader().feed(sent))
                with suppress(BlockingIOError):
                    os.write(self._near, sent)
            return condition()

        return wait_until(step)

    def drain(self):
        self.run_until(lambda: self.device.state[:2] == (0, 1))

    def close(self):
        os.close(self._near)
        os.close(self._far)

    @staticmethod
    def _tick():
        return time.monotonic_ns() // 1_000_000 % 2**32


@pytest.fixture
def board(device):
    made = Board(device)
    yield made
    made.close()


@pytest.fixture
def gateway(site, board):
    return site(CONFIG.format(port=board.port))


def source(gateway):
    return gateway.status()["sources"]["motor"]


def test_readings_from_before_the_start_arrive_with_their_own_times_and_the_overflow_is_logged(gateway, board):
    before = time.time_ns() // 1_000
    assert board.record(WAVE, "u0 h1500,0,-250") == OK
    assert board.record(EVERY, "u1 i1 u1 i1 u1 i1 f1 b1 t g") == OK
    results = [board.record(COUNT, f"u{n} i2170") for n in range(50)]
    after = time.time_ns() // 1_000
    gateway.start()
    board.drain()

    kept, status = results.count(OK), source(gateway)
    assert gateway.sql("SELECT device, n, celsius, volts FROM counts") == [
        ("motor", n, 21.7, None) for n in range(kept)
    ]
    assert gateway.sql("SELECT g FROM waves") == [([1.5, 0, -0.25],)]
    assert gateway.sql("SELECT source, device, firmware, boot, seq, what, count FROM _bridge_log") == [
        ("motor", "motor", "1.2", status["device"]["boot"], 0, "boot", 1),
        ("motor", "motor", "1.2", status["device"]["boot"], kept + 2, "overflow", results.count(FULL)),
    ]
    assert (status["boots"], status["overflowed"], status["unrouted"]) == (1, 50 - kept, 1)
    assert status["device"]["readings"]["wave"] == {"n": "u32", "g": "i16[] x 1e-3"}
    assert gateway.log.count("stream counts declares volts, which") == gateway.log.count(" declares ") == 1
    assert gateway.cli("status").returncode == 0

    ((taken, arrived),) = gateway.sql("SELECT _time, _arrived FROM waves")
    taken, arrived = parse_time(taken), parse_time(arrived)
    assert before - (arrived - after) / 2 < taken < (after + arrived) / 2


def test_a_kill_before_the_acknowledgement_doubles_nothing_and_a_reset_loses_nothing_stored(gateway, board):
    gateway.start()
    board.drain()
    board.is_deaf = True
    for n in range(10):
        board.record(COUNT, f"u{n} i0")
    board.run_until(lambda: gateway.sql("SELECT count(*) FROM counts") == [(10,)])
    gateway.kill()
    assert board.device.state.pending == 10
    board.record(COUNT, "u10 i0")
    board.is_deaf = False
    gateway.start()
    board.drain()
    board.reset()
    board.record(COUNT, "u11 i0")
    board.drain()
    assert gateway.sql("SELECT n FROM counts") == [(n,) for n in range(12)]
    assert gateway.sql("SELECT what, count(DISTINCT boot), count(*) FROM _bridge_log GROUP BY 1") == [("boot", 2, 2)]


def test_a_decision_reaches_the_device_once_across_a_kill_and_refusals_are_counted(gateway, board):
    gateway.start()
    board.drain()
    board.tamper = lambda frame: frame if frame[0] == ENTRY else b"\x7f"
    board.record(COUNT, "u7 i9500")
    board.run_until(lambda: board.device.ran)
    gateway.kill()
    board.tamper = None
    gateway.start()
    orders = [("start", "x"), ("stop", "refuse"), ("stop", "x" * 100), *[("stop", str(n)) for n in range(8)]]
    assert gateway.post("orders", [{"name": name, "word": word} for name, word in orders])[0] == 200
    board.run_until(lambda: source(gateway)["queued"] == 0)
    assert board.device.ran == [b"hot 7", b"refuse", *(b"%d" % n for n in range(8))]
    assert (source(gateway)["commands_sent"], source(gateway)["commands_refused"]) == (9, 3)
    assert "'start' was not carried out: the device has no such command" in gateway.log


def test_a_reading_that_does_not_fit_is_rejected_and_the_next_is_stored(gateway, board):
    board.tamper = lambda frame: frame[:-1] if frame[0] == ENTRY and frame[ENTRY_LAYOUT.size] == 1 else frame
    for n in range(3):
        board.record(COUNT, f"u{n} i0")
    gateway.start()
    board.drain()
    assert gateway.sql("SELECT n FROM counts") == [(0,), (2,)]
    assert gateway.sql("SELECT stream, topic, reason, hex(payload) FROM rejects") == [
        ("counts", "motor/count", "not whole: the reading ends before its field celsius does", "0100000000")
    ]


def test_a_device_of_another_version_raises_the_alarm_and_keeps_its_readings(gateway, board):
    board.tamper = lambda frame: b"\x01\x02" + frame[2:] if frame[0] == STATUS else frame
    board.record(COUNT, "u1 i0")
    gateway.start()
    board.run_until(lambda: gateway.sql("SELECT key FROM alarms WHERE cleared_at IS NULL") == [("motor",)])
    assert "version 2 of the protocol" in source(gateway)["problem"]
    board.tamper = None
    board.drain()
    assert gateway.sql("SELECT n FROM counts") == [(1,)]
    assert gateway.sql("SELECT key FROM alarms WHERE cleared_at IS NULL") == []
