"""What a site consists of, for programs that show it. It holds no address and no secret."""

import re
from typing import Any

from gateway.core.pipeline import Pipeline
from gateway.core.site import Site
from gateway.core.steps.alarm import AlarmPlan
from gateway.live.shapes import primary_key, usual_key
from gateway.times import format_duration
from gateway.values import Columns

_PLAIN_NAME = re.compile(r"[^\W_]\w*")


def describe_site(site: Site, name: str) -> dict[str, Any]:
    streams = {
        each: {
            "columns": stream.columns,
            "key": usual_key(site, each),
            "topic": stream.pattern and stream.pattern.text,
            "source": stream.config.source,
        }
        for each, stream in site.streams.items()
    }
    return {
        "name": name,
        "streams": streams,
        "tables": {each: {"columns": site.catalog[each], "key": primary_key(site, each)} for each in site.tables},
        "pipelines": {each: _of_pipeline(site, pipeline) for each, pipeline in site.pipelines.items()},
        "drains": {each: {"from": drain.sources} for each, drain in site.settings.drains.items()},
        "sources": {each: {"kind": source.kind} for each, source in site.settings.sources.items()},
        "models": list(site.models),
    }


def describe_conditions(plan: AlarmPlan) -> dict[str, str | None]:
    config = plan.config
    return {
        "when": config.when,
        "clear": config.clear,
        "hold": format_duration(config.hold) if config.hold else None,
        "silent": None if config.silent is None else format_duration(config.silent),
    }


def columns_used(plan: AlarmPlan) -> list[str]:
    return list(dict.fromkeys(plan.conditions.inputs)) if plan.conditions else []


def model_inputs(pipeline: Pipeline) -> list[str]:
    live = pipeline.model and pipeline.model.live
    return list(live.model.inputs) if live else []


def rule_columns(pipeline: Pipeline) -> Columns:
    """What a form should offer: the columns that are stored, and so can be previewed, and those already in use."""
    used = [name for plan in pipeline.alarms for name in (*plan.config.key, *columns_used(plan))]
    kinds = {name: pipeline.row[name] for name in [*pipeline.columns, *used]}
    return {name: kind for name, kind in kinds.items() if kind != "floats" and _PLAIN_NAME.fullmatch(name)}


def _of_pipeline(site: Site, pipeline: Pipeline) -> dict[str, Any]:
    stages = {
        "sql": True,
        "pattern": pipeline.pattern,
        "model": pipeline.model,
        "procedure": pipeline.procedure,
        "alarm": pipeline.alarms,
        "store": True,
        "publish": any(not each.on for each in pipeline.destinations),
    }
    alarms = [
        {"name": plan.name, "key": plan.config.key, "severity": plan.config.severity, "columns": columns_used(plan)}
        | describe_conditions(plan)
        for plan in pipeline.alarms
    ]
    return {
        "from": pipeline.drivers,
        "columns": pipeline.columns,
        "key": usual_key(site, pipeline.name),
        "sql": site.settings.pipelines[pipeline.name].sql,
        "stages": [stage for stage, is_there in stages.items() if is_there],
        "model": pipeline.model and pipeline.model.name,
        "scores": [name for name in pipeline.model.outputs if name in pipeline.columns] if pipeline.model else [],
        "inputs": model_inputs(pipeline),
        "writes": sorted(pipeline.writes),
        "streams": [stream.name for stream in pipeline.streams],
        "keeps_current_rows": pipeline.query.keeps_current_rows,
        "alarms": alarms,
        "rule_columns": rule_columns(pipeline),
    }
