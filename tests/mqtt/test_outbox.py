"""Outboxes against a plain list."""

import random

import pytest

from gateway.core.log import Message
from gateway.store import outbox as outbox_module
from gateway.store.database import open_writer
from gateway.store.outbox import DurableOutbox, Outbox, ReadAhead, size_of

READ_AHEAD = 2_000


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox_module, "READ_AHEAD_SIZE", READ_AHEAD)
    db = open_writer(tmp_path / "gateway.db")
    db.execute("PRAGMA synchronous = OFF")
    yield db
    db.close()


class Receiver:
    """Takes and finishes messages at random, and knows what it should be given."""

    def __init__(self, outbox, rng):
        self.outbox, self.rng = outbox, rng
        self.accepted, self.finished, self.in_flight = [], set(), []

    def new_messages(self):
        sizes = self.rng.choices([0, 30, 3_000], [10, 10, 1], k=self.rng.randrange(12))
        return [Message(b"t", self.rng.randbytes(4 + size)) for size in sizes]

    def take(self):
        outbox, window, size_limit = self.outbox, self.rng.randint(1, 20), self.rng.choice([None, 700])
        first, messages = outbox.take(window, size_limit)
        assert messages == self.accepted[first : first + len(messages)]
        assert not messages or first + len(messages) <= outbox.done + window
        assert len(messages) <= 1 or size_limit is None or size_of(messages) <= size_limit
        for position in range(first, first + len(messages)):
            if position in self.finished:
                outbox.finish(position)
            else:
                assert outbox.message(position) == self.accepted[position]
                self.in_flight.append(position)

    def finish(self):
        for _ in range(self.rng.randint(0, len(self.in_flight))):
            position = self.in_flight.pop(self.rng.choice([0, 0, self.rng.randrange(len(self.in_flight))]))
            self.finished.add(position)
            for _ in range(self.rng.randint(1, 2)):
                self.outbox.finish(position)

    def rewind(self):
        self.outbox.rewind()
        self.in_flight = []

    def check(self):
        outbox = self.outbox
        assert outbox.done <= outbox.sent <= outbox.loaded <= outbox.tail == len(self.accepted)
        assert outbox.waiting == len(self.accepted) - len(self.finished)
        assert self.finished.issuperset(range(outbox.done))
        assert outbox.size >= size_of(self.accepted[outbox.done :])


@pytest.mark.parametrize("seed", range(10))
def test_outbox(seed):
    rng, outbox = random.Random(seed), Outbox()
    receiver = Receiver(outbox, rng)
    for _ in range(400):
        if rng.random() < 0.2 and (messages := receiver.new_messages()):
            receiver.accepted += messages
            outbox.append(messages)
        rng.choices([receiver.take, receiver.finish, receiver.rewind], [5, 5, 1])[0]()
        receiver.check()
    while outbox.waiting:
        receiver.take()
        receiver.finish()
    assert (outbox.size, outbox.done) == (0, len(receiver.accepted))


@pytest.mark.parametrize("seed", range(20))
def test_durable_outbox_through_failed_transactions_and_restarts(db, seed):
    rng, size_limit = random.Random(seed), 12_000 if seed % 2 else 10**9
    shared = ReadAhead(3_000, 500) if seed % 3 else ReadAhead()
    receiver, saved = Receiver(DurableOutbox("a", size_limit, shared), rng), set()

    def toggle_reader():
        if receiver.outbox.is_read:
            receiver.outbox.close_reader()
            receiver.in_flight = []
        else:
            receiver.outbox.is_read = True

    def use():
        steps = [receiver.take, receiver.finish, toggle_reader, receiver.outbox.let_go]
        for step in rng.choices(steps, [6, 6, 1, 1], k=rng.randrange(4)):
            step()
            receiver.check()
            outbox = receiver.outbox
            assert shared.size == outbox.held_size >= size_of(receiver.accepted[outbox.sent : outbox.loaded])

    def commit(messages, failures):
        nonlocal saved
        outbox = receiver.outbox
        for ending in ["ROLLBACK"] * failures + ["COMMIT"]:
            db.execute("BEGIN")
            room, progress = size_limit - outbox.size, set(receiver.finished)
            kept = len(messages) - outbox.write(db, messages, with_progress=True)
            assert size_of(messages[:kept]) <= room and (kept == len(messages) or size_of(messages[: kept + 1]) > room)
            use()  # sockets are served while the disk syncs
            db.execute(ending)
        outbox.committed()
        receiver.accepted, saved = receiver.accepted + messages[:kept], progress

    for _ in range(150):
        commit(receiver.new_messages(), rng.choice([0, 0, 0, 1, 2]))
        use()
        if rng.random() < 0.05:
            receiver.outbox.close_reader()
            receiver.outbox = DurableOutbox("a", size_limit, shared)
            receiver.finished, receiver.in_flight = set(saved), []
            receiver.outbox.load(db)
        receiver.check()
    while receiver.outbox.done < len(receiver.accepted):
        commit([], 0)
    commit([], 0)
    assert shared.size == 0
    assert (receiver.outbox.size, db.execute("SELECT count(*) FROM _outbox_messages").fetchone()) == (0, (0,))


def test_a_long_queue_is_read_back_a_little_at_a_time_however_unequal_its_messages(db):
    outbox = DurableOutbox("a", 10**9)
    outbox.write(db, [Message(b"t", b"")] * 500 + [Message(b"t", bytes(1_500))] * 20)
    outbox.committed()
    assert outbox.loaded == 0
    assert db.execute("SELECT max(size) FROM _outbox_messages").fetchone()[0] <= READ_AHEAD
    outbox.is_read = True
    assert outbox.needs_refill
    outbox.write(db, [])
    assert READ_AHEAD <= size_of(outbox.take(1_000)[1]) <= 2 * READ_AHEAD


def test_outboxes_share_their_memory_and_each_is_sure_of_a_little(db):
    shared = ReadAhead(limit=4_000, share=200)
    *large, small = outboxes = [DurableOutbox(str(n), 10**9, shared) for n in range(11)]
    for outbox in outboxes:
        for _ in range(3):
            outbox.write(db, [Message(b"t", b"" if outbox is small else bytes(839))])
            outbox.committed()
        outbox.is_read = True
        outbox.write(db, [])
    assert [each.held_size for each in outboxes] == [2_000, 1_000, 1_000, *[0] * 7, 161]
    assert [each.is_starved for each in large] == [False] * 3 + [True] * 7
    assert not any(each.needs_refill for each in outboxes)

    large[0].take(1)
    large[0].let_go()
    assert large[3].needs_refill
    assert large[0].take(1) == (1, []) and not large[0].needs_refill  # its window is full
    assert large[0].take(2) == (1, []) and large[0].needs_refill


def test_deleting_an_outbox_spares_the_others(db):
    for name in "ab":
        DurableOutbox(name, 10**9).write(db, [Message(b"t", b"x")], with_progress=True)
    DurableOutbox.delete(db, "a")
    outboxes = [DurableOutbox(name, 10**9) for name in "ab"]
    for outbox in outboxes:
        outbox.load(db)
    assert [outbox.waiting for outbox in outboxes] == [0, 1]
