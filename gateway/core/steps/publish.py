"""A pipeline's `publish`: a message for each row."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import msgspec

from gateway.core.frame import Frame
from gateway.core.log import Effects, Message, Publication
from gateway.core.steps.step import Step
from gateway.core.usersql import UserSql
from gateway.core.windows.state import key_parts
from gateway.errors import EventError
from gateway.sql.procedure import RowSql
from gateway.topics import PLACEHOLDER, TopicPattern
from gateway.values import Columns, for_json

_TOPICS_CACHED = 20_000
_LONGEST_CACHED_TOPIC = 256
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Destination:
    to: str | None
    topic: TopicPattern
    # The columns of a JSON object, or a template.
    payload: list[str] | str
    when: RowSql | None
    retain: bool
    expires: int | None
    # "raise" or "clear", if it is sent only when an alarm does that; and that alarm, if not just any.
    on: str | None = None
    alarm: str | None = None

    @property
    def inputs(self) -> list[str]:
        payload = PLACEHOLDER.findall(self.payload) if isinstance(self.payload, str) else self.payload
        return [*self.topic.names, *payload, *(self.when.inputs if self.when else [])]


class Publish(Step):
    def __init__(self, sql: UserSql, pipeline: str, number: int, destination: Destination, row: Columns) -> None:
        super().__init__(pipeline, f"publish {number}", [pipeline])
        self._sql, self.destination, self._kinds = sql, destination, row
        self._topics: dict[Any, bytes] = {}
        # 1 and 1.0 are one key in a dict, but not one topic.
        self._may_cache = all(row[name] not in ("any", "float") for name in destination.topic.names)
        if isinstance(destination.payload, list):
            names = {f"c{place}": name for place, name in enumerate(destination.payload)}
            self._object = msgspec.defstruct("Row", list(names), rename=names, gc=False)

    def run(self, frame: Frame, effects: Effects) -> Frame:
        self.send(frame, effects, self.destination.retain)
        return frame

    def with_verdict(self) -> "Publish | None":
        """One whose messages show `ok` and `reason`, if they can."""
        payload = self.destination.payload
        if isinstance(payload, str):
            return self if {"ok", "reason"}.intersection(PLACEHOLDER.findall(payload)) else None
        destination = replace(self.destination, payload=list(dict.fromkeys([*payload, "ok", "reason"])))
        return Publish(self._sql, self.owner, 0, destination, self._kinds)

    def send_or_count(self, frame: Frame, effects: Effects) -> None:
        """For a message that an alarm sends. Its failure must not keep the alarm from being raised."""
        try:
            self.send(frame, effects, self.destination.retain)
        except EventError:
            effects.counts[self.owner, "unsent"] += 1

    def send(self, frame: Frame, effects: Effects, retain: bool) -> None:
        destination = self.destination
        if when := destination.when:
            with self._sql as db:
                wanted = [db.execute(when.text, row).fetchone()[0] for row in frame.rows(when.inputs)]
            frame = frame.take([at for at, chosen in enumerate(wanted) if chosen])
            if not len(frame):
                return
        fields: list[Iterable[Any]] = [self._topics_of(frame), self._payloads(frame)]
        if retain or destination.expires is not None:
            expires = None if destination.expires is None else effects.now.age + destination.expires
            fields += [repeat(1), repeat(retain), repeat(b""), repeat(expires)]
        effects.publications.append(Publication(destination.to, frame.values("_seq"), list(map(Message, *fields))))

    def _shown(self, frame: Frame, name: str) -> Sequence[Any]:
        return for_json(self._kinds[name], frame.values(name))

    def _topics_of(self, frame: Frame) -> list[bytes]:
        names = self.destination.topic.names
        columns = [self._shown(frame, name) for name in names]
        keys = columns[0] if len(names) == 1 else list(zip(*columns, strict=True)) if names else [()] * len(frame)
        try:
            return list(map(self._topics.__getitem__, keys))
        except KeyError:
            return [self._topics.get(key) or self._new_topic(key) for key in keys]

    def _new_topic(self, key: Any) -> bytes:
        pattern, values = self.destination.topic, key_parts(key)
        try:
            if None in values:
                raise ValueError(f"`{pattern.names[values.index(None)]}` is NULL")
            topic = pattern.fill([_as_text(value) for value in values]).encode()
        except ValueError as error:
            raise EventError(f'cannot publish to "{pattern.text}": {error}') from None
        if len(self._topics) >= _TOPICS_CACHED:
            self._topics.clear()
        if self._may_cache and len(topic) <= _LONGEST_CACHED_TOPIC:
            self._topics[key] = topic
        return topic

    def _payloads(self, frame: Frame) -> Iterable[bytes]:
        payload = self.destination.payload
        if isinstance(payload, list):
            return map(_encode, map(self._object, *(self._shown(frame, name) for name in payload)))
        show = _inside_json if re.match(r'\s*(\{\s*"|\[)', payload) else _as_text
        parts: list[Iterable[str]] = [
            map(show, self._shown(frame, part)) if place % 2 else repeat(part, len(frame))
            for place, part in enumerate(PLACEHOLDER.split(payload))
        ]
        return ("".join(row).encode() for row in zip(*parts, strict=True))


def _as_text(value: Any) -> str:
    return value if type(value) is str else _encode(value).decode().strip('"')


def _inside_json(value: Any) -> str:
    """The template supplies the quotes; the value must not be able to close them."""
    return _encode(value).decode()[1:-1] if type(value) is str else _as_text(value)
