"""The live path: pulls one peer's current stream."""

import time
from collections import Counter
from collections.abc import Callable

import msgspec

from gateway.peers import subjects, wire
from gateway.peers.frames import Assembler
from gateway.peers.host import Host
from gateway.peers.link import Link, Signal

# While one pull is being renewed the other is served, so no record waits for a round trip.
PULLS = 2
PULL_SECONDS = 1.0
# The server counts subjects too, and ends a pull that has no room for the next message.
PULL_SPARE_BYTES = 512
LOOK_SECONDS = 0.25


class Follower:
    def __init__(
        self, link: Link, host: Host, assembler: Assembler, counts: Counter[str], on_giving_up: Callable[[], None]
    ) -> None:
        self.link = link
        self._host, self._assembler, self._counts, self._on_giving_up = host, assembler, counts, on_giving_up
        self._signal = Signal()
        self._origin: int | None = None
        self._server_starts = 0
        self._pull_subject = ""
        # When each was sent, and the window then.
        self._pulls: dict[int, tuple[float, int]] = {}
        self._active_at = self._frame_at = 0.0
        self._has_given_up = self._is_repairing = False
        link.on_frame, link.on_status, link.on_note = self._take_frame, self._take_status, self._notice_restart

    def claims(self, origin: int) -> bool:
        """Whether repairs should leave that origin alone."""
        if origin != self._host.origin_of(self.link.peer.id):
            return False
        return self._origin == origin or (self.link.is_heard and not self._has_given_up)

    def is_stuck(self, behind_since: float) -> bool:
        """Pulls are answered and yet bring nothing, though a peer has long had more."""
        waited = time.monotonic() - max(behind_since, self._frame_at)
        return bool(self._pulls) and waited > PULL_SECONDS + self.link.pace.patience_seconds

    def make_way(self) -> None:
        """Until `resume`, its origin is being repaired."""
        self._is_repairing = True
        self.stop()

    def resume(self) -> None:
        self._is_repairing = self._has_given_up = False
        self._signal.set()

    def stop(self) -> None:
        self._origin, self._pull_subject = None, ""
        self._pulls.clear()
        self._signal.set()

    def pull(self) -> None:
        while self._pull_subject and len(self._pulls) < PULLS and self._has_room():
            # The server serves pulls in turn, so equal ones would run out together.
            part, window = 1 if self._pulls else 1 / 2, self.link.pace.window_bytes
            most_bytes = max(int(part * window / PULLS), wire.PIECE_BYTES) + PULL_SPARE_BYTES
            request = {"batch": most_bytes, "max_bytes": most_bytes, "expires": int(part * PULL_SECONDS * 1e9)}
            now = time.monotonic()
            if not self._pulls:
                self._active_at = now
            self._pulls[self.link.send(self._pull_subject, msgspec.json.encode(request))] = (now, window)

    async def run(self) -> None:
        while True:
            origin = self._host.origin_of(self.link.peer.id)
            if origin is not None and self.link.is_heard and not self._is_repairing and self._host.has_room(origin):
                await self._follow(origin)
                self.stop()
                await self._signal.wait(0)
                if origin != self._host.origin_of(self.link.peer.id):
                    continue
                self._has_given_up = True
                self._on_giving_up()
            await self._signal.wait(LOOK_SECONDS)

    async def _follow(self, origin: int) -> None:
        self._origin, self._server_starts, self._has_given_up = origin, self.link.server_starts, False
        answer = await self.link.ask(wire.Follow(origin, *self._assembler.position(origin)))
        if self._origin is None or not isinstance(answer, wire.Consumer) or not answer.name.isalnum():
            return
        self._counts["follows"] += 1
        self._pull_subject = subjects.pull(origin, answer.name)
        self._frame_at = time.monotonic()
        while self._origin == self._host.origin_of(self.link.peer.id) == origin:
            if self._pulls and time.monotonic() - self._active_at > PULL_SECONDS + self.link.pace.patience_seconds:
                self._counts["timeouts"] += 1
                self.link.pace.timed_out()
                return
            self.pull()
            await self._signal.wait(LOOK_SECONDS)

    def _has_room(self) -> bool:
        return self._origin is not None and self._host.has_room(self._origin)

    def _notice_restart(self) -> None:
        if self._pull_subject and self._server_starts != self.link.server_starts:
            self.stop()
        elif not self._has_given_up and self._origin != self._host.origin_of(self.link.peer.id):
            self._signal.set()

    def _take_frame(self, frame: wire.Frame) -> None:
        if self._pull_subject and frame.origin == self._origin == self._host.origin_of(self.link.peer.id):
            self._active_at = self._frame_at = time.monotonic()
            if not self._assembler.feed(frame):
                self.stop()

    def _take_status(self, number: int, status: str) -> None:
        if number not in self._pulls:
            return
        sent_at, window = self._pulls.pop(number)
        self._active_at = time.monotonic()
        if status not in ("408", "409"):  # expired, or full
            self.stop()
            return
        self.link.pace.answered(self._active_at - sent_at, filled=window if status == "409" else 0)
        # A pull that is filled to the very byte ends without a word.
        self._pulls = {each: pull for each, pull in self._pulls.items() if pull[0] > sent_at - PULL_SECONDS}
        self.pull()
