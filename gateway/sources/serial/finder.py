"""Which device a source's `port` means just now."""

import glob
import os
from typing import NamedTuple

from serial.tools.list_ports import comports


class NotFound(Exception):
    """Its message says why."""


class _Adapter(NamedTuple):
    vendor: int
    product: int | None
    # Its serial number, or if it has none, the socket that it is in.
    unit: str | None
    # Which of its ports, on one that has several.
    interface: str


class Finder:
    """Once a USB adapter has been opened, it is followed to whatever name it gets next."""

    def __init__(self, port: str) -> None:
        self._port = port
        self._adapter: _Adapter | None = None

    def find(self) -> str:
        if self._adapter and len(same := [path for path, each in _adapters().items() if each == self._adapter]) == 1:
            return same[0]
        paths = [self._port] if os.path.lexists(self._port) else glob.glob(self._port)  # noqa: PTH207 - it is absolute
        devices = {os.path.realpath(path): path for path in sorted(paths) if os.path.exists(path)}  # noqa: PTH110
        if not devices:
            raise NotFound(f"there is no {self._port}")
        if len(devices) > 1:
            raise NotFound(f"{self._port} fits {len(devices)} ports: {', '.join(devices.values())[:300]}")
        return devices.popitem()[1]

    def opened(self, path: str) -> None:
        self._adapter = _adapters().get(os.path.realpath(path))


def _adapters() -> dict[str, _Adapter]:
    try:
        ports = [port for port in comports() if port.vid is not None]
    except (OSError, TypeError, ValueError):  # pyserial stumbles over one that is being unplugged
        return {}
    adapters = {}
    for port in ports:
        socket, _, interface = (port.location or "").partition(":")
        adapters[port.device] = _Adapter(port.vid or 0, port.pid, port.serial_number or socket, interface)
    return adapters
