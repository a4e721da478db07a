"""Fresh gateways for each measurement, on the mesh rig's network."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hil.bench.usage import cpu_seconds
from hil.mesh.network import Network
from hil.mesh.node import Node, await_connected
from hil.mesh.shop import write_accounts

ACCOUNTS = 100
# No share runs out, even in a long split.
_OPENING_CENTS = 10**9


class Site:
    def __init__(self, folder: Path, config: str, stack: ExitStack, round_trip_ms: float) -> None:
        self._folder, self._config, self._stack = folder, config, stack
        self.network = stack.enter_context(Network(round_trip_ms))
        self.nodes: list[Node] = []

    def grow(self, size: int) -> None:
        """A single gateway is in no site, and has no server."""
        while len(self.nodes) < size:
            node = Node(self._folder / f"g{len(self.nodes) + 1}", self._config, self.network.add_host())
            write_accounts(node.folder, ACCOUNTS, _OPENING_CENTS)
            self._stack.push(node)
            node.start()
            if len(self.nodes) == 1:
                self.nodes[0].create_site()
            if self.nodes:
                node.join(self.nodes[0])
                await_connected([*self.nodes, node])
            self.nodes.append(node)


@contextmanager
def fresh_site(parent: Path, config: str, size: int, round_trip_ms: float = 0) -> Iterator[Site]:
    with tempfile.TemporaryDirectory(dir=parent) as folder, ExitStack() as stack:
        site = Site(Path(folder), config, stack, round_trip_ms)
        site.grow(size)
        yield site


def cpu_with_server(node: Node) -> float:
    return sum(cpu_seconds(pid) for pid in (node.pid, node.server_pid) if pid)
