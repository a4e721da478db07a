"""Firmware that was built for the host, with the same two UARTs as in QEMU."""

import os
import socket
import subprocess
import tty
from pathlib import Path
from typing import Self

from hil.failure import require


class HostBoard:
    def __init__(self, program: Path) -> None:
        near, self._far = os.openpty()
        tty.setraw(self._far)
        self.port = os.ttyname(self._far)
        self.second_uart, theirs = socket.socketpair()
        uarts = {"UART0": str(near), "UART1": str(theirs.fileno())}
        self._process = subprocess.Popen([program], env=uarts, pass_fds=[near, theirs.fileno()])
        os.close(near)
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self.second_uart.close()
        os.close(self._far)

    def check(self) -> None:
        require(self._process.poll() is None, f"the firmware ended with status {self._process.returncode}")
