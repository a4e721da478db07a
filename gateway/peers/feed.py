"""Our own stream: a small copy of our latest records in the server's memory, from which the server feeds all peers.

A message holds several records or a piece of one, so only we know where in the stream a record is. That is why we make
the peers' consumers for them, and they need no right to.
"""

import asyncio
import bisect
import contextlib
import time
from collections import Counter, deque
from typing import NamedTuple

import msgspec

from gateway.errors import GatewayError
from gateway.peers import subjects, wire
from gateway.peers.connection import FAULTS, Connection
from gateway.peers.frames import cut
from gateway.peers.server_config import STREAM_BYTES

PACKING_SECONDS = 0.002
STREAM_MESSAGES = 2048
# A peer that is further behind does better with repairs, which are packed tighter.
INDEXED_MESSAGES, INDEXED_BYTES = 512, STREAM_BYTES // 2
# More than this at once would push itself out of the stream. Peers fetch it as a repair.
MOST_BURST_BYTES = STREAM_BYTES // 4
MOST_CONSUMERS = 1024
IDLE_CONSUMER_SECONDS = 30


class _Entry(NamedTuple):
    position: wire.Position
    bytes_before: int


class _StreamState(msgspec.Struct):
    last_seq: int


class _ConsumerState(msgspec.Struct):
    num_pending: int


class Feed:
    def __init__(self, origin: int, counts: Counter[str]) -> None:
        self._origin, self._stream, self._counts = origin, subjects.stream(origin), counts
        self._connection: Connection | None = None
        self._encoder = wire.Encoder()
        self._next_number = 1
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._is_due = False
        self._sent_at = 0.0
        self._index: deque[_Entry] = deque(maxlen=INDEXED_MESSAGES)
        self._messages = self._bytes = self._messages_at_check = 0
        # The last one made for each member, and the inbox that asked for it.
        self._consumers: dict[int, tuple[str, str]] = {}

    async def attach(self, connection: Connection) -> None:
        limits = {"max_bytes": STREAM_BYTES, "max_msgs": STREAM_MESSAGES, "max_consumers": MOST_CONSUMERS}
        config = {"name": self._stream, "subjects": [subjects.LOG], "storage": "memory", "no_ack": True, **limits}
        await connection.call(f"STREAM.CREATE.{self._stream}", config)
        self._messages = self._bytes = self._messages_at_check = 0
        self._connection = connection

    def detach(self) -> None:
        self._connection = None
        self._index.clear()
        self._consumers.clear()

    def publish(self, number: int, record: bytes) -> None:
        if number != self._next_number:
            self.send_waiting()
            self._index.clear()
        self._next_number = number + 1
        self._waiting_bytes += len(record)
        self._waiting.append(record)
        if not self._connection:
            self.send_waiting()
        elif not self._is_due:
            self._is_due = True
            delay = self._sent_at + PACKING_SECONDS - time.monotonic()
            asyncio.get_running_loop().call_later(max(delay, 0), self.send_waiting)

    def send_waiting(self) -> None:
        records, size = self._waiting, self._waiting_bytes
        self._waiting, self._waiting_bytes, self._is_due = [], 0, False
        if not records:
            return
        self._sent_at = time.monotonic()
        frames = cut(self._origin, (self._next_number - len(records), 0), records)
        if size > MOST_BURST_BYTES or not all(map(self._send, frames)):
            self._index.clear()
            self._send(wire.Frame(self._origin, self._next_number, 0, []))  # shows followers the gap at once

    def _send(self, frame: wire.Frame) -> bool:
        if not self._connection or not self._connection.send(subjects.LOG, data := self._encoder.encode(frame)):
            return False
        self._index.append(_Entry((frame.number, frame.offset), self._bytes))
        self._messages += 1
        self._bytes += len(data)
        self._counts["bytes_sent"] += len(data) * len(self._consumers)
        while self._bytes - self._index[0].bytes_before > INDEXED_BYTES:
            self._index.popleft()
        return True

    async def follow(self, member: int, inbox: str, request: wire.Follow) -> wire.Consumer | wire.Missing:
        connection, start = self._connection, self._sequence_of((request.number, request.offset))
        if not connection or request.origin != self._origin or start is None:
            return wire.Missing()
        config = {
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": start,
            "ack_policy": "none",
            "mem_storage": True,
            "inactive_threshold": IDLE_CONSUMER_SECONDS * 10**9,
        }
        try:
            made = await connection.call(
                f"CONSUMER.CREATE.{self._stream}", {"stream_name": self._stream, "config": config}
            )
        except (GatewayError, *FAULTS):
            return wire.Missing()
        former_name, former_inbox = self._consumers.get(member, ("", ""))
        if former_inbox == inbox:
            connection.send(f"$JS.API.CONSUMER.DELETE.{self._stream}.{former_name}", b"", "unheard")
        self._consumers[member] = str(made["name"]), inbox
        return wire.Consumer(str(made["name"]))

    def _sequence_of(self, position: wire.Position) -> int | None:
        if position > (self._next_number, 0):
            return None
        if position >= (self._next_number - len(self._waiting), 0):
            return self._messages + 1
        entries_up_to = bisect.bisect_right(self._index, position, key=lambda entry: entry.position)
        return self._messages - len(self._index) + entries_up_to if entries_up_to else None

    async def check(self) -> None:
        """Raises unless the server answers, and numbers the messages as we do: nothing is acknowledged."""
        assert self._connection
        least, self._messages_at_check = self._messages_at_check, self._messages
        info = await self._connection.call(f"STREAM.INFO.{self._stream}")
        if not least <= msgspec.convert(info["state"], _StreamState).last_seq <= self._messages:
            raise GatewayError("nats-server's stream does not hold what was sent to it")

    async def is_delivered(self) -> bool:
        """Whether the server has sent everything to every consumer."""
        with contextlib.suppress(GatewayError, *FAULTS):
            if connection := self._connection:
                info = await connection.call(f"STREAM.INFO.{self._stream}")
                if msgspec.convert(info["state"], _StreamState).last_seq < self._messages:
                    return False
                for name, _ in list(self._consumers.values()):
                    with contextlib.suppress(GatewayError):  # it has expired
                        info = await connection.call(f"CONSUMER.INFO.{self._stream}.{name}")
                        if msgspec.convert(info, _ConsumerState).num_pending:
                            return False
        return True
