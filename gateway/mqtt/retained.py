"""Retained messages: all in memory, and on disk."""

import re
import sqlite3

import msgspec
from sortedcontainers import SortedDict

from gateway.core.log import Message
from gateway.store.outbox import size_of
from gateway.topics import is_topic, matcher

# For each character of a filter.
_WORK_TO_COMPILE = 20


def _span(topic_filter: str) -> tuple[bytes, bytes]:
    """Only topics that begin as the filter does are tried. No UTF-8 holds the byte 255."""
    stem = re.split(r"/?[+#]", topic_filter, maxsplit=1)[0].encode()
    return stem, stem + b"\xff"


class Retained:
    def __init__(self, db: sqlite3.Connection, size_limit: int) -> None:
        self._size_limit = size_limit
        stored = (
            msgspec.msgpack.decode(blob, type=Message) for (blob,) in db.execute("SELECT message FROM _mqtt_retained")
        )
        self.messages: SortedDict[bytes, Message] = SortedDict({message.topic: message for message in stored})
        self._size = size_of(list(self.messages.values()))
        self._unsaved: set[bytes] = set()

    def put(self, message: Message, even_if_full: bool = False) -> bool:
        """An empty payload clears the topic. False if there is no room."""
        old = self.messages.get(message.topic)
        growth = size_of([message] if message.payload else []) - size_of([old] if old else [])
        if growth > 0 and self._size + growth > self._size_limit and not even_if_full:
            return False
        if message.payload:
            self.messages[message.topic] = message
        elif old:
            del self.messages[message.topic]
        self._size += growth
        self._unsaved.add(message.topic)
        return True

    def matching(self, topic_filter: str, age: int) -> list[Message]:
        topics = [topic_filter.encode()]
        if not is_topic(topic_filter) and (topics := list(self.messages.irange(*_span(topic_filter)))):
            topics = list(filter(matcher([topic_filter]), topics))
        found = [self.messages[topic] for topic in topics if topic in self.messages]
        return [message for message in found if message.expires is None or message.expires > age]

    def work(self, topic_filter: str) -> int:
        """About what `matching` would take, in topics tried."""
        if is_topic(topic_filter):
            return 0
        first, end = map(self.messages.bisect_left, _span(topic_filter))
        return end - first + _WORK_TO_COMPILE * len(topic_filter) if end > first else 0

    def drop_expired(self, age: int) -> None:
        for message in [each for each in self.messages.values() if each.expires is not None and each.expires <= age]:
            self.put(Message(message.topic, b""))

    def write(self, db: sqlite3.Connection) -> None:
        for topic in self._unsaved:
            if message := self.messages.get(topic):
                db.execute(
                    "INSERT OR REPLACE INTO _mqtt_retained VALUES (?, ?)", (topic, msgspec.msgpack.encode(message))
                )
            else:
                db.execute("DELETE FROM _mqtt_retained WHERE topic = ?", (topic,))

    def committed(self) -> None:
        self._unsaved.clear()
