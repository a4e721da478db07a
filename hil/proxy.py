"""A bad link: a TCP proxy on loopback that refuses, cuts, swallows replies, and counts."""

import random
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from hil.harness import free_port

_READ_SIZE = 64 * 1024


@dataclass
class _Fault:
    """It strikes once clients have sent `after` more bytes, and then `marker`."""

    swallows: bool
    after: int = 0
    marker: bytes = b""
    # From the first swallowed byte to the cut. With None, the link just stays silent.
    seconds: float | None = 0


class _Pair:
    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client, self.server = client, server
        self.swallowing: _Fault | None = None
        self.carried = 0
        # What was sent last, since a marker may lie across two reads.
        self.tail = b""

    def cut(self) -> None:
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Clients connect to `port`. `sent` counts their bytes and `received` the server's, as far as they were passed on.

    `faults` counts the `cuts` and the `swallowed` replies that really happened.
    """

    def __init__(self, target_port: int) -> None:
        self.target_port, self.port = target_port, free_port()
        self.sent = self.received = self.connections = 0
        self.faults: Counter[str] = Counter()
        # Every connection is cut once it has carried this many bytes from its client.
        self.most_per_connection: int | None = None
        self._lock = threading.Lock()
        self._pairs: set[_Pair] = set()
        self._fault: _Fault | None = None
        self._chance: tuple[random.Random, int] | None = None
        self._acceptor: threading.Thread | None = None
        # It stays bound while it is down, so that nothing else takes the port.
        self._listener = socket.socket()
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.bind(("127.0.0.1", self.port))
        self.up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.down()
        self._listener.close()

    def up(self) -> None:
        if not self._acceptor:
            self._listener.listen()
            self._acceptor = threading.Thread(target=self._accept, daemon=True)
            self._acceptor.start()

    def down(self) -> None:
        """Cut every connection, and refuse new ones."""
        if self._acceptor:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
            self._acceptor = None
        self.cut()

    def cut(self) -> None:
        with self._lock:
            for pair in self._pairs:
                pair.cut()

    def cut_after(self, size: int) -> None:
        """Once: pass this many more bytes from clients, and cut the connection that sends the next."""
        self._fault = _Fault(False, size)

    def swallow(self, after: int = 0, marker: bytes = b"", seconds: float | None = 0.05) -> None:
        """Once: when clients have sent `after` bytes and then `marker`, let that connection's requests through but
        drop what comes back. It is cut `seconds` after the first dropped byte, or with None left silent.
        """
        self._fault = _Fault(True, after, marker, seconds)

    def misbehave(self, seed: int, mean_bytes: int) -> None:
        """Until `behave`: a cut or a swallowed reply, each time that clients have sent about so many bytes."""
        with self._lock:
            self._chance = random.Random(seed), mean_bytes
            self._draw()

    def behave(self) -> None:
        with self._lock:
            self._chance = self._fault = self.most_per_connection = None

    def _draw(self) -> None:
        self._fault = None
        if self._chance:
            chance, mean_bytes = self._chance
            after = int(chance.expovariate(1 / mean_bytes))
            self._fault = _Fault(chance.random() < 0.5, after, seconds=chance.uniform(0, 0.1))

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket()
                pair = _Pair(client, server)
                with self._lock:
                    self._pairs.add(pair)
                    self.connections += 1
                threading.Thread(target=self._serve, args=(pair,), daemon=True).start()

    def _serve(self, pair: _Pair) -> None:
        with pair.client, pair.server:
            with suppress(OSError):
                pair.server.connect(("127.0.0.1", self.target_port))
                for end in (pair.client, pair.server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                requests = threading.Thread(target=self._pass_requests, args=(pair,), daemon=True)
                requests.start()
                self._pass_replies(pair)
                requests.join()
            with self._lock:
                self._pairs.remove(pair)

    def _pass_requests(self, pair: _Pair) -> None:
        with suppress(OSError):
            while data := pair.client.recv(_READ_SIZE):
                with self._lock:
                    size = self._passable(pair, data)
                    self.sent, pair.carried = self.sent + size, pair.carried + size
                    self.faults["cuts"] += size < len(data)
                pair.server.sendall(data[:size])
                if size < len(data):
                    pair.cut()
                    return
        with suppress(OSError):
            pair.server.shutdown(socket.SHUT_WR)

    def _passable(self, pair: _Pair, data: bytes) -> int:
        if self.most_per_connection is not None and pair.carried + len(data) > self.most_per_connection:
            return max(0, self.most_per_connection - pair.carried)
        if not (fault := self._fault):
            return len(data)
        if fault.after >= len(data):
            fault.after -= len(data)
            return len(data)
        if not fault.swallows:
            self._draw()
            return fault.after
        seen, fault.after = pair.tail + data[fault.after :], 0
        pair.tail = seen[-len(fault.marker) :] if fault.marker not in seen else b""
        if fault.marker in seen:
            pair.swallowing = fault
            self._draw()
        return len(data)

    def _pass_replies(self, pair: _Pair) -> None:
        with suppress(OSError):
            while (data := pair.server.recv(_READ_SIZE)) and not pair.swallowing:
                self.received += len(data)
                pair.client.sendall(data)
            if data and pair.swallowing:
                with self._lock:
                    self.faults["swallowed"] += 1
                if pair.swallowing.seconds is not None:
                    time.sleep(pair.swallowing.seconds)
                else:
                    while pair.server.recv(_READ_SIZE):
                        pass
        pair.cut()
