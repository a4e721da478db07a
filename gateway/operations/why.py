"""The row that raised an alarm, and what was unusual in it. This reads the disk, so call it on a thread."""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from gateway.core.pipeline import Pipeline
from gateway.core.site import Site
from gateway.core.steps.alarm import AlarmPlan
from gateway.core.steps.score import VERSION_COLUMN
from gateway.errors import ConfigError, suggest
from gateway.operations.description import columns_used, describe_conditions, model_inputs
from gateway.operations.history import SECONDS_TO_SEARCH, readings_of, shown_rows
from gateway.sql.functions import add_functions
from gateway.store.scan import Scan, scanning
from gateway.values import quoted

Row = dict[str, Any]

# Of a key's last rows: one event may give several, and a hold may be ended by a row that no longer meets `when`.
_ROWS_CONSIDERED = 64


def why(site: Site, name: str, seq: int, key: str | None) -> dict[str, Any]:
    plans = {plan.name: (pipeline, plan) for pipeline in site.pipelines.values() for plan in pipeline.alarms}
    if name not in plans:
        raise ConfigError(f"no pipeline has an alarm `{name[:100]}`", suggest(name[:100], plans))
    pipeline, plan = plans[name]
    with scanning(site.settings.database) as db:
        row = _raising_row(db, pipeline, plan, seq, _key_values(db, pipeline, plan, seq, key))
    shown = None
    if row:
        names = [each for each in row if pipeline.row.get(each) != "floats"]
        kinds = [pipeline.row.get(each, "any") for each in names]
        shown = dict(zip(names, shown_rows(kinds, [[row[each] for each in names]])[0], strict=True))
    inputs = _inputs(pipeline, plan, shown) if shown else []
    return {"pipeline": pipeline.name, **describe_conditions(plan), "row": shown, "inputs": inputs}


def _key_values(
    db: sqlite3.Connection, pipeline: Pipeline, plan: AlarmPlan, seq: int, key: str | None
) -> dict[str, list[Any]] | None:
    """For each column of the alarm's key, what it may hold. None if that cannot be told."""
    names = plan.config.key
    if not names:
        return {}
    if key is not None and len(names) == 1:
        return {names[0]: readings_of(key, names[0], pipeline.row[names[0]])}
    if key is None:
        query = "SELECT key FROM alarms WHERE _seq = ? AND name = ? ORDER BY rowid DESC LIMIT 1"
        if not (found := db.execute(query, (seq, plan.name)).fetchall()):
            return None
        if len(names) == 1:
            return {names[0]: list(found[0])}
        key = str(found[0][0])
    with suppress(ValueError):
        parts = msgspec.json.decode(key, type=list[int | float | str | None])
        values = [float(each) if type(each) is int and each.bit_length() > 63 else each for each in parts]
        return {name: [value] for name, value in zip(names, values, strict=True)}
    return None


def _raising_row(
    db: sqlite3.Connection, pipeline: Pipeline, plan: AlarmPlan, seq: int, key: dict[str, list[Any]] | None
) -> Row | None:
    """A timer's alarm has a `_seq` of its own and no row, so it gets the key's last one before that."""
    stored = {source: column for column, source in pipeline.stored.items()}
    is_known = key is not None and key.keys() <= stored.keys()
    wanted = {stored[name]: values for name, values in key.items()} if key and is_known else {}
    is_timed = is_known and (plan.config.hold or plan.config.silent is not None)
    scan = Scan(db, pipeline.log.table, [quoted(each) for each in stored.values()], wanted, SECONDS_TO_SEARCH)
    if is_timed:
        found = scan.back_from(seq, _ROWS_CONSIDERED if plan.config.hold else 1)
    else:
        found = scan.of_event(seq, _ROWS_CONSIDERED)
    rows = [dict(zip(stored, each, strict=True)) for each in found]
    return next(iter(_meeting_when(db, plan, rows) or rows), None)


def _meeting_when(db: sqlite3.Connection, plan: AlarmPlan, rows: Sequence[Row]) -> list[Row]:
    if (sql := plan.conditions) and len(rows) > 1:
        add_functions(db)
        # It may use a column that is not stored, or fail on these rows if it has been changed since.
        with suppress(KeyError, sqlite3.OperationalError):
            return [row for row in rows if db.execute(sql.text, [row[name] for name in sql.inputs]).fetchone()[0]]
    return []


def _inputs(pipeline: Pipeline, plan: AlarmPlan, row: Row) -> list[dict[str, Any]]:
    slot, statistics = pipeline.model, {}
    if slot and slot.live:
        versions = [slot.trial.new, slot.trial.old] if slot.trial else []
        scorer = next((each for each in versions if each and each.label == row.get(VERSION_COLUMN)), slot.live)
        statistics = scorer.manifest.statistics
    names = [*(name for name in columns_used(plan) if not (slot and name in slot.outputs)), *model_inputs(pipeline)]
    inputs = []
    for name in (name for name in dict.fromkeys(names) if name in row):
        inputs.append(entry := {"name": name, "value": row[name]})
        if (usual := statistics.get(name)) and usual.mean is not None:
            entry["usual"] = usual.mean
            if usual.deviation and isinstance(row[name], int | float):
                entry["deviations"] = round((row[name] - usual.mean) / usual.deviation, 2)
    return sorted(inputs, key=lambda entry: -abs(entry.get("deviations", 0)))
