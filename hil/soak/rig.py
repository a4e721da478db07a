"""Sets the site up, disturbs it on a seeded schedule, and judges it at the end."""

import os
import random
import sched
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from hil.browser import chromium
from hil.drains.upstreams import Folder
from hil.failure import Failure, require
from hil.harness import wait_until
from hil.mesh.node import PATIENCE_SECONDS, await_connected
from hil.soak.audit import Expected, audit_lake, audit_replicas, control
from hil.soak.board import Board, build_board
from hil.soak.console import Console
from hil.soak.devices import Devices
from hil.soak.levels import Levels, family_cpu_seconds
from hil.soak.site import Member, site, unused_ports

SPARED, *_ = NAMES = ("spared", "second", "third")
# Each round of kills has these, in an order that the seed draws.
_KILLS = ("daemon", "daemon", "daemon", "two daemons", "nats-server", "drain")
_SECONDS_BETWEEN_KILLS, _SECONDS_DEAD = (5, 45), (0.5, 8)
_SAMPLE_SECONDS, _PAGE_SECONDS, _PUSH_SECONDS, _PROGRESS_SECONDS = 2, 11, 30, 60
_DEAF_SECONDS = 1


def run(folder: Path, seconds: float, seed: int) -> None:
    with ExitStack() as stack:
        soak = _Soak(folder, seconds, seed, stack)
        soak.run()
        soak.judge()


