"""Hosts on a bridge, each in a network namespace. Nothing here leads to the machine's own network.

The namespaces have no names. Only our descriptors and our children hold them, so they go when we do.
"""

import ctypes
import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from hil.failure import require
from hil.mesh.long_wire import open_tap, start_wire
from hil.programs import run

PEER_PORT = 7422
_CLONE_NEWNET = 0x40000000
_OUR_NAMESPACE = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    require(result == 0, f"cannot use network namespaces, which need root: {os.strerror(ctypes.get_errno())}")


@contextmanager
def _coming_back() -> Iterator[None]:
    with Path(_OUR_NAMESPACE).open("rb") as before:
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _CLONE_NEWNET))


class Namespace:
    def __init__(self) -> None:
        with _coming_back():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._descriptor = os.open(_OUR_NAMESPACE, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        """For this thread only. Sockets and processes that it makes meanwhile stay inside."""
        with _coming_back():
            _check(_libc.setns(self._descriptor, _CLONE_NEWNET))
            yield

    def run(self, command: str) -> str:
        with self.entered():
            return run(*command.split())

    def close(self) -> None:
        os.close(self._descriptor)


class Host(Namespace):
    """Its filters act on what arrives, so a sender learns no more than it would from a real wire."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self.address = address

    @property
    def sent_bytes(self) -> int:
        """With the headers of Ethernet, IP and TCP."""
        with self.entered():
            lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if line.split(":")[0].strip() == "eth0")

    def drop_from(self, senders: Iterable["Host"]) -> None:
        self._filter(f"ip saddr {{ {', '.join(sender.address for sender in senders)} }} drop")

    def refuse(self, caller: "Host") -> None:
        """Connections that we make to the caller still work."""
        self._filter(f"ip saddr {caller.address} tcp dport {PEER_PORT} reject with tcp reset")

    def lose(self, percent: int) -> None:
        self._filter(f"iifname eth0 numgen random mod 100 lt {percent} drop")

    def slow_to(self, kilobits_per_second: int) -> None:
        """What it sends. Healing does not undo this."""
        self.run(f"tc qdisc replace dev eth0 root tbf rate {kilobits_per_second}kbit burst 3100 latency 400ms")

    def _filter(self, rule: str) -> None:
        self.run(f"nft add rule inet rig input {rule}")


class Network:
    def __init__(self, round_trip_ms: float = 0) -> None:
        self._switch, self._round_trip_ms = Namespace(), round_trip_ms
        self._hosts: list[Host] = []
        self._wires: list[subprocess.Popen[bytes]] = []
        self._switch.run("ip link add name switch up type bridge")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for wire in self._wires:
            wire.kill()
            wire.wait()
        for namespace in [*self._hosts, self._switch]:
            namespace.close()

    def add_host(self) -> Host:
        number = len(self._hosts) + 1
        self._hosts.append(host := Host(f"192.0.2.{number}"))
        self._plug_in(host, f"port{number}")
        host.run("ip link set dev lo up")
        host.run(f"ip address add {host.address}/24 dev eth0")
        # Otherwise 64 kB would pass as one packet, to be lost as one and counted with one header.
        host.run("ip link set dev eth0 gso_max_segs 1 up")
        host.run("nft add table inet rig ; add chain inet rig input { type filter hook input priority 0 ; }")
        return host

    def split(self, side: list[Host], other_side: list[Host]) -> None:
        for here, there in ((side, other_side), (other_side, side)):
            for host in here:
                host.drop_from(there)

    def heal(self) -> None:
        for host in self._hosts:
            host.run("nft flush chain inet rig input")

    def _plug_in(self, host: Host, port: str) -> None:
        if not self._round_trip_ms:
            self._switch.run(f"ip link add name {port} up master switch type veth peer name eth0 netns {host.path}")
            return
        with self._switch.entered():
            near = open_tap(port)
        with host.entered():
            far = open_tap("eth0")
        # A round trip takes two wires, each twice.
        self._wires.append(start_wire((near, far), self._round_trip_ms / 4e3))
        self._switch.run(f"ip link set dev {port} master switch up")
