"""What Sparkplug nodes said at their births. It commits with their events."""

import sqlite3
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from gateway.core.log import Effects, Message, Origin, Publication
from gateway.core.site import Site
from gateway.decode.formats import sparkplug
from gateway.decode.formats.pivot import as_parts
from gateway.decode.formats.sparkplug import Birth, Declared, NeedsBirth
from gateway.decode.parts import Part, check_spread
from gateway.decode.sparkplug_topics import Address
from gateway.decode.stream import Stream
from gateway.errors import EventError
from gateway.times import SECOND

REBIRTH_EVERY = 5 * SECOND
ONLINE = "_online"
_REQUESTS_REMEMBERED = 10_000
_NODE_SIZE, _METRIC_SIZE = 1_000, 300

# A stream, and GROUP/NODE.
_Key = tuple[str, str]


@dataclass
class _Node:
    seq: int | None
    # Its `bdSeq`.
    session: int | None
    # By device; the node's own is under "".
    births: dict[str, Birth] = field(default_factory=dict)
    # False after a start, until its `seq` shows that no birth can have been missed meanwhile.
    is_current: bool = True
    # Its `seq` has skipped since its birth. A request for another may be lost too, so it is repeated.
    owes_birth: bool = False


class Nodes:
    def __init__(self, site: Site, db: sqlite3.Connection) -> None:
        self._db, self._limits = db, site.settings.limits
        self._size = 0
        self._load({name for name, stream in site.streams.items() if stream.sparkplug})
        # How the open transaction found each node that it changed; and the births that it changed.
        self._before: dict[_Key, _Node | None] = {}
        self._changed_births: set[tuple[_Key, str]] = set()
        self._committed_size = self._size
        # The age at which each node of each source was last asked for a birth.
        self._asked: dict[tuple[str | None, str], int] = {}
        self._asking: dict[tuple[str | None, str], int] = {}

    def split(self, stream: Stream, origin: Origin, data: bytes, seq: int, effects: Effects) -> list[Part]:
        assert stream.sparkplug and origin.topic
        if not (address := Address.of(origin.topic)):
            return [Part(None, fault="its topic is not one of Sparkplug's births, data or deaths")]
        key, needs_birth = (stream.name, f"{address.group}/{address.node}"), False
        is_ignored = stream.sparkplug.ignores(origin.topic)
        try:
            payload = sparkplug.parse(data)
            # A retried reject is old news of its node.
            gone = [address.device] if origin.is_retry else []
            if not origin.is_retry:
                needs_birth, gone = self._follow(key, address, payload)
            if address.kind.endswith("DEATH"):
                parts = self._deaths(stream, address, gone, payload)
            else:
                parts = self._readings(stream, key, address, payload)
        except EventError as error:
            needs_birth |= isinstance(error, NeedsBirth)
            parts = [] if is_ignored else [Part(None, fault=str(error))]
        if needs_birth and stream.config.rebirth and not is_ignored:
            self._ask_for_birth(stream, address, seq, effects)
        return stream.wanted(parts)

    def save(self) -> None:
        db = self._db
        for key in self._before:
            if node := self._nodes.get(key):
                db.execute(
                    "INSERT OR REPLACE INTO _sparkplug_nodes VALUES (?, ?, ?, ?)", (*key, node.seq, node.session)
                )
            else:
                db.execute("DELETE FROM _sparkplug_nodes WHERE stream = ? AND node = ?", key)
        for key, device in self._changed_births:
            db.execute("DELETE FROM _sparkplug_births WHERE stream = ? AND node = ? AND device = ?", (*key, device))
            if key in self._nodes and (birth := self._nodes[key].births.get(device)):
                row = (*key, device, msgspec.msgpack.encode(birth.metrics))
                db.execute("INSERT INTO _sparkplug_births VALUES (?, ?, ?, ?)", row)

    def committed(self) -> None:
        if len(self._asked) > _REQUESTS_REMEMBERED:
            self._asked.clear()
        self._asked |= self._asking
        self._before, self._changed_births, self._asking, self._committed_size = {}, set(), {}, self._size

    def rolled_back(self) -> None:
        for key, node in self._before.items():
            self._nodes.pop(key, None)
            self._nodes |= {key: node} if node else {}
        self._before, self._changed_births, self._asking, self._size = {}, set(), {}, self._committed_size

    def _follow(self, key: _Key, address: Address, payload: Any) -> tuple[bool, list[str]]:
        """Gives whether to ask for a birth, and the devices that died."""
        node, seq = self._nodes.get(key), payload.seq % 256 if payload.HasField("seq") else None
        if node or address.kind == "NBIRTH":
            self._before.setdefault(key, node and replace(node, births=dict(node.births)))
        if address.kind == "NDEATH":
            # The broker may send an old connection's will after the new one's birth.
            session = sparkplug.session_of(payload)
            if node and None not in (session, node.session) and session != node.session:
                return False, []
            return False, self._forget(key) or [""]
        if address.kind == "NBIRTH":
            self._forget(key)
            birth, node = self._admitted(key, "", payload), _Node(seq, sparkplug.session_of(payload))
            self._nodes[key], node.births[""] = node, birth
            return False, []
        has_gap = node is None or (seq is not None and node.seq is not None and seq != (node.seq + 1) % 256)
        if node is None or (not node.is_current and (has_gap or seq is None)):
            self._forget(key)
            return True, [address.device]
        node.seq, node.is_current, node.owes_birth = seq, True, node.owes_birth or has_gap
        if address.kind in ("DBIRTH", "DDEATH"):
            self._drop_birth(key, node, address.device)
        if address.kind == "DBIRTH":
            node.births[address.device] = self._admitted(key, address.device, payload)
        return node.owes_birth or (address.kind == "DDATA" and address.device not in node.births), [address.device]

    def _admitted(self, key: _Key, device: str, payload: Any) -> Birth:
        birth, limit = Birth.of(payload), self._limits.births_size
        if self._size + _size_of(key, device, birth) > limit:
            raise EventError(f"limits.births_size, {limit:,} bytes, is reached")
        self._size += _size_of(key, device, birth)
        self._changed_births.add((key, device))
        return birth

    def _forget(self, key: _Key) -> list[str]:
        if not (node := self._nodes.pop(key, None)):
            return []
        devices = list(node.births)
        for device in devices:
            self._drop_birth(key, node, device)
        return devices

    def _drop_birth(self, key: _Key, node: _Node, device: str) -> None:
        if birth := node.births.pop(device, None):
            self._size -= _size_of(key, device, birth)
            self._changed_births.add((key, device))

    def _readings(self, stream: Stream, key: _Key, address: Address, payload: Any) -> list[Part]:
        assert stream.sparkplug
        if stream.sparkplug.captures(address.topic) is None:
            return []
        birth = self._nodes[key].births.get(address.device) if key in self._nodes else None
        pivots, names = stream.config.pivot is not False, {field.path[0] for field in stream.fields}
        wanted = names | {path[0] for path in stream.filtered_paths} if pivots else None
        readings = sparkplug.readings(payload, birth or Birth(), {ONLINE: True}, wanted)
        parts = as_parts(readings, pivots, sparkplug.written)
        if wanted and wanted != names:
            parts = [part for part in parts if (part.body.keys() - {ONLINE}) & names]
        check_spread(len(parts), self._limits.events_per_message)
        if not parts and ONLINE in names and address.kind.endswith("BIRTH"):
            return [Part({ONLINE: True}, time=sparkplug.time_of(payload))]
        return parts

    def _deaths(self, stream: Stream, address: Address, devices: list[str], payload: Any) -> list[Part]:
        """A node's death is its will, so its timestamp is that of connecting."""
        if not stream.sparkplug or all(field.path != (ONLINE,) for field in stream.fields):
            return []
        time = sparkplug.time_of(payload) if address.device else None
        topics = [address._replace(kind="DDEATH" if each else "NDEATH", device=each).topic for each in devices]
        wanted = (topic for topic in topics if stream.sparkplug.captures(topic) is not None)
        return [Part({ONLINE: False}, time=time, topic=topic) for topic in wanted]

    def _ask_for_birth(self, stream: Stream, address: Address, seq: int, effects: Effects) -> None:
        whom, age = (stream.config.source, f"{address.group}/{address.node}"), effects.now.age
        if whom in self._asking or age - self._asked.get(whom, age - REBIRTH_EVERY) < REBIRTH_EVERY:
            return
        self._asking[whom] = age
        topic = address._replace(kind="NCMD", device="").topic.encode()
        request = Message(topic, sparkplug.rebirth_request(effects.now.wall), qos=0, expires=age + REBIRTH_EVERY)
        effects.publications.append(Publication(stream.config.source, [seq], [request]))
        effects.counts[stream.name, "rebirths"] += 1

    def _load(self, streams: set[str]) -> None:
        rows = self._db.execute("SELECT stream, node, seq, session FROM _sparkplug_nodes")
        self._nodes = {(s, n): _Node(seq, session, is_current=False) for s, n, seq, session in rows if s in streams}
        for stream, node, device, stored in self._db.execute("SELECT * FROM _sparkplug_births"):
            if stream in streams:
                birth = Birth(msgspec.msgpack.decode(stored, type=list[Declared]))
                self._nodes[stream, node].births[device] = birth
                self._size += _size_of((stream, node), device, birth)


def _size_of(key: _Key, device: str, birth: Birth) -> int:
    """About the memory that it takes."""
    return _NODE_SIZE + len(key[1]) + len(device) + sum(_METRIC_SIZE + len(each.name) for each in birth.metrics)
