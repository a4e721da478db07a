"""What each drain takes, checked through and compiled."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from gateway.config.drains import Drain
from gateway.core.pipeline import Pipeline
from gateway.core.tables import ALARMS, change_columns, changes_table
from gateway.errors import ConfigError, located, suggest
from gateway.sql.procedure import compile_filter
from gateway.sql.sandbox import Sandbox


@dataclass(frozen=True)
class FeedPlan:
    drain: str
    source: str
    place: str
    log: str
    filter: str | None
    takes_peers_rows: bool

    @property
    def is_of_changes(self) -> bool:
        return self.log == changes_table(self.source)


def plan_feeds(name: str, drain: Drain, pipelines: Mapping[str, Pipeline], sandbox: Sandbox) -> Iterator[FeedPlan]:
    key, known = f"drains.{name}", [each for each in sandbox.catalog if each != "rejects"]
    for source in drain.sources:
        if source not in known:
            raise ConfigError(f"`{source}` is no stream, pipeline or table", suggest(source, known), f"{key}.from")
        if drain.sources.count(source) > 1:
            raise ConfigError(f"it names `{source}` twice", key=f"{key}.from")
    filters = dict.fromkeys(drain.sources, drain.where) if isinstance(drain.where, str) else drain.where
    for part, names in (("where", filters), ("first", drain.first if "first" in drain.model_fields_set else [])):
        for source in (each for each in names if each not in drain.sources):
            raise ConfigError(f"`{source}` is not in `from`", suggest(source, drain.sources), f"{key}.{part}")
    for source in drain.sources:
        log, columns = source, sandbox.catalog[source]
        if source in pipelines:
            log, columns = pipelines[source].log.table, pipelines[source].log_columns
        elif source == ALARMS or source in sandbox.writable:
            log, columns = changes_table(source), change_columns(source, columns)
        condition = None
        if (text := filters.get(source)) is not None:
            with located(f"{key}.where"):
                try:
                    condition = compile_filter(text, columns, sandbox)
                except ConfigError as error:
                    error.cause = f"for `{source}`: {error.cause}"
                    raise
        yield FeedPlan(name, source, drain.place, log, condition, drain.peers)


def check_places(feeds: Iterable[FeedPlan], drains: Mapping[str, Drain]) -> None:
    writers: dict[tuple[str, str | None, str], str] = {}
    for feed in (feed for feed in feeds if drains[feed.drain].writes_files):
        other = writers.setdefault((feed.place, drains[feed.drain].endpoint, feed.source), feed.drain)
        if other != feed.drain:
            cause = f"drain `{other}` writes `{feed.source}` to the same place"
            raise ConfigError(cause, "Give each a folder of its own.", f"drains.{feed.drain}.url")
