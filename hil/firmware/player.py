"""Plays one scenario's steps."""

import json
import time
from typing import Any

from gateway.times import SECOND
from hil.failure import Failure, require
from hil.firmware.boards import Board
from hil.firmware.departures import Departures
from hil.firmware.link import Link
from hil.firmware.schema import Expectation, RoundTrip, Scenario, Step
from hil.firmware.suite import Suite
from hil.harness import Gateway

_POLL_SECONDS = 0.05
_CHARACTERS_SHOWN = 300


class Unmet(Failure):
    """An expectation was not met, as opposed to a step that could not be taken."""


class Player:
    def __init__(self, suite: Suite, board: Board, link: Link, gateway: Gateway) -> None:
        self.round_trips: list[float] = []
        self._suite, self._board, self._link, self._gateway = suite, board, link, gateway
        self._departures = Departures()

    def play(self, scenario: Scenario) -> None:
        if any(step.round_trip for step in self._suite.steps(scenario)):
            self._link.tap = self._departures.see
        self._gateway.start()
        for number, step in enumerate(self._suite.rig.setup, 1):
            self._take(f"setup {number}", step)
        for turn in range(1, scenario.repeat + 1):
            for number, step in enumerate(scenario.step, 1):
                self._take(f"step {number}" + (f", turn {turn}" if scenario.repeat > 1 else ""), step)

    def _take(self, where: str, step: Step) -> None:
        try:
            self._act(step)
            time.sleep(step.wait / SECOND)
            if step.expect:
                self._await(step.expect, step.deadline / SECOND)
                self._hold(step.expect, step.hold / SECOND)
            if step.round_trip:
                self._measure(step.round_trip)
        except Unmet as unmet:
            raise Unmet(f"{where}: {unmet}") from None
        except (Failure, OSError, RuntimeError) as error:
            raise Failure(f"{where}: {error}") from None

    def _act(self, step: Step) -> None:
        match step.fault:
            case "noise":
                self._link.upward.share = self._link.downward.share = step.share
            case "cut":
                self._link.is_cut = True
            case "unplug":
                self._link.unplug()
            case "gateway-kill":
                self._gateway.kill()
            case "device-reset":
                self._board.reset()
        if step.stimulus is not None:
            self._board.stimulate(step.stimulus, self._suite.signals.get(step.stimulus))
        match step.mend:
            case "noise":
                self._link.upward.share = self._link.downward.share = 0
            case "cut":
                self._link.is_cut = False
            case "unplug":
                self._link.plug()
            case "gateway-kill":
                self._gateway.start()
        if step.post:
            status, answer = self._gateway.post(step.post.stream, step.post.event)
            require(status in (200, 202), f"the post was answered with {status}: {_shown(answer)}")

    def _await(self, expected: Expectation, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (seen := self._look(expected)) != _wanted(expected):
            if time.monotonic() > deadline:
                raise Unmet(f"expected {_described(expected)} within {seconds:g} s, but saw {_shown(seen)}")
            time.sleep(_POLL_SECONDS)

    def _hold(self, expected: Expectation, seconds: float) -> None:
        began, level = time.monotonic(), self._board.level
        while time.monotonic() < began + seconds:
            time.sleep(_POLL_SECONDS)
            seen = self._look(expected)
            if expected.pin and self._board.level != level:  # however briefly
                seen = "low" if expected.pin == "high" else "high"
            if seen != _wanted(expected):
                after = f"after {time.monotonic() - began:.1f} s"
                raise Unmet(f"expected {_described(expected)} for {seconds:g} s, but saw {_shown(seen)} {after}")

    def _look(self, expected: Expectation) -> Any:
        self._board.check()
        self._link.check()
        if expected.sql is None:
            return "high" if self._board.level.high else "low"
        return self._query(expected.sql)

    def _query(self, sql: str) -> list[list[Any]]:
        try:
            return [list(row) for row in self._gateway.sql(sql)]
        except RuntimeError as refusal:
            raise Failure(f"the gateway refused `{sql}`: {refusal}") from None

    def _measure(self, trip: RoundTrip) -> None:
        rows = self._query(trip.sql)
        require(len(rows) == 1 and len(rows[0]) == 1, f"round_trip.sql should give one value, but gave {_shown(rows)}")
        left = self._departures.of(trip.kind, trip.field, rows[0][0])
        require(left < self._board.level.since, "the pin changed before that reading left the board")
        self.round_trips.append(self._board.level.since - left)


def _wanted(expected: Expectation) -> Any:
    return expected.pin or expected.equals


def _described(expected: Expectation) -> str:
    if expected.sql is None:
        return f"the pin to be {_shown(expected.pin)}"
    return f"`{' '.join(expected.sql.split())}` to give {_shown(expected.equals)}"


def _shown(value: Any) -> str:
    """As a scenario would spell it."""
    if value == []:
        return "no rows"
    if isinstance(value, list) and len(value) == 1 and len(value[0]) == 1:
        value = value[0][0]
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
