"""Stored decisions, read back to answer a request or a repeated event."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.pipeline import Pipeline
from gateway.core.steps.publish import Publish
from gateway.values import for_json, quoted

Answer = dict[str, Any]
# What a paused stream answers.
HELD: Answer = {"held": True}


class Answers:
    def __init__(self, db: sqlite3.Connection, pipeline: Pipeline, publishers: Sequence[Publish]) -> None:
        self._db, self.pipeline = db, pipeline
        self._publishers = [publisher for publisher in publishers if publisher.owner == pipeline.name]
        stored = pipeline.stored
        self._names = list(stored.values())
        self._query = f"SELECT {', '.join(map(quoted, stored))} FROM {quoted(pipeline.log.table)} WHERE _seq = ?"

    def rows(self, seq: int) -> list[dict[str, Any]]:
        """As JSON shows them."""
        frame, columns = self._frame(seq), self.pipeline.columns
        shown = [for_json(kind, frame.values(name)) for name, kind in columns.items()]
        return [dict(zip(columns, row, strict=True)) for row in zip(*shown, strict=True)]

    def publish_again(self, first_seq: int, seq: int, effects: Effects) -> None:
        """Never retained: a newer decision may be by now."""
        if self._publishers and len(frame := self._frame(first_seq)):
            sent = len(effects.publications)
            for publisher in self._publishers:
                publisher.send(frame, effects, retain=False)
            effects.publications[sent:] = [
                each._replace(seqs=[seq] * len(each.seqs)) for each in effects.publications[sent:]
            ]

    def _frame(self, seq: int) -> Frame:
        return Frame.of_rows(self._names, self._db.execute(self._query, (seq,)).fetchall())
