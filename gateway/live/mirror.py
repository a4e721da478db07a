"""A table's `mirror`: a retained message for each row, which commits with the change."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import msgspec

from gateway.core.engine import Engine
from gateway.core.log import Effects, Message, Publication
from gateway.core.meta import read_meta, write_meta
from gateway.live.rows import as_objects, is_key, keys_after, selecting
from gateway.live.shapes import Key, Shape, shape_of
from gateway.topics import TopicPattern, as_level
from gateway.values import INT_MAX

_ROWS_PER_BATCH = 500
# The key of `_meta` for the patterns under which the built-in broker may have mirrored rows.
_PATTERNS = "mirrored topics"


@dataclass
class _Table:
    shape: Shape
    topic: TopicPattern
    to: str | None
    # A start or a reload goes through all its rows, since a few changes are made outside batches.
    is_checking: bool = True
    checked: Key | None = None
    checking: list[Key] = field(default_factory=list)


class Mirrors:
    def __init__(self, retained: Mapping[bytes, Message]) -> None:
        """`retained` is what the built-in broker has."""
        self._retained = retained
        self._tables: list[_Table] = []
        self._patterns: list[str] = []
        # Mirrored topics for which no row has turned up yet.
        self._orphans: dict[bytes, None] = {}
        self._clearing: list[bytes] = []
        self._is_settled = self._is_settling = False

    def begin(self, engine: Engine) -> None:
        site = engine.site
        self._tables = [
            _Table(shape_of(site, name), TopicPattern(table.mirror.topic), table.mirror.to)
            for name, table in site.settings.tables.items()
            if table.mirror
        ]
        self._patterns = [each.topic.text for each in self._tables if each.to is None]
        self._is_settled = False

    def write(self, db: sqlite3.Connection, changed: Mapping[Shape, list[Key] | None], effects: Effects) -> None:
        if any(changed.get(table.shape, []) is None for table in self._tables):
            self._is_settled = False
            for table in self._tables:
                table.is_checking, table.checked = True, None
        if not self._is_settled and all(table.is_checking and table.checked is None for table in self._tables):
            self._find_orphans(db)
        for table in self._tables:
            keys = changed.get(table.shape) or []
            if table.is_checking:
                table.checking = _readable_keys(db, table)
                keys = list(dict.fromkeys([*keys, *table.checking]))
            messages = _messages(db, table, keys)
            if table.to is None:
                for message in messages if self._orphans else ():
                    self._orphans.pop(message.topic, None)
                messages = [each for each in messages if table.is_checking is False or self._is_news(each)]
            _publish(effects, table.to, messages)
        self._is_settling = not self._is_settled and not any(table.is_checking for table in self._tables)
        if self._is_settling:
            self._clearing = [topic for topic, _ in zip(self._orphans, range(_ROWS_PER_BATCH), strict=False)]
            _publish(effects, None, [Message(topic, b"", retain=True) for topic in self._clearing])
            if len(self._clearing) == len(self._orphans):
                _remember(db, self._patterns)

    def committed(self) -> bool:
        """Says whether there is more to do."""
        for table in (table for table in self._tables if table.is_checking):
            table.is_checking = len(table.checking) == _ROWS_PER_BATCH
            table.checked = table.checking[-1] if table.checking else ()
        if self._is_settling:
            for topic in self._clearing:
                self._orphans.pop(topic, None)
            self._is_settled = not self._orphans
        return not self._is_settled

    def _find_orphans(self, db: sqlite3.Connection) -> None:
        texts = sorted({*self._patterns, *msgspec.json.decode(read_meta(db, _PATTERNS) or "[]")})
        _remember(db, texts)
        patterns = [TopicPattern(text) for text in texts]
        topics = self._retained if patterns else ()
        self._orphans = {t: None for t in topics if any(each.match(t.decode()) is not None for each in patterns)}

    def _is_news(self, message: Message) -> bool:
        before = self._retained.get(message.topic)
        return message.payload != (before.payload if before else b"")


def _remember(db: sqlite3.Connection, patterns: list[str]) -> None:
    if (text := msgspec.json.encode(sorted(patterns)).decode()) != (read_meta(db, _PATTERNS) or "[]"):
        write_meta(db, _PATTERNS, text)


def _readable_keys(db: sqlite3.Connection, table: _Table) -> list[Key]:
    with _leniently(db):
        return keys_after(db, table.shape, table.checked, _ROWS_PER_BATCH)


def _messages(db: sqlite3.Connection, table: _Table, keys: Sequence[Key]) -> list[Message]:
    shape, messages = table.shape, []
    columns = {name: shape.columns[name] for name in [*shape.keys, *shape.columns]}
    query = f"{selecting(shape, columns)} WHERE {is_key(shape)}"
    with _leniently(db):
        found = ((key, db.execute(query, key).fetchone()) for key in keys)
        rows = {key: row for key, row in found if row and row[: len(key)] == key}
    objects = dict(zip(rows, as_objects(columns, list(rows.values())), strict=True))
    for key, shown in zip(keys, as_objects({name: columns[name] for name in shape.keys}, keys), strict=True):
        levels = [as_level(_as_text(shown[name])) for name in table.topic.names]
        payload = msgspec.json.encode(objects[key]) if key in objects else b""
        with suppress(ValueError):  # the key makes no topic: it is too long, say
            messages.append(Message(table.topic.fill(levels).encode(), payload, retain=True))
    return messages


@contextmanager
def _leniently(db: sqlite3.Connection) -> Iterator[None]:
    """A procedure can store text that is not UTF-8."""
    db.text_factory = lambda text: text.decode(errors="backslashreplace")
    try:
        yield
    finally:
        db.text_factory = str


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _publish(effects: Effects, to: str | None, messages: list[Message]) -> None:
    if messages:
        effects.publications.append(Publication(to, [INT_MAX] * len(messages), messages))
