"""One pipeline's configuration, checked through and compiled."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gateway.config import dataflow
from gateway.config.serial import SerialSource
from gateway.config.settings import Settings
from gateway.core.steps.alarm import AlarmPlan
from gateway.core.steps.machines import PatternPlan
from gateway.core.steps.publish import Destination
from gateway.core.steps.python import PythonProcedure, load_function
from gateway.core.steps.score import VERSION_COLUMN
from gateway.core.tables import PEER_COLUMN, PIPELINE_COLUMNS
from gateway.core.watching import WatchPlan
from gateway.core.windows.patterns import Shape
from gateway.decode.stream import Stream
from gateway.errors import ConfigError, located, suggest
from gateway.scoring.slot import Slot
from gateway.sql.kinds import lookup
from gateway.sql.procedure import Procedure, RowSql, compile_conditions, compile_procedure
from gateway.sql.query import Query, changed_table
from gateway.sql.relation import Log
from gateway.sql.sandbox import Access, Sandbox
from gateway.topics import PLACEHOLDER, TopicPattern
from gateway.values import Columns

_PYTHON_PROCEDURE = re.compile(r"\s*(\S[^\n]*\.py)(?::(\w+))?\s*")
_MOST_PATTERN_STEPS = 60


@dataclass
class Pipeline:
    name: str
    # The streams that its rows descend from.
    streams: list[Stream]
    query: Query
    keep: int
    forget: int
    every: int | None = None
    watches: list[WatchPlan] = field(default_factory=list)
    # All the tables and current rows whose changes drive it, also through other pipelines; and whether only
    # replicated tables do, so that it gives the same at every gateway.
    follows: set[str] = field(default_factory=set)
    is_alike_everywhere: bool = False
    # The streams whose events can set it off by changing those; and whether its own current rows are watched.
    causes: list[Stream] = field(default_factory=list)
    is_watched: bool = False
    # The tables that its procedure can change.
    writes: frozenset[str] = frozenset()
    pattern: PatternPlan | None = None
    model: Slot | None = None
    # Tells which rows a version of the model would raise an alarm for.
    model_alarms: RowSql | None = None
    procedure: Procedure | PythonProcedure | None = None
    alarms: list[AlarmPlan] = field(default_factory=list)
    # All that its stages make; and the part that is kept and sent.
    row: Columns = field(default_factory=dict)
    columns: Columns = field(default_factory=dict)
    destinations: list[Destination] = field(default_factory=list)

    @property
    def drivers(self) -> list[str]:
        """The streams, pipelines and tables whose rows or changes it takes."""
        of_rows = (name for name in self.query.sources if not changed_table(name))
        return list(dict.fromkeys([*of_rows, *(plan.source for plan in self.watches)]))

    @property
    def is_roll_up(self) -> bool:
        return any(plan.is_roll_up for plan in self.watches)

    @property
    def lateness(self) -> int:
        return max((stream.config.lateness for stream in self.streams + self.causes), default=0)

    @property
    def is_replicated(self) -> bool:
        return any(stream.config.replicate for stream in self.streams)

    @property
    def idle(self) -> int:
        """Even with no `idle`, a key's windows close before the key is forgotten."""
        idles = (each.config.idle for each in self.streams + self.causes)
        return max((idle for idle in idles if idle is not None), default=self.forget)

    @property
    def log(self) -> Log:
        """Where a pipeline's own table has only current rows, another has them all, in order."""
        table = f"_log_{self.name}" if self.query.keeps_current_rows else self.name
        has_many_rows = self.query.has_many_rows or self.pattern is not None
        return Log(table, has_many_rows, is_current=self.query.keeps_current_rows)

    @property
    def stored(self) -> dict[str, str]:
        """The row's column for each of the log's. To answer a repeat, all that publishing reads is kept."""
        own = [*PIPELINE_COLUMNS, *["_n"] * self.log.has_many_rows]
        stored = {name: name for name in [*own, *self.columns, *self._version, *[PEER_COLUMN] * self.is_replicated]}
        has_repeats = any(stream.config.id for stream in self.streams)
        needed = [name for each in self.destinations if has_repeats and not each.on for name in each.inputs]
        return stored | {f"_for_{name}": name for name in needed if name not in stored}

    @property
    def log_columns(self) -> Columns:
        kinds: Columns = self.row | {PEER_COLUMN: "text"}
        return {column: kinds.get(source, "int") for column, source in self.stored.items()}

    @property
    def current_columns(self) -> Columns:
        return self.columns | PIPELINE_COLUMNS | self._version | {"_key": "text"}

    @property
    def _version(self) -> Columns:
        return {VERSION_COLUMN: "text"} if self.model else {}


