"""What a subscriber asks for, checked against the site."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from gateway.core.site import Site
from gateway.core.windows.machine import key_text
from gateway.errors import ConfigError, located, suggest
from gateway.live.shapes import GROUP, ROWID, Key, Shape, grouped_by, shape_of
from gateway.sql.functions import LARGE_VALUE_FUNCTIONS
from gateway.sql.procedure import compile_filter
from gateway.times import SECOND, parse_duration, parse_time
from gateway.values import INT_MAX, INT_MIN, Columns, Kind

# Not a table: what `gateway status` reports.
STATUS = "_status"
LONGEST_FILTER = 1_000
_TRUTHS = {"true": 1, "false": 0}
_PARSERS: dict[Kind, Callable[[str], int | float]] = {"time": parse_time, "float": float}

Scalar = str | int | float | bool | None


class Wanted(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    source: str = msgspec.field(name="from")
    key: Scalar | list[Scalar] | msgspec.UnsetType = msgspec.UNSET
    where: Annotated[str, msgspec.Meta(max_length=LONGEST_FILTER)] | None = None
    by: list[str] | None = None
    columns: list[str] | None = None
    every: str = "0s"
    after: str | None = None

    @property
    def seconds_apart(self) -> float:
        try:
            return parse_duration(self.every) / SECOND
        except ValueError as error:
            raise ConfigError(str(error), key="every") from None


@dataclass(frozen=True)
class Selection:
    shape: Shape
    # The key's come first.
    columns: Columns
    key: Key | None
    filter: str | None


def select(site: Site, wanted: Wanted) -> Selection:
    shape = shape_of(site, wanted.source, wanted.by)
    for name in (name for name in wanted.columns or [] if name not in shape.columns):
        raise ConfigError(f"`{shape.name}` has no column `{name[:100]}`", suggest(name[:100], shape.columns), "columns")
    columns = {name: shape.columns[name] for name in [*shape.keys, *(wanted.columns or shape.columns)]}
    key = None
    if wanted.key is not msgspec.UNSET:
        key = _key(site, shape, wanted.key if isinstance(wanted.key, list) else [wanted.key])
    return Selection(shape, columns, key, _compiled(site, shape, wanted.where) if wanted.where else None)


def _key(site: Site, shape: Shape, parts: list[Scalar]) -> Key:
    is_group = shape.keys == (GROUP,) and not (len(parts) == 1 and str(parts[0]).startswith("["))
    names = grouped_by(site.pipelines[shape.name].query) if is_group else shape.keys
    if len(parts) != len(names):
        listed = ", ".join(name or "an expression" for name in names)
        raise ConfigError(f"the key of `{shape.name}` is ({listed})", "Give one value each.", "key")
    key = tuple(_stored(name, shape.columns.get(name, "any"), part) for name, part in zip(names, parts, strict=True))
    return (key_text(key),) if is_group else key


def _compiled(site: Site, shape: Shape, where: str) -> str:
    stored = {name: kind for name, kind in shape.columns.items() if name != ROWID}
    with located("where"):
        try:
            # It runs between decisions, and SQLite cannot be interrupted inside a function.
            return compile_filter(where, stored, site.sandbox, refused=LARGE_VALUE_FUNCTIONS)
        except RecursionError:
            raise ConfigError("it has too many terms in a row", "Group them with brackets.") from None


def _stored(name: str, kind: Kind, value: Scalar) -> Any:
    """An address has only text to give."""
    stored: Any = value
    with suppress(ValueError, OverflowError):
        if kind == "text" and type(value) is int:
            stored = str(value)
        elif isinstance(value, str) and kind not in ("text", "any"):
            stored = _TRUTHS[value] if kind == "bool" and value in _TRUTHS else _PARSERS.get(kind, int)(value)
        if isinstance(stored, str):
            stored.encode()
        if not isinstance(stored, int) or INT_MIN <= stored <= INT_MAX:
            return stored
    raise ConfigError(f"{value!r:.100} is no value of `{name}`, whose type is {kind}", key="key")
