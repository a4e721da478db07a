"""The configuration, checked through and compiled: everything that can be known without a database."""

import re
from collections.abc import Iterator, Mapping

from gateway.config import streams
from gateway.config.settings import Settings
from gateway.core.drained import FeedPlan, check_places, plan_feeds
from gateway.core.mirrored import check_mirror
from gateway.core.ordering import causes_of, in_order_of_changes
from gateway.core.pipeline import Pipeline, Stages
from gateway.core.replicated import (
    check_adds_once,
    check_closes_alike,
    check_follows_once,
    check_table_name,
    check_wait,
)
from gateway.core.steps.alarm import BUILT_IN_ALARMS, AlarmPlan
from gateway.core.tables import BUILT_IN, log_definition, stream_columns
from gateway.core.watching import WatchPlan, compile_watching
from gateway.decode.stream import Stream
from gateway.errors import ConfigError, located, suggest
from gateway.scoring.slot import Slot
from gateway.sql.indexes import Lookup
from gateway.sql.kinds import lookup
from gateway.sql.merging import Merging, compile_merging
from gateway.sql.procedure import Procedure
from gateway.sql.relation import Log
from gateway.sql.sandbox import Access, Sandbox
from gateway.sql.select import compile_timer, parse_select
from gateway.sql.syntax import Statement
from gateway.sql.tables import declare_table
from gateway.times import SECOND
from gateway.topics import TopicPattern
from gateway.values import quoted


