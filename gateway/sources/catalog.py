"""What all sources have in common, and the one for each `kind`. A kind's library is loaded only if it is used."""

import sqlite3
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from gateway.config.network import MqttSource
from gateway.config.polling import HttpSource, ModbusSource
from gateway.config.serial import SerialSource
from gateway.core.port import Port
from gateway.core.site import Site


class Source(Port, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def health(self) -> Mapping[str, str | None]:
        """For each key of its alarm, the trouble, or None if all is well. A key is absent until that is known."""

    @property
    def alarm_keys(self) -> set[str]:
        """All that `health` may come to have."""

    async def run(self) -> None:
        """Until it is cancelled."""

    def reconfigure(self, site: Site) -> None:
        """Its streams may have changed. It is called between batches."""

    def status(self) -> dict[str, Any]:
        """At least `url`, `connected` and `problem`."""


def make_source(
    name: str, site: Site, db: sqlite3.Connection, age: Callable[[], int], wake: Callable[[], None]
) -> Source:
    config = site.settings.sources[name]
    if isinstance(config, SerialSource) and config.framing == "bridge":
        from gateway.sources.serial.bridge import BridgeSource

        return BridgeSource(name, site, db, age, wake)
    if isinstance(config, SerialSource):
        from gateway.sources.serial.lines import LineSource

        return LineSource(name, site, db, age, wake)
    if isinstance(config, ModbusSource):
        from gateway.sources.modbus import source as modbus

        return modbus.ModbusSource(name, site, wake)
    if isinstance(config, HttpSource):
        from gateway.sources import http

        return http.HttpSource(name, site, wake)
    from gateway.sources.mqtt import source

    return source.MqttSource(name, site, db, age, wake)


def check_source(name: str, site: Site) -> None:
    """Read the files that it names, as a start would."""
    if isinstance(config := site.settings.sources[name], MqttSource):
        from gateway.sources.mqtt.link import Login

        Login(name, config)
    elif isinstance(config, HttpSource):
        from gateway.sources import http

        http.Login(name, config)
