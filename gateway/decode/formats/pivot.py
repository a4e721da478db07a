"""Named readings, as SenML and Sparkplug send them, made into events."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from gateway.decode.parts import Part

Raw = TypeVar("Raw")


class Reading(NamedTuple, Generic[Raw]):
    name: str
    value: Any
    time: int | None
    # Readings that differ in this, or in their time, are never in one event.
    sender: Hashable
    # What else its event has.
    extras: Mapping[str, Any]
    # What it takes to write it again.
    raw: Raw


def as_parts(readings: Iterable[Reading[Raw]], pivots: bool, write: Callable[[list[Raw]], bytes]) -> list[Part]:
    """An event for each, or if it `pivots`, for each time. A name that comes again begins another event."""
    groups: list[list[Reading[Raw]]] = []
    latest: dict[Hashable, tuple[set[str], list[Reading[Raw]]]] = {}
    for reading in readings:
        key = (reading.sender, reading.time)
        if not pivots or key not in latest or reading.name in latest[key][0]:
            groups.append([])
            latest[key] = (set(), groups[-1])
        latest[key][0].add(reading.name)
        latest[key][1].append(reading)
    return [Part(_body(group, pivots), partial(write, [each.raw for each in group]), group[0].time) for group in groups]


def _body(group: list[Reading[Raw]], pivots: bool) -> dict[str, Any]:
    named = {each.name: each.value for each in group}
    if pivots:
        return {**group[0].extras, **named}
    return {**named, "name": group[0].name, "value": group[0].value, **group[0].extras}
