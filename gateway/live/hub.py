"""The views that subscribers share, and their part in each commit."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from gateway.config.settings import Limits
from gateway.core.engine import Engine
from gateway.core.log import Effects, Event, Instant
from gateway.daemon.runner import Runner
from gateway.errors import ConfigError
from gateway.live.capture import Capture
from gateway.live.latest import Latest
from gateway.live.mirror import Mirrors
from gateway.live.rows import Reader
from gateway.live.shapes import Key, Shape, shape_of
from gateway.live.turns import Turns
from gateway.live.view import View
from gateway.live.wanted import Selection, Wanted, select

# A subscriber that returns within this time gets only what it missed.
SECONDS_KEPT_UNWATCHED = 120
MOST_LATEST_VIEWS = 32
_KEYS_FOR_FILTERS = 1_000_000
_SECONDS_A_STATUS_LASTS = 0.2
_SECONDS_BETWEEN_STALL_CHECKS = 0.5


class Hub:
    """A `Port`. It goes after those that write tables, and before those that carry messages."""

    def __init__(self, runner: Runner, status: Callable[[], dict[str, Any]], mirrors: Mirrors) -> None:
        self._runner, self._engine, self._report, self._mirrors = runner, runner.engine, status, mirrors
        self._reader: Reader | None = None
        self._views: dict[Shape, View] = {}
        self._captures: dict[Shape, Capture] = {}
        self._are_captures_stale = True
        self._changed: dict[Shape, list[Key] | None] = {}
        self._status: tuple[float, dict[str, Any]] = (0, {})
        # Alarms wait for no other rows, and single keys for no whole table.
        self.urgent_turns, self.light_turns, self.heavy_turns = Turns(), Turns(), Turns()
        self.subscriptions = self.bytes_sent = 0
        self.spare_keys = _KEYS_FOR_FILTERS
        mirrors.begin(runner.engine)

    @property
    def limits(self) -> Limits:
        return self._runner.engine.site.settings.limits

    def view_for(self, wanted: Wanted) -> tuple[View, Selection]:
        self._follow_engine()
        selection = select(self._engine.site, wanted)
        return self._views.get(selection.shape) or self._new_view(selection.shape), selection

    def status(self) -> dict[str, Any]:
        if time.monotonic() - self._status[0] > _SECONDS_A_STATUS_LASTS:
            self._status = time.monotonic(), self._report()
        return self._status[1]

    def counts(self) -> dict[str, int]:
        return {"subscriptions": self.subscriptions, "bytes_sent": self.bytes_sent}

    def close(self) -> None:
        """Before the writer is, which must be the last."""
        for view in self._views.values():
            view.close()
        if self._reader:
            self._reader.db.close()

    def collect(self, events: list[Event], now: Instant, tick: bool) -> None:
        self._follow_engine()
        if tick:
            self._drop_unwatched_views()
        if self._are_captures_stale:
            self._renew_captures()

    def write(self, engine: Engine, effects: Effects) -> None:
        most = self.limits.live_keys
        self._changed = {shape: capture.take(most) for shape, capture in self._captures.items()}
        self._mirrors.write(engine.db, self._changed, effects)

    def release(self, effects: Effects) -> None:
        for shape, view in self._views.items():
            if isinstance(view, Latest):
                view.stir()
                continue
            view.looks += 1
            if (keys := self._changed.get(shape, [])) != []:
                view.note(keys)
        self._changed = {}
        if self._mirrors.committed():
            self._runner.wake()

    def _new_view(self, shape: Shape) -> View:
        settings = self._engine.site.settings
        reader = self._reader = self._reader or Reader(settings.database)
        if not shape.is_log:
            self._views[shape] = View(shape, reader, settings.limits.live_keys)
            self._are_captures_stale = True
            self._runner.wake()
            self._open_if_stalled(self._views[shape])
            return self._views[shape]
        latest = [view for view in self._views.values() if view.shape.is_log]
        if len(latest) >= MOST_LATEST_VIEWS:
            if not (unwatched := next((view for view in latest if not view.watchers), None)):
                raise ConfigError(
                    f"{MOST_LATEST_VIEWS} pairs of `from` and `by` are being followed, which is the limit"
                )
            self._views.pop(unwatched.shape).close()
        self._views[shape] = Latest(
            shape, reader, settings.limits.live_keys, settings.limits.live_rows, self.heavy_turns
        )
        return self._views[shape]

    def _open_if_stalled(self, view: View) -> None:
        """Changes can be captured only from the next batch on, and whoever looks into a stall cannot wait for that."""
        if view.is_open or self._views.get(view.shape) is not view:
            return
        if self._runner.stalled:
            view.open()
        else:
            asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_STALL_CHECKS, self._open_if_stalled, view)

    def _follow_engine(self) -> None:
        if self._engine is not self._runner.engine:
            self._engine, views = self._runner.engine, self._views
            self._views, self._captures, self._are_captures_stale = {}, {}, True
            self._mirrors.begin(self._engine)
            for view in views.values():
                view.close()

    def _drop_unwatched_views(self) -> None:
        now = time.monotonic()
        for view in [view for view in self._views.values() if not view.watchers]:
            view.unwatched_since = view.unwatched_since or now
            if now - view.unwatched_since > SECONDS_KEPT_UNWATCHED:
                self._views.pop(view.shape).close()
                self._are_captures_stale = True

    def _renew_captures(self) -> None:
        site = self._engine.site
        needed = {shape for shape in self._views if not shape.is_log}
        needed |= {shape_of(site, name) for name, table in site.settings.tables.items() if table.mirror}
        for shape in self._captures.keys() - needed:
            self._captures.pop(shape).close()
        for shape in needed - self._captures.keys():
            self._captures[shape] = Capture(self._engine.db, shape)
            if (early := self._views.get(shape)) and early.is_open:
                early.note(None)
        for shape, view in self._views.items():
            if not (shape.is_log or view.is_open):
                view.open()
        self._are_captures_stale = False
