"""One request at a time, over a channel that is opened when it is needed."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from pymodbus.framer import FramerRTU, FramerSocket
from pymodbus.pdu import DecodePDU

from gateway.config.polling import ModbusSource
from gateway.decode.registers import Span
from gateway.sources.modbus.channel import Channel, Opener
from gateway.sources.modbus.ledger import Ledger, fits
from gateway.sources.modbus.protocol import Lost, Silent, data_of, request_for
from gateway.times import SECOND

_SECONDS_BETWEEN_OPENINGS = 0.5
_SECONDS_OF_GRACE = 0.005
_LONGEST_TCP_FRAME = 260
# A request, and what an answer has besides its data.
_RTU_OVERHEAD = 8 + 5
_SHORTEST_RTU_GAP_SECONDS = 0.00175
# When no unit answers, it may be the adapter or the connection that has hung.
_SILENCES_BEFORE_REOPENING = 5


class Link(ABC):
    def __init__(self, config: ModbusSource, counts: Counter[str]) -> None:
        self._counts, self._opener = counts, Opener(config)
        self._timeout, self._gap = config.timeout / SECOND, config.pause / SECOND
        self._channel: Channel | None = None
        self._refusal, self._not_before = "", 0.0
        self._answer: asyncio.Future[bytes] | None = None
        self._heard_at, self._bytes_heard = 0.0, 0
        # Whether the latest channel has carried an answer.
        self.has_served = False

    @property
    def is_open(self) -> bool:
        return self._channel is not None and not self._channel.lost.done()

    async def read(self, unit: int, span: Span) -> bytes:
        """Raises PollFailed."""
        if self.is_open and self.has_served:
            try:
                return await self._read(unit, span)
            except Lost:
                pass  # many devices close a connection that has been idle, or after each answer
        if not self.is_open:
            await self._open()
        return await self._read(unit, span)

    def close(self, reason: str = "it was closed") -> None:
        if self._channel:
            self._channel.close(reason)

    @abstractmethod
    async def _read(self, unit: int, span: Span) -> bytes: ...

    @abstractmethod
    def _take(self, data: bytes) -> None: ...

    async def _open(self) -> None:
        self.has_served = False
        if time.monotonic() < self._not_before:
            raise Lost(self._refusal)
        try:
            self._channel = await self._opener.open(self._received)
        except Lost as error:
            self._refusal, self._not_before = str(error), time.monotonic() + _SECONDS_BETWEEN_OPENINGS
            raise
        self._counts["opens"] += 1

    def _received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        self._bytes_heard += len(data)
        self._take(data)

    def _deliver(self, answer: bytes, is_awaited: bool) -> None:
        if is_awaited and self._answer and not self._answer.done():
            self.has_served = True
            self._answer.set_result(answer)
        else:
            self._counts["late_answers"] += 1

    async def _await_quiet(self) -> None:
        """Not for ever, as noise may never end."""
        latest = time.monotonic() + self._gap + self._timeout
        while (left := min(self._heard_at + self._gap, latest) - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(max(left, 0.001))

    async def _exchange(self, frame: bytes, seconds: float) -> bytes:
        assert self._channel
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._answer = answer
        lost, self._bytes_heard = self._channel.lost, 0
        either: list[asyncio.Future[Any]] = [answer, lost]
        if not self._channel.send(frame):
            self.close("it takes no more bytes")
        # Twice, as the first time it may be we who were too busy to read.
        for wait in (seconds, _SECONDS_OF_GRACE):
            if (await asyncio.wait(either, timeout=wait, return_when=asyncio.FIRST_COMPLETED))[0]:
                break
        self._answer = None
        if answer.done():
            return answer.result()
        if lost.done():
            raise Lost(lost.result())
        if self._bytes_heard:
            fix = "check the baud rate, parity, `framing` and `timeout`, and that no two units share the id"
            raise Silent(f"bytes came within {self._timeout:g} s, but no valid answer; {fix}")
        raise Silent(f"no answer within {self._timeout:g} s; check the unit's id, power and wiring")


class TcpLink(Link):
    def __init__(self, config: ModbusSource, counts: Counter[str]) -> None:
        super().__init__(config, counts)
        self._framer = FramerSocket(DecodePDU(is_server=False))
        self._transaction, self._unit, self._unread = 0, 0, b""

    async def _read(self, unit: int, span: Span) -> bytes:
        await self._await_quiet()
        self._transaction, self._unit, self._unread = self._transaction % 0xFFFF + 1, unit, b""
        frame = self._framer.buildFrame(request_for(unit, span, self._transaction))
        try:
            answer = await self._exchange(frame, self._timeout)
        except Silent:
            # It may be dead at the far end, or still be held up by this request.
            self.close()
            raise
        return data_of(answer, span)

    def _take(self, data: bytes) -> None:
        self._unread += data
        while len(self._unread) >= FramerSocket.MIN_SIZE:
            size = 6 + int.from_bytes(self._unread[4:6])
            # Checked here, as pymodbus would log each such frame, and wait for the rest of an endless one.
            if any(self._unread[2:4]) or not FramerSocket.MIN_SIZE < size <= _LONGEST_TCP_FRAME:
                self._unread = b""
                self.close('what came is not Modbus TCP; a serial device server may need framing = "rtu"')
            if len(self._unread) < size or not self._unread:
                return
            _, unit, transaction, answer = self._framer.decode(self._unread[:size])
            self._unread = self._unread[size:]
            # 0 and 255 mean the device itself, which may answer under its own id.
            self._deliver(answer, transaction == self._transaction and self._unit in (unit, 0, 255))


class RtuLink(Link):
    def __init__(self, config: ModbusSource, counts: Counter[str]) -> None:
        super().__init__(config, counts)
        self._framer = FramerRTU(DecodePDU(is_server=False))
        # It outlasts the channel, as a device server hands a late answer to whoever is connected by then.
        self._ledger = Ledger()
        self._asked: tuple[int, Span] | None = None
        bits = 1 + config.bytesize + (config.parity != "none") + config.stopbits
        self._seconds_per_byte = bits / config.baud if config.port else 0.0
        self._gap = max(self._gap, 3.5 * self._seconds_per_byte, _SHORTEST_RTU_GAP_SECONDS)
        self._silences = 0

    async def _read(self, unit: int, span: Span) -> bytes:
        while marker := self._ledger.marker_before(unit, span, time.monotonic()):
            await self._ask(unit, marker)
        return data_of(await self._ask(unit, span), span)

    async def _ask(self, unit: int, span: Span) -> bytes:
        await self._await_quiet()
        self._asked = unit, span
        self._ledger.sent(unit, span, time.monotonic())
        seconds = self._timeout + (_RTU_OVERHEAD + span.size) * self._seconds_per_byte
        try:
            answer = await self._exchange(self._framer.buildFrame(request_for(unit, span)), seconds)
        except Silent:
            self._silences += 1
            if self._silences % _SILENCES_BEFORE_REOPENING == 0:
                self.close()
            raise
        self._silences = 0
        return answer

    def _take(self, data: bytes) -> None:
        for unit, answer in self._ledger.feed(data):
            self._deliver(answer, self._asked is not None and unit == self._asked[0] and fits(answer, self._asked[1]))
