"""Events with an `id` take effect once."""

import hashlib
import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gateway.core.frame import Frame
from gateway.core.log import Effects
from gateway.core.steps.store import Inserter
from gateway.decode.stream import Stream
from gateway.values import for_json, quoted

_encode = msgspec.json.Encoder().encode


def ids_table(stream: str) -> str:
    return f"_ids_{stream}"


class Ids:
    def __init__(self, db: sqlite3.Connection, stream: Stream) -> None:
        self._db, self._stream, self._table = db, stream, quoted(ids_table(stream.name))
        self._id_fields, self._all_fields = sorted(stream.config.id), sorted(stream.columns)
        self._floats = [at for at, name in enumerate(self._all_fields) if stream.columns[name] == "float"]
        self._inserter = Inserter(db, ids_table(stream.name), ["_seq", "id", "digest"])

    def admit(self, frame: Frame, effects: Effects) -> tuple[Frame, dict[int, str]]:
        """The rows that are new, and the reason for each `_seq` that reuses an id for something else."""
        seqs, ids, digests = frame.values("_seq"), self._ids(frame), self._digests(frame)
        known, new, clashes = self.known(ids), [], {}
        for at, (seq, identity, digest) in enumerate(zip(seqs, ids, digests, strict=True)):
            first_seq, first_digest = known.setdefault(identity, (seq, digest))
            if first_seq == seq:
                new.append(at)
            elif first_digest in (digest, None):
                effects.repeats[seq] = first_seq
                effects.counts[self._stream.name, "repeats"] += 1
            else:
                shown = [for_json(self._stream.columns[name], [frame.values(name)[at]])[0] for name in self._id_fields]
                clashes[seq] = (
                    f"id {_encode(shown).decode()[1:-1][:100]} was already used by an event whose fields differ"
                )
        columns: list[Sequence[Any]] = [seqs, ids, digests]
        if new:
            self._inserter.insert(columns if len(new) == len(seqs) else [[c[at] for at in new] for c in columns])
        return frame.take(new), clashes

    def known(self, ids: Sequence[str]) -> dict[str, tuple[int, bytes | None]]:
        """Those that are remembered, each with its event's `_seq` and digest."""
        query = f"SELECT id, _seq, digest FROM {self._table} WHERE id IN (SELECT value FROM json_each(?))"
        return {row[0]: row[1:] for row in self._db.execute(query, (_encode(ids).decode(),))}

    def since(self, first_seq: int) -> dict[int, str]:
        return dict(self._db.execute(f"SELECT _seq, id FROM {self._table} WHERE _seq >= ?", (first_seq,)))

    def adopt(self, frame: Frame, ids: Mapping[int, str], is_comparable: bool) -> None:
        """Remember peers' events, by `_seq`. One may reuse an id that its gateway had forgotten."""
        digests = self._digests(frame) if is_comparable else [None] * len(frame)
        rows = [
            (seq, ids[seq], digest) for seq, digest in zip(frame.values("_seq"), digests, strict=True) if seq in ids
        ]
        self._db.executemany(f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?, ?)", rows)

    def forget_contents(self) -> None:
        """The stream's fields have changed, so earlier events can no longer be compared with their repeats."""
        self._db.execute(f"UPDATE {self._table} SET digest = NULL")

    def rebuild(self) -> None:
        """The `id` has changed: learn the hot rows' ids."""
        self._db.execute(f"DELETE FROM {self._table}")
        names = ["_seq", *self._id_fields]
        hot = self._db.execute(f"SELECT {', '.join(map(quoted, names))} FROM {quoted(self._stream.name)}")
        while rows := hot.fetchmany(10_000):
            frame = Frame.of_rows(names, rows)
            pairs = zip(frame.values("_seq"), self._ids(frame), strict=True)
            self._db.executemany(f"INSERT OR IGNORE INTO {self._table} VALUES (?, ?, NULL)", pairs)

    def _ids(self, frame: Frame) -> list[str]:
        return list(map(bytes.decode, map(_encode, frame.rows(self._id_fields))))

    def _digests(self, frame: Frame) -> list[bytes]:
        columns = [frame.values(name) for name in self._all_fields]
        # A peer digests the stored row, in which -0.0 has become 0.0.
        for at in (at for at in self._floats if 0.0 in columns[at]):
            columns[at] = [0.0 if value == 0 else value for value in columns[at]]
        return [hashlib.blake2b(row, digest_size=8).digest() for row in map(_encode, zip(*columns, strict=True))]
