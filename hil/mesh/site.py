"""The gateways, their network and their tills, and what a fault waits for."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from hil.disks import LoopDisk
from hil.failure import Failure, require
from hil.harness import wait_until
from hil.mesh.audit import read_counts
from hil.mesh.network import Network
from hil.mesh.node import PATIENCE_SECONDS, Node, await_connected
from hil.mesh.shop import shop, write_accounts
from hil.mesh.tills import Tills

_DISK_SIZE = 512 * 2**20
_SECONDS_BETWEEN_LOOKS = 0.1


class Site:
    """The second gateway's data is on a disk whose power can be cut."""

    def __init__(self, folder: Path, seed: int, stack: ExitStack, round_trip_ms: float) -> None:
        self.folder, self.dice, self._stack = folder, random.Random(seed), stack
        self.network = stack.enter_context(Network(round_trip_ms))
        self.disk = stack.enter_context(LoopDisk(folder, _DISK_SIZE))
        self.nodes: list[Node] = []
        # The tills must stop before the gateways do.
        self._daemons = stack.enter_context(ExitStack())
        self.tills = stack.enter_context(Tills(seed))

    def new_node(self, name: str) -> Node:
        """It is not started."""
        env = {"GATEWAY_DATA_DIR": str(self.disk.path / "data")} if name == "g2" else {}
        node = Node(self.folder / name, shop(name), self.network.add_host(), env)
        write_accounts(node.folder)
        self._daemons.push(node)
        return node

    def grow(self, size: int) -> None:
        while len(self.nodes) < size:
            node = self.new_node(f"g{len(self.nodes) + 1}").start()
            if self.nodes:
                node.join(self.dice.choice(self.nodes))
            else:
                node.create_site()
            self.tills.attach(node)
            self.nodes.append(node)
            await_connected(self.nodes)
        self.await_recovery()

    def restart(self, node: Node) -> None:
        self.tills.attach(node.start())

    def shuffled(self) -> list[Node]:
        return self.dice.sample(self.nodes, len(self.nodes))

    def split(self, side: Sequence[Node], other_side: Sequence[Node]) -> None:
        self.network.split([node.host for node in side], [node.host for node in other_side])

    def wait(self, condition: Callable[[], object], what: str) -> None:
        def holds() -> object:
            self.tills.check()
            return condition()

        wait_until(holds, what, PATIENCE_SECONDS, _SECONDS_BETWEEN_LOOKS)

    def eventually(self, check: Callable[[], None]) -> None:
        """Tries until it passes, and otherwise fails as it last did."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            self.tills.check()
            try:
                return check()
            except Failure:
                if time.monotonic() > deadline:
                    raise
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def await_decisions(self, nodes: Sequence[Node], kind: str = "paid", count: int = 5) -> None:
        """Until each has made so many more."""
        goals = {node: self.tills.decided(node)[kind] + count for node in nodes}
        self.wait(
            lambda: all(self.tills.decided(node)[kind] >= goal for node, goal in goals.items()),
            f"{count} more decisions ({kind}) from each of {', '.join(node.name for node in nodes)}",
        )

    def await_replication(self) -> None:
        """Until all that has been acknowledged by now is counted once at every gateway. The load goes on."""
        # A reading is in one log only, so whoever has it has all that came before it there.
        self.await_decisions(self.nodes, "reading", 1)
        promises = self.tills.promises()
        for node in self.nodes:

            def check(node: Node = node) -> None:
                with node.reader() as db:
                    counts = read_counts(db)
                wrong = [(counts.get(each.number, 0), each) for each in promises if counts.get(each.number) != 1]
                require(not wrong, f"{node.name} does not count {len(wrong)} acknowledged events once: {wrong[:2]}")

            self.eventually(check)

    def await_recovery(self) -> None:
        await_connected(self.nodes)
        self.await_replication()
