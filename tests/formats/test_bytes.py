import base64
import random
import struct

import pytest

from gateway.waveforms.samples import as_list
from tests.formats.support import rows, stream

BINARY = 'format = "binary"'


@pytest.mark.parametrize(
    ("keys", "data", "value"),
    [
        ('binary = "float32", word_order = "low_first"', "80004367", 231.5),
        ('binary = "float32", word_order = "high_first", byte_order = "little"', "67430080", 231.5),
        ('binary = "float32"', "3dcccccd", 0.1),
        ('binary = "float32"', "7fc00000", None),
        ('binary = "float16"', "3e00", 1.5),
        ('binary = "int24", byte_order = "little"', "feffff", -2),
        ('binary = "uint8", offset = 2, scale = 0.1', "000003", 0.3),
        ('binary = "uint8", scale = 0.5, add = -40', "51", 0.5),
        ('binary = "uint16", bit = 4, bits = 4', "12f4", 15),
        ('binary = "int16", bit = 2, bits = 14', "fffb", -2),
        ('binary = "int16", bit = 15', "8000", 1),
        ('binary = "text", count = 6', "31322e350078", 12.5),
    ],
)
def test_a_value_in_bytes(bench, keys, data, value):
    gateway = bench(stream(BINARY, f'x = {{ type = "float", {keys} }}'))
    gateway.feed(bytes.fromhex(data))
    assert (rows(gateway), gateway.reasons()) == ([(value,)], [])


@pytest.mark.parametrize("order", ["big", "little"])
@pytest.mark.parametrize("encoding", ["raw", "hex", "base64"])
def test_any_packed_struct_is_read_back(bench, order, encoding):
    types = {"b": "int8", "H": "uint16", "i": "int32", "q": "int64", "I": "uint32", "h": "int16", "B": "uint8"}
    fields = "; ".join(f'{name} = {{ type = "int", binary = "{name}" }}' for name in types.values())
    gateway = bench(stream(f'{BINARY}\nbyte_order = "{order}"\nencoding = "{encoding}"', fields))
    layout, rng = struct.Struct(("<" if order == "little" else ">") + "".join(types)), random.Random(1)
    blocks = [rng.randbytes(layout.size) for _ in range(200)]
    writers = {
        "raw": [bytes],
        "hex": [lambda data: data.hex(":").upper().encode(), lambda data: b"0x" + data.hex().encode()],
        "base64": [base64.b64encode, lambda data: base64.urlsafe_b64encode(data).rstrip(b"=")],
    }
    gateway.feed(*(rng.choice(writers[encoding])(data) for data in blocks))
    assert rows(gateway) == [layout.unpack(data) for data in blocks]


def test_samples_in_bytes(bench):
    fields = 'n = { type = "int", binary = "uint8" }; w = { type = "floats", binary = "int16", scale = 0.5 }'
    gateway = bench(stream(BINARY, fields))
    gateway.feed(bytes.fromhex("07 0002 fffd"), bytes.fromhex("07 0002 ff"))
    assert [(n, as_list(w)) for n, w in rows(gateway)] == [(7, [1, -1.5])]
    assert gateway.reasons() == ["field `w`: 3 bytes are no whole number of int16 samples"]


def test_a_short_message_is_a_reject_unless_it_is_of_another_kind(bench):
    fields = 'kind = { type = "int", binary = "uint8" }; x = { type = "int", binary = "uint32" }'
    gateway = bench(stream(f"{BINARY}\nmatch = {{ kind = 1 }}", fields))
    gateway.feed(b"\x02\x00", b"\x01\x00", b"")
    assert gateway.reasons() == [
        "field `x`: it reaches to byte 5, and there are only 2",
        "field `kind`: it reaches to byte 1, and there are only 0",
    ]


def test_bytes_inside_json(bench):
    packed = 'type = "int", path = "data", encoding = "hex", binary = "uint8"'
    gateway = bench(stream("", f"a = {{ {packed} }}; b = {{ {packed} }}"))
    gateway.feed({"data": "0102"}, {}, {"data": "01"}, {"data": "xyz"}, {"data": [1]})
    assert rows(gateway) == [(1, 2), (None, None)]
    assert gateway.reasons() == [
        "field `b`: it reaches to byte 2, and there are only 1",
        "field `a`: 'xyz' is not hex",
        "field `a`: it is not hex text",
    ]
