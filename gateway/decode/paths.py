"""Paths into a JSON value: `total.cents`, `rxInfo[0].rssi`, `params."switch:0".output`."""

import re
from typing import Any

JsonPath = tuple[str | int, ...]

_STEP = re.compile(r"""\[(-?\d{1,4})\]|\["([^"]*)"\]|\['([^']*)'\]|\.(?:"([^"]*)"|'([^']*)'|([^.\[\]"']+))""")


def parse_path(text: str) -> JsonPath:
    if text == "$":
        return ()
    rest = text[1:] if text.startswith(("$.", "$[")) else text if text.startswith("[") else "." + text
    steps: list[str | int] = []
    while rest:
        step = _STEP.match(rest)
        if not step:
            raise ValueError(f'"{text}" is not a path such as total.cents, items[0].price or a."odd.key"')
        steps.append(int(step[1]) if step[1] else step[step.lastindex or 0])
        rest = rest[step.end() :]
    return tuple(steps)


def follow(value: Any, path: JsonPath, absent: Any = None) -> Any:
    """What stands at the path. All that lies beyond a null is null, and not absent."""
    for step in path:
        if value is None:
            break
        if isinstance(step, str):
            value = value.get(step, absent) if type(value) is dict else absent
        else:
            value = value[step] if type(value) is list and -len(value) <= step < len(value) else absent
    return value


def replaced(container: Any, path: JsonPath, value: Any) -> Any:
    """A copy with another value at a path that exists. All that is not on the path is shared."""
    if not path:
        return value
    if follow(container, path[:1]) is None:
        return container
    copy = container.copy()
    copy[path[0]] = replaced(container[path[0]], path[1:], value)
    return copy


def place(container: Any, path: JsonPath, value: Any) -> Any:
    """The container, made if it is None, with the value at the path: the reverse of `follow`."""
    if not path:
        return value
    step = path[0]
    if isinstance(step, str):
        container = container if type(container) is dict else {}
    else:
        container = container if type(container) is list else []
        container += [None] * (max(step + 1, -step) - len(container))
    container[step] = place(follow(container, (step,)), path[1:], value)
    return container
