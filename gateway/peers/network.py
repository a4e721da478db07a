"""Moves records, notes and snapshots between gateways. It knows nothing of what they mean.

Each gateway runs its own NATS server, and every pair dials both ways (`subjects.py`). Records travel live through their
origin's stream (`feed.py`, `follower.py`), or else from any holder's log (`repairs.py`, `snapshots.py`). The server
holds nothing that matters, so the cure for any of its faults is a restart.
"""

import asyncio
import logging
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from nats.aio.msg import Msg

from gateway.config.peers import Peers
from gateway.errors import GatewayError
from gateway.mesh.members import Member
from gateway.peers import subjects, wire
from gateway.peers.certificates import is_sound
from gateway.peers.connection import FAULTS, Connection
from gateway.peers.feed import Feed
from gateway.peers.follower import Follower
from gateway.peers.frames import Assembler
from gateway.peers.host import Host
from gateway.peers.link import Link, Signal
from gateway.peers.repairs import Repairer, RepairServer
from gateway.peers.server import Server
from gateway.peers.server_config import STREAM_ACCOUNT, listening_host, local_user, server_files
from gateway.peers.snapshots import SnapshotFetcher, SnapshotServer

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.1
CHECK_SECONDS = 2.0
LEAST_RETRY_SECONDS, MOST_RETRY_SECONDS = 0.1, 5.0
FLUSH_SECONDS = 1.5
# A peer that asked this recently is likely to ask for more.
ASKING_SECONDS = 0.3


