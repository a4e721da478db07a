"""A source's links, and how many of them the device turns out to allow."""

import time
from collections import Counter

from gateway.config.polling import ModbusSource
from gateway.sources.modbus.link import Link, RtuLink, TcpLink

_SECONDS_BEFORE_TRYING_MORE = 600.0


class Pool:
    def __init__(self, config: ModbusSource, counts: Counter[str]) -> None:
        self._links = [(RtuLink if config.is_rtu else TcpLink)(config, counts) for _ in range(config.most_connections)]
        self.busy: set[Link] = set()
        self._learnt, self._learnt_until = 1, 0.0

    @property
    def limit(self) -> int:
        return self._learnt if time.monotonic() < self._learnt_until else len(self._links)

    @property
    def in_use(self) -> list[Link]:
        return [link for link in self._links if link.is_open or link in self.busy]

    @property
    def proven(self) -> list[Link]:
        return [link for link in self._links if link.is_open and link.has_served]

    def free(self, wants_proven: bool) -> Link | None:
        """Another connection is opened only if all that are open are busy."""
        proven, in_use = self.proven, self.in_use
        unused = [link for link in self._links if link not in in_use] if len(in_use) < self.limit else []
        choice = proven if wants_proven and proven else proven + in_use + unused
        return next((link for link in choice if link not in self.busy), None)

    def shrink(self, limit: int) -> None:
        self._learnt, self._learnt_until = max(1, limit), time.monotonic() + _SECONDS_BEFORE_TRYING_MORE

    def was_one_too_many(self, lost: Link) -> bool:
        """If it was the last, the device is away, and what seemed to be its limit was none."""
        if others := [link for link in self.in_use if link is not lost]:
            self.shrink(len(others))
        else:
            self._learnt_until = 0.0
        return bool(others)

    def close(self) -> None:
        for link in self._links:
            link.close()
