"""A replica, joined to the commit loop on one side and to the network on the other."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from gateway.core.log import Effects
from gateway.core.replication import Replicate
from gateway.core.site import Site
from gateway.daemon.runner import Runner
from gateway.errors import GatewayError
from gateway.mesh.knowledge import Gap
from gateway.mesh.log import read_records
from gateway.mesh.merger import Merger
from gateway.mesh.replica import Offer
from gateway.mesh.talk import Wait
from gateway.peers.identity import identity_file, read_identity, write_identity
from gateway.peers.link import Signal
from gateway.peers.network import Network
from gateway.peers.report import Report
from gateway.peers.seal import Seal
from gateway.peers.startup import open_replica
from gateway.store.database import explained, reader_uri
from gateway.store.files import write_durably
from gateway.times import SECOND
from gateway.values import INT_MAX

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_BEATS = 0.05
# Once nothing has happened for so long, beats are so much further apart.
_TIME_TO_REST, _SECONDS_OF_REST = SECOND, 0.3
# A lender that had nothing free may have it soon.
_SECONDS_BETWEEN_ROUNDS = 0.01
# For a gateway that has left, to hand over its last records.
_TIME_TO_PART = 10 * SECOND
_LONGEST_WAIT_AT_A_STOP = 2 * SECOND


def _monotonic() -> int:
    return time.monotonic_ns() // 1_000


class Peering:
    """The runner's `Peers`, and the network's `Host`."""

    _runner: Runner

    def __init__(self, site: Site, db: sqlite3.Connection) -> None:
        self._data_dir, self._database = site.settings.data_dir, site.settings.database
        folder, self._identity = identity_file(self._data_dir).parent, read_identity(self._data_dir)
        self._network: Network | None = None
        try:
            self._seal = Seal(folder)
            self.replica = replica = open_replica(site, db, self._identity, self._seal, _monotonic)
            if identity := self._identity:
                write_durably(key := folder / "key.pem", identity.key.encode(), is_private=True)
                self._network = Network(
                    folder / "nats", site.settings.peers, identity.me, key, replica.log.origin, self
                )
        except OSError as error:
            raise GatewayError(f"cannot write to {folder}: {error.strerror}") from None
        self.replicate: Replicate = partial(Merger, replica, lambda: time.time_ns() // 1_000)
        self.report = Report(replica, self._network)
        self._reader = sqlite3.connect(reader_uri(self._database), uri=True, isolation_level=None)
        self._changed = asyncio.Event()
        self._stirred, self._stirred_at, self._total = Signal(), _monotonic(), replica.log.total
        self._loan: Wait | None = None
        self._waits_end_at = INT_MAX
        self._witnessed_events = 0
        self._parts_at = 0 if replica.standing.me.is_removed else None

    @property
    def has_identity(self) -> bool:
        return self._identity is not None

    def attach(self, runner: Runner) -> None:
        self._runner, runner.peers = runner, self

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                if self._network:
                    self._follow_members(self._network)
                    tasks.create_task(self._network.run())
                while True:
                    self._beat()
                    await asyncio.sleep(_SECONDS_BETWEEN_BEATS)
                    if _monotonic() - self._stirred_at > _TIME_TO_REST:
                        await self._stirred.wait(_SECONDS_OF_REST)
        finally:
            self.close()

    def close(self) -> None:
        """`run` ends with this."""
        if written := self.replica.written:
            self._seal.note_progress(self.replica.log.origin, written[-1][0])
        self._reader.close()
        self._seal.close()

    async def is_running(self, member: int) -> bool:
        """One that has just been stopped still counts as heard, so this waits for its next note or its silence."""
        peers, asked_at = self.replica.talk.knowledge.peers, _monotonic()
        while (peer := peers.get(member)) and peer.is_heard(_monotonic()):
            if peer.heard_at > asked_at:
                return True
            await asyncio.sleep(_SECONDS_BETWEEN_BEATS)
        return False

    async def flush(self) -> None:
        if self._network:
            self.replica.talk.is_urgent = True
            self._beat()
            await self._network.flush()

    def borrowing(self) -> bool:
        self._loan = self.replica.borrow(self._loan, self._runner.engine.site.settings.peers.borrow_time)
        return self._loan is not None

    def committed(self, effects: Effects) -> bool:
        self._send()
        replica, streams = self.replica, self._runner.engine.site.settings.streams
        waits = {name: each.wait_for_peer for name, each in streams.items() if each.wait_for_peer}
        if not waits or not replica.standing.partners or replica.is_witnessed:
            return False
        patiences = [
            waits[origin.stream]
            for seq, (origin, _) in enumerate(effects.events, effects.first_seq)
            if origin.stream in waits and seq not in effects.held and seq not in effects.rejects
        ]
        self._witnessed_events = len(patiences)
        if patiences and replica.seek_witness(max(patiences)):
            return True
        replica.counts["unconfirmed"] += len(patiences)
        return False

    async def wait(self, aside: Callable[[], Awaitable[None]]) -> None:
        replica, talk, wait = self.replica, self.replica.talk, self.replica.talk.wait
        assert wait
        self._send()
        await asyncio.sleep(_SECONDS_BETWEEN_ROUNDS * (wait.round - 1))
        while not talk.is_met(wait):
            if (left := min(wait.deadline, self._waits_end_at) - _monotonic()) <= 0:
                talk.give_up(wait)
                replica.counts["unconfirmed"] += self._witnessed_events * (wait.record is not None)
                break
            self._changed.clear()
            if replica.has_work:
                await aside()
                self._send()
                await asyncio.sleep(0)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(left / SECOND):
                        await self._changed.wait()
        if wait.record is not None:
            talk.wait = None

    def hurry(self) -> None:
        self._waits_end_at = min(self._waits_end_at, _monotonic() + _LONGEST_WAIT_AT_A_STOP)
        self._changed.set()

    def hear(self, member: int, note: bytes) -> None:
        self.replica.talk.hear(member, note)
        self._changed.set()
        self._see_to_work()

    def origin_of(self, member: int) -> int | None:
        peer = self.replica.talk.knowledge.peers.get(member)
        return peer.origin if peer else None

    def received(self, origin: int) -> int:
        return self.replica.inbox.received(origin)

    def has_room(self, origin: int) -> bool:
        return self.replica.inbox.has_room(origin)

    def receive(self, origin: int, number: int, record: bytes) -> None:
        self.replica.inbox.receive(origin, number, record)
        self._wake()

    def gaps(self) -> Sequence[Gap]:
        return self.replica.talk.gaps()

    def read(self, origin: int, after: int, most_bytes: int) -> list[bytes] | None:
        with explained(self._database):
            return read_records(self._reader, origin, after, most_bytes)

    async def write_snapshot(self, file: Path) -> None:
        def write() -> None:
            with (
                explained(self._database),
                closing(sqlite3.connect(reader_uri(self._database), uri=True, isolation_level=None)) as db,
                file.open("wb") as out,
            ):
                self.replica.write_snapshot(db, out)

        await asyncio.to_thread(write)

    async def merge_snapshot(self, file: Path) -> None:
        ended: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        # It is read whenever the batch runs, even if this has been cancelled by then.
        content = await asyncio.to_thread(file.open, "rb")
        ended.add_done_callback(lambda _: content.close())
        self.replica.offer = Offer(content, ended.set_result)
        self._wake()
        self.report.snapshot_problem = problem = await asyncio.shield(ended)
        if problem:
            raise GatewayError(problem)

    def _wake(self) -> None:
        self._changed.set()
        if not self._runner.no_room:
            self._runner.wake()

    def _beat(self) -> None:
        self.replica.talk.beat()
        self.report.update()
        if self._network:
            self._follow_members(self._network)
        self._send()

    def _send(self) -> None:
        replica, network = self.replica, self._network
        records, notes, replica.written, replica.talk.outgoing = replica.written, replica.talk.outgoing, [], []
        if records:
            self._seal.note_progress(replica.log.origin, records[-1][0])
            self.report.note_written(records[0][0])
        if network:
            for number, record in records:
                network.publish(number, record)
            for member, note in notes:
                network.tell(member, note)
            network.nudge()
        self._see_to_work()

    def _see_to_work(self) -> None:
        replica, has_work = self.replica, self.replica.has_work
        if has_work:
            self._wake()
        if has_work or replica.talk.is_urgent or replica.talk.has_news or replica.log.total != self._total:
            self._stirred_at, self._total = _monotonic(), replica.log.total
            self._stirred.set()

    def _follow_members(self, network: Network) -> None:
        standing, identity = self.replica.standing, self._identity
        if standing.me.is_removed and self._parts_at is None:
            self._parts_at = _monotonic() + _TIME_TO_PART
        has_parted = self._parts_at is not None and _monotonic() > self._parts_at
        network.set_members([] if has_parted else list(standing.others.values()))
        others = [each for each in standing.members.values() if each.id != standing.id]
        if identity and (identity.me, identity.others) != (standing.me, others):
            identity.me, identity.others = standing.me, others
            try:
                write_identity(self._data_dir, identity)
            except GatewayError as error:
                log.warning("%s", error)
