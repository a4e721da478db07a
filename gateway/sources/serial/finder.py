"""Which device a source's `port` means just now."""

import glob
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

from serial.tools.list_ports import comports


class NotFound(Exception):
    """Its message says why."""


class _Adapter(NamedTuple):
    vendor: int
    product: int | None
    serial_number: str | None
    # Which of its ports, on one that has several.
    interface: str
    socket: str

    def is_same(self, other: "_Adapter | None") -> bool:
        """By its serial number, or if it has none of its own, by the socket that it is in."""
        has_own_number = self.serial_number and self[:-1] not in _twins
        return other is not None and (self[:-1] == other[:-1] if has_own_number else self == other)


# What two adapters have been seen to share, as cheap ones all have one serial number.
_twins: set[tuple[object, ...]] = set()
_finders: "WeakSet[Finder]" = WeakSet()


class Finder:
    """Once a USB adapter has been opened, it is followed to whatever name it gets next. A link is simply believed."""

    def __init__(self, port: str) -> None:
        self._port = port
        self.adapter: _Adapter | None = None
        self._is_link = False
        _finders.add(self)

    def find(self) -> str:
        taken = [finder.adapter for finder in _finders if finder.adapter and finder is not self]
        adapters = _adapters() if self.adapter or taken else {}
        same = [path for path, each in adapters.items() if each.is_same(self.adapter)]
        if len(same) == 1 and not self._is_link:
            return same[0]
        paths = [self._port] if os.path.lexists(self._port) else glob.glob(self._port)  # noqa: PTH207 - it is absolute
        devices = {os.path.realpath(path): path for path in sorted(paths) if os.path.exists(path)}  # noqa: PTH110
        if not devices:
            raise NotFound(f"there is no {self._port}")
        if len(devices) > 1:
            raise NotFound(f"{self._port} fits {len(devices)} ports: {', '.join(devices.values())[:300]}")
        device, path = devices.popitem()
        # The ports of some multi-port adapters cannot be told apart.
        is_distinct = sum(each.is_same(adapters.get(device)) for each in adapters.values()) == 1
        if is_distinct and not Path(path).is_symlink() and any(each.is_same(adapters[device]) for each in taken):
            raise NotFound(f"{path} is the adapter of another source")
        return path

    def opened(self, path: str) -> None:
        self.adapter, self._is_link = _adapters().get(os.path.realpath(path)), Path(path).is_symlink()


def _adapters() -> dict[str, _Adapter]:
    try:
        ports = [port for port in comports() if port.vid is not None]
    except (OSError, TypeError, ValueError):  # pyserial stumbles over one that is being unplugged
        return {}
    adapters = {}
    for port in ports:
        socket, _, interface = (port.location or "").partition(":")
        adapters[port.device] = _Adapter(port.vid or 0, port.pid, port.serial_number, interface, socket)
    _twins.update(shared for shared, count in Counter(each[:-1] for each in adapters.values()).items() if count > 1)
    return adapters
