"""What we hear from one peer and ask of it, in its account. A link outlives restarts of either server."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable

from nats.aio.msg import Msg

from gateway.mesh.members import Member
from gateway.peers import subjects, wire
from gateway.peers.connection import Connection
from gateway.peers.host import Host

HEARD_SECONDS = 2.0
LEAST_PATIENCE_SECONDS, MOST_PATIENCE_SECONDS = 2.0, 16.0
LEAST_WINDOW_BYTES, MOST_WINDOW_BYTES = 32 << 10, 1 << 20
# On a link with no delay of its own.
QUICK_SECONDS, SLOW_SECONDS = 0.2, 0.8
_ROUND_TRIPS_KEPT, _MOST_ALLOWANCE_SECONDS = 8, 1.2


class Signal:
    """Wakes one waiting task."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, most_seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(most_seconds):
                await self._event.wait()
        self._event.clear()


class Pace:
    """How much to ask for at once, and how long to bear silence. Notes and pings queue behind what was asked for."""

    def __init__(self) -> None:
        self.window_bytes = LEAST_WINDOW_BYTES
        self.patience_seconds = LEAST_PATIENCE_SECONDS
        self._round_trips: deque[float] = deque(maxlen=_ROUND_TRIPS_KEPT)

    def echoed(self, seconds: float) -> None:
        """For an answer so short that its time is the link's delay, and not its bandwidth."""
        self._round_trips.append(seconds)

    def answered(self, seconds: float, filled: int) -> None:
        """`filled` is the window when it was asked for, or 0 if the answer had room to spare."""
        # A window must last for several round trips, or a long link would stand idle.
        allowance = min(3 * min(self._round_trips, default=0), _MOST_ALLOWANCE_SECONDS)
        if seconds > SLOW_SECONDS + 2 * allowance:
            self.window_bytes = max(self.window_bytes // 2, LEAST_WINDOW_BYTES)
        # Several requests are in flight at once. If each could double it, pings would time out behind the next ones.
        elif seconds < QUICK_SECONDS + allowance and filled >= self.window_bytes:
            self.window_bytes = min(self.window_bytes * 2, MOST_WINDOW_BYTES)
        patience = max(0.8 * self.patience_seconds, 2 * seconds, LEAST_PATIENCE_SECONDS)
        self.patience_seconds = min(patience, MOST_PATIENCE_SECONDS)

    def timed_out(self) -> None:
        self.window_bytes = LEAST_WINDOW_BYTES
        self.patience_seconds = min(2 * self.patience_seconds, MOST_PATIENCE_SECONDS)


class Link:
    def __init__(self, me: Member, origin: int, peer: Member, host: Host, counts: Counter[str]) -> None:
        self.peer = peer
        self.pace = Pace()
        self.server_starts = 0
        # These get the stream's frames, and the number of each pull that has ended, with its status.
        self.on_frame: Callable[[wire.Frame], None] = lambda frame: None
        self.on_status: Callable[[int, str], None] = lambda number, status: None
        self.on_note: Callable[[], None] = lambda: None
        self._me, self._host, self._counts = me, host, counts
        self._inbox = f"{subjects.answers(me.login)}{origin:x}."
        self._connection: Connection | None = None
        self._numbers = itertools.count(1)
        self._askers: dict[int, Callable[[wire.Message], None]] = {}
        self._heard_at = -HEARD_SECONDS

    @property
    def is_heard(self) -> bool:
        return self._connection is not None and time.monotonic() - self._heard_at < HEARD_SECONDS

    async def attach(self, connection: Connection) -> None:
        await connection.subscribe(f"{self._inbox}*", self._take_answer)
        self._connection = connection
        await connection.subscribe(subjects.notes(self._me.login), self._take_note)

    def detach(self) -> None:
        self._connection = None

    def send(self, subject: str, data: bytes) -> int:
        """Returns the number under which answers will come."""
        number = next(self._numbers)
        if self._connection and self._connection.send(subject, data, f"{self._inbox}{number}"):
            self._counts["bytes_sent"] += len(data)
        return number

    def request(self, request: wire.Request) -> int:
        return self.send(subjects.ask(self._me.login), wire.encode(request))

    async def ask(
        self, request: wire.Request, take: Callable[[wire.Frame | wire.SnapshotPiece], None] = lambda piece: None
    ) -> wire.Message | None:
        """Gives frames and pieces to `take`, and returns the answer that follows them. None after a long silence."""
        started = active = time.monotonic()
        pieces, window = 0, self.pace.window_bytes
        last: wire.Message | None = None
        ended = Signal()

        def take_answer(answer: wire.Message) -> None:
            nonlocal active, last, pieces
            if isinstance(answer, wire.Frame | wire.SnapshotPiece):
                take(answer)
                active, pieces = time.monotonic(), pieces + 1
            else:
                last = answer
                ended.set()

        number = self.request(request)
        self._askers[number] = take_answer
        try:
            while last is None and (left := active + self.pace.patience_seconds - time.monotonic()) > 0:
                await ended.wait(left)
        finally:
            del self._askers[number]
        if last is None:
            self._counts["timeouts"] += 1
            self.pace.timed_out()
            return None
        seconds = time.monotonic() - started
        if not pieces:
            self.pace.echoed(seconds)
        self.pace.answered(seconds, window if (pieces + 1) * wire.PIECE_BYTES > window else 0)
        return last

    def _decode(self, message: Msg) -> wire.Message | None:
        self._counts["bytes_received"] += len(message.data)
        decoded = wire.decode(message.data)
        if decoded is None:
            self._counts["messages_unreadable"] += 1
        else:
            self._heard_at = time.monotonic()
        return decoded

    async def _take_note(self, message: Msg) -> None:
        if self._connection and isinstance(note := self._decode(message), wire.Note):
            self.server_starts = note.starts
            self._host.hear(self.peer.id, note.note)
            self.on_note()

    async def _take_answer(self, message: Msg) -> None:
        if not self._connection:
            return
        if message.subject == subjects.LOG:
            if isinstance(frame := self._decode(message), wire.Frame):
                self.on_frame(frame)
        elif (token := message.subject.removeprefix(self._inbox)).isdecimal():
            if message.data:
                if (answer := self._decode(message)) and (asker := self._askers.get(int(token))):
                    asker(answer)
            elif message.headers:
                self.on_status(int(token), message.headers.get("Status", ""))
