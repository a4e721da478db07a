"""Watches one model as batches commit: ends its trials, measures its drift, and has it retrained."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from gateway.bundles.shelf import State, described
from gateway.core.engine import Engine
from gateway.core.meta import read_meta, write_meta
from gateway.errors import GatewayError
from gateway.lifecycle import changes, judging
from gateway.lifecycle.drift import DriftWatch
from gateway.lifecycle.fetching.catalog import Fetching
from gateway.lifecycle.keeper import Keeper, Step
from gateway.lifecycle.retraining import retrain
from gateway.scoring.slot import Comparison
from gateway.times import SECOND

log = logging.getLogger(__name__)

Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]


class _Progress(msgspec.Struct):
    """What outlives a restart, as of the last second. Times are the gateway's age."""

    schedule_began: int
    trial: int = -1
    trial_began: int = 0
    figures: Comparison = msgspec.field(default_factory=Comparison)
    retrained: int | None = None
    retraining: str | None = None


class Supervisor:
    def __init__(self, keeper: Keeper, db: sqlite3.Connection, age: Callable[[], int], spawn: Spawn) -> None:
        self.keeper, self._age, self._spawn, self._key = keeper, age, spawn, f"model {keeper.name}"
        self._saved = self._saving = read_meta(db, self._key)
        self._progress = msgspec.json.decode(self._saved, type=_Progress) if self._saved else _Progress(age())
        self.drift: DriftWatch | None = None
        # Whether the live version has changed since drift was last measured, so that an alarm from before is void.
        self.has_new_version = False
        self._ending: asyncio.Task[None] | None = None
        self._retraining: asyncio.Task[None] | None = None
        self.fetching = Fetching(keeper, str(read_meta(db, "gateway_id")), spawn)
        self.follow()

    def follow(self) -> None:
        """Call it before each batch. The keeper may have changed the slot."""
        keeper, slot, progress, drift = self.keeper, self.keeper.slot, self._progress, self.drift
        if slot.trial:
            if progress.trial != keeper.state.trial:
                progress.trial, progress.trial_began, progress.figures = keeper.state.trial, self._age(), Comparison()
            slot.trial.so_far = progress.figures
        if slot.live and not (drift and drift.follows(slot, keeper.config.drift)):
            if drift:
                is_unjudged = self.has_new_version and drift.indexes is None
                self.has_new_version = is_unjudged or drift.label != slot.live.label
            self.drift = DriftWatch(slot, slot.live, keeper.config.drift, self._age())
        slot.is_watched = bool(self.drift and self.drift.columns)

    def retire(self) -> None:
        self.keeper.is_retired = True
        self.fetching.stop()
        if self._retraining:
            self._retraining.cancel()

    def judge(self) -> None:
        """In shadow, a version that waits for a person is left for that person to judge, unless it costs time."""
        keeper, trial = self.keeper, self.keeper.slot.trial
        if trial and not keeper.verdict:
            is_only_watched = not trial.share and keeper.state.promote_after is None
            if why := judging.hindrance(trial) if is_only_watched else judging.fault(trial, keeper.config.updates):
                keeper.stop_trial(why)
                self._end_trial(lambda state: state)

    def tick(self) -> None:
        keeper, state, rules, age = self.keeper, self.keeper.state, self.keeper.config.updates, self._age()
        if self.drift and self.drift.columns:
            self.drift.tick(age)
        if keeper.verdict:
            self._end_trial(lambda state: state)
        elif trial := keeper.slot.trial:
            wait = state.promote_after if state.candidate else rules.probation
            if wait is not None and age - self._progress.trial_began >= wait and trial.so_far.rows >= rules.min_rows:
                self._end_trial(lambda now: self._passed(now) if now.trial == state.trial else now)
        if not keeper.slot.trial and not keeper.verdict and self._is_retraining_due(age):
            self._retraining = self._spawn(self._retrain())

    def write(self, engine: Engine, age: int) -> None:
        self._saving = msgspec.json.encode(self._progress).decode()
        if self._saving != self._saved and (self.keeper.slot.trial or self.keeper.config.retrain):
            write_meta(engine.db, self._key, self._saving)
            engine.save_age(age)
        else:
            self._saving = self._saved

    def committed(self) -> None:
        self._saved = self._saving

    def status(self) -> dict[str, Any]:
        self.follow()
        keeper, state, trial, drift = self.keeper, self.keeper.state, self.keeper.slot.trial, self.drift
        return described(keeper.name, state) | {
            "comparison": trial
            and judging.shown(trial.so_far)
            | {
                "new": trial.new.label,
                "old": trial.old and trial.old.label,
                "seconds": max(0, self._age() - self._progress.trial_began) // SECOND,
                "fault": keeper.verdict or judging.fault(trial, keeper.config.updates),
            },
            "drift": drift and drift.indexes,
            "drifted": drift.drifted if drift else [],
            "refusals": keeper.refusals,
            "last_refusal": keeper.last_refusal,
            "fetching": self.fetching.status(),
            "retraining": "running" if self._retraining and not self._retraining.done() else self._progress.retraining,
        }

    def _passed(self, state: State) -> State:
        if not state.candidate:
            return changes.passed(state)
        return changes.live(state, state.candidate, self.keeper.config.updates.probation > 0, "it did well in trial")

    def _end_trial(self, step: Step) -> None:
        async def end() -> None:
            try:
                await self.keeper.change(step)
            except GatewayError as error:
                log.warning("model %s: %s; trying again", self.keeper.name, error)

        if self._ending is None or self._ending.done():
            self._ending = self._spawn(end())

    def _is_retraining_due(self, age: int) -> bool:
        config, progress = self.keeper.config.retrain, self._progress
        if config is None or (self._retraining and not self._retraining.done()):
            return False
        if config.every is not None and age - (progress.retrained or progress.schedule_began) >= config.every:
            return True
        is_rested = progress.retrained is None or age - progress.retrained >= config.pause
        return config.on_drift and is_rested and bool(self.drift and self.drift.drifted)

    async def _retrain(self) -> None:
        # Noted first, so that a training that brings the box down is not begun again at every start.
        self._progress.retrained, self._progress.retraining = self._age(), "interrupted"
        outcome = " ".join((await retrain(self.keeper)).split())
        self._progress.retrained, self._progress.retraining = self._age(), outcome
        log.info("model %s: retraining %s", self.keeper.name, outcome)
