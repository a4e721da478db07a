"""Real engines and replicas on real databases, with a simulated network and simulated clocks."""

import io
import json
import random
import sqlite3
import string
import tomllib
from functools import cache, partial

from gateway.config.settings import Settings
from gateway.core.engine import Engine
from gateway.core.log import Instant, Origin
from gateway.core.meta import write_meta
from gateway.core.site import Site
from gateway.mesh.log import read_records
from gateway.mesh.members import FROZEN, Member, add_member, remove_member
from gateway.mesh.merger import Merger
from gateway.mesh.opening import enter
from gateway.mesh.replica import Offer, Replica
from gateway.operations.reload import successor
from gateway.store.migrations import migrate

T0 = 1_767_225_600_000_000
SECOND = 1_000_000


@cache
def compiled(config):
    return Site(Settings.model_validate(tomllib.loads(config)))


def copy_of(db):
    copy = sqlite3.connect(":memory:", isolation_level=None, cached_statements=512)
    db.backup(copy)
    return copy


@cache
def _blank(config):
    db = sqlite3.connect(":memory:", isolation_level=None)
    migrate(db)
    Engine(compiled(config), db, lambda: 0.0)
    return copy_of(db)


class Node:
    """It takes a batch as the daemon's runner does, but a step at a time."""

    def __init__(self, world, member, config, acquaintances=()):
        self.world, self.member, self.config, self.acquaintances = world, member, config, [member, *acquaintances]
        self.id, self.name, self.skew = member.id, member.name, 0
        self.db = copy_of(_blank(config))
        self.published, self.is_up = [], False

    @property
    def now(self):
        return Instant(T0 + self.world.age + self.skew, self.world.age)

    def enter(self, is_founder=False):
        enter(self.db, self.member, is_founder, emptied=[])
        return self.start()

    def start(self):
        origin = self.world.random.randrange(1, 2**48)
        self.world.databases.append(self.db)
        self.db.create_function("random", 0, lambda: self.world.random.getrandbits(63))
        self.replica = Replica(self.db, self.id, origin, lambda: self.world.age, self.acquaintances)
        self.replicate = partial(Merger, self.replica, lambda: self.now.wall)
        self.engine = Engine(compiled(self.config), self.db, lambda: 0.0, replicate=self.replicate)
        self.batch, self.wait, self.is_up = None, None, True
        return self

    def crash(self):
        self.acquaintances = list(self.replica.standing.members.values())
        self.db, self.is_up = copy_of(self.db), False

    def restart(self):
        self.crash()
        return self.start()

    def restore(self, backup, is_noticed=True):
        self.crash()
        self.db = copy_of(backup)
        if is_noticed:
            write_meta(self.db, FROZEN, 1)
        return self.start()

    def lose_database(self):
        self.crash()
        self.db = copy_of(_blank(self.config))
        return self.enter()

    def reload(self, config):
        self.engine = successor(self.engine, compiled(config), self.world.age, self.replicate)
        self.config = config

    def submit(self, events, on_answers=lambda answers: None):
        """Each is a stream and a dict."""
        assert self.batch is None
        self.batch = ([(Origin(stream), json.dumps(body).encode()) for stream, body in events], on_answers)

    def decide(self, stream, **body):
        """Gives the rows by pipeline. The world goes on for as long as the event waits."""
        answers = []
        self.submit([(stream, body)], answers.extend)
        self.step()
        while not answers:
            self.world.step()
        return answers[0]

    def step(self, fails=False, tick=False):
        engine, replica, (events, on_answers) = self.engine, self.replica, self.batch or ([], None)
        if self.wait and not replica.talk.is_met(self.wait):
            if self.world.age < self.wait.deadline:
                if replica.has_work:
                    self._end(engine.begin_aside(self.now), fails)
                return
            replica.talk.give_up(self.wait)
        if not (events or tick or replica.has_work):
            return
        effects = engine.begin(events, self.now, tick)
        self.wait = replica.borrow(self.wait, engine.site.settings.peers.borrow_time)
        if self.wait:
            engine.roll_back()
            self.send()
            return
        answers = [engine.answer(range(at, at + 1), effects) for at in range(len(events))]
        if self._end(effects, fails):
            self.published += [(each.topic.decode(), json.loads(each.payload)) for each in effects.messages(None)]
            self.batch = None
            if on_answers:
                on_answers(answers)

    def _end(self, effects, fails):
        self.engine.finish(effects)
        if fails:
            self.engine.roll_back()
            return False
        self.db.execute("COMMIT")
        self.engine.committed(effects)
        self.world.on_commit(self)
        self.send()
        return True

    def send(self):
        replica = self.replica
        for other in self.world.listeners(self):
            for number, record in replica.written:
                self.world.post(other, "record", replica.log.origin, number, record)
            for to, note in replica.talk.outgoing:
                if to in (None, other.id):
                    self.world.post(other, "note", self.id, note)
        replica.written, replica.talk.outgoing = [], []

    def repair(self):
        for origin, holders in self.replica.talk.gaps():
            sources = [each for each in self.world.nodes if each.id in holders and self in self.world.listeners(each)]
            if not sources or not self.replica.inbox.has_room(origin):
                continue
            after = self.replica.inbox.received(origin)
            offers = [read_records(each.db, origin, after, 2**16) for each in sources]
            if records := next(filter(None, offers), None):
                for number, record in enumerate(records, after + 1):
                    self.world.post(self, "record", origin, number, record)
            elif None in offers and not self.replica.offer:
                giver = self.world.random.choice(sources)
                giver.replica.write_snapshot(giver.db, file := io.BytesIO())
                self.world.post(self, "snapshot", file)

    def take(self, kind, *content):
        if kind == "record":
            self.replica.inbox.receive(*content)
        elif kind == "note":
            self.replica.talk.hear(*content)
        elif not self.replica.offer:
            self.replica.offer = Offer(*content, self.world.snapshot_ends.append)

    def rows(self, query):
        return self.db.execute(query).fetchall()

    def value(self, query):
        return self.rows(query)[0][0]


