"""One opening of a serial port. pyserial sets it up, and the event loop reads and writes it."""

import asyncio
import errno
import fcntl
import os
import struct
import termios
from collections.abc import Callable
from contextlib import suppress

import serial

from gateway.config.serial import SerialSource

# Disconnection shows as any of these, and a setting that the driver lacks as a ValueError.
PORT_FAULTS = (OSError, termios.error, ValueError)
MOST_UNSENT_BYTES = 64 * 1024
_READ_SIZE = 64 * 1024
_READS_AT_ONCE = 16
# Linux's serial_icounter_struct, of which we take `overrun` and `buf_overrun`.
_OVERRUNS = struct.Struct("28x i 8x i 36x")
_REMEDIES = {
    errno.EACCES: "add the gateway's user to the group that owns it, usually dialout",
    errno.EAGAIN: "another program or source has it",
    errno.EBUSY: "another program has it",
}


def open_port(path: str, config: SerialSource) -> serial.Serial:
    """It may block. Raises one of PORT_FAULTS."""
    port = serial.Serial(
        path,
        config.baud,
        config.bytesize,
        config.parity_letter,
        config.stopbits,
        timeout=0,
        xonxoff=config.flow_control == "xonxoff",
        rtscts=config.flow_control == "rtscts",
        exclusive=True,
    )
    with suppress(*PORT_FAULTS):
        # pyserial lets a byte with a parity or framing error pass. This makes it a zero, which no text has.
        attributes = termios.tcgetattr(port.fileno())
        attributes[0] = (attributes[0] | termios.INPCK) & ~termios.IGNPAR
        termios.tcsetattr(port.fileno(), termios.TCSANOW, attributes)
    return port


def close_port(port: serial.Serial) -> None:
    """It may block."""
    with suppress(*PORT_FAULTS):
        # Closing waits for output that flow control holds back, and a late command must not go out anyway.
        if port.out_waiting:
            port.reset_output_buffer()
    with suppress(*PORT_FAULTS):
        port.close()


def in_words(error: Exception) -> str:
    code = error.args[0] if error.args and isinstance(error.args[0], int) else None
    if code is None:
        return "it is not a serial port" if "Inappropriate ioctl" in str(error) else str(error)
    return (
        _REMEDIES[code] if code == errno.EAGAIN else "; ".join(filter(None, [os.strerror(code), _REMEDIES.get(code)]))
    )


class Wire:
    """Reading never pauses: the kernel would drop bytes unseen, in the middle of a line."""

    def __init__(self, port: serial.Serial, received: Callable[[bytes], None], overrun: Callable[[], None]) -> None:
        self._port, self._descriptor, self._received, self._overrun = port, port.fileno(), received, overrun
        self._loop = asyncio.get_running_loop()
        # Gives the reason, once it is dead.
        self.lost: asyncio.Future[str] = self._loop.create_future()
        self._unsent, self._awaits_room = bytearray(), False
        self._overruns = self._count_overruns()
        self._loop.add_reader(self._descriptor, self._read)

    @property
    def is_clear(self) -> bool:
        """Whether all that was sent has left, so that what is sent now leaves at once."""
        try:
            return not self.lost.done() and not self._unsent and not self._port.out_waiting
        except PORT_FAULTS:
            return False

    def send(self, data: bytes) -> bool:
        """All or nothing."""
        if self.lost.done() or (self._unsent and len(self._unsent) + len(data) > MOST_UNSENT_BYTES):
            return False
        self._unsent += data
        self._write()
        return not self.lost.done()

    def close(self, reason: str) -> None:
        if not self.lost.done():
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self.lost.set_result(reason)

    def _read(self) -> None:
        chunks: list[bytes] = []
        try:
            while len(chunks) < _READS_AT_ONCE and (chunk := os.read(self._descriptor, _READ_SIZE)):
                chunks.append(chunk)
            # A terminal that has nothing more gives nothing too, but is then not readable.
            fault = None if chunks else "it was unplugged"
        except BlockingIOError:
            fault = None
        except OSError as error:
            fault = "it was unplugged" if error.errno == errno.EIO else in_words(error)
        if self._overruns is not None and (overruns := self._count_overruns()) != self._overruns:
            # The gap lies somewhere in what was read, or in what still waits.
            self._overruns, chunks = overruns, []
            with suppress(*PORT_FAULTS):
                self._port.reset_input_buffer()
            self._overrun()
        if chunks:
            self._received(b"".join(chunks))
        if fault:
            self.close(fault)

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._descriptor, self._unsent)]
        except BlockingIOError:
            pass
        except OSError as error:
            self.close(f"it cannot be written: {in_words(error)}")
            return
        if bool(self._unsent) != self._awaits_room:
            self._awaits_room = bool(self._unsent)
            if self._unsent:
                self._loop.add_writer(self._descriptor, self._write)
            else:
                self._loop.remove_writer(self._descriptor)

    def _count_overruns(self) -> int | None:
        """None if the driver keeps no count."""
        try:
            return sum(_OVERRUNS.unpack(fcntl.ioctl(self._descriptor, termios.TIOCGICOUNT, bytes(_OVERRUNS.size))))
        except OSError:
            return None
