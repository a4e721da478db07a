"""One opening of a TCP connection or a serial port."""

import asyncio
import os
from collections.abc import Callable
from typing import Protocol, cast

import serial

from gateway.config.polling import ModbusSource
from gateway.config.serial import SerialSource, Wiring
from gateway.sources.modbus.protocol import Lost
from gateway.sources.serial.finder import Finder, NotFound
from gateway.sources.serial.wire import PORT_FAULTS, Wire, close_port, in_words, open_port
from gateway.times import SECOND

Receiver = Callable[[bytes], None]


class Channel(Protocol):
    # Gives the reason, once it is dead.
    lost: asyncio.Future[str]

    def send(self, data: bytes) -> bool: ...

    def close(self, reason: str) -> None: ...


class _Connection(asyncio.Protocol):
    def __init__(self, received: Receiver) -> None:
        self._received = received
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.close("the device closed the connection; it may allow only a few, and have them in use")

    def send(self, data: bytes) -> bool:
        if is_open := not self._transport.is_closing():
            self._transport.write(data)
        return is_open

    def close(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)
            self._transport.abort()


class Opener:
    def __init__(self, config: ModbusSource) -> None:
        self._config, self._finder = config, Finder(config.port or "")
        self._closing: asyncio.Future[None] | None = None

    async def open(self, received: Receiver) -> Channel:
        """Raises Lost."""
        return await (self._open_wire(received) if self._config.port else self._connect(received))

    async def _connect(self, received: Receiver) -> Channel:
        loop, seconds = asyncio.get_running_loop(), max(1.0, self._config.timeout / SECOND)
        try:
            async with asyncio.timeout(seconds):
                return (await loop.create_connection(lambda: _Connection(received), *self._config.address))[1]
        except TimeoutError:
            raise Lost(f"cannot connect: no answer within {seconds:g} s") from None
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
            raise Lost(f"cannot connect: {cause}") from None

    async def _open_wire(self, received: Receiver) -> Channel:
        if self._closing:
            await self._closing
        port = await asyncio.to_thread(self._open_port)
        # An answer that has lost bytes fails its CRC.
        wire = Wire(port, received, overrun=lambda: None)
        self._closing = asyncio.create_task(_close_after(wire, port))
        return wire

    def _open_port(self) -> serial.Serial:
        try:
            path = self._finder.find()
        except NotFound as error:
            raise Lost(str(error)) from None
        wiring = self._config.model_dump(include=set(Wiring.model_fields))
        try:
            port = open_port(path, SerialSource(kind="serial", port=path, **wiring))
        except PORT_FAULTS as error:
            raise Lost(f"cannot open {path}: {in_words(error)}") from None
        self._finder.opened(path)
        return port


async def _close_after(wire: Wire, port: serial.Serial) -> None:
    await asyncio.wait([wire.lost])
    await asyncio.to_thread(close_port, port)
