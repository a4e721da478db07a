"""`format = "senml"`: RFC 8428 packs, in JSON."""

from typing import Any

import msgspec

from gateway.decode.formats.pivot import Reading, as_parts
from gateway.decode.json_format import parse_json
from gateway.decode.parts import Part, check_spread
from gateway.errors import EventError
from gateway.times import SECOND, parse_time

Record = dict[str, Any]

_NEWEST_VERSION = 10
_RELATIVE_BELOW = 2**28
_NUMBER = (int, float)
_BASES: dict[str, tuple[type, ...]] = {"bn": (str,), "bu": (str,)} | dict.fromkeys(("bt", "bv", "bs", "bver"), _NUMBER)
_OWN: dict[str, tuple[type, ...]] = {"n": (str,), "u": (str,), "t": _NUMBER}
_VALUES = ("v", "vs", "vb", "vd", "s")


class Senml:
    def __init__(self, pivots: bool) -> None:
        self._pivots = pivots

    def split(self, payload: bytes, arrived: int, most_events: int) -> list[Part]:
        pack = parse_json(payload)
        pack = [pack] if type(pack) is dict else pack
        if type(pack) is not list or not all(type(record) is dict for record in pack):
            raise EventError("not SenML: it should be a list of objects")
        base: Record = {}
        readings, longest_base = [], 0
        check_spread(len(pack), most_events)
        for number, record in enumerate(pack, 1):
            try:
                _check(record)
                base |= {label: record[label] for label in _BASES if label in record}
                longest_base = max(longest_base, len(base.get("bn", "")) + len(base.get("bu", "")))
                check_spread(number, most_events, longest_base)
                if any(label in record for label in _VALUES) or ("n" in record and "bv" in base):
                    readings.append(self._resolved(base, record, arrived))
            except (ValueError, OverflowError) as error:
                raise EventError(f"not SenML: in record {number}, {error}") from None
        return as_parts(readings, self._pivots, _written)

    def _resolved(self, base: Record, record: Record, arrived: int) -> Reading[Record]:
        device, short_name = base.get("bn", ""), record.get("n", "")
        if not device + short_name:
            raise ValueError("there is no name")
        seconds = base.get("bt", 0) + record.get("t", 0)
        time = parse_time(arrived + round(seconds * SECOND), "us") if seconds < _RELATIVE_BELOW else None
        own = {label: record[label] for label in _VALUES if label in record}
        for label, base_label in (("v", "bv"), ("s", "bs")):
            if base_label in base and (type(own.get(label)) in _NUMBER or (label == "v" and not own)):
                own[label] = base[base_label] + own.get(label, 0)
        if unit := record.get("u", base.get("bu")):
            own["u"] = unit
        value = next((own[label] for label in _VALUES if label in own), None)
        extras: Record = {"bn": device or None}
        if not self._pivots:
            extras |= own | {"n": device + short_name, "name": device + short_name, "unit": unit, "sum": own.get("s")}
        raw = {"bn": device, "n": short_name, "t": seconds} | own
        return Reading(short_name, value, parse_time(seconds, "s") if time is None else time, device, extras, raw)


def _check(record: Record) -> None:
    for label, value in record.items():
        if label.endswith("_"):
            raise ValueError(f"`{label[:40]}` must be understood, and is not")
        if type(value) not in (wanted := _BASES.get(label) or _OWN.get(label) or (type(value),)):
            raise ValueError(f"`{label}` is not {'a number' if wanted is _NUMBER else 'text'}")
        if label in _VALUES and isinstance(value, dict | list):
            raise ValueError(f"`{label}` is not a single value")
    if record.get("bver", 0) > _NEWEST_VERSION:
        raise ValueError(f"`bver` is over {_NEWEST_VERSION}")


def _written(records: list[Record]) -> bytes:
    return msgspec.json.encode(records)
