import subprocess
import threading
from pathlib import Path

import pytest
from pymodbus.framer import FramerType

from hil.harness import free_port, wait_until
from tests.operations.support import edit, operate
from tests.polling.support import (
    RealServer,
    Scripted,
    Terminal,
    await_alarms,
    await_more,
    await_problem,
    config,
    state,
    wrong_readings,
)

HOLDING = [0x8000, 0x4367, 0xFFD8, 0x4142, 0x4300, 0x7FC0, 0, 0xFFFF]
VOLTS = 'volts = { type = "float", register = 40001, binary = "float32", word_order = "low_first" }'
EVERY_KIND = f"""
unit = "int"
at = "time"
{VOLTS}
celsius = {{ type = "float", table = "holding", address = 2, binary = "int16", scale = 0.1, add = 1 }}
name = {{ type = "text", register = 40004, binary = "text", count = 4 }}
nan = {{ type = "float", register = 40006, binary = "float32", word_order = "high_first" }}
own = {{ type = "int", register = 30001, binary = "uint16" }}
first = {{ type = "bool", register = "00009" }}
second = {{ type = "bool", table = "coil", address = 9 }}
door = {{ type = "bool", register = 10002 }}
"""


def place(transport, tmp_path):
    return tmp_path / "tty" if transport == "serial" else free_port()


@pytest.mark.parametrize("transport", ["tcp", "rtu over tcp", "serial"])
def test_every_kind_of_value_from_pymodbus(start, own, tmp_path, transport):
    where, is_rtu = place(transport, tmp_path), transport != "tcp"
    own(RealServer(where, HOLDING, FramerType.RTU if is_rtu else FramerType.SOCKET))
    gateway = start(config(where, [1, 2], 'timeout = "5s"\n' + 'framing = "rtu"' * is_rtu, EVERY_KIND, 'time = "at"'))
    await_more(gateway, 1, 2)
    query = "SELECT DISTINCT unit, volts, celsius, name, nan, own, first, second, door FROM meters ORDER BY 1"
    assert gateway.sql(query) == [(unit, 231.5, -3.0, "ABC", None, unit * 7, 0, 1, 1) for unit in (1, 2)]
    assert gateway.sql("SELECT DISTINCT at = _time FROM meters WHERE at > '2020-01-01'") == [(1,)]
    assert (state(gateway)["connected"], state(gateway)["failures"]) == (True, 0)
    assert gateway.stop() == 0


@pytest.mark.parametrize("transport", ["tcp", "rtu"])
def test_the_longest_requests_from_libmodbus(start, own, tmp_path, transport):
    program, source = tmp_path / "server", Path(__file__).with_name("libmodbus_server.c")
    subprocess.run(["cc", source, "-o", program, "-lmodbus"], check=True)
    terminal = own(Terminal(tmp_path / "tty"))
    where, number = (free_port(),) * 2 if transport == "tcp" else (terminal.path, terminal.master)
    fields = f"""{VOLTS}
    edge = {{ type = "int", register = 40125, binary = "int16" }}
    beyond = {{ type = "int", register = 40131, binary = "int16" }}
    low = {{ type = "bool", register = "00001" }}
    high = {{ type = "bool", register = "02000" }}"""
    with subprocess.Popen([program, transport, str(number)], pass_fds=[terminal.master]) as server:
        try:
            gateway = start(config(where, fields=fields, stream="max_gap = 2000"))
            rows = wait_until(lambda: gateway.sql("SELECT DISTINCT volts, edge, beyond, low, high FROM meters"))
            assert rows == [(231.5, 0, 130, 0, 1)]
        finally:
            server.kill()


def test_a_poll_that_partly_fails_is_no_reading_and_a_reload_mends_the_map(start, own):
    own(RealServer(port := free_port(), HOLDING))
    gateway = start(
        config(port, fields=VOLTS + '\nx = { type = "text", register = 40100, binary = "text", count = 2 }')
    )
    await_alarms(gateway, "plc/1")
    assert "unit 1: exception 2 for holding address 99 (register 40100): no such address" in state(gateway)["problem"]
    assert gateway.log.count("exception 2") == 1
    edit(gateway, "40100", "100")
    assert b"more ways than one" in gateway.request("/v1/reload", {})[1]
    edit(gateway, "register = 100", "register = 40008")
    operate(gateway, "reload")
    reason = wait_until(lambda: gateway.sql("SELECT reason FROM rejects"))[0][0]
    assert "unit 1, field `x`: it is not UTF-8" in reason
    edit(gateway, "40008", "40004")
    operate(gateway, "reload")
    assert wait_until(lambda: gateway.sql("SELECT DISTINCT volts, x FROM meters")) == [(231.5, "AB")]
    await_alarms(gateway)


