"""From files or hot rows to a pipeline's chosen rows and their labels."""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gateway.batch.run import Observer, plan_batch, run_files, scratch_engine
from gateway.batch.scratch import scratch_database
from gateway.config.training import Train
from gateway.core.pipeline import Pipeline
from gateway.core.site import Site
from gateway.errors import ConfigError, GatewayError, suggest
from gateway.files.recordings import Recording
from gateway.store.database import inspecting
from gateway.training.alarms import Periods
from gateway.training.hot import HotRows, written_tables
from gateway.training.rows import LABEL, TIME, Rows, as_objects
from gateway.training.selection import Expression, Selection
from gateway.training.sites import reduced


@dataclass(frozen=True)
class Source:
    """Where rows come from, as the command line says it. With no `inputs`, they are the hot rows."""

    inputs: Sequence[str]
    where: str | None
    delays: Sequence[str]
    must_replay: bool
    warn: Callable[[str], None]
    watch: Callable[[Sequence[Recording]], AbstractContextManager[Observer]]


class Gathering:
    """`numbers` come as floats, and `others` as they are."""

    def __init__(
        self,
        site: Site,
        pipeline: Pipeline,
        train: Train,
        source: Source,
        numbers: Sequence[str],
        others: Sequence[str],
        label: Expression | None,
        condition: Expression | None,
        skips_alarms: bool = False,
    ) -> None:
        if source.delays and not source.inputs:
            raise ConfigError("--delay goes with --input", "Hot rows come in the order in which they arrived.")
        for name in (name for name in [*numbers, *others] if name not in pipeline.row):
            raise ConfigError(f"pipeline `{pipeline.name}` has no column `{name}`", suggest(name, pipeline.row))
        self._site, self._pipeline, self._train, self._source = site, pipeline, train, source
        self._numbers, self._others = numbers, others
        periods = Periods(site, pipeline, train.before_alarm)
        self._periods = periods if skips_alarms and periods.exist else None
        conditions = [condition] if condition else []
        if source.where is not None and not source.inputs:
            conditions.append(Expression(source.where, "--where", site, pipeline))
        keys = periods.columns if self._periods else []
        self._selection = Selection(pipeline, [*numbers, *others, *keys], label, conditions)
        self.origin = "files"
        # Why rows that `where` chose were left out.
        self.left_out: Counter[str] = Counter()

    def pieces(self) -> Iterator[Rows]:
        with scratch_database() as db:
            now = self._run_files(db) if self._source.inputs else self._take_hot_rows(db)
            if self._periods:
                self._periods.read(db)
            for rows in self._selection.run(db, now):
                if rows := self._usable(rows, now):
                    yield self._as_columns(rows)

    def _run_files(self, db: sqlite3.Connection) -> int:
        source = self._source
        site = reduced(self._site, self._selection, self._tables())
        batch = plan_batch(site, source.inputs, source.where, [], source.delays, source.warn)
        with source.watch(batch.recordings) as observer:
            return run_files(batch, db, observer)

    def _take_hot_rows(self, db: sqlite3.Connection) -> int:
        path, pipeline, now = self._site.settings.database, self._pipeline, time.time_ns() // 1_000
        with inspecting(path) as live, self._source.watch([]) as observer:
            if live is None:
                raise GatewayError(f"there are no hot rows: {path} does not exist\n  Give files with --input.")
            hot, site = HotRows(live, db, observer, self._train.max_hot_rows), self._site
            if not self._source.must_replay and hot.has(pipeline, self._selection.needed):
                self.origin = "stored rows"
                scratch_engine(site, db)
                hot.copy_stored(pipeline, self._tables())
            else:
                self.origin = "replayed hot rows"
                # Events are numbered anew, so the logs that a label reads must come from the same run.
                logs = self._tables() & {*site.streams, *site.pipelines}
                hot.replay(reduced(self._without_ids(), self._selection, logs), pipeline, logs, written_tables(site))
                for table in sorted(self._tables() - logs):
                    hot.copy(table)
        if hot.is_cut_short:
            self._source.warn(f"only the newest {self._train.max_hot_rows:,} hot rows are read: see `max_hot_rows`")
        return now

    def _tables(self) -> set[str]:
        return self._selection.tables | ({"alarms"} if self._periods else set())

    def _without_ids(self) -> Site:
        """Repeats were never stored, and an id that has come again was forgotten in between."""
        settings = self._site.settings
        streams = {
            name: each.model_copy(update={"id": [], "remember": None}) for name, each in settings.streams.items()
        }
        slots = {name: replace(slot, offered={}) for name, slot in self._site.models.items()}
        return Site(settings.model_copy(update={"streams": streams}), slots)

    def _usable(self, rows: list[tuple[Any, ...]], now: int) -> list[tuple[Any, ...]]:
        def keep(reason: str, kept: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
            self.left_out[reason] += len(rows) - len(kept)
            return kept

        if periods := self._periods:
            places = {name: place for place, name in enumerate(self._selection.columns)}
            rows = keep("skipped_in_alarm", [row for row in rows if not periods.cover(row, places)])
        if self._selection.label:
            # Early reports are all of one kind, so they wait with the rest.
            delay = self._train.label_delay
            rows = keep("unlabelled", [r for r in rows if r[-1] is not None and (not delay or r[0] <= now - delay)])
        return rows

    def _as_columns(self, rows: list[tuple[Any, ...]]) -> Rows:
        columns = dict(zip([*self._selection.columns, LABEL], zip(*rows, strict=True), strict=True))
        found: Rows = {name: as_objects(columns[name]) for name in [*self._others, LABEL]}
        for name in self._numbers:
            if not set(map(type, columns[name])) <= {int, float, type(None)}:
                raise GatewayError(f"`{name}` holds text, and must be a number\n  Make it one in the pipeline's sql.")
            found[name] = np.array(columns[name], np.float64)
        return found | {TIME: np.array(columns[TIME], np.int64)}