class Site:
    def __init__(self, settings: Settings, models: Mapping[str, Slot] | None = None) -> None:
        """`models` stand in for those that are in effect."""
        self.settings = settings
        self.models = dict(models or {})
        self.streams: dict[str, Stream] = {}
        # What follows each table's name in CREATE TABLE.
        self.tables: dict[str, str] = {}
        # Those of them that are replicated.
        self.merging: dict[str, Merging] = {}
        # In the order in which they run.
        self.pipelines: dict[str, Pipeline] = {}
        self.feeds: list[FeedPlan] = []
        self._logs: dict[str, Log] = {}
        self.sandbox = Sandbox()
        self.catalog = self.sandbox.catalog
        with located(file=str(settings.file)):
            try:
                self._compile()
            except RecursionError:
                raise ConfigError(
                    "an SQL expression is too long", "Shorten it, as with IN for a chain of ORs."
                ) from None

    def downstream(self, stream: str) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines.values() if self.streams[stream] in pipeline.streams]

    def set_off_by(self, stream: str) -> list[Pipeline]:
        """Those downstream, and those that follow what they change."""
        return [each for each in self.pipelines.values() if self.streams[stream] in each.streams + each.causes]

    @property
    def watches(self) -> list[WatchPlan]:
        return [plan for pipeline in self.pipelines.values() for plan in pipeline.watches]

    @property
    def alarms(self) -> list[AlarmPlan]:
        return [alarm for pipeline in self.pipelines.values() for alarm in pipeline.alarms]

    def published_topics(self, to: str | None) -> list[TopicPattern]:
        topics = [each.topic for pipeline in self.pipelines.values() for each in pipeline.destinations if each.to == to]
        alarms = [alarm.name for alarm in self.alarms if alarm.to == to] + [*BUILT_IN_ALARMS] * (to is None)
        mirrors = [table.mirror for table in self.settings.tables.values() if table.mirror]
        topics += [TopicPattern(mirror.topic) for mirror in mirrors if mirror.to == to]
        return topics + [TopicPattern(f"alarms/{name}/{{key}}") for name in alarms]

    def lookups(self) -> Iterator[Lookup]:
        for pipeline in self.pipelines.values():
            yield from _lookups_of(pipeline)

    def _compile(self) -> None:
        settings = self.settings
        self._check_names()
        for name in ("rejects", "alarms"):
            self.sandbox.add_table(name, log_definition(BUILT_IN[name], typed=True), BUILT_IN[name])
        for name, stream in settings.streams.items():
            if stream.source is not None and stream.source not in settings.sources:
                fix = suggest(stream.source, settings.sources)
                raise ConfigError(f"there is no [sources.{stream.source}]", fix, f"streams.{name}.source")
            self.streams[name] = Stream(name, stream, settings.sources.get(stream.source or ""))
            self._logs[name] = Log(name, event_time=stream.time)
            columns = stream_columns(self.streams[name])
            self.sandbox.add_table(name, log_definition(columns, typed=True), columns)
        for name, table in settings.tables.items():
            with located(f"tables.{name}.columns"):
                self.tables[name] = declare_table(name, table.columns, self.sandbox)
        for name in self.tables:
            with located(f"tables.{name}.columns"):
                self.sandbox.check(f"DELETE FROM {quoted(name)}", may_write=True)
                self._linked({name})
            check_mirror(name, settings, self.sandbox)
            if (replicate := settings.tables[name].replicate) is not False:
                check_table_name(name)
                rules = {} if replicate is True else replicate
                self.merging[name] = compile_merging(name, self.tables[name], rules, self.sandbox)
        for name in (name for name in settings.models if name not in self.models):
            with located(f"models.{name}"):
                self.models[name] = _load_slot(name, settings)
        for name, statement in self._in_running_order():
            self._add_pipeline(name, statement)
        self._link_changes()
        for each in self.streams.values():
            self.check_readable(each)
            check_wait(each, self.downstream(each.name), self.merging)
        for name, drain in settings.drains.items():
            self.feeds += plan_feeds(name, drain, self.pipelines, self.sandbox)
        check_places(self.feeds, settings.drains)
        for name, model in settings.models.items():
            users = list(self.models[name].offered)
            if model.retrain and (model.retrain.pipeline not in users if model.retrain.pipeline else len(users) != 1):
                cause, key = "it must name one pipeline that uses the model", f"models.{name}.retrain.pipeline"
                raise ConfigError(cause, suggest(model.retrain.pipeline or "", users), key)

    def _check_names(self) -> None:
        seen = dict.fromkeys(BUILT_IN, "a built-in table")
        for section in ("streams", "tables", "pipelines"):
            for name in getattr(self.settings, section):
                if name.lower() in seen:
                    fix = "Rename it: streams, tables and pipelines are all SQL tables."
                    raise ConfigError(f"the name is taken by {seen[name.lower()]}", fix, f"{section}.{name}")
                seen[name.lower()] = f"{section}.{name}"

    def check_readable(self, stream: Stream) -> None:
        if not stream.pattern or stream.config.source != self.settings.broker_for(stream.config.source):
            return
        sample = re.sub(r"\{\w+\}|[+#]", "\ue000", stream.pattern.text)
        for pattern in self.published_topics(stream.config.source):
            if pattern.match(sample) is not None and "#" not in stream.pattern.text:
                cause = f'a pipeline publishes to "{pattern.text}", so no device may, and this would read nothing'
                fix = "To chain pipelines, write FROM and the first one's name."
                raise ConfigError(cause, fix, f"streams.{stream.name}.topic")

    def _in_running_order(self) -> list[tuple[str, Statement]]:
        waiting: dict[str, Statement] = {}
        for name, pipeline in self.settings.pipelines.items():
            with located(f"pipelines.{name}.sql"):
                waiting[name] = parse_select(pipeline.sql, on_a_timer=pipeline.every is not None)
        ordered = []
        while waiting:
            names = {name.lower() for name in waiting}
            names |= {f"changes({name})" for name in names}
            ready = next((name for name, sql in waiting.items() if not sql.tables() & names), None)
            if ready is None:
                cause = f"pipelines read themselves in a circle: {', '.join(waiting)}"
                fix = "For earlier rows, use a window, or a table that a procedure keeps."
                raise ConfigError(cause, fix, f"pipelines.{next(iter(waiting))}.sql")
            ordered.append((ready, waiting.pop(ready)))
        return ordered

    def _add_pipeline(self, name: str, statement: Statement) -> None:
        config, sandbox = self.settings.pipelines[name], self.sandbox
        with located(f"pipelines.{name}.sql"):
            if config.every:
                query, watches = compile_timer(statement, sandbox), list[WatchPlan]()
            else:
                query, watches = compile_watching(name, statement, self._logs, sandbox)
        is_roll_up = any(plan.is_roll_up for plan in watches)
        upstream = [self.pipelines[source] for source in query.sources if source in self.pipelines and not is_roll_up]
        origins = [self.streams[source] for source in query.sources if source in self.streams]
        # A repeat is answered from the pipeline's rows, so they stay as long as its id does.
        keeps = [each.keep for each in upstream] + [max(s.config.keep, s.config.remember or 0) for s in origins]
        keeps += [self.pipelines[plan.source].keep for plan in watches if plan.source in self.pipelines]
        keep = max(keeps, default=streams.Stream().keep) if config.keep is None else config.keep
        ancestors = list(dict.fromkeys(origins + [stream for each in upstream for stream in each.streams]))
        pipeline = Pipeline(name, ancestors, query, keep, config.forget, config.every, watches)
        before = [self.pipelines[driver] for driver in pipeline.drivers if driver in self.pipelines]
        pipeline.follows = {plan.source for plan in watches}.union(*(each.follows for each in before))
        alike = {*self.merging, *(each.name for each in before if each.is_alike_everywhere)}
        pipeline.is_alike_everywhere = bool(pipeline.follows) and alike.issuperset(pipeline.drivers)
        Stages(pipeline, self.settings, sandbox).add(self.models)
        for alarm in pipeline.alarms:
            if sum(other.name == alarm.name for other in self.alarms + pipeline.alarms) > 1:
                raise ConfigError(
                    f"two alarms are named `{alarm.name}`", "Give each a `name`.", f"pipelines.{name}.alarm"
                )
        if pipeline.procedure:
            self._widen(pipeline.procedure.access)
        self._check_reach(pipeline)
        check_adds_once(pipeline, self.pipelines, self.merging)
        check_closes_alike(pipeline)
        self.pipelines[name], self._logs[name] = pipeline, pipeline.log
        visible = {column: kind for column, kind in pipeline.log_columns.items() if not column.startswith("_for_")}
        sandbox.add_table(pipeline.log.table, log_definition(visible, typed=False), visible)
        if query.keeps_current_rows:
            sandbox.add_table(name, log_definition(pipeline.current_columns, typed=False), pipeline.current_columns)

    def _link_changes(self) -> None:
        """Only now is it known what each procedure writes."""
        self.pipelines = pipelines = in_order_of_changes(self.pipelines)
        watched = {plan.source for plan in self.watches}
        for name, pipeline in pipelines.items():
            pipeline.is_watched = name in watched
            if pipeline.follows:
                before = [pipelines[cause] for cause in causes_of(pipeline, pipelines)]
                pipeline.causes = [s for s in self.streams.values() if any(s in each.streams for each in before)]
            check_follows_once(pipeline, pipelines, self.merging)

    def _check_reach(self, pipeline: Pipeline) -> None:
        keeps = {name: (stream.config.keep, "streams") for name, stream in self.streams.items()}
        keeps |= {name: (each.keep, "pipelines") for name, each in self.pipelines.items() if each.log.table == name}
        for found in _lookups_of(pipeline):
            keep, section = keeps.get(found.table, (found.reach, ""))
            if found.reach > keep:
                cause = (
                    f"looks {found.reach / SECOND:,.0f} s back in `{found.table}`, which keeps {keep / SECOND:,.0f} s"
                )
                fix = f"Raise {section}.{found.table}.keep, or use an OVER window, which needs no kept rows."
                raise ConfigError(cause, fix, f"pipelines.{pipeline.name}")

    def _widen(self, access: Access) -> None:
        """Through a foreign key, a write to one table may read or change another."""
        while (more := self._linked(access.writes)) - access.writes:
            access.writes |= more

    def _linked(self, tables: set[str]) -> set[str]:
        linked = set(tables)
        for child in self.tables:
            for row in self.sandbox.db.execute(f"PRAGMA foreign_key_list({quoted(child)})").fetchall():
                if not (parent := lookup(self.tables, row[2])):
                    cause = f"refers to `{row[2]}`, which is not under [tables]"
                    raise ConfigError(cause, suggest(row[2], self.tables), f"tables.{child}.columns")
                if {child, parent} & tables:
                    linked |= {child, parent}
        return linked


def _lookups_of(pipeline: Pipeline) -> list[Lookup]:
    return pipeline.query.lookups + (pipeline.procedure.lookups if isinstance(pipeline.procedure, Procedure) else [])


def _load_slot(name: str, settings: Settings) -> Slot:
    # onnxruntime is heavy, and some sites have no model.
    from gateway.bundles.load import load_slot

    return load_slot(name, settings)
