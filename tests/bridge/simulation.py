"""The real C library and the real session, with a real database, on a simulated link and clock."""

import json
import random
import sqlite3
from collections import deque

from gateway.bridge.boots import Boots
from gateway.bridge.commands import Order
from gateway.bridge.journal import load_boots, write_inbox
from gateway.bridge.session import Session
from gateway.store.migrations import migrate
from tests.bridge.device import COUNT, OK, WAVE

WALL = 1_800_000_000_000_000
MS = 1_000


def new_database():
    db = sqlite3.connect(":memory:", isolation_level=None)
    migrate(db)
    db.execute("CREATE TABLE readings (topic, payload, fault)")
    return db


class Line:
    """One direction. `noise` is the chance that a byte is flipped, lost or repeated, alone or with its neighbours."""

    def __init__(self, chance, noise, delay):
        self.chance, self.noise, self.delay, self.is_cut, self.bytes = chance, noise, delay, False, 0
        self._travelling = deque()

    def put(self, data, now):
        self.bytes += len(data)
        data, at = bytearray(data), 0
        while self.noise and (at := at + int(self.chance.expovariate(self.noise))) < len(data):
            fault, length = self.chance.randrange(4), self.chance.choice([1, 1, 5, 60])
            if fault == 0:
                data[at] ^= 1 << self.chance.randrange(8)
            elif fault == 1:
                del data[at : at + length]
            elif fault == 2:
                data[at:at] = data[at : at + length]
            else:
                self._travelling.append((now + self.delay, bytes(data)))
            at += length
        if data and not self.is_cut:
            self._travelling.append((now + self.delay, bytes(data)))

    def get(self, now):
        data = b""
        while self._travelling and self._travelling[0][0] <= now:
            data += self._travelling.popleft()[1]
        return data


class World:
    def __init__(self, device, seed=0, noise=0.0, drift=0.0, step=5 * MS, first_tick=0, echo=False, **sizes):
        self.device, self.chance, self.drift, self.step, self.echo = device, random.Random(seed), drift, step, echo
        self.up, self.down = Line(self.chance, noise, step), Line(self.chance, noise, step)
        self.now, self.db, self.budget = 1_000_000 * MS, new_database(), 460
        self.can_commit = self.is_running = True
        self._first_tick, self._sizes = first_tick, sizes
        # For each reading offered: the device's life, its true time, and whether the ring took it.
        self.offered, self.life = [], 0
        # The durable queue of commands; what became of them; and the life and time of each execution.
        self.queue, self.outcomes, self.executions = {}, {}, []
        self.reset_device()
        self.restart_gateway()

    @property
    def tick(self):
        return (self._first_tick + int((self.now - self._booted) * (1 + self.drift)) // MS) % 2**32

    def reset_device(self):
        self.life, self._booted = self.life + 1, self.now
        self.device.ask(f"tick {self.tick}")
        assert self.device.boot(**self._sizes) == OK

    def restart_gateway(self, source="motor"):
        self.source, self.boots, self.batch = source, Boots(self.chance), None
        load_boots(self.db, self.boots, WALL)
        self.session = Session(self.boots, source)
        self.session.wall_offset = WALL
        self.session.commands.waiting += self.queue.values()

    def record(self, times=1):
        for _ in range(times):
            n = len(self.offered)
            kind, value = (WAVE, "h" + ",".join(map(str, samples(n)))) if n % 7 == 3 else (COUNT, f"i{n % 5000}")
            self.offered.append((self.life, self.now, self.device.record(kind, f"u{n} {value}") == OK))

    def command(self, payload, lasts, name=b"stop"):
        number = len(self.queue) + len(self.outcomes)
        order = self.queue[number] = Order(number, self.chance.getrandbits(32), name, payload, self.now + lasts)
        self.session.commands.waiting.append(order)
        return order

    def advance(self, time=None, commit_chance=1.0):
        for _ in range((time or self.step) // self.step):
            self.now += self.step
            received = self.down.get(self.now)
            sent = self.device.step(self.tick, received, self.budget)
            self.executions += [(payload, self.life, self.now) for payload in self.device.ran]
            self.device.ran.clear()
            self.up.put(sent, self.now)
            arrived = self.up.get(self.now)
            if self.is_running:
                self.session.receive(arrived, self.now)
                if self.chance.random() < commit_chance:
                    self.commit()
                self.down.put(answer := self.session.outgoing(self.now), self.now)
                if self.echo:
                    self.up.put(answer, self.now)
                    self.down.put(sent, self.now)

    def commit(self, then_die=False):
        commands = self.session.commands
        inbox, finished = self.batch = self.batch or (self.session.take(), list(commands.finished))
        self.db.execute("BEGIN")
        self.db.executemany("INSERT INTO readings VALUES (?, ?, ?)", inbox.readings)
        write_inbox(self.db, self.source, inbox, WALL)
        self.db.execute("COMMIT" if self.can_commit else "ROLLBACK")
        if not self.can_commit:
            return
        for order, outcome in finished:
            self.outcomes[self.queue.pop(order.id).id] = outcome
        if then_die:
            self.restart_gateway(self.source)
        else:
            self.session.stored(inbox)
            del commands.finished[: len(finished)]
            self.batch = None

    def settle(self):
        """Until all is stored. Gives the time that it took."""
        began = self.now
        while self.device.state.pending or self.queue or not self.session.boot or self.session.inbox.cursors:
            assert self.now - began < 60_000 * MS, "the link has stalled"
            self.advance()
        return self.now - began

    def readings(self):
        return [json.loads(payload) for (payload,) in self.db.execute("SELECT payload FROM readings ORDER BY rowid")]

    def numbers(self):
        return [reading["n"] for reading in self.readings()]

    def log(self, columns="what, count"):
        return self.db.execute(f"SELECT {columns} FROM _bridge_log ORDER BY id").fetchall()

    def worst_time_error(self):
        return max(abs(reading["_time"] - WALL - self.offered[reading["n"]][1]) for reading in self.readings())


def samples(n):
    return [(n * 31 + at * 997) % 65536 - 32768 if at % 3 else 0 for at in range(n % 60)]