class Stages:
    """Adds to a pipeline the stages after its sql."""

    def __init__(self, pipeline: Pipeline, settings: Settings, sandbox: Sandbox) -> None:
        self._pipeline, self._settings, self._sandbox = pipeline, settings, sandbox
        self._config = settings.pipelines[pipeline.name]
        self._made = list(pipeline.query.columns)

    def add(self, models: Mapping[str, Slot]) -> None:
        pipeline, config, key = self._pipeline, self._config, f"pipelines.{self._pipeline.name}"
        pipeline.row = PIPELINE_COLUMNS | pipeline.query.columns
        with located(f"{key}.pattern"):
            if config.pattern:
                self._add_pattern(config.pattern)
        with located(f"{key}.model"):
            if config.model is not None:
                self._add_model(config.model, models)
        with located(f"{key}.procedure"):
            self._add_procedure()
        with located(f"{key}.alarm"):
            self.set_alarms([self.alarm(alarm) for alarm in config.alarm])
        with located(f"{key}.columns"):
            pipeline.columns = self._chosen(config.columns or self._made)
        with located(f"{key}.publish"):
            pipeline.destinations = [self._destination(publish) for publish in config.publish]

    def set_alarms(self, plans: list[AlarmPlan]) -> None:
        pipeline = self._pipeline
        pipeline.alarms = plans
        if pipeline.model and self._settings.models[pipeline.model.name].updates.alarm_when is None:
            pipeline.model_alarms = None
            self._judge_model_by_alarms(pipeline.model)

    def _add_pattern(self, pattern: dataflow.Sequence) -> None:
        if self._pipeline.query.keeps_current_rows or len(pattern.steps) > _MOST_PATTERN_STEPS:
            raise ConfigError(f"a pattern has at most {_MOST_PATTERN_STEPS} steps, and cannot follow a plain GROUP BY")
        columns = self._chosen([name for name in self._made if name not in PIPELINE_COLUMNS])
        self._refuse_waveforms(pattern.key, "a key")
        steps, guards = [], [0]
        for place, step in enumerate(pattern.steps):
            if step.when is None:
                guards[-1] |= 1 << place
            else:
                steps.append((1 << place, step.times, step.name is not None))
                guards.append(0)
        texts = [step.when or step.unless or "" for step in pattern.steps]
        conditions = compile_conditions(texts, self._pipeline.row, self._sandbox)
        named = [step.name for step in pattern.steps if step.name]
        shape = Shape(pattern.within, tuple(steps), tuple(guards))
        self._pipeline.pattern = PatternPlan(pattern.key, conditions, shape, list(columns), named)
        self._extend({"pattern_start": "time", "pattern_end": "time"}, "the pattern")
        for name in named:
            self._extend({f"{name}_{column}": kind for column, kind in columns.items()}, f"step `{name}`")

    def _add_model(self, name: str, models: Mapping[str, Slot]) -> None:
        if name not in models:
            raise ConfigError(f"there is no [models.{name}]", suggest(name, models))
        self._pipeline.model = slot = models[name]
        slot.offered[self._pipeline.name] = dict(self._pipeline.row)
        model = slot.live and slot.live.model
        inputs = model.inputs if model else self._settings.models[name].inputs
        for column in inputs:
            if column not in self._pipeline.row:
                cause = f"model `{name}` takes `{column}`, which this pipeline's sql does not select"
                raise ConfigError(cause, suggest(column, self._made))
            if model and self._pipeline.row[column] == "text" and column not in model.text_inputs:
                raise ConfigError(f"model `{name}` takes a number for `{column}`, which is text", "CAST it in the sql.")
        self._refuse_waveforms(inputs, f"an input of model `{name}`")
        self._extend(slot.outputs, "the model")
        self._pipeline.row[VERSION_COLUMN] = "text"
        if (condition := self._settings.models[name].updates.alarm_when) is not None:
            with located(f"models.{name}.updates.alarm_when"):
                self._pipeline.model_alarms = compile_conditions([condition], self._pipeline.row, self._sandbox)

    def _judge_model_by_alarms(self, slot: Slot) -> None:
        """By those whose conditions use its outputs, and nothing that comes later."""
        known = {*slot.offered[self._pipeline.name], *slot.outputs}
        plans = [(plan.config.when, plan.conditions.inputs) for plan in self._pipeline.alarms if plan.conditions]
        if texts := [when for when, used in plans if when and known >= {*used} and slot.outputs.keys() & used]:
            self._pipeline.model_alarms = compile_conditions(texts, self._pipeline.row, self._sandbox)

    def _add_procedure(self) -> None:
        pipeline, config = self._pipeline, self._config
        in_python = _PYTHON_PROCEDURE.fullmatch(config.procedure or "")
        if (config.returns or config.reads) and not in_python:
            raise ConfigError("`returns` and `reads` belong to a procedure in Python", "In SQL, end with a SELECT.")
        if config.writes is not None and not in_python:
            raise ConfigError("`writes` belongs to a procedure in Python", "Remove it: SQL shows what it writes.")
        if config.procedure is None:
            return
        if in_python:
            pipeline.procedure = self._python(in_python[1], in_python[2])
        else:
            pipeline.procedure = compile_procedure(config.procedure, pipeline.row, self._sandbox)
        pipeline.writes = frozenset(pipeline.procedure.access.writes)
        self._extend({"ok": "bool", "reason": "text"}, "the procedure")
        self._extend(pipeline.procedure.returns, "the procedure")

    def _python(self, file_name: str, function: str | None) -> PythonProcedure:
        if function is None:
            raise ConfigError("names a file but no function", f'Write "{file_name}:NAME".')
        for table in set(self._config.reads) - set(self._sandbox.catalog):
            raise ConfigError(
                f"`reads` names `{table}`, which is not a table by then", suggest(table, self._sandbox.catalog)
            )
        file, tables = self._settings.file.absolute().parent / file_name, set(self._settings.tables)
        # If one that follows changes could write any table, it could set itself off.
        unnamed = () if self._pipeline.follows else tables
        writes = frozenset(unnamed if self._config.writes is None else self._config.writes)
        for table in sorted(writes - tables):
            raise ConfigError(f"`writes` names `{table}`, which is not under [tables]", suggest(table, tables))
        access = Access(reads=tables | set(self._config.reads), writes=set(writes))
        returns: Columns = dict(self._config.returns)
        return PythonProcedure(load_function(file, function), file, returns, access, self._sandbox, writes)

    def alarm(self, alarm: dataflow.Alarm) -> AlarmPlan:
        self._refuse_waveforms(alarm.key, "a key")
        conditions = None
        if alarm.when is not None:
            texts = [alarm.when, alarm.clear or f"NOT ({alarm.when}\n)"]
            conditions = compile_conditions(texts, self._pipeline.row, self._sandbox)
        to = self._settings.broker_for(next((stream.config.source for stream in self._pipeline.streams), None))
        name, most_keys = alarm.name or self._pipeline.name, self._settings.limits.watched_keys
        is_shared = self._pipeline.is_replicated or self._pipeline.is_alike_everywhere
        return AlarmPlan(name, alarm, conditions, to, most_keys, is_shared, bool(self._pipeline.follows))

    def _destination(self, publish: dataflow.Publish) -> Destination:
        pipeline, sources = self._pipeline, self._settings.sources
        if publish.to is not None and publish.to not in sources:
            raise ConfigError(f"there is no [sources.{publish.to}]", suggest(publish.to, sources))
        origins = {self._settings.broker_for(stream.config.source) for stream in pipeline.streams}
        if len(origins) > 1 and publish.to is None and None not in origins:
            raise ConfigError("its events come from several sources", "Name one in `to`.")
        to = publish.to or (origins.pop() if len(origins) == 1 else None)
        if to is None and not self._settings.mqtt.enabled:
            raise ConfigError("the built-in listener is off", "Set mqtt.enabled = true, or name a source in `to`.")
        names = [alarm.name for alarm in pipeline.alarms]
        if (publish.on and not names) or (publish.alarm and (publish.alarm not in names or not publish.on)):
            raise ConfigError(
                "`on`, and `alarm` with it, go with one of this pipeline's alarms", suggest(publish.alarm or "", names)
            )
        topic, payload = TopicPattern(self._topic(publish)), publish.payload
        if topic.has_wildcards:
            raise ConfigError("a topic to publish to cannot hold + or #", "Write a column as {name}.")
        self._refuse_waveforms(topic.names, "part of a topic")
        self._chosen(topic.names + (PLACEHOLDER.findall(payload) if isinstance(payload, str) else []))
        if not isinstance(payload, str):
            payload = list(self._chosen(payload) if payload else pipeline.columns)
        when = None if publish.when is None else compile_conditions([publish.when], pipeline.row, self._sandbox)
        return Destination(to, topic, payload, when, publish.retain, publish.expires, publish.on, publish.alarm)

    def _topic(self, publish: dataflow.Publish) -> str:
        target = self._settings.sources.get(publish.to or "")
        if isinstance(target, SerialSource):
            if not publish.expires:
                fix = 'Say how long it stays safe to carry out, as in expires = "2s".'
                raise ConfigError("a command to a serial device needs `expires`", fix)
            if publish.retain:
                raise ConfigError("a command cannot be retained")
            if target.framing == "lines":
                return publish.topic or "line"
        elif target and target.kind != "mqtt":
            raise ConfigError(f"source `{publish.to}` is only read", "Publish to a broker or a serial port.")
        if publish.topic is None:
            raise ConfigError("`topic` is missing", "For a device on the bridge, it is the command's name.")
        return publish.topic

    def _extend(self, added: Columns, by: str) -> None:
        for name, kind in added.items():
            if lookup(self._pipeline.row, name):
                raise ConfigError(f"{by} adds `{name}`, but the row already has such a column", "Rename one with AS.")
            self._pipeline.row[name] = kind
            self._made.append(name)

    def _refuse_waveforms(self, names: Iterable[str], use: str) -> None:
        for name, kind in self._chosen(list(names)).items():
            if kind == "floats":
                fix = "Take a number from it in the sql, with rms(), peak() or band_energy(), say."
                raise ConfigError(f"`{name}` is a waveform, so cannot be {use}", fix)

    def _chosen(self, names: list[str]) -> Columns:
        row = self._pipeline.row
        for name in names:
            if name not in row:
                raise ConfigError(f"the pipeline has no column `{name}`", suggest(name, row))
        return {name: row[name] for name in names}
