"""Commands to a device, one at a time and in order."""

from collections import deque
from typing import NamedTuple

from gateway.bridge import messages
from gateway.bridge.boots import Boot
from gateway.bridge.frames import CRC_SIZE
from gateway.bridge.messages import COMMAND_LAYOUT, Outcome
from gateway.bridge.retry import Retry

# A device knows that many commands again. A restart must not bring back one that it has forgotten.
REMEMBERED_COMMANDS = 4
_LONGEST_NAME = 255


class Order(NamedTuple):
    """`token` tells it from other commands, and is the same after a restart."""

    id: int
    token: int
    name: bytes
    payload: bytes
    deadline: int


class Commands:
    def __init__(self) -> None:
        self.waiting: deque[Order] = deque()
        # The owner takes each away once its removal from the durable queue is committed.
        self.finished: list[tuple[Order, Outcome]] = []
        self._retry = Retry(50_000, 400_000)
        self._turn = 0
        self._was_sent = False

    def hear_turn(self, turn: int) -> None:
        if turn != self._turn:
            self._turn = turn
            self._retry.restart()

    def hear_result(self, token: int, outcome: int) -> None:
        if self.waiting and self.waiting[0].token == token:
            self._finish(Outcome(outcome) if Outcome.DONE <= outcome <= Outcome.EXPIRED else Outcome.FAILED)

    def expire(self, now: int) -> None:
        while self.waiting and self.waiting[0].deadline <= now:
            self._finish(Outcome.UNANSWERED if self._was_sent else Outcome.EXPIRED)

    def outgoing(self, now: int, boot: Boot, longest_frame: int) -> bytes:
        while self.waiting and len(self.finished) < REMEMBERED_COMMANDS:
            _, token, name, payload, deadline = self.waiting[0]
            if len(name) > _LONGEST_NAME or COMMAND_LAYOUT.size + len(name) + len(payload) + CRC_SIZE > longest_frame:
                self._finish(Outcome.TOO_LONG)
            elif deadline > now and self._retry.take(now):
                self._was_sent = True
                return messages.command(boot.id, token, self._turn, boot.clock.tick_by(deadline), name, payload)
            else:
                break
        return b""

    def _finish(self, outcome: Outcome) -> None:
        self.finished.append((self.waiting.popleft(), outcome))
        self._was_sent = False
        self._retry.restart()