class Network:
    def __init__(self, folder: Path, config: Peers, me: Member, key_file: Path, origin: int, host: Host) -> None:
        self._folder, self._config, self._me, self._key_file = folder, config, me, key_file
        self._origin, self._host = origin, host
        self.counts: Counter[str] = Counter()
        self.server = Server(folder / "server", config)
        self._server_problem: str | None = None
        self._retry_seconds = LEAST_RETRY_SECONDS
        self._member_ids: set[int] = set()
        self._followers: dict[int, Follower] = {}
        self._members_changed = Signal()
        self._own: Connection | None = None
        self._asked_at = 0.0
        self._feed = Feed(origin, self.counts)
        self._assembler = Assembler(host)
        self._repair_server = RepairServer(host)
        self._snapshot_server = SnapshotServer(folder, host, self.counts)
        self._snapshot_fetcher = SnapshotFetcher(folder, host, self.counts)
        self._repairer = Repairer(host, self._followers, self._assembler, self._snapshot_fetcher, self.counts)

    @property
    def problem(self) -> str | None:
        return self._server_problem or self._snapshot_fetcher.problem

    def set_members(self, others: Sequence[Member]) -> None:
        """Those that are not removed, invited ones too."""
        ids = {member.id for member in others}
        if ids == self._member_ids:
            return
        for gone in self._followers.keys() - ids:
            self._followers.pop(gone).link.detach()
        for member in others:
            if member.id in self._member_ids:
                continue
            if is_sound(member):
                link = Link(self._me, self._origin, member, self._host, self.counts)
                follower = Follower(link, self._host, self._assembler, self.counts, self._repairer.signal.set)
                self._followers[member.id] = follower
            else:
                log.warning("The certificate of peer %s is not its own. Remove it, and invite it again.", member.name)
        self._member_ids = ids
        self._members_changed.set()

    def publish(self, number: int, record: bytes) -> None:
        """Our own committed records, in order."""
        self._feed.publish(number, record)

    def tell(self, member: int | None, note: bytes) -> None:
        """None is everyone. It may be lost."""
        if len(note) > wire.MOST_MESSAGE_BYTES - wire.PIECE_BYTES:
            self.counts["messages_dropped"] += 1
        elif self._own:
            data = wire.encode(wire.Note(note, self.counts["server_starts"]))
            for each, follower in self._followers.items():
                if member in (None, each):
                    self._send(subjects.notes(follower.link.peer.login), data)

    def nudge(self) -> None:
        """Room was made in the inbox, or the gaps changed."""
        self._repairer.signal.set()
        for follower in self._followers.values():
            follower.pull()

    async def flush(self) -> None:
        """Gives peers a moment to take the last records."""
        self._feed.send_waiting()
        # In a task of its own, since the caller's may be unwinding from a cancellation.
        waiting = asyncio.create_task(self._wait_until_taken())
        try:
            await asyncio.wait([waiting], timeout=FLUSH_SECONDS)
        finally:
            waiting.cancel()

    async def _wait_until_taken(self) -> None:
        while self._own:
            await asyncio.sleep(0.02)
            if time.monotonic() - self._asked_at > ASKING_SECONDS and await self._feed.is_delivered():
                return

    async def run(self) -> None:
        """Until it is cancelled."""
        shutil.rmtree(self._folder, ignore_errors=True)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._repairer.run())
                tasks.create_task(self._snapshot_server.run())
                tasks.create_task(self._tidy())
                tasks.create_task(self._supervise())
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            self._repair_server.tidy()
            self._snapshot_server.tidy()

    async def _supervise(self) -> None:
        while True:
            if not self._followers:
                self._server_problem = None
                await self._members_changed.wait(MOST_RETRY_SECONDS)
                continue
            try:
                await self._serve(dict(self._followers))
                continue
            except GatewayError as error:
                problem = str(error)
            except TimeoutError:
                problem = "nats-server stopped answering"
            except FAULTS as error:
                problem = f"Cannot run nats-server: {error}"
            if problem != self._server_problem:
                log.warning("%s", problem)
            self._server_problem = problem
            self.counts["server_faults"] += 1
            await self._members_changed.wait(self._retry_seconds)
            self._retry_seconds = min(2 * self._retry_seconds, MOST_RETRY_SECONDS)

    async def _serve(self, followers: dict[int, Follower]) -> None:
        """One life of the server, which ends when the members change: it cannot reload its remotes."""
        password = secrets.token_hex(16)
        others = [follower.link.peer for follower in followers.values()]
        host = listening_host(self._config.host, self._me)
        files = server_files(self._me, others, self._origin, self._key_file, host, password)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        accounts = [STREAM_ACCOUNT, self._me.login, *(peer.login for peer in others)]
        connections = {account: Connection(self.counts) for account in accounts}
        tasks = []
        try:
            async with self.server.running(files) as url:
                try:
                    for account, connection in connections.items():
                        await connection.open(url, local_user(account), password)
                    await self._feed.attach(connections[STREAM_ACCOUNT])
                    await connections[self._me.login].subscribe(subjects.ASKS, self._answer)
                    self._own = connections[self._me.login]
                    self.counts["server_starts"] += 1
                    for follower in followers.values():
                        await follower.link.attach(connections[follower.link.peer.login])
                        tasks.append(asyncio.create_task(follower.run()))
                    self._server_problem = None
                    await self._watch(followers, list(connections.values()), tasks)
                finally:
                    self._own = None
                    self._feed.detach()
                    for follower in followers.values():
                        follower.link.detach()
                        follower.stop()
                    for task in tasks:
                        task.cancel()
        finally:
            await asyncio.gather(*(connection.close() for connection in connections.values()))

    async def _watch(
        self, followers: dict[int, Follower], connections: list[Connection], tasks: list[asyncio.Task[None]]
    ) -> None:
        check_at = time.monotonic() + CHECK_SECONDS
        while followers == self._followers:
            await self.server.watch(WATCH_SECONDS)
            for task in tasks:
                if task.done():
                    task.result()  # only a bug ends a follower
            if not all(connection.is_open for connection in connections):
                await self.server.watch(WATCH_SECONDS)
                raise GatewayError("nats-server closed our connection")
            if time.monotonic() > check_at:
                self.server.check_memory()
                try:
                    await self._feed.check()
                except TimeoutError:
                    await self._feed.check()  # a long transaction may have kept us from reading the answer
                check_at, self._retry_seconds = time.monotonic() + CHECK_SECONDS, LEAST_RETRY_SECONDS

    async def _answer(self, message: Msg) -> None:
        """The server lets each peer ask only under its own name."""
        peers = (follower.link.peer for follower in self._followers.values())
        peer = next((peer for peer in peers if subjects.ask(peer.login) == message.subject), None)
        if not peer or not message.reply.startswith(subjects.answers(peer.login)):
            return
        self.counts["bytes_received"] += len(message.data)
        self._asked_at = time.monotonic()
        answers: Iterable[wire.Answer] = ()
        match request := wire.decode(message.data):
            case wire.Follow():
                answers = [await self._feed.follow(peer.id, message.reply.rpartition(".")[0], request)]
            case wire.Repair():
                answers = self._repair_server.answer(peer.id, request)
            case wire.SnapshotRequest():
                answers = self._snapshot_server.answer(peer.id, request)
            case wire.SnapshotDone():
                self._snapshot_server.finish(peer.id, request.token)
            case _:
                self.counts["messages_unreadable"] += 1
        encoder = wire.Encoder()
        for count, answer in enumerate(answers, 1):
            self._send(message.reply, encoder.encode(answer))
            if count % 8 == 0:
                await asyncio.sleep(0)  # compressing a whole window would hold up the gateway's own work

    def _send(self, subject: str, data: bytes) -> None:
        if self._own and self._own.send(subject, data):
            self.counts["bytes_sent"] += len(data)
