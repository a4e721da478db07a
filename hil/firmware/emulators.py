"""Emulated boards. Each offers its UART as a pseudo-terminal, takes a stimulus beside it, and shows one pin."""

import re
import socket
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

from hil.failure import Failure
from hil.firmware.boards import Board, Talker
from hil.firmware.vibration import Signal
from hil.programs import find

_FIRST_GPIO_DEVICE = 8  # QEMU numbers the board's parts; port A has this number, and the other ports follow it


class Uno(Board):
    """In simavr, with the stimulus on A0."""

    def __init__(self, runner: Path, firmware: Path, pin: str, folder: Path) -> None:
        self.stack_bytes = 0
        self._signal_file, self._answered = folder / "signal", threading.Event()
        self._runner = Talker("simavr", [runner, firmware, pin], self._hear)
        self._runner.wait_for(self._answered)

    def stimulate(self, name: str, signal: Signal | None) -> None:
        assert signal
        self._signal_file.write_bytes(signal.samples.tobytes())
        self._order(f"play {signal.rate} {self._signal_file}")

    def reset(self) -> None:
        self._order("reset")

    def check(self) -> None:
        self._runner.check()

    def close(self) -> None:
        self._runner.close()

    def _order(self, line: str) -> None:
        self._runner.tell(line)
        self._runner.wait_for(self._answered)

    def _hear(self, line: str) -> bool:
        match line.split():
            case ["port", path]:
                self.port = path
                self._answered.set()
            case ["done"]:
                self._answered.set()
            case ["pin", level]:
                self._saw_pin(level == "1")
            case ["stack", size]:
                self.stack_bytes = int(size)
            case _:
                return False
        return True


class Qemu(Board):
    """An LM3S6965 evaluation board, whose second UART leads to `second_uart`."""

    def __init__(self, firmware: Path, pin: str, folder: Path) -> None:
        device = _FIRST_GPIO_DEVICE + ord(pin[1]) - ord("A")
        self._pin_trace = re.compile(rf"device\[{device}\] setting output {pin[2]} to (\d)")
        self._answered, self._has_port, self._was_reset = threading.Event(), threading.Event(), threading.Event()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / "uart"))
            listener.listen()
            machine = ["-M", "lm3s6965evb", "-nic", "none", "-display", "none", "-monitor", "none", "-qmp", "stdio"]
            wires = ["-serial", "pty", "-serial", f"unix:{folder}/uart", "-trace", "pl061_set_output"]
            self._qemu = Talker("QEMU", [find("qemu-system-arm"), *machine, *wires, "-kernel", firmware], self._hear)
            try:
                self._qemu.tell('{"execute": "qmp_capabilities"}')
                self._qemu.wait_for(self._answered)
                self._qemu.wait_for(self._has_port)
            except Failure:
                self._qemu.close()
                raise
            self.second_uart = listener.accept()[0]
        (folder / "uart").unlink()

    def stimulate(self, name: str, signal: Signal | None) -> None:
        raise Failure("this board has no sensor")

    def reset(self) -> None:
        self._was_reset.clear()
        self._qemu.tell('{"execute": "system_reset"}')
        self._qemu.wait_for(self._was_reset)

    def check(self) -> None:
        self._qemu.check()

    def close(self) -> None:
        self._qemu.close()
        self.second_uart.close()

    def _hear(self, line: str) -> bool:
        if found := self._pin_trace.search(line):
            self._saw_pin(found[1] == "1")
        elif found := re.search(r"char device redirected to (\S+)", line):
            self.port = found[1]
            self._has_port.set()
        elif '"event": "RESET"' in line:
            self._saw_pin(False)  # a reset lets go of every pin
            self._was_reset.set()
        elif '"return"' in line:
            self._answered.set()
        else:
            return line.startswith("{")
        return True


class CortexM3(Qemu):
    """The second UART stands in for an accelerometer, which answers a byte N with N 16-bit samples."""

    def __init__(self, firmware: Path, pin: str, folder: Path) -> None:
        super().__init__(firmware, pin, folder)
        self._samples = np.zeros(1, "<i2")
        threading.Thread(target=self._be_the_sensor, daemon=True).start()

    def stimulate(self, name: str, signal: Signal | None) -> None:
        assert signal
        self._samples = signal.samples.astype("<i2")

    def _be_the_sensor(self) -> None:
        given = 0
        with suppress(OSError):  # the board was closed
            while request := self.second_uart.recv(1):
                wanted = range(given, given := given + request[0])
                self.second_uart.sendall(self._samples.take(wanted, mode="wrap").tobytes())
