"""Stored decisions, read back to answer a request or a repeated event."""

import sqlite3
from collections.abc import Container, Sequence
from typing import Any

import msgspec

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.pipeline import Pipeline
from gateway.core.steps.publish import Publish
from gateway.values import for_json, quoted

Answer = dict[str, Any]
# What a paused stream answers.
HELD: Answer = {"held": True}


class Answers:
    def __init__(
        self, db: sqlite3.Connection, pipeline: Pipeline, publishers: Sequence[Publish], brokers: Container[str]
    ) -> None:
        self._db, self.pipeline = db, pipeline
        self._publishers = [publisher for publisher in publishers if publisher.owner == pipeline.name]
        # A reversal is news for brokers' clients. It is never a command to a device.
        to_brokers = [
            each for each in self._publishers if each.destination.to is None or each.destination.to in brokers
        ]
        is_reversible = pipeline.is_replicated and pipeline.procedure is not None
        self._reversers = [told for each in to_brokers if is_reversible and (told := each.with_verdict())]
        stored = pipeline.stored
        self._names = list(stored.values())
        self._query = f"SELECT {', '.join(map(quoted, stored))} FROM {quoted(pipeline.log.table)} WHERE _seq = ?"

    def rows(self, seq: int) -> list[dict[str, Any]]:
        """As JSON shows them."""
        frame, columns = self._standing(seq), self.pipeline.columns
        shown = [for_json(kind, frame.values(name)) for name, kind in columns.items()]
        return [dict(zip(columns, row, strict=True)) for row in zip(*shown, strict=True)]

    def publish_again(self, first_seq: int, seq: int, effects: Effects) -> None:
        if self._publishers:
            _send(self._publishers, self._standing(first_seq), seq, effects)

    def publish_reversal(self, first_seq: int, seq: int, effects: Effects) -> None:
        """Another gateway has decided the same event, and what this one's procedure did is undone."""
        frame = self._stored(first_seq)
        if "ok" in frame.columns:
            frame = frame.take([at for at, ok in enumerate(frame.values("ok")) if ok])
        _send(self._reversers, frame.plus({"ok": [0] * len(frame), "reason": ["reversed"] * len(frame)}), seq, effects)

    def _stored(self, seq: int) -> Frame:
        return Frame.of_rows(self._names, self._db.execute(self._query, (seq,)).fetchall())

    def _standing(self, seq: int) -> Frame:
        """Where two gateways have decided an event, the decision that stands may be the other one."""
        query = "SELECT decisions FROM _winners WHERE _seq = ?"
        if not (winner := self.pipeline.is_replicated and self._db.execute(query, (seq,)).fetchone()):
            return self._stored(seq)
        names, rows = msgspec.msgpack.decode(winner[0]).get(self.pipeline.name, ([], []))
        named = [dict(zip(names, row, strict=True)) for row in rows]
        return Frame.of_rows(self._names, [[row.get(name) for name in self.pipeline.stored] for row in named])


def _send(publishers: Sequence[Publish], frame: Frame, seq: int, effects: Effects) -> None:
    """Never retained: a newer decision may be by now."""
    if len(frame):
        sent = len(effects.publications)
        for publisher in publishers:
            publisher.send(frame, effects, retain=False)
        effects.publications[sent:] = [e._replace(seqs=[seq] * len(e.seqs)) for e in effects.publications[sent:]]
