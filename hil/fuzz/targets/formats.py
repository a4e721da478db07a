"""Every payload format, through the real engine into SQLite. The first byte chooses the stream."""

import sqlite3
import time
import tomllib
from functools import cache

from gateway.config.settings import Settings
from gateway.core import sparkplug
from gateway.core.engine import Engine
from gateway.core.log import Event, Instant, Origin
from gateway.core.site import Site
from gateway.decode.formats import pattern
from gateway.store.migrations import migrate

# The gateway loads these only when it needs them, which is too late for atheris.
__all__ = ["pattern", "sparkplug"]

_FIELDS = 'fields = { k = "text", n = "int", x = "float", b = "bool", t = "time", w = "floats" }'
_ONLINE = '{ type = "bool", path = "_online" }'
_SITE = f"""
[streams]
json = {{ time = "t", {_FIELDS} }}
exploded = {{ explode = "r", match.m = 1, time = "t", {_FIELDS} }}
zipped = {{ zip = ["t", "x"], {_FIELDS} }}
csv = {{ format = "csv", time = "t", {_FIELDS} }}
spaced = {{ format = "csv", delimiter = " ", decimal = ",", fields = {{ k = "text", x = "float" }} }}
influx = {{ format = "influx", {_FIELDS} }}
senml = {{ format = "senml", fields = {{ name = "text", value = "float", unit = "text" }} }}
pivoted = {{ format = "senml", pivot = true, {_FIELDS} }}
value = {{ format = "value", fields.value = {{ type = "int", scale = 0.5, add = 1 }} }}
regex = {{ format = "regex", regex = '^(?P<k>\\w+),GS,(?P<x>[+-] *\\S+)kg$', fields = {{ k = "text", x = "float" }} }}
sparkplug = {{ format = "sparkplug", {_FIELDS} }}
metrics = {{ format = "sparkplug", pivot = false, fields.value = "text", fields.on = {_ONLINE} }}
packed.fields.w = {{ type = "floats", encoding = "base64", binary = "float32", word_order = "low_first", scale = 3 }}
[streams.binary]
format = "binary"
encoding = "hex"
fields.x = {{ type = "float", binary = "float64", scale = 1e300 }}
fields.t = {{ type = "time", binary = "uint64" }}
fields.k = {{ type = "text", binary = "text" }}
"""
_BIRTH = bytes.fromhex("0880d0eab6b73312090a016e1007200250051800")
_TEMPLATE = bytes.fromhex("12110a014d201392010912070a016e200250051800")
_ARRAY = bytes.fromhex("120c0a017720178201040100ffff1801")
# Sparkplug messages are cut apart here, and each one's first byte chooses its topic.
_BETWEEN = b"\xfe\xfe"
_TOPICS = ("NBIRTH/n", "NDATA/n", "NDEATH/n", "DBIRTH/n/d", "DDATA/n/d", "DDEATH/n/d")
_SEEDS = {
    "json": [b'{"k":"a","n":"12","x":nan,"b":"ON","t":"2026-01-01T00:00:00+01:00","w":[1,null,2.5]}'],
    "exploded": [b'{"m":1,"k":"a","r":[{"n":1,"t":9},{"n":"x"},{"w":"1;2"}]}'],
    "zipped": [b'{"t":[1767225600,1767225601000],"x":[1,"2e3"]}'],
    "csv": [b'a,1,2.5,on,1767225600,"1,2"\r\n"b""",,,,,', b"n,K\n1,a\n2,b"],
    "spaced": [b'  a   1,5\n"b c" -2'],
    "influx": [b'vib,k=hall\\ 2 x=0.4,n=12i,b=T,w="1, 2" 1767225600000000000\n# c\nm n=3u'],
    "senml": [b'[{"bn":"m1:","bt":1767225600,"bv":1,"bu":"A","bver":10,"n":"t","v":20},{"n":"t","t":5,"s":2,"bs":1}]'],
    "pivoted": [b'[{"n":"n","v":1},{"n":"k","vs":"a"},{"n":"b","vb":true,"t":-1},{"n":"x","vd":"AA"}]'],
    "value": [b"+  62\r\n", b'"OFF"', b"1e3"],
    "regex": [b"ST,GS,+ 1.234kg"],
    "sparkplug": [_BETWEEN.join([b"\0" + _BIRTH, b"\1\x12\x06\x10\x07\x50\xd8\xff\x03\x18\x01", b"\3" + _ARRAY])],
    "metrics": [
        _BETWEEN.join([b"\0" + _TEMPLATE, b"\3" + _ARRAY, b"\4" + _ARRAY, b"\5", b"\2\x12\x09\x0a\x05bdSeq\x58\x01"])
    ],
    "packed": [b'{"w":"gABDZwAAf8A="}'],
    "binary": [b"3ff0000000000000 0006474846204000 6869"],
}
_NOW = Instant(1_767_225_600_000_000, 0)


@cache
def _engine() -> Engine:
    db = sqlite3.connect(":memory:", isolation_level=None)
    migrate(db)
    return Engine(Site(Settings.model_validate(tomllib.loads(_SITE))), db, time.monotonic)


def _messages(stream: str, data: bytes) -> list[Event]:
    if stream not in ("sparkplug", "metrics"):
        return [(Origin(stream), data)]
    chosen = ((_TOPICS[sum(each[:1]) % len(_TOPICS)], each[1:]) for each in data.split(_BETWEEN))
    return [(Origin(stream, f"spBv1.0/g/{topic}", ()), payload) for topic, payload in chosen]


def run(data: bytes) -> None:
    """Every event is either stored or rejected, and a reject that is sent again is one event at most."""
    engine, stream = _engine(), list(_SEEDS)[sum(data[:1]) % len(_SEEDS)]
    try:
        effects = engine.begin(_messages(stream, data[1:]), _NOW)
        stored = [seq for (seq,) in engine.db.execute(f"SELECT _seq FROM `{stream}`")]
        rejects = engine.db.execute("SELECT _seq, topic, payload FROM rejects").fetchall()
    finally:
        engine.roll_back()
    assert sorted(stored + [seq for seq, _, _ in rejects]) == list(range(1, len(effects.events) + 1))
    for seq, topic, payload in rejects[:3]:
        if seq in effects.parts and effects.parts[seq].alone:
            try:
                assert len(engine.begin([(Origin(stream, topic, is_retry=True), payload)], _NOW).events) <= 1
            finally:
                engine.roll_back()


def seeds() -> list[bytes]:
    return [bytes([number]) + seed for number, each in enumerate(_SEEDS.values()) for seed in each]
