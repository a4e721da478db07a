"""Persistent sessions that share too little memory, against clients that know what they should be sent."""

import random
from collections import Counter

import pytest

from gateway.config.network import Mqtt
from gateway.core.log import Message
from gateway.mqtt import sessions as sessions_module
from gateway.mqtt.access import Access
from gateway.mqtt.packets import NEVER, Kind, Step
from gateway.mqtt.sessions import Sessions
from gateway.store import outbox as outbox_module
from gateway.store.database import open_writer
from tests.mqtt import raw

LIMIT, SHARE = 6_000, 400


class Client:
    """It stands in for its connection too."""

    version, max_packet_size, bytes_per_write, will = raw.V311, NEVER, 700, None

    def __init__(self, name, window):
        self.name, self.window, self.is_writable = name, window, True
        self.expected, self.got, self.unanswered, self.exchanges = [], [], [], set()

    def write(self, data):
        cursor = raw._Cursor(data)
        while cursor.data:
            packet = raw._decode(self.version, cursor.number(1), cursor.take(cursor.varint()))
            self.unanswered.append(packet)
            if packet.kind != raw.PUBLISH or packet.packet_id in self.exchanges:
                continue
            if packet.qos == 2:
                self.exchanges.add(packet.packet_id)
            if packet.payload in self.got:
                assert packet.dup and packet.qos == 1
            else:
                self.got.append(packet.payload)


class Scene:
    """What the broker does with sessions."""

    def __init__(self, db, clients):
        self.db, self.clients, self.config = db, clients, Mqtt(max_total_queue_size=LIMIT)
        self.access, self.replies = Access(self.config), []
        self.start()
        for client in clients:
            self.sessions.changed.add(self.sessions.begin(self.access.rights(""), client.name, 3_600))
        self.commit()

    def start(self):
        self.sessions, self.is_woken = Sessions(self.db, self.config, self.access, Counter(), 0), False
        for client in self.clients:
            client.unanswered = []

    def session(self, client):
        return self.sessions.find(self.access.rights(""), client.name)

    def leave(self, client):
        if (session := self.session(client)).connection:
            session.detach(0)
            self.sessions.changed.add(session)
        client.unanswered = []

    def connect(self, client):
        self.leave(client)
        self.session(client).attach(client)
        self.sessions.changed.add(self.session(client))

    def send(self, session):
        session.send(0)
        if session.durable.has_unsaved_progress or session.durable.needs_refill:
            self.sessions.progressed.add(session)
            self.is_woken |= session.durable.needs_refill

    def acknowledge(self, client, rng):
        """At QoS 1, which needs no batch."""
        for packet in [each for each in client.unanswered if each.qos == 1 and rng.random() < 0.7]:
            client.unanswered.remove(packet)
            self.session(client).acknowledged((packet.packet_id,))
            self.send(self.session(client))

    def take_steps(self, client):
        session = self.session(client)
        for packet in [each for each in client.unanswered if each.qos != 1]:
            client.unanswered.remove(packet)
            if packet.kind == raw.PUBREL:
                client.exchanges.discard(packet.packet_id)
            kind = Kind.PUBCOMP if packet.kind == raw.PUBREL else Kind.PUBREC
            self.replies.append((client, session.step(Step(kind, packet.packet_id), client.version)))
            self.sessions.changed.add(session)

    def commit(self, offered=None, failures=0, meanwhile=lambda: None):
        deliveries, self.is_woken = {self.session(c): messages for c, messages in (offered or {}).items()}, False
        for ending in ["ROLLBACK"] * failures + ["COMMIT"]:
            self.db.execute("BEGIN")
            self.sessions.write(self.db, deliveries)
            meanwhile()
            self.db.execute(ending)
        for client, messages in (offered or {}).items():
            client.expected += [message.payload for message in messages if message.expires is None]
        touched = self.sessions.committed(deliveries)
        while self.replies:
            client, reply = self.replies.pop(0)
            client.write(reply)
        for session in touched:
            self.send(session)
        held = [session.durable.held_size for session in self.sessions.by_name.values()]
        assert self.sessions._read_ahead.size == sum(held) and min(held) >= 0

    def second(self):
        self.sessions.enforce_total_sizes()
        for _ in range(2_000):
            self.commit()
            if not self.is_woken:
                return
        raise AssertionError("it never rests")


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox_module, "READ_AHEAD_SIZE", 2_000)
    monkeypatch.setattr(sessions_module, "_LEAST_TOTAL", LIMIT)
    monkeypatch.setattr(sessions_module, "_LEAST_SHARE", SHARE)
    db = open_writer(tmp_path / "gateway.db")
    db.execute("PRAGMA synchronous = OFF")
    yield db
    db.close()


@pytest.mark.parametrize("seed", range(10))
def test_all_comes_in_order_through_takeovers_failed_commits_and_restarts(db, seed):
    rng = random.Random(seed)
    clients = [Client(str(n), rng.choice([1, 3, 50])) for n in range(8)]
    scene, readers = Scene(db, clients), clients[4:]

    def message():
        payload = rng.randbytes(rng.choice([8, 8, 300, 2_500]))
        if rng.random() < 0.1:
            return Message(b"t", payload, expires=0)
        return Message(b"t", payload, rng.choice([1, 1, 2]))

    def acknowledge():
        scene.acknowledge(rng.choice(readers), rng)

    for _ in range(150):
        client = rng.choice(clients)
        rng.choices([scene.connect, scene.leave, lambda _: None], [3, 1, 6])[0](client)
        scene.take_steps(rng.choice(readers))
        if rng.random() < 0.2:
            scene.sessions.enforce_total_sizes()
        offered = {each: [message() for _ in range(rng.randint(1, 4))] for each in rng.sample(clients, 2)}
        scene.commit(offered, rng.choice([0, 0, 0, 1]), acknowledge)
        client.is_writable = rng.random() < 0.8
        scene.send(scene.session(client))
        if rng.random() < 0.02:
            scene.start()
    for client in readers:
        client.is_writable = True
        if scene.session(client).connection:
            scene.send(scene.session(client))
        else:
            scene.connect(client)
    for _ in range(2_000):
        if not any(scene.session(client).durable.waiting for client in readers):
            break
        for client in readers:
            scene.acknowledge(client, rng)
            scene.take_steps(client)
        scene.second()
    for client in clients:
        assert client.got == (client.expected if client in readers else client.expected[: len(client.got)])


def test_small_backlogs_that_fill_the_memory_between_them_make_way_too(db):
    *stuck, reader = clients = [Client(str(n), window=1) for n in range(LIMIT // SHARE + 2)]
    scene = Scene(db, clients)
    for client in clients:
        scene.connect(client)
    scene.commit({client: [Message(b"t", bytes([n]) * 39) for n in range(2)] for client in stuck})
    scene.commit({reader: [Message(b"t", bytes(1_000))]})
    for _ in range(3):
        scene.second()
    assert reader.got == reader.expected
