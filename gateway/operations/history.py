"""One key's rows, and the rejects. These read the disk, so call them on a thread."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.core.site import Site
from gateway.errors import ConfigError, suggest
from gateway.live.shapes import usual_key
from gateway.store.scan import Scan, scanning
from gateway.times import format_time, parse_time
from gateway.values import INT_MAX, INT_MIN, Columns, Kind, for_json, quoted

MOST_ROWS, MOST_REJECTS = 5_000, 500
SECONDS_TO_SEARCH = 1.0
PAYLOAD_BYTES_SHOWN = 2_000
# limits.rejects_size keeps that table small enough to be searched whole.
_SECONDS_FOR_REJECTS = 10.0
_TRUTHS = {"true": 1, "false": 0, "1": 1, "0": 0}


@dataclass
class HistoryQuestion:
    name: str
    # As text. With none, the rows of every key are wanted.
    key: Sequence[str]
    by: Sequence[str] | None
    columns: Sequence[str] | None
    around: int | None
    rows: int


def history(site: Site, question: HistoryQuestion) -> dict[str, Any]:
    table, kinds = _log_of(site, name := question.name)
    by = (usual_key(site, name) if question.key else []) if question.by is None else question.by
    usual = [column for column, kind in kinds.items() if kind != "floats" and not column.startswith("_")]
    columns = list(dict.fromkeys(["_seq", "_time", *(question.columns or usual)]))
    for column in (column for column in (*by, *columns) if column not in kinds):
        raise ConfigError(f"`{name}` has no column `{column[:100]}`", suggest(column[:100], kinds))
    if question.key and len(question.key) != len(by):
        cause = f"`{name}` goes by {', '.join(by) or 'no column'}, so it takes {len(by)} `key`, not {len(question.key)}"
        raise ConfigError(cause, "Name the key's columns in `by`.")
    wanted = {each: readings_of(text, each, kinds[each]) for each, text in zip(by, question.key, strict=False)}
    with scanning(site.settings.database) as db:
        scan = Scan(db, table, [quoted(each) for each in columns], wanted, SECONDS_TO_SEARCH)
        later = [] if question.around is None else scan.after(question.around, question.rows // 2)
        earlier = scan.back_from(INT_MAX if question.around is None else question.around, question.rows - len(later))
    types = [kinds[each] for each in columns]
    rows = shown_rows(types, [*reversed(earlier), *later])
    return {"columns": columns, "types": types, "rows": rows, "complete": scan.is_complete}


def rejects(database: Path, stream: str | None, limit: int, before: int | None) -> list[dict[str, Any]]:
    # substr() of an empty BLOB is NULL.
    payload = f"coalesce(substr(payload, 1, {PAYLOAD_BYTES_SHOWN}), x'')"
    columns = ["_seq", "_time", "stream", "topic", "reason", payload, "length(payload)"]
    with scanning(database) as db:
        scan = Scan(db, "rejects", columns, {"stream": [stream]} if stream else {}, _SECONDS_FOR_REJECTS)
        rows = scan.back_from(INT_MAX if before is None else before - 1, limit)
    return [
        {"seq": seq, "time": format_time(time), "stream": name, "topic": topic, "reason": reason}
        | {"payload": _readable(start), "size": size}
        for seq, time, name, topic, reason, start, size in rows
    ]


def shown_rows(kinds: Sequence[Kind], rows: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    columns = [for_json(kind, column) for kind, column in zip(kinds, zip(*rows, strict=True), strict=bool(rows))]
    return list(zip(*(map(_readable, column) for column in columns), strict=True))


def readings_of(text: str, column: str, kind: Kind) -> list[Any]:
    """The stored values that a key in a URL may stand for."""
    found: list[Any] = [text] if kind in ("text", "any") else []
    with suppress(ValueError, KeyError, OverflowError):
        if kind == "time":
            found.append(parse_time(text))
        elif kind == "bool":
            found.append(_TRUTHS[text.lower()])
        elif kind in ("int", "float", "any"):
            found.append(int(text) if text.removeprefix("-").isdigit() and _fits(text) else float(text))
    if not found or found[0] != found[0]:
        raise ConfigError(f"`{column}` is of type {kind}, which the key {text[:100]!r} is not")
    return [each for each in found if each == each]


def _fits(digits: str) -> bool:
    return INT_MIN <= int(digits) <= INT_MAX


def _readable(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if type(value) is bytes else value


def _log_of(site: Site, name: str) -> tuple[str, Columns]:
    if name in site.streams:
        return name, site.catalog[name]
    if pipeline := site.pipelines.get(name):
        kinds = {column: kind for column, kind in pipeline.log_columns.items() if not column.startswith("_for_")}
        return pipeline.log.table, kinds
    known = [*site.streams, *site.pipelines]
    raise ConfigError(f"there is no stream or pipeline `{name[:100]}`", suggest(name[:100], known))
