"""MQTT topic names, subscription filters, and our patterns such as `till/{terminal}/payment`."""

import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Generic, TypeVar
from urllib.parse import quote

MAX_TOPIC_BYTES = 65_535
MAX_TOPIC_LEVELS = 200

# Receivers may drop the connection over control characters and non-characters, and Mosquitto does.
_UNSAFE = r"\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef\ufffe\uffff"
_PLANES_ENDS = "".join(chr(plane << 16 | low) for plane in range(1, 17) for low in (0xFFFE, 0xFFFF))
# In one set, each of the planes' ends would be compared with every character.
_NOT_IN_TEXT, _NOT_IN_NAME, _NOT_IN_LEVEL = (
    re.compile(f"[{more}{_UNSAFE}\U0001fffe-\U0010ffff](?<=[\0-\uffff{_PLANES_ENDS}])") for more in ("", "+#", "/+#")
)
PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)


def is_safe_text(text: str) -> bool:
    return not _NOT_IN_TEXT.search(text)


def is_topic(topic: str) -> bool:
    return bool(topic) and not _NOT_IN_NAME.search(topic) and topic.count("/") < MAX_TOPIC_LEVELS


def is_level(text: str) -> bool:
    return not _NOT_IN_LEVEL.search(text)


def as_level(text: str) -> str:
    """Percent-encoded as far as a topic needs it."""
    return "".join(each if is_level(each) and each != "%" else quote(each, safe="") for each in text)


def is_filter(topic_filter: str) -> bool:
    levels = topic_filter.split("/")
    return (
        bool(topic_filter)
        and len(levels) <= MAX_TOPIC_LEVELS
        and is_safe_text(topic_filter)
        and "#" not in levels[:-1]
        and all(level in ("+", "#") or is_level(level) for level in levels)
    )


def overlap(first: str, second: str) -> bool:
    """Whether some topic matches both filters. A topic is a filter that matches only itself."""
    if {first[:1], second[:1]} in ({"$", "+"}, {"$", "#"}):
        return False
    if {first, second} == {"+", "/#"}:  # they share only the empty text, which is no topic
        return False
    for one, other in zip_longest(first.split("/"), second.split("/")):
        if "#" in (one, other):
            return True
        if one is None or other is None or (one != other and "+" not in (one, other)):
            return False
    return True


def without_overlaps(filters: Sequence[str]) -> list[str]:
    """Filters that match all that these do, and no topic twice: a broker sends a copy per filter."""
    merged: list[str] = []
    for topic_filter in sorted(filters):
        while clash := next((other for other in merged if overlap(topic_filter, other)), None):
            merged.remove(clash)
            topic_filter = _covering(topic_filter, clash)
        merged.append(topic_filter)
    return merged


def _covering(first: str, second: str) -> str:
    levels = []
    for one, other in zip_longest(first.split("/"), second.split("/")):
        levels.append("#" if "#" in (one, other) else one if one == other else "+")
        if levels[-1] == "#":
            break
    return "/".join(levels)


def _regex(literals: Sequence[str]) -> str:
    """For a filter that is cut where it captures."""
    regex = re.escape(literals[0])
    for at, literal in enumerate(literals[1:], 1):
        # Captures that share a level must not backtrack, or a long topic could take hours to fail.
        shares_a_level = "/" not in literal and at < len(literals) - 1
        regex += f"(?>([^/]*?){re.escape(literal)})" if shares_a_level else f"([^/]*){re.escape(literal)}"
    regex = regex.replace(r"\+", "[^/]*").replace(r"/\#", "(?:/.*)?").replace(r"\#", ".*")
    return r"(?!\$)" + regex if literals[0][:1] in ("", "+", "#") else regex


def matcher(filters: Sequence[str]) -> Callable[[bytes], object]:
    """A test of whether a topic matches any of the filters."""
    return re.compile("|".join(_regex([each]) for each in filters).encode() or b"(?!)").fullmatch


class TopicPattern:
    """A filter in which `{name}` stands for text within one level."""

    def __init__(self, pattern: str) -> None:
        self.text = pattern
        self.names: list[str] = PLACEHOLDER.findall(pattern)
        self._literals: list[str] = PLACEHOLDER.split(pattern)[::2]
        plain = PLACEHOLDER.sub("x", pattern)
        if "{" in plain or "}" in plain:
            raise ValueError(f'"{pattern}" has a stray brace; a field is written as {{name}}')
        if not is_filter(plain):
            raise ValueError(f'"{pattern}" is not a topic: + and # must fill a level, and # must be last')
        levels = pattern.split("/")
        self.filter = "/".join("+" if "{" in level else level for level in levels)
        self.has_wildcards = not is_topic(plain)
        self._regex = re.compile(_regex(self._literals))
        self.shares_a_level = any(level.count("{") > 1 for level in levels)

    def match(self, topic: str) -> tuple[str, ...] | None:
        """The text that stands for each name, if the topic fits."""
        found = self._regex.fullmatch(topic)
        return found.groups() if found else None

    def fill(self, values: Sequence[str]) -> str:
        """The topic with these values in it. Raises ValueError if one would change its shape."""
        for name, value in zip(self.names, values, strict=True):
            if not is_level(value):
                raise ValueError(f"`{name}` holds /, +, # or a control character")
        topic = "".join(part for pair in zip(self._literals, [*values, ""], strict=True) for part in pair)
        if not topic or len(topic.encode()) > MAX_TOPIC_BYTES or (topic[0] == "$" != self.text[0]):
            raise ValueError("the topic would be empty, too long, or begin with $")
        return topic


Key = TypeVar("Key")
Value = TypeVar("Value")


class FilterTree(Generic[Key, Value]):
    """Values filed under filters, found by topic in a time that does not grow with their number."""

    __slots__ = ("_below", "_here")

    def __init__(self) -> None:
        self._below: dict[str, FilterTree[Key, Value]] = {}
        self._here: dict[Key, Value] = {}

    def put(self, topic_filter: str, key: Key, value: Value) -> None:
        node = self
        for level in topic_filter.split("/"):
            node = node._below.setdefault(level, FilterTree())
        node._here[key] = value

    def remove(self, topic_filter: str, key: Key) -> None:
        level, more, rest = topic_filter.partition("/")
        child = self._below[level]
        if more:
            child.remove(rest, key)
        else:
            del child._here[key]
        if not child._here and not child._below:
            del self._below[level]

    def matches(self, topic: str) -> list[tuple[Key, Value]]:
        found: list[tuple[Key, Value]] = []
        nodes, wild = [self], not topic.startswith("$")
        for level in [*topic.split("/"), None]:
            parents, nodes = nodes, []
            for parent in parents:
                below = parent._below
                if wild and "#" in below:
                    found += below["#"]._here.items()
                if level is None:
                    found += parent._here.items()
                    continue
                if level in below:
                    nodes.append(below[level])
                if wild and "+" in below:
                    nodes.append(below["+"])
            wild = True
        return found
