"""The boots of devices that the gateway knows. All ports share them, since a device may move."""

import random
from dataclasses import dataclass, field

from gateway.bridge.clock import DeviceClock
from gateway.bridge.messages import MASK

BOOTS_PER_SOURCE = 64


@dataclass(eq=False)
class Boot:
    id: int
    # The first entry that is not on disk, and the first that is not even in memory.
    stored: int
    received: int
    source: str = ""
    clock: DeviceClock = field(default_factory=DeviceClock)


class Boots:
    def __init__(self, chance: random.Random | None = None) -> None:
        self.chance = chance or random.SystemRandom()
        # The one used longest ago comes first.
        self.known: dict[int, Boot] = {}

    def fresh_id(self) -> int:
        while (boot := self.chance.randint(1, MASK)) in self.known:
            pass
        return boot

    def use(self, boot: Boot, source: str) -> None:
        """The limit is for each source, so that a device that keeps resetting cannot push out a quiet one."""
        boot.source = source
        self.known.pop(boot.id, None)
        self.known[boot.id] = boot
        for old in [each for each in self.known.values() if each.source == source][:-BOOTS_PER_SOURCE]:
            del self.known[old.id]
