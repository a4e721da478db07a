"""Many WebSocket subscribers, each on its own key of a large table that simulated events keep changing.

A commit cannot be seen from outside, so latency counts from when the event was due to be sent, which is earlier.
"""

import http.client
import json
import random
import select
import socket
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from hil.bench.usage import cpu_seconds
from hil.failure import require
from hil.harness import Gateway
from hil.proxy import Proxy
from hil.wire import Connection, publication

ROWS = 100_000
_SECONDS_TO_FINISH = 10
_SITE = """
[streams.payments]
topic = "pay"
fields = { card = "text", number = "int" }

[tables.cards]
columns = "card TEXT PRIMARY KEY, balance INTEGER NOT NULL, last_payment INTEGER NOT NULL"
load = "cards.csv"

[pipelines.pay]
sql = "SELECT card, number FROM payments"
procedure = "UPDATE cards SET balance = balance - 1, last_payment = :number WHERE card = :card"
"""


class _Subscriber:
    def __init__(self, gateway: Gateway, card: str) -> None:
        self.socket = socket.create_connection(("127.0.0.1", gateway.http_port))
        self._protocol = ClientProtocol(parse_uri(f"ws://127.0.0.1:{gateway.http_port}/v1/live"))
        self.bytes, self.last_payment, self._is_ready = 0, -1, False
        request = self._protocol.connect()
        request.headers["Authorization"] = _bearer(gateway)
        self._protocol.send_request(request)
        self._flush()
        self.read()
        self._protocol.send_text(json.dumps({"subscribe": "card", "from": "cards", "key": card}).encode())
        self._flush()
        while not self._is_ready:
            self.read()
        self.bytes = 0

    def read(self) -> None:
        self._protocol.receive_data(data := self.socket.recv(2**16))
        require(data, "the gateway closed a subscriber's connection")
        self.bytes += len(data)
        for event in self._protocol.events_received():
            if isinstance(event, Frame) and event.opcode is Opcode.TEXT:
                message = json.loads(bytes(event.data))
                self._is_ready |= message["type"] == "ready"
                for row in message.get("rows", ()):
                    self.last_payment = row["last_payment"]
        self._flush()

    def close(self) -> None:
        self.socket.close()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self.socket.sendall(data)
            self.bytes += len(data)


def measure(folder: Path, subscribers: int, rate: int, seconds: float, is_concentrated: bool) -> dict[str, float]:
    """If `is_concentrated`, every change is to a row that someone follows."""
    gateway, dice = Gateway(folder, _SITE), random.Random(1)
    (folder / "cards.csv").write_text("card,balance,last_payment\n" + "".join(f"c{n},9999,-1\n" for n in range(ROWS)))
    followed = [f"c{n}" for n in dice.sample(range(ROWS), subscribers)]
    cards = [
        dice.choice(followed) if is_concentrated else f"c{dice.randrange(ROWS)}" for _ in range(int(rate * seconds))
    ]
    with gateway, ExitStack() as stack:
        assert gateway.process
        clients = {card: stack.enter_context(closing(_Subscriber(gateway, card))) for card in followed}
        cpu = cpu_seconds(gateway.process.pid)
        latencies = _exchange(stack.enter_context(closing(Connection(gateway.mqtt_port, "load"))), clients, cards, rate)
        cpu = cpu_seconds(gateway.process.pid) - cpu
        live_bytes, polled_bytes = sum(each.bytes for each in clients.values()) / seconds, _poll_once(gateway, followed)
    return {
        "changes_followed": len(latencies),
        "p50_ms": 1e3 * float(np.percentile(latencies, 50)),
        "p99_ms": 1e3 * float(np.percentile(latencies, 99)),
        "cores": cpu / seconds,
        "live_bytes_per_s": live_bytes,
        "polling_bytes_per_s": polled_bytes,
        "bytes_ratio": live_bytes / polled_bytes,
    }


def _exchange(publisher: Connection, clients: dict[str, _Subscriber], cards: list[str], rate: int) -> list[float]:
    """A change counts as seen once its row, or a later one of its key, has come."""
    by_descriptor = {client.socket.fileno(): card for card, client in clients.items()}
    unseen: dict[str, list[int]] = {card: [] for card in clients}
    latencies: list[float] = []
    expected, sent, began = sum(card in clients for card in cards), 0, time.perf_counter()
    with select.epoll() as poller:
        for descriptor in [*by_descriptor, publisher.fileno()]:
            poller.register(descriptor, select.EPOLLIN)
        while len(latencies) < expected or sent < len(cards):
            now = time.perf_counter() - began
            require(now < len(cards) / rate + _SECONDS_TO_FINISH, f"{expected - len(latencies)} changes never came")
            while sent < min(len(cards), int(now * rate) + 1):
                payload = json.dumps({"card": cards[sent], "number": sent}).encode()
                publisher.unsent += publication("pay", sent % 65_535 + 1, payload)
                unseen.get(cards[sent], []).append(sent)
                sent += 1
            publisher.flush()
            wait = sent / rate - (time.perf_counter() - began) if sent < len(cards) else 0.01
            select.select([poller], [], [], max(0.0, wait))
            for descriptor, _ in poller.poll(0):
                if (card := by_descriptor.get(descriptor)) is None:
                    publisher.receive()
                    continue
                clients[card].read()
                while unseen[card] and unseen[card][0] <= clients[card].last_payment:
                    latencies.append(time.perf_counter() - began - unseen[card].pop(0) / rate)
    return latencies


def _poll_once(gateway: Gateway, cards: list[str]) -> int:
    """The bytes, both ways, of asking for each card's row on a connection that stays open."""
    with (
        Proxy(gateway.http_port) as proxy,
        closing(http.client.HTTPConnection("127.0.0.1", proxy.port)) as connection,
    ):
        for card in cards:
            query = json.dumps({"sql": f"SELECT * FROM cards WHERE card = '{card}'"})
            connection.request("POST", "/v1/sql", query, {"Authorization": _bearer(gateway)})
            require(card.encode() in connection.getresponse().read(), "a poll did not give its row")
        return proxy.sent + proxy.received


def _bearer(gateway: Gateway) -> str:
    return f"Bearer {(gateway.data_dir / 'token').read_text()}"
