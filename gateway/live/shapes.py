"""Anything that can be followed, seen as rows with a key."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gateway.core.site import Site
from gateway.core.tables import ALARMS, BUILT_IN, stream_columns
from gateway.errors import ConfigError, suggest
from gateway.sql.query import Query
from gateway.values import Columns, quoted

Key = tuple[Any, ...]

# The key of a table that declares none.
ROWID = "_rowid"
# That of a pipeline's current rows: its GROUP BY values, as the text of a JSON list.
GROUP = "_key"
_ROWID_COLUMN: Columns = {ROWID: "int"}


@dataclass(frozen=True)
class Shape:
    name: str
    columns: Columns = field(compare=False)
    keys: tuple[str, ...]
    # Whether rows are only added, so that a key's row is its latest.
    is_log: bool = False


def in_sql(column: str, row: str = "") -> str:
    return row + ("_rowid_" if column == ROWID else quoted(column))


def shape_of(site: Site, name: str, by: Sequence[str] | None = None) -> Shape:
    if name not in site.catalog:
        raise ConfigError(f"there is no table, stream or pipeline `{name[:100]}`", suggest(name[:100], site.catalog))
    pipeline = site.pipelines.get(name)
    if name in site.streams or (pipeline and not pipeline.query.keeps_current_rows):
        columns = site.catalog[name] if pipeline else stream_columns(site.streams[name])
        keys = usual_key(site, name) if by is None else list(dict.fromkeys(by))
        for key in (key for key in keys if columns.get(key, "floats") == "floats"):
            raise ConfigError(f"`{name}` has no column `{key[:100]}` to go by", suggest(key[:100], columns), "by")
        return Shape(name, columns, tuple(keys), is_log=True)
    if by is not None:
        raise ConfigError(f"`{name}` has a key of its own", "It is for streams, and pipelines that add rows.", "by")
    columns = site.catalog[name]
    if name == ALARMS:
        columns = {column: kind for column, kind in BUILT_IN[ALARMS].items() if column != "_id"}
    if pipeline:
        return Shape(name, columns, (GROUP,))
    if keys := primary_key(site, name):
        return Shape(name, columns, tuple(keys))
    return Shape(name, _ROWID_COLUMN | columns, (ROWID,))


def primary_key(site: Site, table: str) -> list[str]:
    return [] if table == ALARMS else site.sandbox.primary_key(table)


def grouped_by(query: Query) -> list[str]:
    """The column that shows each value of a GROUP BY, or "" if none does."""
    named = {working: column for column, working in query.outputs.items()}
    return [named.get(f"_k{n}", "") for n in range(len(query.groups.keys))] if query.groups else []


def usual_key(site: Site, name: str) -> list[str]:
    """What most likely tells a stream's or a pipeline's machines apart. It may be nothing."""
    if name in site.streams:
        stream = site.streams[name]
        return list(stream.pattern.names) if stream.pattern else []
    pipeline = site.pipelines[name]
    query = pipeline.query
    named = {working: column for column, working in query.outputs.items()}
    guesses = [plan.config.key for plan in pipeline.alarms]
    guesses += [[named.get(each, "") for each in grouping.partition] for grouping in query.windows]
    guesses += [grouped_by(query)]
    guesses += [
        usual_key(site, source) for source in query.sources if source in site.streams or source in site.pipelines
    ]
    return next((list(guess) for guess in guesses if guess and {*guess} <= pipeline.columns.keys()), [])
