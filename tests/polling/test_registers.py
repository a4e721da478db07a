import random
import re

import pytest

from gateway.config.load import load_settings
from gateway.config.polling import ModbusSource
from gateway.config.streams import Stream
from gateway.core.site import Site
from gateway.decode.registers import RegisterMap, Span
from gateway.errors import ConfigError
from tests.polling.support import config

SOURCE = ModbusSource(kind="modbus", url="tcp://127.0.0.1")


def mapped(fields, **keys):
    return RegisterMap("s", Stream.model_validate({"unit": 1, "fields": fields, **keys}), SOURCE)


@pytest.mark.parametrize(
    ("keys", "data", "value"),
    [
        ({"binary": "float32", "word_order": "low_first"}, "8000 4367", 231.5),
        ({"binary": "float32", "word_order": "high_first"}, "4367 8000", 231.5),
        ({"binary": "float32", "word_order": "high_first", "byte_order": "little"}, "6743 0080", 231.5),
        ({"binary": "float32", "word_order": "low_first", "byte_order": "little"}, "0080 6743", 231.5),
        ({"binary": "int16", "scale": 0.1}, "ffd8", -40),
        ({"binary": "uint64", "word_order": "low_first"}, "0004 0003 0002 0001", 0x0001000200030004),
        ({"bit": 8, "bits": 4}, "0a00", 10),
        ({"type": "text", "binary": "text", "count": 3}, "4142 4344", "ABC"),
        ({"type": "text", "binary": "text", "count": 4, "byte_order": "little"}, "4241 0043", "ABC"),
        ({"type": "floats", "binary": "int16", "count": 2}, "0001 ffff", [1, -1]),
    ],
)
def test_values_are_read_unscaled(keys, data, value):
    registers = mapped({"x": {"type": "float", "register": 40001, **keys}})
    assert registers.requests == [Span("holding", 0, len(data.split()))]
    assert registers.read(1, "", [bytes.fromhex(data)]) == {"x": value}


@pytest.mark.parametrize(
    ("number", "table", "address"),
    [
        (40001, "holding", 0),
        (400001, "holding", 0),
        (465536, "holding", 65535),
        (30010, "input", 9),
        (10001, "discrete", 0),
        ("00017", "coil", 16),
    ],
)
def test_a_manuals_number_counts_from_one(number, table, address):
    bit = {"bit": 0} if table in ("holding", "input") else {}
    assert mapped({"x": {"type": "bool", "register": number, **bit}}).requests == [Span(table, address, 1)]


@pytest.mark.parametrize("seed", range(40))
def test_requests_keep_their_limits_and_hold_each_value_whole(seed):
    chance = random.Random(seed)
    gap, most = chance.choice([0, 0, 3, 50]), chance.choice([4, 7, 125])
    places = [(chance.randrange(400), chance.choice([1, 2, 4])) for _ in range(chance.randint(1, 300))]
    fields = {
        f"f{n}": {"type": "int", "table": "input", "address": address, "binary": f"uint{16 * words}"}
        for n, (address, words) in enumerate(places)
    }
    registers, memory = mapped(fields, max_gap=gap, max_registers=most, word_order="high_first"), chance.randbytes(810)
    reading = registers.read(1, "", [memory[2 * span.address : 2 * span.end] for span in registers.requests])
    assert reading == {
        f"f{n}": int.from_bytes(memory[2 * at : 2 * (at + words)]) for n, (at, words) in enumerate(places)
    }
    wanted = {at + n for at, words in places for n in range(words)}
    for span in registers.requests:
        assert span.length <= most
        assert "-" * (gap + 1) not in "".join("x" if at in wanted else "-" for at in range(span.address, span.end))


def test_neighbours_share_a_request():
    fields = {f"f{n}": {"type": "float", "register": 40001 + 2 * n, "binary": "float32"} for n in range(70)}
    assert mapped(fields, word_order="low_first").requests == [Span("holding", 0, 124), Span("holding", 124, 16)]


def refusal(tmp_path, text):
    (tmp_path / "gateway.toml").write_text(text)
    with pytest.raises(ConfigError) as caught:
        Site(load_settings(tmp_path / "gateway.toml"))
    return str(caught.value)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('register = 100, binary = "int16"', "more ways than one"),
        ('register = 40000, binary = "int16"', "more ways than one"),
        ('address = 0, binary = "int16"', "both `table` and `address`"),
        ("register = 40001, address = 0", "already says"),
        ("register = 40001", "how its bytes are read"),
        ('register = 40001, binary = "int32"', "word_order"),
        ('register = 40001, binary = "int8"', "no whole number of registers"),
        ('register = 40001, binary = "text"', "how long"),
        ('register = 40001, binary = "text", count = 252', "at most 125"),
        ('register = 465536, binary = "text", count = 4', "past the last"),
        ('register = 40001, binary = "int16", offset = 1', "not for registers"),
        ('register = 10001, binary = "int16"', "a single bit"),
        ("required = true", "where it lies"),
        ("registers = 40001", "Did you mean `register`"),
    ],
)
def test_a_bad_field_is_refused(tmp_path, keys, words):
    message = refusal(tmp_path, config(1502, fields=f'x = {{ type = "int", {keys} }}'))
    assert re.search(rf"streams\.meters\.fields\.x.*{words}", message, re.DOTALL), message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (config(1502, []), "meters.unit: is missing"),
        (config(1502, [1, 1]), "twice"),
        (config("tty", 0), "whole bus"),
        (config(1502, [1, 2]).replace('unit = "int"', ""), "told apart"),
        (config(1502, stream='explode = "a"'), "one event"),
        (config(1502, source="baud = 9600"), "belongs to a serial `port`"),
        (config(1502, source='port = "tty"'), "either `url` or `port`"),
        (config("tty", source="connections = 2"), "can only be 1"),
        (config(1502).replace("tcp://", "udp://"), "tcp://HOST:502"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_bad_stream_or_source_is_refused(tmp_path, text, words):
    assert words in refusal(tmp_path, text)


def test_a_misspelt_match_does_not_ignore_every_poll(site):
    source = '[sources.p]\nkind = "modbus"\nport = "tty0"\n[streams.s]\nsource = "p"\nunit = 1\nmatch = { redy = 1 }\n'
    result = site(source + 'fields.ready = { type = "bool", register = 10001 }').cli("check")
    assert "streams.s.match: `redy` is not a field\n  Did you mean `ready`?" in result.stderr
