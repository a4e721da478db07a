"""The repair path: fetches from any holder's log what no stream is bringing, and answers such requests."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gateway.mesh.knowledge import Gap
from gateway.peers import wire
from gateway.peers.follower import Follower
from gateway.peers.frames import Assembler, cut
from gateway.peers.host import Host
from gateway.peers.link import MOST_WINDOW_BYTES, Link, Signal
from gateway.peers.snapshots import SnapshotFetcher

LOOK_SECONDS = 0.1
# However often it is woken, since `gaps` has a cost.
LEAST_LOOK_SECONDS = 0.01
# Then other origins get their turn: this one's records may be waiting for theirs.
TURN_SECONDS = 1.0
RETRY_SECONDS = 0.5
KEPT_RECORD_SECONDS = 30


@dataclass
class _Progress:
    received: int
    since: float
    # The holders that failed to supply the next record, each with whether that was because it is trimmed.
    failures: dict[int, bool] = field(default_factory=dict)
    retry_at: float = 0.0


class Repairer:
    def __init__(
        self,
        host: Host,
        followers: Mapping[int, Follower],
        assembler: Assembler,
        snapshots: SnapshotFetcher,
        counts: Counter[str],
    ) -> None:
        self._host, self._followers, self._assembler = host, followers, assembler
        self._snapshots, self._counts = snapshots, counts
        self.signal = Signal()
        self._progress: dict[int, _Progress] = {}
        # The origin that each holder is supplying. One at a time bounds what is in flight on its link.
        self._busy: dict[int, int] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for gap, progress in self._survey():
                    self._consider(gap, progress, tasks)
                await asyncio.sleep(LEAST_LOOK_SECONDS)
                await self.signal.wait(LOOK_SECONDS)

    def _survey(self) -> list[tuple[Gap, _Progress]]:
        """The gap that has waited longest comes first."""
        self._assembler.tidy()
        gaps, former, self._progress = self._host.gaps(), self._progress, {}
        for gap in gaps:
            received, progress = self._host.received(gap.origin), former.get(gap.origin)
            if not progress or progress.received != received:
                progress = _Progress(received, time.monotonic())
            self._progress[gap.origin] = progress
        return sorted(((gap, self._progress[gap.origin]) for gap in gaps), key=lambda each: each[1].since)

    def _consider(self, gap: Gap, progress: _Progress, tasks: asyncio.TaskGroup) -> None:
        origin, now = gap.origin, time.monotonic()
        if origin in self._busy.values() or now < progress.retry_at or not self._host.has_room(origin):
            return
        owner = self._followers.get(next((m for m in self._followers if self._host.origin_of(m) == origin), 0))
        if owner and owner.claims(origin) and not owner.is_stuck(progress.since):
            return
        ranked = sorted(gap.holders, key=gap.holders.__getitem__, reverse=True)
        links = [self._followers[m].link for m in ranked if m in self._followers and gap.holders[m] > progress.received]
        links = [link for link in links if link.is_heard]
        untried = [link for link in links if link.peer.id not in progress.failures]
        if link := next((link for link in untried if link.peer.id not in self._busy), None):
            self._busy[link.peer.id] = origin
            if owner:
                owner.make_way()
            tasks.create_task(self._repair(link, origin, gap.holders[link.peer.id], progress, owner))
        elif links and not untried:
            trimmed = [link for link in links if progress.failures[link.peer.id] and link.peer.id not in self._busy]
            if trimmed and self._snapshots.is_ready:
                link = self._snapshots.reserve(trimmed)
                self._busy[link.peer.id] = origin
                tasks.create_task(self._fetch_snapshot(link, origin))
            progress.failures.clear()
            progress.retry_at = now + RETRY_SECONDS

    async def _repair(self, link: Link, origin: int, last: int, progress: _Progress, owner: Follower | None) -> None:
        def take(frame: wire.Message) -> None:
            if isinstance(frame, wire.Frame) and frame.origin == origin and is_wanted():
                self._assembler.feed(frame)

        def is_wanted() -> bool:
            """If its origin has restarted meanwhile, the host must get to say so again."""
            return not owner or self._host.origin_of(owner.link.peer.id) == origin

        turn_ends = time.monotonic() + TURN_SECONDS
        try:
            while self._host.received(origin) < last and self._host.has_room(origin) and time.monotonic() < turn_ends:
                position = self._assembler.position(origin)
                self._counts["repairs"] += 1
                answer = await link.ask(wire.Repair(origin, *position, link.pace.window_bytes), take)
                if self._assembler.position(origin) == position:
                    progress.failures[link.peer.id] = isinstance(answer, wire.Missing)
                    break
                progress.since = time.monotonic()
        finally:
            del self._busy[link.peer.id]
            if owner:
                owner.resume()
            self.signal.set()

    async def _fetch_snapshot(self, link: Link, origin: int) -> None:
        before = self._host.received(origin)
        try:
            await self._snapshots.fetch(link, lambda: self._host.received(origin) > before)
        finally:
            del self._busy[link.peer.id]
            self.signal.set()


class RepairServer:
    def __init__(self, host: Host) -> None:
        self._host = host
        # For each member, the record that it is part way through, so that a huge one is not read again for each window.
        self._kept: dict[int, tuple[tuple[int, int], bytes, float]] = {}

    def answer(self, member: int, request: wire.Repair) -> Iterator[wire.Answer]:
        origin, first = request.origin, request.number
        if first < 1 or request.offset < 0:
            return
        most_bytes = min(max(request.most_bytes, 1), MOST_WINDOW_BYTES)
        kept = self._kept.pop(member, None)
        records = [kept[1]] if kept and kept[0] == (origin, first) else self._host.read(origin, first - 1, most_bytes)
        if records is None:
            yield wire.Missing()
            return
        for count, frame in enumerate(cut(origin, (first, request.offset), records), 1):
            yield frame
            if (count + 1) * wire.PIECE_BYTES > most_bytes:
                number = frame.number + len(frame.parts) - 1
                if frame.is_cut and len(record := records[number - first]) > most_bytes:
                    self._kept[member] = (origin, number), record, time.monotonic()
                break
        yield wire.End()

    def tidy(self) -> None:
        oldest = time.monotonic() - KEPT_RECORD_SECONDS
        self._kept = {member: kept for member, kept in self._kept.items() if kept[2] > oldest}