def test_over_tcp_the_others_are_read_while_a_dead_units_first_request_is_still_open(start, own):
    device = own(Scripted(port := free_port()))
    gateway = start(config(port, [1, 2, 3], 'timeout = "30s"'))
    await_more(gateway, 1, 2, 3)
    is_holding = threading.Event()

    def script(unit, address, frame):
        if unit == 2:
            is_holding.set()
            device.stopped.wait()
        return frame

    device.script = script
    assert is_holding.wait(30)
    await_more(gateway, 1, 3, more=20)
    assert state(gateway)["failures"] == 0
    assert not wrong_readings(gateway)


@pytest.mark.parametrize("transport", ["tcp", "serial"])
def test_a_dead_unit_has_its_own_alarm_and_is_backed_off(start, own, tmp_path, transport):
    dead, where = {2, 4}, place(transport, tmp_path)
    device = own(Scripted(where, lambda unit, address, frame: b"" if unit in dead else frame))
    gateway = start(config(where, [1, 2, 3], 'timeout = "100ms"', stream='poll = "150ms"'))
    await_alarms(gateway, "plc/2")
    assert "no answer within 0.1 s" in state(gateway)["units"]["2"]
    wait_until(lambda: [unit for unit, *_ in device.requests].count(2) >= 5)
    since = len(device.requests)
    await_more(gateway, 1, 3, more=6)
    asked = [unit for unit, address, _ in device.requests[since:] if address == 10]
    assert asked.count(2) < asked.count(1)
    dead.clear()
    await_alarms(gateway)
    await_more(gateway, 2, more=1)
    assert not wrong_readings(gateway)


@pytest.mark.parametrize("excess", ["close", "ignore", "evict"])
def test_a_device_that_allows_one_connection(start, own, excess):
    own(Scripted(port := free_port(), most=1, excess=excess))
    gateway = start(config(port, [1, 2, 3], 'timeout = "300ms"'))
    wait_until(lambda: state(gateway)["connections_allowed"] == 1)
    await_more(gateway, 1, 2, 3, more=10)
    await_alarms(gateway)
    assert not wrong_readings(gateway)


@pytest.mark.parametrize("transport", ["rtu over tcp", "serial"])
def test_a_late_rtu_answer_is_not_taken_for_the_next(start, own, tmp_path, transport):
    held = []

    def script(unit, address, frame):
        """Now and then the answer for `b` comes only after the next request, where that for `a` would."""
        if address == 20 and device.requests.count((1, 20, 1)) % 2 and not held:
            held.append(frame)
            return b""
        return (held.pop() if held else b"\x00\xff") + frame

    device = own(Scripted(where := place(transport, tmp_path), script, is_rtu=True))
    gateway = start(config(where, source='timeout = "100ms"\nframing = "rtu"'))
    wait_until(lambda: state(gateway)["late_answers"] >= 3)
    await_more(gateway, 1)
    assert not wrong_readings(gateway)
    assert state(gateway)["skipped"]


def test_wrong_answers_over_tcp_give_no_reading(start, own):
    device = own(Scripted(port := free_port(), lambda *_: b""))
    gateway = start(config(port, source='timeout = "100ms"'))
    faults = {
        "not Modbus TCP": lambda frame: b"HTTP/1.1 400 Bad Request\r\n\r\n",
        "does not fit": lambda frame: frame[:8] + b"\x04" + frame[9:],
        "no valid answer": lambda frame: bytes([frame[0] ^ 1]) + frame[1:],
        "does not answer the Modbus gateway": lambda frame: frame[:5] + b"\x03\x01\x83\x0b",
    }
    for words, spoil in faults.items():
        device.script = lambda unit, address, frame, spoil=spoil: spoil(frame)
        await_problem(gateway, words)
    assert not gateway.sql("SELECT * FROM meters")
    assert "pymodbus" not in gateway.log and "ERROR" not in gateway.log


@pytest.mark.parametrize(("transport", "words"), [("tcp", "Connection refused"), ("serial", "there is no")])
def test_a_device_that_is_missing_or_goes_away_heals(start, own, tmp_path, transport, words):
    gateway = start(config(where := place(transport, tmp_path), [1, 2]))
    for _ in range(2):
        await_alarms(gateway, "plc/1", "plc/2")
        await_problem(gateway, words)
        device = own(Scripted(where))
        await_more(gateway, 1, 2)
        await_alarms(gateway)
        device.close()
    await_alarms(gateway, "plc/1", "plc/2")
    edit(gateway, "[1, 2]", "[1]")
    operate(gateway, "reload")
    await_alarms(gateway, "plc/1")
    assert not wrong_readings(gateway)
