"""Who gets a message, and in what form."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gateway.core.log import Message
from gateway.mqtt.packets import Subscription
from gateway.mqtt.session import Session, filter_size
from gateway.mqtt.wire import Property, encode_property
from gateway.topics import FilterTree

Deliveries = defaultdict[Session, list[Message]]

_TARGETS_CACHED = 50_000
_LONGEST_CACHED_TOPIC = 256


class Target(NamedTuple):
    """A session's matching subscriptions, taken together: it gets one copy, at their highest QoS."""

    session: Session
    qos: int
    keeps_retain: bool
    identifiers: bytes
    has_no_local: bool

    @staticmethod
    def of(session: Session, subscriptions: Sequence[Subscription]) -> "Target":
        if len(subscriptions) == 1 and not (only := subscriptions[0]).identifier:
            return Target(session, only.qos, only.retain_as_published, b"", only.no_local)
        identifiers = [each.identifier for each in subscriptions if each.identifier]
        return Target(
            session,
            max(each.qos for each in subscriptions),
            any(each.retain_as_published for each in subscriptions),
            b"".join(encode_property(Property.SUBSCRIPTION_IDENTIFIER, each) for each in identifiers),
            any(each.no_local for each in subscriptions),
        )

    def adapt(self, message: Message, retain: bool) -> Message:
        qos, properties = min(message.qos, self.qos), message.properties + self.identifiers
        if (qos, retain) == (message.qos, message.retain) and not self.identifiers:
            return message
        return Message(message.topic, message.payload, qos, retain, properties, message.expires)


class Subscriptions:
    def __init__(self) -> None:
        self._tree: FilterTree[Session, Subscription] = FilterTree()
        self.cache: dict[bytes, tuple[Target, ...]] = {}
        self._cached = 0

    def add(self, session: Session, topic_filter: str, subscription: Subscription) -> None:
        if topic_filter not in session.state.subscriptions:
            session.filters_size += filter_size(topic_filter)
        session.state.subscriptions[topic_filter] = subscription
        self._tree.put(topic_filter, session, subscription)
        self.forget_targets()

    def remove(self, session: Session, topic_filter: str) -> bool:
        if session.state.subscriptions.pop(topic_filter, None) is None:
            return False
        session.filters_size -= filter_size(topic_filter)
        self._tree.remove(topic_filter, session)
        self.forget_targets()
        return True

    def route(self, messages: Sequence[Message], deliveries: Deliveries, sender: Session | None = None) -> None:
        cache = self.cache
        for message in messages:
            targets = cache.get(message.topic)
            for target in self._find(message.topic) if targets is None else targets:
                session, qos, keeps_retain, identifiers, has_no_local = target
                if has_no_local and session is sender:
                    deliveries[session] += self._echo(message, session)
                elif message.qos > qos or message.retain or identifiers:
                    deliveries[session].append(target.adapt(message, message.retain and keeps_retain))
                else:
                    deliveries[session].append(message)

    def _echo(self, message: Message, sender: Session) -> list[Message]:
        """What a client gets of its own message: its No Local subscriptions have no say in that."""
        matches = self._tree.matches(message.topic.decode())
        if not (echoing := [each for session, each in matches if session is sender and not each.no_local]):
            return []
        target = Target.of(sender, echoing)
        return [target.adapt(message, message.retain and target.keeps_retain)]

    def _find(self, topic: bytes) -> tuple[Target, ...]:
        matching: dict[Session, list[Subscription]] = defaultdict(list)
        for session, subscription in self._tree.matches(topic.decode()):
            if session.rights.may_receive is None or session.rights.may_receive(topic):
                matching[session].append(subscription)
        targets = tuple(Target.of(session, subscriptions) for session, subscriptions in matching.items())
        if self._cached > _TARGETS_CACHED:
            self.forget_targets()
        if len(topic) <= _LONGEST_CACHED_TOPIC:
            self.cache[topic] = targets
            self._cached += 1 + len(targets)
        return targets

    def forget_targets(self) -> None:
        self.cache.clear()
        self._cached = 0
