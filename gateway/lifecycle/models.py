"""All of a site's models, as the daemon and its routes see them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from gateway.bundles.keys import new_private_key, own_key_file
from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant
from gateway.core.site import Site
from gateway.daemon.runner import Runner
from gateway.errors import ConfigError, suggest
from gateway.store.files import write_durably

if TYPE_CHECKING:
    from gateway.lifecycle.supervisor import Supervisor

log = logging.getLogger(__name__)


class Models:
    """A `Port`. It goes before the built-in alarms."""

    def __init__(self, runner: Runner, failed: Callable[[BaseException], None]) -> None:
        self._runner, self._failed = runner, failed
        # Hold it around a reload.
        self.changing = asyncio.Lock()
        self.supervisors: dict[str, Supervisor] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_tick = False
        self.reconfigure(runner.engine.site)

    def reconfigure(self, site: Site) -> None:
        for gone in self.supervisors.keys() - site.models.keys():
            self.supervisors[gone].retire()
        self.supervisors = {name: each for name, each in self.supervisors.items() if name in site.models}
        if not site.models:
            return
        # They load onnxruntime, which some sites never need.
        from gateway.lifecycle.keeper import Keeper
        from gateway.lifecycle.supervisor import Supervisor

        try:
            if not (key_file := own_key_file(site.settings.data_dir)).exists():
                write_durably(key_file, new_private_key(), is_private=True)
        except OSError as error:
            log.warning("cannot write %s: %s", key_file, error.strerror)
        for name in site.models:
            if name in self.supervisors:
                self.supervisors[name].keeper.adopt(site)
                self.supervisors[name].fetching.reconfigure()
            else:
                keeper = Keeper(name, site, self.changing)
                self.supervisors[name] = Supervisor(keeper, self._runner.engine.db, self._runner.age, self.spawn)

    def find(self, name: str) -> "Supervisor":
        if name not in self.supervisors:
            raise ConfigError(f"there is no model `{name[:100]}`", suggest(name[:100], self.supervisors))
        return self.supervisors[name]

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """It is cancelled when the gateway stops. If it raises, that is a bug, and the gateway stops."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        return task

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        self._is_tick = tick
        for each in self.supervisors.values():
            each.follow()
            if tick:
                each.tick()

    def write(self, engine: Engine, effects: Effects) -> None:
        for each in self.supervisors.values() if self._is_tick else ():
            each.write(engine, effects.now.age)

    def release(self, effects: Effects) -> None:
        for trial, figures in effects.comparisons:
            trial.so_far.add(figures)
        for name, frame in effects.scored:
            if drift := self.supervisors[name].drift:
                drift.see(frame, effects.now.age)
        for each in self.supervisors.values():
            each.committed()
            each.judge()

    def troubles(self) -> Mapping[str, str | None]:
        return {name: each.keeper.verdict or each.keeper.state.trouble for name, each in self.supervisors.items()}

    def drifts(self) -> Mapping[str, str | None]:
        """A model is absent from a start until its first window is whole."""
        found: dict[str, str | None] = {}
        for name, each in self.supervisors.items():
            if not (drift := each.drift) or not drift.columns or not drift.config.alarm:
                found[name] = None
            elif drift.indexes is not None or each.has_new_version:
                found[name] = ", ".join(drift.drifted) or None
        return found

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._failed(error)
