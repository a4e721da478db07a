"""The fetcher for each kind of address. Its libraries are loaded only if it is used."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from gateway.config.fetching import FetchKeys
from gateway.config.network import MqttSource
from gateway.config.settings import Settings
from gateway.errors import ConfigError, suggest

if TYPE_CHECKING:
    from gateway.lifecycle.keeper import Keeper


class Fetcher(Protocol):
    @property
    def is_content(self) -> bool:
        """Whether nothing is under way, refused or wrong, so that beginning again could change nothing."""

    async def run(self) -> None:
        """Until it is cancelled."""

    def status(self) -> str: ...


class Fetching:
    """Keeps one model's fetcher in line with its settings."""

    def __init__(
        self, keeper: "Keeper", gateway_id: str, spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]
    ) -> None:
        self._keeper, self._gateway_id, self._spawn = keeper, gateway_id, spawn
        self._running: tuple[Fetcher, asyncio.Task[None]] | None = None
        self._settings: list[object] = []
        self.reconfigure()

    def reconfigure(self) -> None:
        """Call it once the keeper has the new settings."""
        keys = self._keeper.config.updates
        settings = [self._keeper.settings.limits.model_size, *(getattr(keys, key) for key in FetchKeys.model_fields)]
        if settings == self._settings and self._running and self._running[0].is_content:
            return
        self.stop()
        self._settings = settings
        if keys.way:
            fetcher = self._make()
            self._running = (fetcher, self._spawn(fetcher.run()))

    def stop(self) -> None:
        if self._running:
            self._running[1].cancel()
        self._running = None

    def status(self) -> str | None:
        return self._running[0].status() if self._running else None

    def _make(self) -> Fetcher:
        if self._keeper.config.updates.way in ("http", "s3"):
            from gateway.lifecycle.fetching.poller import Poller

            return Poller(self._keeper)
        from gateway.lifecycle.fetching.follower import Follower

        return Follower(self._keeper, self._gateway_id)


def check_fetching(name: str, settings: Settings) -> None:
    """Read the files that it names, as its fetcher would."""
    keys = settings.models[name].updates
    if keys.way in ("http", "s3"):
        from gateway.lifecycle.fetching.poller import Request

        Request(name, keys)
    elif keys.way:
        from gateway.sources.mqtt.link import Login

        with own_keys(name):
            Login(keys.source or "", broker_of(name, settings))


def broker_of(name: str, settings: Settings) -> MqttSource:
    keys = settings.models[name].updates
    if keys.source is None:
        return keys.as_mqtt_source()
    if keys.source not in settings.brokers:
        cause = f'there is no source `{keys.source}` with kind = "mqtt"'
        raise ConfigError(cause, suggest(keys.source, settings.brokers), f"models.{name}.updates.source")
    return settings.brokers[keys.source]


@contextmanager
def own_keys(name: str) -> Iterator[None]:
    """For the errors of a source's `Login` that was given no source's name."""
    try:
        yield
    except ConfigError as error:
        error.key = error.key.replace("sources..", f"models.{name}.updates.")
        raise
