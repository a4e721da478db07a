"""A pipeline that watches a table runs after all those that write it."""

from collections.abc import Mapping

from gateway.core.pipeline import Pipeline
from gateway.errors import ConfigError


def in_order_of_changes(pipelines: Mapping[str, Pipeline]) -> dict[str, Pipeline]:
    """They come with each after all that it reads, and keep that order as far as they can."""
    if not any(each.watches for each in pipelines.values()):
        return dict(pipelines)
    causes = {name: causes_of(each, pipelines) for name, each in pipelines.items()}
    for name in (name for name, each in pipelines.items() if each.watches and name in causes[name]):
        raise _circle(pipelines[name], [each for each in pipelines.values() if each.name in causes[name]], causes)
    # One that looks at a roll-up of what it writes itself sees what the earlier events left.
    looks_at = {
        name: {other for other in _looked_at(each) & pipelines.keys() if name not in {other, *causes[other]}}
        for name, each in pipelines.items()
    }
    waiting, ordered = dict(pipelines), {}
    while waiting:
        ready = [name for name in waiting if waiting.keys().isdisjoint(causes[name])]
        name = next((name for name in ready if waiting.keys().isdisjoint(looks_at[name])), ready[0])
        ordered[name] = waiting.pop(name)
    return ordered


def causes_of(pipeline: Pipeline, pipelines: Mapping[str, Pipeline]) -> set[str]:
    """The pipelines whose rows or writes can set it off, directly or not."""
    found, pending = set[str](), [pipeline]
    while pending:
        reader = pending.pop()
        more = {name for name, each in pipelines.items() if {name, *each.writes} & {*reader.drivers}} - found
        found |= more
        pending += map(pipelines.__getitem__, more)
    return found


def _looked_at(pipeline: Pipeline) -> set[str]:
    return pipeline.query.access.reads | (pipeline.procedure.access.reads if pipeline.procedure else set())


def _circle(watcher: Pipeline, before: list[Pipeline], causes: Mapping[str, set[str]]) -> ConfigError:
    circle = [each for each in before if watcher.name in causes[each.name]]
    watched = {plan.source for each in circle for plan in each.watches}
    writers = [(each.name, table) for each in circle for table in sorted(each.writes & watched)]
    links = [f"`{each.name}` follows `{driver}`" for each in circle for driver in each.drivers]
    links += [f"`{name}` writes `{table}`" for name, table in writers]
    fix = "Write to another table, or do it in the procedure that makes the change."
    cause = f"changes would set each other off without end: {', '.join(links)}"
    return ConfigError(cause, fix, f"pipelines.{writers[0][0]}.procedure")
