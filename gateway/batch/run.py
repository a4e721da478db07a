"""Driving the engine over files."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from gateway.batch.clock import Chunk, Clock
from gateway.batch.outputs import Output, Writer, opened, plan_outputs
from gateway.batch.scratch import scratch_database
from gateway.batch.where import Where
from gateway.core.engine import Engine
from gateway.core.log import Effects, Instant, Origin
from gateway.core.site import Site
from gateway.errors import ConfigError, suggest
from gateway.files.drained import as_stored
from gateway.files.patterns import find_files
from gateway.files.recordings import Record, Recording, merged_records, name_recordings, recognised
from gateway.files.tables import load_initial_tables

Outcome = Literal["rejected", "late", "set aside"]


class Observer(Protocol):
    def warn(self, message: str) -> None: ...

    def advance(self, rows: int) -> None:
        """This many more rows have been through the engine."""

    def note(self, outcome: Outcome, record: Record | None, reason: str) -> None: ...


@dataclass(frozen=True)
class Batch:
    site: Site
    # Only those that `where` may match.
    recordings: list[Recording]
    tables: Mapping[str, Sequence[Path]]
    where: Where | None
    outputs: list[Output]


def plan_batch(
    site: Site,
    inputs: Sequence[str],
    condition: str | None,
    outputs: Sequence[str],
    delays: Sequence[str],
    warn: Callable[[str], None],
) -> Batch:
    """Everything that can be checked before a file is opened."""
    tables: dict[str, list[Path]] = {}
    for name, has_equals, pattern in (argument.partition("=") for argument in inputs):
        if has_equals and name in site.tables:
            tables.setdefault(name, []).extend(path for path, _ in find_files(pattern))
        elif has_equals and name not in site.streams:
            raise ConfigError(f"there is no stream or table `{name}`", suggest(name, [*site.streams, *site.tables]))
    for_streams = [argument for argument in inputs if "=" not in argument or argument.partition("=")[0] not in tables]
    recordings = name_recordings(site.streams, for_streams, delays)
    files = [recording.path for recording in recordings] + [path for paths in tables.values() for path in paths]
    files += [table.load for table in site.settings.tables.values() if table.load]
    planned = plan_outputs(site, outputs, files)
    folders = [Path(argument.partition("=")[2]).expanduser().resolve() for argument in inputs]
    for path in (output.path for output in planned if output.path):
        if any(folder in path.resolve().parents for folder in folders):
            warn(f"{path} lies in an input folder, so the next run will read it as input")
    if condition is None:
        return Batch(site, recognised(recordings), tables, None, planned)
    where = Where(condition, recordings, time.time_ns() // 1_000, warn)
    if not (wanted := list(filter(where.may_match, recordings))):
        warn("--where matches none of the files")
    return Batch(site, recognised(wanted), tables, where, planned)


def run_batch(batch: Batch, observer: Observer) -> None:
    with scratch_database() as db, ExitStack() as stack:
        writers = [stack.enter_context(opened(output, db)) for output in batch.outputs]
        run_files(batch, db, observer, writers)
        db.execute("PRAGMA temp_store = FILE")  # the final rows may be too many to sort in memory
        for writer in writers:
            writer.finish()


def run_files(batch: Batch, db: sqlite3.Connection, observer: Observer, writers: Sequence[Writer] = ()) -> int:
    """Leaves every row in `db`. Gives the clock's time at the end."""
    site, clock = batch.site, Clock(batch.site, observer.warn)
    engine = scratch_engine(site, db)
    load_initial_tables(site, db, batch.tables)
    origins = {each.table: Origin(name, is_row=each.table is not each) for name, each in site.streams.items()}

    def origin_of(record: Record) -> Origin:
        stream = record.recording.stream
        if record.fault:
            return Origin(stream.name, fault=record.fault)
        return Origin(stream.name, arrived=record.arrived, is_row=True) if record.recording.drained else origins[stream]

    has_times = any(recording.stream.clock or recording.drained for recording in batch.recordings)
    with _taking_stored_values(site, batch.recordings):
        return drive(engine, clock, clock.chunks(_records(batch, observer), has_times), origin_of, observer, writers)


@contextmanager
def _taking_stored_values(site: Site, recordings: Sequence[Recording]) -> Iterator[None]:
    """The engine reads rows with a stream's `table`. One that other files need reads drained rows rightly too."""
    tables = {name: stream.table for name, stream in site.streams.items()}
    drained = [each for each in recordings if each.drained]
    needed = {each.stream.name for each in recordings if each.configured and not each.drained}
    for name in {each.stream.name for each in drained} - needed:
        site.streams[name].table = as_stored(site.streams[name])
    for recording in drained:
        recording.stream = site.streams[recording.stream.name].table
    try:
        yield
    finally:
        for name, table in tables.items():
            site.streams[name].table = table


def scratch_engine(site: Site, db: sqlite3.Connection) -> Engine:
    site.feeds.clear()  # nothing would ever drain their change logs
    engine = Engine(site, db, time.monotonic)
    engine.is_live = False
    return engine


def drive(
    engine: Engine,
    clock: Clock,
    chunks: Iterable[Chunk],
    origin_of: Callable[[Record], Origin],
    observer: Observer,
    writers: Sequence[Writer] = (),
) -> int:
    """Runs the chunks, and then closes what is open. Gives the clock's time at the end."""

    def take(records: Sequence[Record], now: Instant, is_end: bool = False) -> None:
        events = [(origin_of(each), each.payload) for each in records]
        while True:
            effects = engine.process(events, now, tick=True, is_end=is_end)
            _account(engine.db, effects, records, observer)
            for writer in writers:
                writer.catch_up(engine.last_seq)
            if not engine.has_chores:
                return
            events, records = [], []

    for chunk in chunks:
        take(chunk.records, chunk.now)
        observer.advance(len(chunk.records))
    take([], clock.now, is_end=True)
    return clock.now.wall


def _records(batch: Batch, observer: Observer) -> Iterator[Record]:
    records = merged_records(batch.recordings, observer.warn)
    return batch.where.matching(records) if batch.where else records


def _account(db: sqlite3.Connection, effects: Effects, records: Sequence[Record], observer: Observer) -> None:
    """Tell what became of the rows that gave no result."""

    def record_of(seq: int) -> Record | None:
        return records[seq - effects.first_seq] if 0 <= seq - effects.first_seq < len(records) else None

    for seq, reason in sorted(effects.rejects.items()):
        observer.note("rejected", record_of(seq), reason)
    for seq, (pipeline, reason, _) in effects.set_aside.items():
        observer.note("set aside", record_of(seq), f"results of `{pipeline}`: {reason}")
    late = {pipeline: count for (pipeline, what), count in effects.counts.items() if what == "late"}
    for pipeline, count in late.items():
        query = "SELECT _seq, reason FROM _late WHERE _seq >= ? AND pipeline = ?"
        found = db.execute(query, (effects.first_seq, pipeline)).fetchall()
        # The others are rows of earlier transactions, whose lines are no longer known.
        for seq, reason in found + [(0, "it was held back and never fitted in")] * (count - len(found)):
            observer.note("late", record_of(seq), f"in `{pipeline}`, {reason}")
