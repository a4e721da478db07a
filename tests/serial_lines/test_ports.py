"""A real gateway on pseudo-terminals."""

import json
import time

import pytest

from hil.harness import wait_until
from tests.mqtt.helpers import full_disk
from tests.sources.conftest import device

__all__ = ["device"]

COMMAND = """
[pipelines.p]
sql = "SELECT value FROM s"
publish = {{ to = "scale", payload = "SET {{value}}", expires = "{}" }}
"""


def config(source="", stream='format = "value"', port="../tty0"):
    return f'[sources.scale]\nkind = "serial"\nport = "{port}"\n{source}\n[streams.s]\nsource = "scale"\n{stream}\n'


def state(gateway):
    return gateway.status()["sources"]["scale"]


def until(gateway, name, value):
    wait_until(lambda: state(gateway)[name] == value, f"{name} to be {value}")
    return gateway


def readings(gateway, last):
    wait_until(lambda: gateway.sql(f"SELECT 1 FROM s WHERE value = {last}"), f"the reading {last}")
    return [value for (value,) in gateway.sql("SELECT value FROM s ORDER BY _seq")]


def rejected(gateway):
    return gateway.sql("SELECT CAST(payload AS TEXT), reason LIKE 'not whole%' FROM rejects")


def alarms(gateway):
    return gateway.sql("SELECT name, key, cleared_at NOT NULL FROM alarms")


def test_opened_mid_line_and_a_pause_in_the_next(start, plug):
    port, gateway = plug(), until(start(config()), "opens", 1)
    port.write(b".7\r\n12")
    time.sleep(2)
    port.write(b"3.4\r\n")
    assert (readings(gateway, 123.4), rejected(gateway)) == ([123.4], [(".7", True)])
    retried = json.loads(gateway.cli("rejects", "retry", "--json").stdout)
    assert retried == {"passed": 0, "failed": 0, "not_retried": {"it is not a whole message": 1}}


@pytest.mark.parametrize(
    ("source", "stream", "first", "expected"),
    [
        ("", 'fields.value = "float"', b'{"value":1}\n{"value":2}\n', [1, 2]),
        ("", 'fields.value = "float"', b'{"value":1}}\n{"value":2}\n', [2]),
        ('first_line = "keep"\nterminator = "\\u0003"', 'format = "value"', b"1\x032\x03", [1, 2]),
    ],
)
def test_a_first_line_that_is_known_to_be_whole(start, plug, source, stream, first, expected):
    port, gateway = plug(), until(start(config(source, stream)), "opens", 1)
    port.write(first)
    assert readings(gateway, 2) == expected


def test_noise_and_an_endless_line_cost_only_themselves(start, plug):
    port, gateway = plug(), until(start(config('max_line_size = "1kB"')), "opens", 1)
    port.write(b"\n1\n2\xff3\n4\x005\n" + b"6" * 3_000_000 + b"\n7\n")
    assert readings(gateway, 7) == [1, 7]
    assert gateway.sql("SELECT length(payload) FROM rejects") == [(3,), (3,), (256,)]


def test_missing_at_start_then_unplugged_mid_line_and_back_under_another_name(start, plug, device):
    gateway = start(config(port="../tty*"))
    listener = device(gateway.mqtt_port, subscribe="alarms/#")
    wait_until(lambda: alarms(gateway) == [("_source", "scale", False)], "the alarm")
    assert "there is no" in state(gateway)["problem"]
    port = plug("tty0")
    until(gateway, "opens", 1)
    port.write(b"\n1\n12")
    readings(gateway, 1)
    port.unplug()
    port = plug("tty1")
    until(gateway, "opens", 2)
    port.write(b"3.4\n5\n")
    assert (readings(gateway, 5), rejected(gateway)) == ([1, 5], [("12", True), ("3.4", True)])
    assert (alarms(gateway)[0], state(gateway)["connected"]) == (("_source", "scale", True), True)
    wait_until(lambda: listener.messages and b"cleared" in listener.messages[-1].payload, "the alarm's message")
    assert listener.messages[-1].topic == "alarms/_source/scale"


def test_a_mute_port_is_one_alarm_and_is_reopened_and_the_next_line_clears_it(start, plug):
    port, gateway = plug(), start(config('silent = "1s"'))
    wait_until(lambda: state(gateway)["opens"] >= 3, "two reopenings")
    gateway.kill()
    gateway.start()
    wait_until(lambda: state(gateway)["opens"] >= 2, "another")
    assert alarms(gateway) == [("_source", "scale", False)]
    assert json.loads(gateway.cli("alarms", "ack", "_source", "--json").stdout)["acknowledged"] == 1
    # A line that falls between two openings is lost.
    wait_until(lambda: port.write(b"1\n") or alarms(gateway)[0] == ("_source", "scale", True), "it to clear")


def test_the_alarm_of_a_source_that_was_removed_is_cleared(start):
    gateway = start(config())
    wait_until(lambda: alarms(gateway), "the alarm")
    gateway.stop()
    gateway.file.write_text("")
    gateway.start()
    wait_until(lambda: alarms(gateway) == [("_source", "scale", True)], "it to clear")


def test_a_port_that_cannot_be_used_says_why(start, plug, tmp_path):
    plug("tty0"), plug("tty1"), (tmp_path / "file").touch()
    others = {"both": "../tty*", "plain": "../file", "again": "../tty0"}
    gateway = start(config() + "".join(f'[sources.{n}]\nkind = "serial"\nport = "{p}"\n' for n, p in others.items()))

    def problems():
        return " ".join(str(each["problem"]) for each in gateway.status()["sources"].values())

    wait_until(lambda: all(words in problems() for words in ("fits 2 ports", "not a serial port", "another program")))