class World:
    def __init__(self, config, seed=0):
        self.config, self.random, self.age = config, random.Random(seed), 0
        self.nodes, self.snapshot_ends, self._mail = [], [], []
        self._names = iter(string.ascii_lowercase)
        self.databases = []
        # Pairs of a sender and a receiver.
        self.cuts = set()
        # The chance that a message is lost, that it comes twice, and that it is held back.
        self.trouble = 0.0
        self.on_commit = lambda node: None

    def close(self):
        """Their functions refer back to them, so they would never be collected."""
        for db in self.databases:
            db.close()

    def found(self, config=None):
        self.nodes.append(Node(self, self._member(0, has_joined=True), config or self.config))
        return self.nodes[-1]

    def invite(self, by, config=None):
        standing = by.replica.standing
        member = self._member(1 + max(each.seniority for each in standing.members.values()))
        self.nodes.append(Node(self, member, config or self.config, [standing.me, *standing.others.values()]))
        add_member(by.db, member)
        return self.nodes[-1]

    def site(self, size):
        founder = self.found().enter(is_founder=True)
        for _ in range(size - 1):
            self.invite(founder).enter()
            founder.step(tick=True)
        self.settle()
        return list(self.nodes)

    def remove(self, node, by):
        self.nodes.remove(node)
        node.is_up = False
        remove_member(by.db, node.id)
        by.step(tick=True)

    def split(self, *side):
        """Until each side has noticed."""
        self.cut(*side)
        self.run(3)

    def cut(self, *side):
        for one in side:
            for other in (each for each in self.nodes if each not in side):
                self.cuts |= {(one.id, other.id), (other.id, one.id)}

    def heal(self):
        self.cuts.clear()
        self.settle()

    def listeners(self, sender):
        return [
            each
            for each in self.nodes
            if each.is_up
            and sender.is_up
            and (sender.id, each.id) not in self.cuts
            and sender.id in each.replica.standing.others
            and each.id in sender.replica.standing.others
        ]

    def post(self, to, *message):
        if self.random.random() >= self.trouble:
            self._mail.append((to, to.replica, message))
            if message[0] == "record" and self.random.random() < self.trouble:
                self._mail.insert(self.random.randrange(len(self._mail)), self._mail[-1])

    def step(self, seconds=0.06, failures=0.0):
        self.age += round(seconds * SECOND)
        mail, self._mail = self._mail, []
        for to, replica, message in mail:
            if message[0] != "note" and self.random.random() < self.trouble:
                self._mail.append((to, replica, message))
            elif to.is_up and to.replica is replica:
                to.take(*message)
        for node in self.random.sample(self.nodes, len(self.nodes)):
            if node.is_up:
                node.step(fails=self.random.random() < failures)
                node.replica.talk.beat()
                node.send()
                if self.random.random() >= 2 * self.trouble:
                    node.repair()

    def run(self, seconds):
        for _ in range(round(seconds * 4)):
            self.step(0.25)
            for node in self.nodes:
                if node.is_up and not node.wait:
                    node.step(tick=True)

    def settle(self):
        """Until all that are up have everything, and nothing more happens."""
        quiet = 0
        for _ in range(400):
            before = self._progress()
            self.step(0.26)
            up = [each for each in self.nodes if each.is_up]
            is_calm = not any(each.batch or each.replica.talk.gaps() or each.replica.inbox.has_ready for each in up)
            quiet = quiet + 1 if is_calm and self._progress() == before else 0
            if quiet > 9:
                return
        raise AssertionError("it does not settle")

    def _progress(self):
        return [each.db.total_changes for each in self.nodes if each.is_up]

    def _member(self, seniority, has_joined=False):
        return Member(self.random.randrange(1, 2**32), next(self._names), "host", 1, "", seniority, has_joined)
