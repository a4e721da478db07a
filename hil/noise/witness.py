"""What the counting firmware says of itself on its second UART, which neither the link nor the gateway touches."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass
class Run:
    """From one boot to the next."""

    taken: int = 0
    refused: list[range] = field(default_factory=list)
    offered: int = 0
    # Readings and reports of overflow that were unacknowledged at its end. None until then.
    pending: int | None = None


class Witness:
    def __init__(self, uart: socket.socket) -> None:
        self.runs: list[Run] = []
        self._uart = uart
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def taken(self) -> int:
        return sum(run.taken for run in self.runs)

    def reset(self) -> None:
        self._uart.sendall(b"r")

    def finish(self) -> None:
        self._uart.sendall(b"f")

    def _listen(self) -> None:
        with suppress(OSError), self._uart.makefile() as lines:  # the board was closed
            for line in lines:
                match line.split():
                    case ["boot"]:
                        self._uart.sendall(bytes([len(self.runs)]))
                        self.runs.append(Run())
                    case ["taken", count]:
                        self.runs[-1].taken = int(count)
                    case ["refused", first, count]:
                        self.runs[-1].refused.append(range(int(first), int(first) + int(count)))
                    case ["end", offered, pending]:
                        self.runs[-1].offered, self.runs[-1].pending = int(offered), int(pending)
