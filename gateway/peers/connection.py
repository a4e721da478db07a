"""A connection to one account of our own server, on which sending never waits."""

import asyncio
import contextlib
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from gateway.errors import GatewayError

log = logging.getLogger(__name__)

MOST_QUEUED_BYTES = 16 << 20
QUEUED_MESSAGE_BYTES = 200
ANSWER_SECONDS = 5
CLOSE_SECONDS = 1
FAULTS = (nats.errors.Error, OSError, TimeoutError)


class Connection:
    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._client = Client()
        self._queue: deque[tuple[str, bytes, str]] = deque()
        self._queued_bytes = 0
        self._has_work = asyncio.Event()
        self._sender: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._client.is_connected

    async def open(self, url: str, user: str, password: str) -> None:
        try:
            await self._client.connect(
                url,
                user=user,
                password=password,
                allow_reconnect=False,
                connect_timeout=ANSWER_SECONDS,
                error_cb=_report,
            )
        finally:
            _stop_if_cancelled()
        self._sender = asyncio.create_task(self._send_queued())

    async def close(self) -> None:
        if self._sender:
            self._sender.cancel()
            with contextlib.suppress(*FAULTS):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await self._client.close()

    async def subscribe(self, subject: str, handle: Callable[[Msg], Awaitable[None]]) -> None:
        await self._client.subscribe(subject, cb=handle, pending_msgs_limit=10_000, pending_bytes_limit=16 << 20)
        _stop_if_cancelled()

    def send(self, subject: str, data: bytes, reply: str = "") -> bool:
        """False if it was dropped, because the server has not been reading."""
        if self._queued_bytes > MOST_QUEUED_BYTES:
            self._counts["messages_dropped"] += 1
            return False
        self._queue.append((subject, data, reply))
        self._queued_bytes += len(data) + QUEUED_MESSAGE_BYTES
        self._has_work.set()
        return True

    async def call(self, operation: str, request: object = None) -> dict[str, object]:
        """JetStream's API. Raises GatewayError or one of FAULTS."""
        data = b"" if request is None else msgspec.json.encode(request)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                message = await self._client.request(f"$JS.API.{operation}", data, timeout=ANSWER_SECONDS)
        finally:
            _stop_if_cancelled()
        answer = msgspec.json.decode(message.data, type=dict[str, object])
        if "error" in answer:
            raise GatewayError(f"nats-server refused {operation}: {answer['error']}")
        return answer

    async def _send_queued(self) -> None:
        with contextlib.suppress(*FAULTS):
            while self.is_open:
                await self._has_work.wait()
                self._has_work.clear()
                while self._queue:
                    subject, data, reply = self._queue.popleft()
                    self._queued_bytes -= len(data) + QUEUED_MESSAGE_BYTES
                    await self._client.publish(subject, data, reply)


def _stop_if_cancelled() -> None:
    """nats-py swallows a cancellation in several places."""
    task = asyncio.current_task()
    if task and task.cancelling():
        raise asyncio.CancelledError


async def _report(error: Exception) -> None:
    """nats-py also brings here whatever a subscription's handler raised."""
    if not isinstance(error, FAULTS):
        log.error("A peer's message could not be handled", exc_info=error)
