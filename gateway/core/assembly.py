"""From a compiled site to the steps that run it."""

from collections.abc import Iterator

from gateway.core.crashes import Crashes
from gateway.core.pipeline import Pipeline
from gateway.core.site import Site
from gateway.core.steps.alarm import Alarm
from gateway.core.steps.machines import Group, Pattern
from gateway.core.steps.procedure import RunProcedure
from gateway.core.steps.publish import Publish
from gateway.core.steps.python import PythonProcedure, RunPython
from gateway.core.steps.score import Score
from gateway.core.steps.select import Select
from gateway.core.steps.step import Step
from gateway.core.steps.store import Store, StoreCurrent
from gateway.core.steps.timer import Timer
from gateway.core.tables import stream_columns
from gateway.core.usersql import UserSql


def arrivals(stream: str) -> str:
    """The name of the frame that holds a stream's new events."""
    return f"{stream}.arrivals"


def assemble(site: Site, sql: UserSql, crashes: Crashes) -> Iterator[Step]:
    """This touches no table. The steps that have state read it when they are opened."""
    for name, stream in site.streams.items():
        yield Store(sql.db, name, name, arrivals(name), {column: column for column in stream_columns(stream)})
    for pipeline in site.pipelines.values():
        yield from _steps(pipeline, sql, crashes)


def _steps(pipeline: Pipeline, sql: UserSql, crashes: Crashes) -> Iterator[Step]:
    name, query, procedure = pipeline.name, pipeline.query, pipeline.procedure
    step: Step
    if pipeline.every:
        step = Timer(sql, name, query, pipeline.every)
    else:
        step = Group(sql, name, query, pipeline.lateness, pipeline.idle) if query.groups else Select(sql, name, query)
    yield step
    if pipeline.pattern:
        yield (step := Pattern(sql, name, step.gives, pipeline.pattern, pipeline.lateness))
    if pipeline.model:
        keys = (plan.config.key for plan in pipeline.alarms if {*plan.config.key} <= {*pipeline.model.offered[name]})
        key = next(filter(None, keys), [])
        yield (step := Score(sql, name, step.gives, pipeline.model, pipeline.model_alarms, key))
    if isinstance(procedure, PythonProcedure):
        given = [column for column in pipeline.row if column not in ("ok", "reason", *procedure.returns)]
        waveforms = [column for column in given if pipeline.row[column] == "floats"]
        yield (step := RunPython(sql, name, step.gives, procedure, given, crashes, waveforms))
    elif procedure:
        yield (step := RunProcedure(sql, name, step.gives, procedure))
    publishers = [Publish(sql, name, n, each, pipeline.row) for n, each in enumerate(pipeline.destinations, 1)]
    for plan in pipeline.alarms:
        own = [each for each in publishers if each.destination.on and each.destination.alarm in (None, plan.name)]
        yield (step := Alarm(sql, name, step.gives, plan, own))
    if query.keeps_current_rows:
        yield (step := StoreCurrent(sql.db, name, step.gives, list(pipeline.current_columns)))
    yield Store(sql.db, name, pipeline.log.table, step.gives, pipeline.stored)
    yield from (publisher for publisher in publishers if not publisher.destination.on)