def test_lines_wait_while_nothing_can_be_committed(start, plug):
    port, gateway = plug(), until(start(config()), "opens", 1)
    with full_disk(gateway):
        port.write(b"\n" + b"".join(b"%d\n" % n for n in range(20_000)))
        until(gateway, "received", 20_000)
        time.sleep(1)
        freed_at = time.time()
    assert readings(gateway, 19_999) == list(range(20_000))
    assert gateway.sql(f"SELECT count(*) FROM s WHERE _time / 1e6 > {freed_at}") == [(0,)]


def test_an_answer_that_broke_off_is_not_joined_to_the_next(start, plug):
    port, gateway = plug(), start(config('poll = "200ms"\nrequest = "P\\r"'))
    port.heard(b"P\r")
    port.write(b"1\r\n12")
    until(gateway, "fragments", 1)
    wait_until(lambda: port.write(b"5\r\n") or gateway.sql("SELECT 1 FROM s WHERE value = 5"))
    assert set(readings(gateway, 5)) == {1, 5}


def test_commands_go_out_in_order_and_a_value_cannot_add_one(start, plug):
    port = plug()
    gateway = until(start(config(stream='fields.value = "text"') + COMMAND.format("1m")), "opens", 1)
    gateway.post("s", [{"value": "a"}, {"value": "b\nFORMAT"}, {"value": "c"}])
    assert port.heard(b"SET c\r\n") == b"SET a\r\nSET c\r\n"
    assert (state(gateway)["commands_sent"], state(gateway)["commands_refused"]) == (2, 1)


@pytest.mark.parametrize(("expires", "expected"), [("2m", b"SET 1\r\n"), ("3s", b"")])
def test_a_command_outlives_a_crash_but_its_time_runs_on(start, plug, expires, expected):
    gateway = start(config(stream='fields.value = "int"') + COMMAND.format(expires))
    gateway.post("s", {"value": 1})
    gateway.kill()
    time.sleep(3)
    port = plug()
    gateway.file.write_text(gateway.file.read_text().replace('"3s"', '"2m"'))
    until(gateway.start(), "opens", 1).post("s", {"value": 2})
    assert port.heard(b"SET 2\r\n") == expected + b"SET 2\r\n"


def test_no_command_for_a_retried_reject_or_an_event_that_was_held_too_long(start, plug):
    port = plug()
    gateway = until(start(config(stream='fields.value = "int"') + COMMAND.format("1s")), "opens", 1)
    gateway.post("s", {"value": "a"})
    gateway.cli("stream", "pause", "s")
    gateway.post("s", {"value": 1})
    time.sleep(1)
    gateway.cli("stream", "resume", "s")
    until(gateway, "commands_expired", 1)
    gateway.file.write_text(config(stream='fields.v = { type = "text", path = "value" }') + COMMAND.format("1m"))
    gateway.file.write_text(gateway.file.read_text().replace("SELECT value", "SELECT v AS value"))
    assert gateway.cli("reload").returncode == 0
    assert json.loads(gateway.cli("rejects", "retry", "--json").stdout)["passed"] == 1
    gateway.post("s", {"value": "new"})
    assert (port.heard(b"\n"), state(gateway)["commands_withheld"]) == (b"SET new\r\n", 1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (config() + COMMAND.format("0s"), "pipelines.p.publish: a command to a serial device needs `expires`"),
        (config("bauds = 9600"), "sources.scale.bauds: unknown key\n  Did you mean `baud`?"),
        (config('parity = "x"'), "sources.scale.parity: should be"),
        (config('poll = "1s"'), "sources.scale: `poll` and `request` go together"),
        (config("terminator = '\\r\\n'"), "sources.scale.terminator: it holds a backslash"),
        (config('poll = "5s"\nrequest = "P"\nsilent = "5s"'), "`silent` must be longer than `poll`"),
        (config('framing = "bridge"\nterminator = ";"'), "belongs to framing"),
        (
            config().replace('"serial"', '"seriel"'),
            "sources.scale.kind: is no kind of source\n  Did you mean `serial`?",
        ),
        (config(stream='topic = "a"\nformat = "value"'), "streams.s.topic: needs topics"),
    ],
    ids=lambda value: "" if value.startswith("[") else None,
)
def test_settings_that_cannot_work(site, text, words):
    result = site(text).cli("check")
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_a_last_digit_with_a_parity_error_does_not_shorten_the_reading(start, plug):
    port, gateway = plug(), until(start(config()), "opens", 1)
    port.write(b"\n12\0\r\n \r\n7\r\n")
    assert readings(gateway, 7) == [7]
    assert gateway.sql("SELECT hex(payload), reason LIKE 'not whole%' FROM rejects") == [("313200", True)]


def test_the_alarms_of_a_port_that_comes_and_goes_are_bounded(start, plug):
    port, gateway = plug(), start("limits.alarms = 1\n" + config('silent = "300ms"'))
    newest = "SELECT rowid FROM alarms WHERE cleared_at IS NULL"
    wait_until(lambda: gateway.sql(newest), "an alarm")
    wait_until(lambda: port.write(b"1\n") or alarms(gateway)[0][2] or gateway.sql(newest) != [(1,)], "it to clear")
    wait_until(lambda: gateway.sql(newest + " AND rowid > 1"), "another")
    wait_until(lambda: len(alarms(gateway)) == 1, "the first to be deleted")
