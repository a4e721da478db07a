"""For the rig `models`: its site, its simulated readings, and what each step of an update should lead to."""

import random
import select
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gateway.bundles import keys
from gateway.bundles.format import Bundle
from gateway.bundles.make import make_bundle
from gateway.scoring.model import Model
from hil.failure import require
from hil.harness import Gateway
from hil.wire import Connection, publication

_KEPT = 2
SITE = f"""
[streams.readings]
topic = "readings"
id = "serial"
fields = {{ serial = "int", x = "float" }}

[models.m]
path = "m.bundle"
updates = {{ keep = {_KEPT}, probation = "1h", max_latency = "1s" }}

[pipelines.scores]
sql = "SELECT serial, x FROM readings"
model = "m"
"""
READINGS_PER_SECOND, _MOST_IN_FLIGHT = 1_000, 500
# Every third version is frail: it fails on a hard reading.
_EASY, _HARD = range(1, 10), range(10, 20)


def _is_frail(version: int) -> bool:
    return version % 3 == 1 and version > 1


def bundle(version: int) -> Bundle:
    """Its score is `x` times its version, which it looks up in a table."""
    table = np.arange(_EASY.stop if _is_frail(version) else _HARD.stop, dtype=np.float32) * version
    nodes = [
        helper.make_node("Cast", ["X"], ["place"], to=TensorProto.INT64),
        helper.make_node("Gather", ["table", "place"], ["Y"]),
    ]
    given, gives = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 1])] for name in "XY")
    graph = helper.make_graph(nodes, "times", given, gives, [numpy_helper.from_array(table, "table")])
    onnx = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    return make_bundle("m", version, onnx, Model(onnx, ["x"], ["y"]), {"x": [float(x) for x in _EASY]})


def signed(made: Bundle, gateway: Gateway) -> bytes:
    return keys.signed(made, keys.own_key_file(gateway.data_dir)).to_bytes()


@dataclass(frozen=True)
class Stand:
    """How the versions stand. It is worked out here, with none of the product's code."""

    live: int = 1
    earlier: tuple[int, ...] = ()
    candidate: int | None = None
    trial: str | None = None
    highest: int = 1

    @property
    def shown(self) -> dict[str, Any]:
        versions = {"live": self.live, "candidate": self.candidate, "previous": self.earlier and self.earlier[-1]}
        return {name: str(each) if each else None for name, each in versions.items()} | {"trial": self.trial}

    def with_live(self, version: int) -> "Stand":
        return Stand(version, (*self.earlier, self.live)[-_KEPT:], None, "probation", max(version, self.highest))

    def pushed(self) -> "Stand":
        return self.with_live(self.highest + 1)

    def shadowed(self) -> "Stand":
        return replace(self, candidate=self.highest + 1, trial="shadow", highest=self.highest + 1)

    def rolled_back(self) -> "Stand":
        return Stand(self.earlier[-1], self.earlier[:-1], highest=self.highest)


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    # None if the gateway takes it by itself, when the readings become hard.
    route: str | None
    outcome: Callable[[Stand], Stand]
    # None for a bundle.
    body: dict[str, float] | None = None
    first: "Step | None" = None

    @property
    def is_push(self) -> bool:
        return self.route is not None and self.body is None


_PUSH = Step("push", "?stage=live", Stand.pushed)
# A turn through them takes three versions, of which the last is frail.
STEPS = [
    _PUSH,
    Step("shadow", "?stage=shadow", Stand.shadowed),
    Step("canary", "/promote", lambda stand: replace(stand, trial="canary"), {"canary": 0.5}),
    Step("promote", "/promote", lambda stand: stand.with_live(stand.highest), {}),
    Step("rollback", "/rollback", Stand.rolled_back, {}),
    Step("automatic rollback", None, Stand.rolled_back, first=_PUSH),
]


class Readings:
    """One device, which sends again what was not acknowledged."""

    def __init__(self, seed: int) -> None:
        self._dice, self.is_hard = random.Random(seed), False
        # A reading's serial is its place here.
        self._values: list[int] = []
        self.in_flight: dict[int, int] = {}
        self.acknowledged: set[int] = set()
        self._stored: dict[int, tuple[Any, ...]] = {}

    def connect(self, port: int) -> None:
        self.connection, self._due_at = Connection(port, "device"), time.monotonic()
        for serial in list(self.in_flight.values()):
            self._send(serial)

    def exchange(self, is_sending: bool) -> None:
        self.acknowledged.update(map(self.in_flight.pop, self.connection.acknowledgements()))
        while is_sending and self._due_at < time.monotonic():
            self._due_at += 1 / READINGS_PER_SECOND
            if len(self.in_flight) < _MOST_IN_FLIGHT:
                self._values.append(self._dice.choice(_HARD if self.is_hard else _EASY))
                self._send(len(self._values) - 1)
        self.connection.flush()

    def hang_up(self) -> None:
        """Call once the gateway is dead. Whatever it sent before that counts as a promise."""
        while self.connection.is_open:
            select.select([self.connection], [], [], 1)
            self.exchange(is_sending=False)
        self.connection.close()

    def audit(self, gateway: Gateway, highest: int) -> int:
        """Gives how many versions have scored."""
        rows = gateway.sql("SELECT serial, x, y, _model_version FROM scores")
        stored = {row[0]: row for row in rows}
        require(len(stored) == len(rows), f"{len(rows) - len(stored)} readings are stored twice")
        require(not (lost := self.acknowledged - stored.keys()), f"{len(lost)} acknowledged readings are lost")
        ((readings, rejects),) = gateway.sql("SELECT (SELECT count(*) FROM readings), (SELECT count(*) FROM rejects)")
        require((readings, rejects) == (len(rows), 0), f"{readings} readings, {len(rows)} scores, {rejects} rejects")
        require(self._stored.items() <= stored.items(), "a stored score has changed or gone")
        for serial, x, y, label in rows:
            version = int(label or 0)
            require(0 < version <= highest, f"reading {serial} names version {label}, which the gateway has not had")
            can_score = x == self._values[serial] and (x in _EASY or not _is_frail(version))
            require(can_score and y == x * version, f"reading {serial} has {y} for {x}, not version {label}'s score")
        self._stored = stored
        return len({row[3] for row in rows})

    def _send(self, serial: int) -> None:
        self.in_flight[packet_id := serial % 65_535 + 1] = serial
        payload = b'{"serial":%d,"x":%d}' % (serial, self._values[serial])
        self.connection.unsent += publication("readings", packet_id, payload)
