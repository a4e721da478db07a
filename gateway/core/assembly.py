"""From a compiled site to the steps that run it."""

from collections.abc import Iterable, Iterator, Sequence

from gateway.core.crashes import Crashes
from gateway.core.pipeline import Pipeline
from gateway.core.site import Site
from gateway.core.steps.alarm import Alarm
from gateway.core.steps.current import KeepCurrent, Remaining
from gateway.core.steps.machines import Group, Pattern
from gateway.core.steps.procedure import RunProcedure
from gateway.core.steps.publish import Publish
from gateway.core.steps.python import PythonProcedure, RunPython
from gateway.core.steps.rollup import RollUp
from gateway.core.steps.score import Score
from gateway.core.steps.select import Select
from gateway.core.steps.step import Step
from gateway.core.steps.store import Store, StoreCurrent
from gateway.core.steps.timer import Timer
from gateway.core.steps.watch import ReadChanges
from gateway.core.tables import stream_columns
from gateway.core.triggers import corrects_writes
from gateway.core.usersql import UserSql


def arrivals(stream: str) -> str:
    """The name of the frame that holds a stream's new events."""
    return f"{stream}.arrivals"


def assemble(site: Site, sql: UserSql, crashes: Crashes) -> Iterator[Step]:
    """This touches no table. The steps that have state read it when they are opened."""
    for name, stream in site.streams.items():
        yield Store(sql.db, name, name, arrivals(name), {column: column for column in stream_columns(stream)})
    for pipeline in site.pipelines.values():
        yield from _steps(site, pipeline, sql, crashes)


def with_other_alarms(old: Sequence[Step], new: Iterable[Step], age: int) -> Iterator[Step]:
    """For two sites that differ only in their alarms: the old steps, with their memory, wherever they still fit."""
    known = {step.gives: step for step in old}
    for step in new:
        before = known.get(step.gives)
        if isinstance(step, Alarm):
            if isinstance(before, Alarm) and before.plan == step.plan:
                step.take_over_from(before)
            else:
                step.open(age)
            yield step
        else:
            yield before if before and before.takes == step.takes and not isinstance(step, Score) else step


def _writers(site: Site, source: str) -> list[str]:
    """The frames of the steps that change it."""
    if source in site.pipelines:
        return [f"{source}.sql", f"{source}.store current"]
    return [f"{name}.procedure" for name, each in site.pipelines.items() if source in each.writes]


def _first_steps(site: Site, pipeline: Pipeline, sql: UserSql) -> Iterator[Step]:
    name, query = pipeline.name, pipeline.query
    for plan in pipeline.watches:
        writers, merging = _writers(site, plan.source), site.merging.get(plan.source)
        if plan.is_roll_up:
            yield RollUp(sql, plan, query, writers, repr([site.tables.get(plan.source), list(pipeline.columns)]))
            return
        is_corrected = merging and corrects_writes(merging, site.catalog[plan.source])
        yield ReadChanges(sql, plan, writers, merging.keys if merging and is_corrected else [])
    if pipeline.every:
        yield Timer(sql, name, query, pipeline.every)
    elif query.groups:
        yield Group(sql, name, query, pipeline.lateness, pipeline.idle, pipeline.is_watched)
    else:
        yield Select(sql, name, query)


def _steps(site: Site, pipeline: Pipeline, sql: UserSql, crashes: Crashes) -> Iterator[Step]:
    name, query, procedure = pipeline.name, pipeline.query, pipeline.procedure
    yield from (first := list(_first_steps(site, pipeline, sql)))
    step, keeps_each_change = first[-1], pipeline.is_roll_up or pipeline.is_watched
    if keeps_each_change:
        yield (step := Remaining(sql, name, step.gives, pipeline.is_roll_up))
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
        own = [each for each in publishers if plan.sets_off(each.destination)]
        yield (step := Alarm(sql, name, step.gives, plan, own))
    if keeps_each_change:
        yield (step := KeepCurrent(sql, name, first[-1].gives, step.gives, list(pipeline.current_columns)))
    elif query.keeps_current_rows:
        yield (step := StoreCurrent(sql.db, name, step.gives, list(pipeline.current_columns)))
    yield Store(sql.db, name, pipeline.log.table, step.gives, pipeline.stored)
    yield from (publisher for publisher in publishers if not publisher.destination.on)
