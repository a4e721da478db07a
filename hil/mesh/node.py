"""A gateway on a host of the rig's network, and the site that such gateways form."""

import json
import os
import select
import signal
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from hil.failure import require
from hil.harness import COMMAND, Gateway, wait_until
from hil.mesh.network import Host
from hil.programs import tethered
from hil.wire import Connection

PATIENCE_SECONDS = 90


class Node(Gateway):
    """It is named after its folder. Its MQTT and HTTP ports are on its host's own loopback."""

    def __init__(self, folder: Path, config: str, host: Host, env: Mapping[str, str] | None = None) -> None:
        super().__init__(folder, config, env)
        self.name, self.host, self.command = folder.name, host, tethered(COMMAND)
        # Below the range from which its server's connections take theirs.
        self.mqtt_port, self.http_port = 1883, 8080

    @property
    def pid(self) -> int:
        assert self.process
        return self.process.pid

    @property
    def server_pid(self) -> int | None:
        """That of the daemon's nats-server."""
        for file in Path("/proc").glob("[0-9]*/stat"):
            with suppress(FileNotFoundError, ProcessLookupError):
                head, _, tail = file.read_text().rpartition(") ")
                state, parent = tail.split()[:2]
                if head.endswith("(nats-server") and int(parent) == self.pid and state != "Z":
                    return int(file.parent.name)
        return None

    def start(self, seconds: float = 60) -> Self:
        with self.host.entered():
            return super().start(seconds)

    def kill(self) -> None:
        """The signal goes to the daemon only. Its server must follow."""
        server = self.server_pid if self.process and self.process.poll() is None else None
        handle = None
        with suppress(ProcessLookupError):
            handle = server and os.pidfd_open(server)
        super().kill()
        if handle is None:
            return
        try:
            if not (has_ended := select.select([handle], [], [], PATIENCE_SECONDS)[0]):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
            require(has_ended, f"the server of {self.name} outlived its daemon")
        finally:
            os.close(handle)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The daemon and its server stand still, with their connections open."""
        pids = [pid for pid in (self.pid, self.server_pid) if pid]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            yield
        finally:
            for pid in reversed(pids):
                os.kill(pid, signal.SIGCONT)

    def request(self, path: str, body: Any = None, token: str | None = None) -> tuple[int, bytes]:
        with self.host.entered():
            return super().request(path, body, token)

    def call(self, path: str, body: Any = None) -> Any:
        status, answer = self.request(path, body)
        require(status == 200, f"{self.name} answered {path} with {status}: {answer.decode()}")
        return json.loads(answer)

    def peers(self) -> Any:
        return self.call("/v1/peers")

    def sees(self, other: "Node") -> str | None:
        """The state that it gives for the other."""
        member = self.peers()["members"].get(other.name)
        return member and str(member["state"])

    def connect(self, client_id: str, subscribe: str, is_persistent: bool = False) -> Connection:
        with self.host.entered():
            return Connection(self.mqtt_port, client_id, subscribe, is_persistent)

    def reader(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(f"{(self.data_dir / 'gateway.db').as_uri()}?mode=ro", uri=True))

    def create_site(self) -> None:
        self.call("/v1/peers/create", {"name": self.name, "address": self.host.address})

    def join(self, inviter: "Node") -> None:
        """It gives up the rows that it loaded for the site's."""
        invited = inviter.call("/v1/peers/invite", {"name": self.name, "address": self.host.address})
        self.call("/v1/peers/join", {"invitation": invited["invitation"], "rows": "replace"})
        wait_until(lambda: self.peers()["state"] != "joining", f"{self.name} to join", PATIENCE_SECONDS)


def await_connected(nodes: Sequence[Node]) -> None:
    """Until each is active, and connected to all the others and no more."""
    for node in nodes:

        def is_connected(node: Node = node) -> bool:
            status = node.peers()
            states = {name: member["state"] for name, member in status["members"].items()}
            return status["state"] == "active" and states == {each.name: "connected" for each in nodes if each != node}

        wait_until(is_connected, f"{node.name} to be active and connected to all", PATIENCE_SECONDS, pause=0.1)
