"""What a site's pipelines may do with what is replicated."""

from collections.abc import Mapping

from gateway.core.ordering import causes_of
from gateway.core.pipeline import Pipeline
from gateway.decode.stream import Stream
from gateway.errors import ConfigError
from gateway.sql.merging import Merging
from gateway.sql.procedure import Procedure


def summed_tables(pipeline: Pipeline, merging: Mapping[str, Merging]) -> list[str]:
    """The replicated tables with counter or escrow columns that it writes. One in Python may write any."""
    writes = pipeline.procedure.access.writes if pipeline.procedure else set()
    return [name for name, table in merging.items() if table.summed and name in writes]


def check_adds_once(pipeline: Pipeline, pipelines: Mapping[str, Pipeline], merging: Mapping[str, Merging]) -> None:
    if not isinstance(pipeline.procedure, Procedure) or not (tables := summed_tables(pipeline, merging)):
        return
    if closer := _closed_at_each_gateway(pipeline, pipelines):
        stream = next(stream.name for stream in closer.streams if stream.config.replicate)
        what = "complete the same pattern" if closer.pattern else "close the same time window"
        cause = (
            f"writes `{tables[0]}`, where changes to `{merging[tables[0]].summed[0]}` add up; but `{stream}` is "
            f"replicated, so several gateways may each {what} of `{closer.name}`, and add it twice"
        )
        fix = "Add event by event in a pipeline of its own, or write the result to a table without counter or escrow."
        raise ConfigError(cause, fix, f"pipelines.{pipeline.name}.procedure")


def _closed_at_each_gateway(pipeline: Pipeline, pipelines: Mapping[str, Pipeline]) -> Pipeline | None:
    """The pipeline, or one before it, whose time windows or patterns take peers' events."""
    if not any(stream.config.replicate for stream in pipeline.streams):
        return None
    if pipeline.pattern or (pipeline.query.groups and pipeline.query.groups.timing):
        return pipeline
    upstream = (pipelines[source] for source in pipeline.query.sources if source in pipelines)
    return next(filter(None, (_closed_at_each_gateway(each, pipelines) for each in upstream)), None)


def check_follows_once(pipeline: Pipeline, pipelines: Mapping[str, Pipeline], merging: Mapping[str, Merging]) -> None:
    """Each gateway sees every change of its own copy, wherever that was made."""
    key = f"pipelines.{pipeline.name}"
    if pipeline.follows and pipeline.is_replicated:
        stream = next(stream.name for stream in pipeline.streams if stream.config.replicate)
        cause = f"peers copy its rows for `{stream}`, but work out those for changes to `{min(pipeline.follows)}` alone"
        raise ConfigError(cause, "Read the changes and the replicated stream in two pipelines.", f"{key}.sql")
    if not pipeline.follows or not (tables := summed_tables(pipeline, merging)):
        return
    replicated = {*merging, *(name for name, each in pipelines.items() if each.is_replicated)}
    followed = pipeline.follows.union(*(pipelines[name].follows for name in causes_of(pipeline, pipelines)))
    if shared := followed & replicated:
        cause = (
            f"writes `{tables[0]}`, where changes to `{merging[tables[0]].summed[0]}` add up; but `{min(shared)}` is "
            "replicated, so every gateway sees each of its changes, and would add it again"
        )
        fix = "Use a roll-up, add in the procedure that makes the change, or write a table without counter or escrow."
        raise ConfigError(cause, fix, f"{key}.procedure")


def check_closes_alike(pipeline: Pipeline) -> None:
    """A peer whose event closes a window answers for it, and would leave out the events that it never got."""
    is_closed_later = pipeline.pattern or (pipeline.query.groups and pipeline.query.groups.timing)
    by_kind = {stream.config.replicate: stream.name for stream in pipeline.streams}
    if is_closed_later and len(by_kind) > 1:
        what = "pattern" if pipeline.pattern else "time window"
        cause = (
            f"`{by_kind[True]}` is replicated and `{by_kind[False]}` is not, so a peer could answer for a {what} "
            "without this gateway's own events"
        )
        raise ConfigError(cause, "Replicate both streams, or neither.", f"pipelines.{pipeline.name}.sql")


def check_table_name(name: str) -> None:
    if name.lower() in ("old", "new"):
        cause = "in the triggers that watch a replicated table, this name means a row"
        raise ConfigError(cause, "Rename the table.", f"tables.{name}")


def check_wait(stream: Stream, downstream: list[Pipeline], merging: Mapping[str, Merging]) -> None:
    if stream.config.wait_for_peer is None or stream.config.replicate:
        return
    if not any(
        each.alarms or (each.procedure and each.procedure.access.writes & merging.keys()) for each in downstream
    ):
        cause = "there is nothing to wait for: neither this stream nor anything that its pipelines write is replicated"
        fix = "Set replicate = true on the stream, or on a table that its procedures write. Or remove this key."
        raise ConfigError(cause, fix, f"streams.{stream.name}.wait_for_peer")
