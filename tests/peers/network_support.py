"""Networks with real servers on loopback, each serving a host that keeps its records in memory."""

import asyncio
import contextlib
import functools
import inspect
import time

import msgspec

from gateway.config.peers import Peers
from gateway.mesh.knowledge import Gap
from gateway.peers.certificates import make_member
from gateway.peers.network import Network
from hil.harness import free_port


class MemoryHost:
    def __init__(self):
        self.logs = {}
        self.trimmed = {}
        self.origins = {}
        self.cursors = {}
        self.notes = []
        self.room = True

    def hear(self, member, note):
        if note.startswith(b"cursors"):
            self.origins[member], self.cursors[member] = msgspec.msgpack.decode(note[7:])
        else:
            self.notes.append((member, note))

    def origin_of(self, member):
        return self.origins.get(member)

    def received(self, origin):
        return len(self.logs.get(origin, ()))

    def has_room(self, origin):
        return self.room

    def receive(self, origin, number, record):
        if number == self.received(origin) + 1:
            self.logs.setdefault(origin, []).append(record)

    def gaps(self):
        gaps = {}
        for member, cursors in self.cursors.items():
            for origin, last in cursors.items():
                if last > self.received(origin):
                    gaps.setdefault(origin, {})[member] = last
        return [Gap(*each) for each in gaps.items()]

    def read(self, origin, after, most_bytes):
        if after < self.trimmed.get(origin, 0):
            return None
        records = []
        while most_bytes > 0 and after + len(records) < self.received(origin):
            records.append(self.logs[origin][after + len(records)])
            most_bytes -= len(records[-1])
        return records

    async def write_snapshot(self, file):
        file.write_bytes(msgspec.msgpack.encode(self.logs))

    async def merge_snapshot(self, file):
        for origin, records in msgspec.msgpack.decode(file.read_bytes()).items():
            if len(records) > self.received(origin):
                self.logs[origin], self.trimmed[origin] = records, len(records)


class Node:
    def __init__(self, folder, name, origin, address="127.0.0.1", **config):
        self.member, key = make_member(name, address, free_port(), 0)
        self.folder, self.config, self.origin = folder / name, Peers(**config), origin
        self.folder.mkdir(parents=True)
        self.key_file = self.folder / "key.pem"
        self.key_file.write_text(key)
        self.host = MemoryHost()
        self.tasks = []

    def start(self, *others):
        self.network = Network(self.folder / "nats", self.config, self.member, self.key_file, self.origin, self.host)
        self.network.set_members([other.member for other in others])
        self.tasks = [asyncio.create_task(self.network.run()), asyncio.create_task(self.announce())]

    async def stop(self):
        tasks, self.tasks = self.tasks, []
        for task in tasks:
            task.cancel()
        for task in tasks:
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def announce(self):
        while True:
            cursors = {origin: len(records) for origin, records in self.host.logs.items()}
            self.network.tell(None, b"cursors" + msgspec.msgpack.encode([self.origin, cursors]))
            await asyncio.sleep(0.1)

    def write(self, *records):
        for record in records:
            self.host.logs.setdefault(self.origin, []).append(record)
            self.network.publish(self.host.received(self.origin), record)

    @property
    def counts(self):
        return self.network.counts


class Mesh:
    def __init__(self, folder):
        self.folder, self.nodes = folder, []

    def add(self, name, **options):
        self.nodes.append(Node(self.folder, name, 1000 * (len(self.nodes) + 1), **options))
        return self.nodes[-1]

    async def connected(self, names):
        """Returns once each follows all the others."""
        nodes = [self.add(name) for name in names]
        for node in nodes:
            node.start(*(other for other in nodes if other is not node))
        await until(lambda: all(node.counts["follows"] >= len(nodes) - 1 for node in nodes))
        return nodes


async def until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.01)


async def converged(*nodes):
    def lengths(node):
        return {origin: len(records) for origin, records in node.host.logs.items()}

    await until(lambda: all(lengths(node) == lengths(nodes[0]) for node in nodes))
    is_same = all(node.host.logs == nodes[0].host.logs for node in nodes)
    assert is_same


def with_mesh(test):
    """Runs an async test whose first argument is a Mesh, and stops its nodes afterwards."""

    @functools.wraps(test)
    def run(tmp_path, caplog, **arguments):
        async def main():
            mesh = Mesh(tmp_path)
            try:
                await test(mesh, **arguments, **({"caplog": caplog} if "caplog" in names else {}))
            finally:
                await asyncio.gather(*(node.stop() for node in mesh.nodes))

        asyncio.run(main())
        assert not [record for record in caplog.records if record.levelname == "ERROR"]

    names = list(inspect.signature(test).parameters)[1:]
    kind = inspect.Parameter.KEYWORD_ONLY
    wanted = dict.fromkeys(["tmp_path", "caplog", *names])
    run.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in wanted])
    return run
