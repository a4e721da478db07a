"""Sparkplug B's topics and payloads. What a node has said before is kept by `core/sparkplug.py`."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from gateway.decode.binary import shortest_float32
from gateway.decode.formats.pivot import Reading
from gateway.decode.parts import MOST_REPEATED_BYTES
from gateway.errors import EventError
from gateway.times import parse_time

REBIRTH = "Node Control/Rebirth"
_BOOLEAN, _TEMPLATE, _BOOLEAN_ARRAY, _STRING_ARRAY = 11, 19, 32, 33
_SIGNED_BITS = {1: 8, 2: 16, 3: 32, 4: 64}
_ARRAYS = {22: "i1", 23: "<i2", 24: "<i4", 25: "<i8", 26: "u1", 27: "<u2", 28: "<u4", 29: "<u8"}
_ARRAYS |= {30: "<f4", 31: "<f8", 34: "<i8"}
# Each field is NUMBER:TYPE:NAME, with * before one that repeats. Those left out are passed over.
_MESSAGES = {
    "Payload": "1:uint64:timestamp 2:*Metric:metrics 3:uint64:seq",
    "Template": "2:*Metric:metrics 5:bool:is_definition",
    "Metric": "1:bytes:name 2:uint64:alias 3:uint64:timestamp 4:uint32:datatype 7:bool:is_null 10:uint32:int_value "
    "11:uint64:long_value 12:float:float_value 13:double:double_value 14:bool:boolean_value 15:bytes:string_value "
    "16:bytes:bytes_value 18:Template:template_value",
}


def _payload_class() -> Any:
    spec = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="sparkplug.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name == "Metric":
            message.oneof_decl.add(name="value")
        for number, kind, field_name in (each.split(":") for each in fields.split()):
            label = spec.LABEL_REPEATED if kind.startswith("*") else spec.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind.islower():
                field.type = getattr(spec, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = spec.TYPE_MESSAGE, f".{kind.lstrip('*')}"
            if field_name.endswith("_value"):
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Payload"))


Payload = _payload_class()


class NeedsBirth(EventError):
    """It cannot be read without what its node said at its birth."""


class Declared(NamedTuple):
    """One metric of a birth. The order of its fields is part of the database's format."""

    name: str
    alias: int | None
    datatype: int


class Birth:
    def __init__(self, metrics: Iterable[Declared] = ()) -> None:
        self.metrics = list(metrics)
        self.names: Mapping[int, str] = {each.alias: each.name for each in self.metrics if each.alias is not None}
        self.datatypes: Mapping[str, int] = {each.name: each.datatype for each in self.metrics}

    @classmethod
    def of(cls, payload: Any) -> "Birth":
        declared = [
            Declared(name, metric.alias if metric.HasField("alias") else None, metric.datatype)
            for name, metric, _ in _flattened(payload, cls(), with_templates=True)
        ]
        birth = cls(declared)
        if any(each.alias is not None and birth.names[each.alias] != each.name for each in declared):
            raise EventError("the birth gives two metrics one alias")
        return birth


def parse(data: bytes) -> Any:
    try:
        return Payload.FromString(data)
    except DecodeError:
        raise EventError("not a Sparkplug B payload") from None


def time_of(message: Any) -> int | None:
    try:
        return parse_time(message.timestamp, "ms") if message.HasField("timestamp") else None
    except ValueError as error:
        raise EventError(f"its timestamp is {error}") from None


def session_of(payload: Any) -> int | None:
    """Its `bdSeq`."""
    found = (metric.long_value or metric.int_value for metric in payload.metrics if metric.name == b"bdSeq")
    return next((number % 2**63 for number in found), None)


def readings(
    payload: Any, birth: Birth, extras: Mapping[str, Any], wanted: Container[object] | None = None
) -> Iterator[Reading[Any]]:
    """Metrics that are not `wanted` are not looked at, so nothing odd in them can cost the others."""
    for name, metric, stamped in _flattened(payload, birth):
        is_control = name == "bdSeq" or name.startswith(("Node Control/", "Device Control/"))
        if not is_control and (wanted is None or name in wanted):
            datatype, time = metric.datatype or birth.datatypes.get(name, 0), time_of(stamped)
            yield Reading(name, _value(name, metric, datatype), time, None, extras, (name, datatype, time, metric))


def written(metrics: list[tuple[str, int, int | None, Any]]) -> bytes:
    """With names and types, so that it can be read without the birth."""
    payload = Payload()
    for name, datatype, time, metric in metrics:
        (copy := payload.metrics.add()).CopyFrom(metric)
        copy.ClearField("alias")
        copy.name, copy.datatype = name.encode(), datatype
        if time is not None:
            copy.timestamp = time // 1_000
    return bytes(payload.SerializeToString())


def rebirth_request(wall: int) -> bytes:
    payload = Payload(timestamp=max(0, wall // 1_000))
    payload.metrics.add(name=REBIRTH.encode(), timestamp=payload.timestamp, datatype=_BOOLEAN, boolean_value=True)
    return bytes(payload.SerializeToString())


def _flattened(payload: Any, birth: Birth, with_templates: bool = False) -> Iterator[tuple[str, Any, Any]]:
    """Each metric, after its name and before what holds its timestamp. A template's members are `template/member`."""
    waiting, name_bytes = [("", metric, payload) for metric in reversed(payload.metrics)], 0
    while waiting:
        prefix, metric, stamped = waiting.pop()
        if metric.name:
            name = prefix + _text(metric.name)
        elif not metric.HasField("alias"):
            raise EventError("a metric has neither a name nor an alias")
        elif not (name := birth.names.get(metric.alias, "")):
            raise NeedsBirth(f"no birth has said what alias {metric.alias} stands for")
        if (name_bytes := name_bytes + len(name)) > MOST_REPEATED_BYTES:
            raise EventError("its metrics' names come to more than 16 MiB")
        stamped = metric if metric.timestamp else stamped
        is_template = metric.HasField("template_value") or metric.datatype == _TEMPLATE
        if with_templates or not is_template:
            yield name, metric, stamped
        if is_template and not metric.template_value.is_definition:
            waiting += [(f"{name}/", member, stamped) for member in reversed(metric.template_value.metrics)]


def _value(name: str, metric: Any, datatype: int) -> Any:
    if metric.is_null or (where := metric.WhichOneof("value")) is None:
        return None
    value = getattr(metric, where)
    if where in ("int_value", "long_value"):
        if not datatype:
            raise NeedsBirth(f"no birth has said whether `{name[:100]}` is signed")
        if bits := _SIGNED_BITS.get(datatype):
            # Some nodes extend the sign to the field's width, and some do not.
            return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
    if where == "float_value":
        return shortest_float32(value)
    if where == "bytes_value":
        return _array(name, value, datatype)
    return _text(value) if where == "string_value" else value


def _array(name: str, data: bytes, datatype: int) -> Any:
    if not datatype:
        raise NeedsBirth(f"no birth has said what the bytes of `{name[:100]}` are")
    if datatype == _STRING_ARRAY:
        return _text(data).split("\0")[:-1]
    if datatype == _BOOLEAN_ARRAY:
        return np.unpackbits(np.frombuffer(data[4:], np.uint8))[: int.from_bytes(data[:4], "little")].tolist()
    if datatype not in _ARRAYS:
        return data.hex()
    if len(data) % np.dtype(_ARRAYS[datatype]).itemsize:
        raise EventError(f"the array `{name[:100]}` ends in the middle of a value")
    return np.frombuffer(data, _ARRAYS[datatype]).tolist()


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise EventError("a name or a string is not UTF-8 text") from None
