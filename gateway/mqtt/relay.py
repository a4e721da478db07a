"""Where a batch's messages go: to streams, to subscribers, and among the retained."""

import logging
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable

import msgspec

from gateway.core.log import Event, Message
from gateway.core.router import Router
from gateway.core.site import Site
from gateway.mqtt.access import Rights
from gateway.mqtt.packets import Reason, Subscription
from gateway.mqtt.responses import Responses, ReturnAddress, return_address
from gateway.mqtt.retained import Retained
from gateway.mqtt.session import Session, filter_size
from gateway.mqtt.subscriptions import Deliveries, Subscriptions, Target
from gateway.store.outbox import size_of
from gateway.times import SECOND

log = logging.getLogger(__name__)

# A session's filters are stored as one database value.
LONGEST_FILTER = 4_096
_RETAINED_SWEEP_EVERY = 60 * SECOND


class Relay:
    """Each batch calls `begin`, then `accept` and `subscribe` at will, then `write` until it is `committed`."""

    def __init__(self, site: Site, db: sqlite3.Connection, subscriptions: Subscriptions, counts: Counter[str]) -> None:
        self._config, self._subscriptions, self._counts = site.settings.mqtt, subscriptions, counts
        self.router = Router(site, None)
        self.retained = Retained(db, self._config.max_retained_size)
        self.responses = Responses(None)
        self.events: list[Event] = []
        self._now = self._swept_at = 0
        # What clients' packets gave. Decisions are kept apart, since a second attempt makes them again.
        self._relayed: Deliveries = defaultdict(list)
        self._replayed_size: Counter[Session] = Counter()
        self._retained_before_decisions: list[Message] = []

    def begin(self, events: list[Event], age: int) -> None:
        self.events, self._now = events, age
        if age - self._swept_at > _RETAINED_SWEEP_EVERY:
            self._swept_at = age
            self.retained.drop_expired(age)

    def refusal(self, rights: Rights, topic: bytes) -> str | None:
        """Why a client with these rights may not publish to the topic."""
        if self.router.origins(topic) is None or topic.startswith(b"$SYS/"):
            return f"only the gateway publishes to {topic.decode()[:200]!r}"
        if rights.may_publish and not rights.may_publish(topic):
            return f"{topic.decode()[:200]!r} is not among its `publish` topics"
        return None

    def return_address(self, message: Message) -> ReturnAddress | None:
        """If the message is a request to the gateway. On a topic that no stream reads, it is for another client."""
        return return_address(message.properties) if message.properties and self.router.origins(message.topic) else None

    def response_refusal(self, rights: Rights, address: ReturnAddress | None) -> str | None:
        """Why a client with these rights may not have an answer sent there."""
        if address is None:
            return None
        if self.router.origins(address.topic):
            return f"its response topic, {address.topic.decode()[:200]!r}, is one that a stream reads"
        refusal = self.refusal(rights, address.topic)
        return refusal and f"its response topic is not allowed: {refusal}"

    def accept(self, message: Message, sender: Session, can_refuse: bool, address: ReturnAddress | None = None) -> bool:
        """A message that cannot be retained is refused if its sender can be told so, and otherwise passed on."""
        if message.expires is not None:
            message = msgspec.structs.replace(message, expires=self._now + max(message.expires, SECOND // 2))
        if message.retain and not self._retain(message, can_refuse) and can_refuse:
            return False
        if message.payload or not message.retain:  # clearing a retained message is no reading
            first = len(self.events)
            self.events += [(origin, message.payload) for origin in self.router.origins(message.topic) or ()]
            if address:
                self.responses.expect(address, range(first, len(self.events)))
        self._subscriptions.route([message], self._relayed, sender)
        return True

    def subscribe(
        self, session: Session, topic_filter: str, wanted: Subscription, make_room: Callable[[Session, int], bool]
    ) -> Reason | None:
        """Gives the reason if it is refused."""
        is_new = topic_filter not in session.state.subscriptions
        if topic_filter.startswith("$share/"):
            return Reason.SHARED_SUBSCRIPTIONS_NOT_SUPPORTED
        if len(topic_filter) > LONGEST_FILTER:
            return Reason.TOPIC_FILTER_INVALID
        if not session.rights.may_subscribe(topic_filter):
            return Reason.NOT_AUTHORIZED
        if is_new and len(session.state.subscriptions) >= self._config.max_subscriptions:
            return Reason.QUOTA_EXCEEDED
        if is_new and not make_room(session, filter_size(topic_filter)):
            return Reason.QUOTA_EXCEEDED
        if wanted.retain_handling == 0 or (wanted.retain_handling == 1 and is_new):
            # One small packet can ask for all that is retained a thousand times over.
            if self._replayed_size[session] > self._config.max_retained_size:
                return Reason.QUOTA_EXCEEDED
            self._replay(session, topic_filter, wanted)
        self._subscriptions.add(session, topic_filter, wanted)
        return None

    def write(self, db: sqlite3.Connection, decisions: list[Message]) -> Deliveries:
        """Gives all that the batch sends, decisions last."""
        while self._retained_before_decisions:  # left by an attempt that failed
            self.retained.put(self._retained_before_decisions.pop(), even_if_full=True)
        deliveries = defaultdict(list, {session: list(sent) for session, sent in self._relayed.items()})
        self._subscriptions.route(decisions, deliveries)
        for message in [message for message in decisions if message.retain]:
            before = self.retained.messages.get(message.topic) or Message(message.topic, b"")
            self._retained_before_decisions.append(before)
            self._retain(message, can_refuse=False)
        self.retained.write(db)
        return deliveries

    def committed(self, subscribing: list[Session]) -> None:
        """`subscribing` are those whose packets go on in a later batch."""
        self.retained.committed()
        self.responses.committed()
        self.events, self._relayed, self._retained_before_decisions = [], defaultdict(list), []
        if self._replayed_size:
            self._replayed_size = Counter({session: self._replayed_size[session] for session in subscribing})

    def _replay(self, session: Session, topic_filter: str, wanted: Subscription) -> None:
        target, may_receive = Target.of(session, [wanted]), session.rights.may_receive
        found = self.retained.matching(topic_filter, self._now)
        messages = [target.adapt(each, retain=True) for each in found if not may_receive or may_receive(each.topic)]
        self._relayed[session] += messages
        self._replayed_size[session] += size_of(messages)
        session.largest_replay = max(session.largest_replay, self._replayed_size[session])

    def _retain(self, message: Message, can_refuse: bool) -> bool:
        if not (has_room := self.retained.put(message)):
            self._counts["retained_refused"] += 1
            log.warning("mqtt.max_retained_size is reached; %r is not retained", message.topic.decode()[:200])
            if not can_refuse:  # it goes out all the same, so the old one would pass for the latest
                self.retained.put(Message(message.topic, b""))
        return has_room
