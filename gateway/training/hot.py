"""The gateway's hot rows, brought into a scratch database beside the running daemon.

Each read is of a few rows and is its own transaction, because a long one would keep the daemon's log from shrinking.
"""

import heapq
import sqlite3
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from gateway.batch.clock import Clock
from gateway.batch.run import Observer, drive, scratch_engine
from gateway.config import streams
from gateway.core.log import Origin
from gateway.core.pipeline import Pipeline
from gateway.core.site import Site
from gateway.decode.stream import Stream
from gateway.files.recordings import Record, Recording
from gateway.files.tables import load_initial_tables
from gateway.training.sites import tables_read, tables_written
from gateway.values import for_json, quoted

_ROWS_PER_READ = 2_048
_WAVEFORM_ROWS_PER_READ = 32


class HotRows:
    def __init__(self, live: sqlite3.Connection, scratch: sqlite3.Connection, observer: Observer, most: int) -> None:
        """Only the newest `most` rows of the pipeline, or of each of its streams, are taken."""
        self._live, self._scratch, self._observer, self._most = live, scratch, observer, most
        self.is_cut_short = False

    def has(self, pipeline: Pipeline, columns: set[str]) -> bool:
        """Whether the pipeline stores these columns, and has done so."""
        table = pipeline.log.table
        is_stored = columns <= {*pipeline.log_columns} & {*_columns(self._live, table)}
        return is_stored and bool(self._live.execute(f"SELECT 1 FROM {quoted(table)} LIMIT 1").fetchall())

    def copy_stored(self, pipeline: Pipeline, others: set[str]) -> None:
        """The others come last, so that they know of all that happened to those rows."""
        self.copy(pipeline.log.table, first_seq := self._first_seq([pipeline.log.table]))
        for table in sorted(others):
            self.copy(table, first_seq if table in pipeline.query.sources and not pipeline.query.groups else None)

    def copy(self, table: str, first_seq: int | None = None) -> None:
        """In place of what the scratch database has."""
        present = _columns(self._live, table)
        columns = [name for name in _columns(self._scratch, table) if name in present]
        names, marks = ", ".join(map(quoted, columns)), ", ".join("?" * len(columns))
        self._scratch.execute("PRAGMA foreign_keys = OFF")
        self._scratch.execute(f"DELETE FROM {quoted(table)}")
        for rows in self._read(table, columns, first_seq):
            with self._scratch:
                self._scratch.execute("BEGIN")
                self._scratch.executemany(f"INSERT OR IGNORE INTO {quoted(table)} ({names}) VALUES ({marks})", rows)
        self._scratch.execute("PRAGMA foreign_keys = ON")

    def replay(self, site: Site, pipeline: Pipeline, logs: set[str], written: set[str]) -> None:
        """Runs the streams' events again, in their order. `logs` are filled too, whether or not a pipeline reads them.

        What a table that is `written` by procedures holds now would tell an old event its future, so it starts over.
        """
        engine, clock = scratch_engine(site, self._scratch), Clock(site, self._observer.warn)
        load_initial_tables(site, self._scratch)
        read = set[str]().union(*map(tables_read, site.pipelines.values()))
        for table in sorted(read & site.tables.keys()):
            if table in written:
                self._observer.warn(f"`{table}` is rebuilt from the hot rows, so it lacks what older events left in it")
            elif _columns(self._live, table):
                self._observer.warn(f"`{table}` is read as it is now, also for events from before its rows were loaded")
                self.copy(table)
        first_seq = self._first_seq([stream.name for stream in pipeline.streams])
        events = [self._events(site, each, first_seq) for name, each in site.streams.items() if name in read | logs]
        records = (record for _, record in heapq.merge(*events, key=itemgetter(0)))

        def origin_of(record: Record) -> Origin:
            return Origin(record.recording.stream.name, arrived=record.arrival, is_row=True)

        drive(engine, clock, clock.chunks(records, has_times=True), origin_of, self._observer)

    def _events(self, site: Site, stream: Stream, first_seq: int) -> Iterator[tuple[int, Record]]:
        stream.table = _as_stored(stream)
        present = _columns(self._live, stream.name)
        if not present:
            return
        fields = [name for name in stream.columns if name in present]
        recording, encode = Recording(stream, site.settings.database, {}), msgspec.json.Encoder().encode
        for rows in self._read(stream.name, ["_seq", "_arrived", "_time", *fields], first_seq):
            seqs, arrivals, times, *columns = zip(*rows, strict=True)
            values = [
                column if stream.columns[name] == "time" else for_json(stream.columns[name], column)
                for name, column in zip(fields, columns, strict=True)
            ]
            for seq, arrived, time, *row in zip(seqs, arrivals, times, *values, strict=True):
                body = dict(zip(fields, row, strict=True), _time=time)
                if stream.config.time and body.get(stream.config.time) != time:
                    body[stream.config.time] = None  # its clock was unset, and the gateway went by its arrival
                yield seq, Record(recording, seq, arrived, body, encode(body))

    def _first_seq(self, tables: Sequence[str]) -> int:
        first = 0
        for table in (table for table in tables if _columns(self._live, table)):
            left, seq = self._most, 2**63 - 1
            query = f"SELECT _seq FROM {quoted(table)} WHERE _seq < ? ORDER BY _seq DESC LIMIT 1 OFFSET ?"
            while left and (found := self._live.execute(query, (seq, min(left, _ROWS_PER_READ) - 1)).fetchall()):
                left, seq = left - min(left, _ROWS_PER_READ), found[0][0]
            if not left and self._live.execute(query, (seq, 0)).fetchall():
                first, self.is_cut_short = max(first, seq), True
        return first

    def _read(self, table: str, columns: Sequence[str], first_seq: int | None) -> Iterator[list[tuple[Any, ...]]]:
        """In the order of its key, up to the row that was last when this began."""
        if not columns:
            return
        info = self._live.execute(f"PRAGMA table_info({quoted(table)})").fetchall()
        has_rowid = not self._live.execute(f"PRAGMA table_list({quoted(table)})").fetchall()[0][4]
        key = ["_rowid_"] if has_rowid else [quoted(row[1]) for row in sorted(info, key=itemgetter(5)) if row[5]]
        order, marks, source = ", ".join(key), ", ".join("?" * len(key)), f"FROM {quoted(table)}"
        backwards = ", ".join(f"{each} DESC" for each in key)
        if not (last := self._live.execute(f"SELECT {order} {source} ORDER BY {backwards} LIMIT 1").fetchall()):
            return
        at_once = _WAVEFORM_ROWS_PER_READ if any(row[2] == "BLOB" for row in info) else _ROWS_PER_READ
        head = f"SELECT {order}, {', '.join(map(quoted, columns))} {source} WHERE ({order}) <= ({marks})"
        start, after = f"_seq >= {first_seq}" if first_seq else "1", tuple[Any, ...]()
        while rows := self._live.execute(
            f"{head} AND {start} ORDER BY {order} LIMIT {at_once}", last[0] + after
        ).fetchall():
            start, after = f"({order}) > ({marks})", rows[-1][: len(key)]
            yield [row[len(key) :] for row in rows]


def written_tables(site: Site) -> set[str]:
    return set[str]().union(*map(tables_written, site.pipelines.values()))


def _columns(db: sqlite3.Connection, table: str) -> list[str]:
    return [row[1] for row in db.execute(f"PRAGMA table_info({quoted(table)})").fetchall()]


def _as_stored(stream: Stream) -> Stream:
    """Reads the fields' final values under their own names."""
    fields = {name: {"type": kind, "unit": "us" if kind == "time" else None} for name, kind in stream.columns.items()}
    config = streams.Stream.model_validate({"fields": fields, "time": stream.config.time})
    return Stream(stream.name, config, is_stamped=stream.has_timestamps)
