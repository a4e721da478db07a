"""Sparkplug's topics: `spBv1.0/GROUP/KIND/NODE`, and for a device one level more."""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.errors import ConfigError
from gateway.topics import PLACEHOLDER, TopicPattern

NAMESPACE = "spBv1.0"
DEFAULT_TOPIC = f"{NAMESPACE}/{{group}}/+/{{node}}/{{device}}"
_LEVELS_BY_KIND = dict.fromkeys(("NBIRTH", "NDATA", "NDEATH"), 4) | dict.fromkeys(("DBIRTH", "DDATA", "DDEATH"), 5)


class Address(NamedTuple):
    group: str
    kind: str
    node: str
    # Empty for the node itself.
    device: str = ""

    @classmethod
    def of(cls, topic: str) -> "Address | None":
        """None for a command, a host's state, or anything else."""
        levels = topic.split("/")
        is_known = len(levels) > 2 and _LEVELS_BY_KIND.get(levels[2]) == len(levels) and all(levels)
        return cls(*levels[1:]) if is_known and levels[0] == NAMESPACE else None

    @property
    def topic(self) -> str:
        return "/".join([NAMESPACE, *filter(None, self)])


class Topics:
    """A stream's `topic` says which messages give rows. All of those nodes' messages are read, for births and `seq`."""

    def __init__(self, pattern: TopicPattern, ignored: Sequence[TopicPattern]) -> None:
        self._pattern, self._ignored, levels = pattern, ignored, pattern.text.split("/")
        if levels[0] != NAMESPACE or len(levels) > 5 + (levels[-1] == "#") or (len(levels) < 4 and levels[-1] != "#"):
            raise ConfigError("is not a Sparkplug topic", f'Write it as "{DEFAULT_TOPIC}", or leave it out.')
        _, group, _, node, *_ = [*pattern.filter.removesuffix("/#").split("/"), "+", "+", "+"]
        self.read = TopicPattern(f"{NAMESPACE}/{group}/+/{node}/#")
        takes_any_device = len(levels) == 5 and PLACEHOLDER.fullmatch(levels[4])
        self._of_nodes = TopicPattern("/".join(levels[:4])) if takes_any_device else None

    def ignores(self, topic: str) -> bool:
        return any(pattern.match(topic) is not None for pattern in self._ignored)

    def captures(self, topic: str) -> tuple[str | None, ...] | None:
        """A node's own rows have NULL for a captured device."""
        if self.ignores(topic):
            return None
        if self._of_nodes and (found := self._of_nodes.match(topic)) is not None:
            return (*found, None)
        return self._pattern.match(topic)
