"""Simulated tills, on a thread of their own so that the load goes on whatever is done to the gateways."""

import random
import select
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import msgspec

from hil.failure import require
from hil.mesh.audit import Event, Payment, Stretch, check_books
from hil.mesh.node import Node
from hil.mesh.shop import ACCOUNTS, LARGE_CENTS
from hil.wire import Connection, publication

EVENTS_PER_SECOND, TILLS = 100, 8
_SECONDS_OF_A_TURN, _SECONDS_BETWEEN_SAMPLES, _SECONDS_UNTIL_RETRY = 0.05, 0.1, 1
# On a slow machine the load eases, rather than bury the gateways.
_MOST_UNANSWERED = 200
_READING_SHARE, _LARGE_SHARE, _TWIN_SHARE, _REPEAT_SHARE = 0.25, 0.02, 0.03, 0.03


class _Answer(msgspec.Struct):
    event: int
    decider: str
    ok: bool
    reason: str | None


_decode_answer = msgspec.json.Decoder(_Answer).decode


@dataclass
class _Desk:
    """The tills' side of one gateway. Its session is persistent, so no decision on a surviving disk is missed."""

    stretch: Stretch
    connection: Connection | None = None
    # Its first answers to events: "paid", "refused" and "reading".
    decided: Counter[str] = field(default_factory=Counter)


class Tills:
    def __init__(self, seed: int) -> None:
        self.events: list[Event] = []
        self.is_selling = True
        self.retries = self.repeats = self.samples = 0
        self._dice, self._lock = random.Random(seed), threading.RLock()
        self._desks: dict[Node, _Desk] = {}
        # Where and when each was last sent.
        self._unanswered: dict[Event, tuple[Node, float]] = {}
        self._thread, self._is_ending = ThreadPoolExecutor(1), False

    def __enter__(self) -> Self:
        self._working = self._thread.submit(self._work)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_ending = True
        self._thread.shutdown()

    def check(self) -> None:
        """Raises whatever has ended the thread."""
        if self._working.done():
            self._working.result()

    @property
    def is_settled(self) -> bool:
        return not self._unanswered

    def decided(self, node: Node) -> Counter[str]:
        with self._lock:
            return self._desks[node].decided.copy()

    def attach(self, node: Node) -> None:
        connection = node.connect("tills", "shop/answer", is_persistent=True)
        with self._lock:
            self._desks.setdefault(node, _Desk(Stretch(node.name))).connection = connection

    def kill(self, node: Node, just_before: Callable[[], None] = lambda: None) -> None:
        """With events on their way. Whatever it sent before it died counts as a promise."""
        with self._lock:
            desk = self._desks[node]
            assert desk.connection
            for _ in range(5):
                self._send(self._new(self._draw()), node)
            select.select([desk.connection], [], [], self._dice.uniform(0, 0.004))
            just_before()
            node.kill()
            while desk.connection.is_open:
                select.select([desk.connection], [], [], 1)
                self._listen(desk)
            desk.connection.close()
            desk.connection = None

    def held(self) -> threading.RLock:
        """Meanwhile they send nothing, and read no database."""
        return self._lock

    def lose_disk(self, node: Node) -> None:
        with self._lock:
            desk = self._desks[node]
            for event, (last, _) in list(self._unanswered.items()):
                if last is node:
                    event.sent_to.add(desk.stretch)
                    # A local stream's ids went with the disk, so a retry might rightly count again.
                    if not event.payment:
                        del self._unanswered[event]
            desk.stretch.is_lost = True
            desk.stretch = Stretch(node.name)

    def promises(self) -> list[Event]:
        """The caller must see these at every gateway. From then on the loss of a disk is no excuse for them."""
        with self._lock:
            for node, desk in self._desks.items():
                desk.stretch = Stretch(node.name)
            return [event for event in self.events if event.is_promised]

    def pay(self, payment: Payment, at: Sequence[Node]) -> Event:
        with self._lock:
            event = self._new(payment)
            for node in at:
                self._send(event, node)
            return event

    def _work(self) -> None:
        sell_at = sample_at = time.monotonic()
        while not self._is_ending:
            time.sleep(_SECONDS_OF_A_TURN / 5)
            with self._lock:
                if not (nodes := [node for node, desk in self._desks.items() if desk.connection]):
                    continue
                for node in nodes:
                    self._listen(desk := self._desks[node])
                    require(desk.connection and desk.connection.is_open, f"{node.name} closed its connection")
                if (now := time.monotonic()) > sell_at:
                    self._retry(nodes, now)
                    self._sell(nodes)
                    sell_at = now + _SECONDS_OF_A_TURN
                if now > sample_at:
                    self._sample(nodes[self.samples % len(nodes)])
                    sample_at = now + _SECONDS_BETWEEN_SAMPLES

    def _sample(self, node: Node) -> None:
        with node.reader() as db:
            check_books(node.name, db)
        self.samples += 1

    def _sell(self, nodes: list[Node]) -> None:
        if not self.is_selling or len(self._unanswered) > _MOST_UNANSWERED:
            return
        dice = self._dice
        for _ in range(round(EVENTS_PER_SECOND * _SECONDS_OF_A_TURN)):
            if dice.random() < _READING_SHARE:
                self._send(self._new(None), dice.choice(nodes))
                continue
            self.pay(self._draw(), dice.sample(nodes, min(len(nodes), 2 if dice.random() < _TWIN_SHARE else 1)))
            if dice.random() < _REPEAT_SHARE and (earlier := dice.choice(self.events)).payment:
                self._send(earlier, dice.choice(nodes))
                self.repeats += 1

    def _retry(self, nodes: list[Node], now: float) -> None:
        """A payment goes to any gateway. A reading's id is known only to its own."""
        for event, (last, sent_at) in list(self._unanswered.items()):
            is_due = last not in nodes or now > sent_at + _SECONDS_UNTIL_RETRY
            if is_due and (event.payment or last in nodes):
                self._send(event, self._dice.choice(nodes) if event.payment else last)
                self.retries += 1

    def _draw(self) -> Payment:
        dice = self._dice
        is_large = dice.random() < _LARGE_SHARE
        cents = dice.randint(LARGE_CENTS, 2 * LARGE_CENTS) if is_large else dice.randint(1, 500)
        payer, payee = dice.sample(range(ACCOUNTS), 2)
        return Payment(dice.randrange(TILLS), payer, payee, cents)

    def _new(self, payment: Payment | None) -> Event:
        self.events.append(event := Event(len(self.events), payment))
        return event

    def _send(self, event: Event, node: Node) -> None:
        desk = self._desks[node]
        assert desk.connection
        topic, fields = ("shop/payment", event.payment._asdict()) if event.payment else ("shop/reading", {})
        body = msgspec.json.encode({"event": event.number} | fields)
        desk.connection.unsent += publication(topic, event.number % 65_535 + 1, body)
        desk.connection.flush()
        event.sent_to.add(desk.stretch)
        self._unanswered[event] = node, time.monotonic()

    def _listen(self, desk: _Desk) -> None:
        assert desk.connection
        for answer in map(_decode_answer, desk.connection.payloads()):
            event = self.events[answer.event]
            self._unanswered.pop(event, None)
            if answer.reason == "reversed":
                event.is_reversed = True
                continue
            if not event.answered_by and answer.decider == desk.stretch.gateway:
                desk.decided["reading" if not event.payment else "paid" if answer.ok else "refused"] += 1
            event.answered_by.add(desk.stretch)
            if answer.ok:
                event.paid_by.add(answer.decider)
            else:
                event.refusals.add(str(answer.reason))