class _Soak:
    def __init__(self, folder: Path, seconds: float, seed: int, stack: ExitStack) -> None:
        self._seconds, self._dice, self._levels = seconds, random.Random(seed), Levels(seconds)
        self._lake, self._kills = Folder(folder / "lake"), Counter[str]()
        program, ports = build_board(folder), unused_ports(3 * len(NAMES))
        self._boards = {name: stack.enter_context(Board(program, seconds)) for name in NAMES}
        self._members = [
            Member(folder / name, site(name, self._boards[name].port, self._lake.root), ports[at :: len(NAMES)])
            for at, name in enumerate(NAMES)
        ]
        self._spared, *self._victims = self._members
        for member in self._members:
            stack.push(member)
            member.start()
        self._spared.create_site()
        for member in self._victims:
            member.join(self._spared)
        await_connected(self._members)
        self._dead: list[Member] = []
        self._devices = stack.enter_context(Devices(NAMES))
        for member in self._members:
            self._devices.senders[member.name].attach(member.mqtt_port)
        browser = stack.enter_context(chromium())
        self._consoles = [Console(browser, member) for member in self._members[:2]]

    def run(self) -> None:
        self._began, self._schedule = time.monotonic(), sched.scheduler(self._elapsed)
        self._cpu_mark = 0.0, family_cpu_seconds(os.getpid())
        self._devices.is_making = True
        for board in self._boards.values():
            board.begin()
        self._sample()
        pushes = cycle(self._members)
        self._every(_SAMPLE_SECONDS, self._sample)
        self._every(_PAGE_SECONDS, self._turn_pages)
        self._every(_PROGRESS_SECONDS, self._print_progress)
        self._every(_PUSH_SECONDS, lambda: self._push(next(pushes)))
        self._plan_kills()
        self._schedule.run()
        for member in self._members:
            wait_until(member.has_scored_with_latest, f"{member.name} to use its last model", PATIENCE_SECONDS, 0.5)
        self._devices.is_making = False

    def judge(self) -> None:
        print(*self._levels.table(), sep="\n")
        expected = self._settle()
        for console in self._consoles:
            console.check()
        for member in self._members:
            member.flush()
            require("Traceback" not in member.log, f"the log of {member.name} holds a traceback")
            rejects = member.sql("SELECT stream, reason FROM rejects LIMIT 1")
            require(not rejects, f"{member.name} rejected an event: {rejects}")
        audit_lake(self._lake, self._members, expected)
        resent = sum(sender.resent for sender in self._devices.senders.values())
        print(
            f"{sum(expected.readings.values()):,} readings over MQTT ({resent:,} sent again or late) and"
            f" {sum(expected.temperatures.values()):,} from the boards are in Parquet once each; the replicas are right"
        )
        print(f"kills: {', '.join(f'{count} {kind}' for kind, count in sorted(self._kills.items()))}")
        print(f"control, with one row taken out: {control(self._lake, self._members, expected)}")
        require(not (growing := self._levels.still_growing()), f"still growing: {'; '.join(growing)}")

    def _settle(self) -> Expected:
        temperatures = {name: board.finish() for name, board in self._boards.items()}
        senders = self._devices.senders

        def is_settled() -> bool:
            self._devices.check()
            return all(sender.is_settled for sender in senders.values())

        wait_until(is_settled, "every reading to be acknowledged, and its score delivered", PATIENCE_SECONDS, 0.2)
        expected = Expected({name: sender.acknowledged for name, sender in senders.items()}, temperatures)
        await_connected(self._members)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                audit_replicas(self._members, expected)
                return expected
            except Failure:
                if time.monotonic() > deadline:
                    raise
            time.sleep(1)

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _every(self, seconds: int, action: Callable[[], None]) -> None:
        for at in range(seconds, int(self._seconds) + 1, seconds):
            self._schedule.enterabs(at, 0, action)

    def _plan_kills(self) -> None:
        dice, at = self._dice, 0.0

        def rounds() -> Iterator[str]:
            while True:
                yield from dice.sample(_KILLS, len(_KILLS))

        for kind in rounds():
            at += dice.uniform(*_SECONDS_BETWEEN_KILLS)
            if at + _SECONDS_DEAD[1] > self._seconds:
                return
            victims = dice.sample(self._victims, 2 if kind == "two daemons" else 1)
            if kind in ("nats-server", "drain"):
                self._schedule.enterabs(at, 0, self._kill_child, (victims[0], kind))
                continue
            back_at = [at + dice.uniform(*_SECONDS_DEAD) for _ in victims]
            for victim, then in zip(victims, back_at, strict=True):
                if dice.random() < 0.5:
                    deafen = self._devices.senders[victim.name].lose_acknowledgements
                    self._schedule.enterabs(at - _DEAF_SECONDS, 0, deafen)
                self._schedule.enterabs(at, 0, self._kill, (victim,))
                self._schedule.enterabs(then, 0, self._restart, (victim,))
            at = max(back_at)

    def _kill(self, victim: Member) -> None:
        self._check_alive()
        victim.kill()
        self._devices.senders[victim.name].hang_up()
        self._dead.append(victim)
        self._kills["daemon"] += 1

    def _restart(self, victim: Member) -> None:
        self._devices.senders[victim.name].attach(victim.start().mqtt_port)
        self._dead.remove(victim)

    def _kill_child(self, victim: Member, kind: str) -> None:
        kill = victim.kill_drains if kind == "drain" else victim.kill_server
        wait_until(kill, f"{victim.name} to have a {kind}", PATIENCE_SECONDS, 0.2)
        self._kills[kind] += 1

    def _push(self, member: Member) -> None:
        if member not in self._dead:
            member.push_model()

    def _turn_pages(self) -> None:
        for console in self._consoles:
            if console.gateway is self._spared:
                console.check()
            console.turn_page()

    def _check_alive(self) -> None:
        self._devices.check()
        for member in self._members:
            require(member.is_running or member in self._dead, f"{member.name} has ended by itself")

    def _sample(self) -> None:
        self._check_alive()
        for member in self._members:
            if member not in self._dead:
                self._levels.sample(self._elapsed(), member, member is self._spared)

    def _print_progress(self) -> None:
        (then, before), self._cpu_mark = self._cpu_mark, (self._elapsed(), family_cpu_seconds(os.getpid()))
        now, cpu = self._cpu_mark
        acknowledged = sum(sender.acknowledged for sender in self._devices.senders.values())
        swaps = sum(member.version - 1 for member in self._members)
        print(
            f"{now / 60:3.0f} min: {acknowledged:,} acknowledged, {self._kills.total()} kills, {swaps} swaps,"
            f" {(cpu - before) / (now - then):.2f} cores; {SPARED}: {self._levels.latest(SPARED)}"
        )
