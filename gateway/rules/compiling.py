"""From a rule to the plan of an alarm."""

import re
from dataclasses import replace

from gateway.config import dataflow
from gateway.core.pipeline import Pipeline, Stages
from gateway.core.site import Site
from gateway.core.steps.alarm import AlarmPlan
from gateway.errors import ConfigError, located, suggest
from gateway.rules.conditions import as_sql
from gateway.rules.harmless import harmless
from gateway.rules.rule import Clause, Rule
from gateway.times import parse_duration

LONGEST_NAME = 64


def compile_rule(site: Site, name: str, rule: Rule) -> AlarmPlan:
    """`site` is as gateway.toml has it. Whatever that file says for the pipeline is trusted, and may be repeated."""
    if not re.fullmatch(r"(?!(?i:sqlite_))[A-Za-z]\w*", name, re.ASCII) or len(name) > LONGEST_NAME:
        raise ConfigError(f"a name starts with a letter, and holds up to {LONGEST_NAME} letters, digits and _")
    if not (pipeline := site.pipelines.get(rule.pipeline)):
        raise ConfigError(f"there is no pipeline `{rule.pipeline}`", suggest(rule.pipeline, site.pipelines))
    if (owner := owner_of(site, name)) not in (None, pipeline.name):
        raise ConfigError(f"gateway.toml has an alarm `{name}` in pipeline `{owner}`", "Choose another name.")
    if [bool(rule.conditions), rule.when is not None, rule.silent is not None].count(True) != 1:
        raise ConfigError("a rule has one of `conditions`, `when` and `silent`")
    hold, silent = _duration(rule.hold, "hold"), _duration(rule.silent, "silent")
    if rule.silent is not None and (rule.clear or hold or not silent):
        raise ConfigError("a rule on silence needs a time, and has no `clear` or `hold`")
    _check_key(rule.key, pipeline)
    when, safe_when = _sql(Clause(rule.conditions, rule.match) if rule.conditions else rule.when, pipeline, "when")
    clear, safe_clear = _sql(rule.clear, pipeline, "clear")
    config = dataflow.Alarm.model_construct(
        name=name, key=rule.key, when=when, clear=clear, hold=hold or 0, silent=silent, severity=rule.severity
    )
    to_run = config.model_copy(update={"when": safe_when, "clear": safe_clear})
    plan = Stages(pipeline, site.settings, site.sandbox).alarm(to_run)
    is_filed_key = any(each.name == name and each.config.key == rule.key for each in pipeline.alarms)
    return replace(plan, config=config, sets_off_commands=owner is not None, has_key_limit=not is_filed_key)


def owner_of(site: Site, alarm: str) -> str | None:
    """The pipeline that has an alarm of this name."""
    return next((name for name, each in site.pipelines.items() if any(p.name == alarm for p in each.alarms)), None)


def _duration(text: str | None, key: str) -> int | None:
    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise ConfigError(str(error), key=key) from None


def _check_key(key: list[str], pipeline: Pipeline) -> None:
    if any(plan.config.key == key for plan in pipeline.alarms):
        return
    for name in (name for name in key if name == "_seq" or pipeline.row.get(name) in ("float", "time")):
        fix = "Choose a column that names a machine or a card."
        raise ConfigError(f"`{name}` would give nearly every row an alarm of its own", fix, "key")


def _sql(written: Clause | str | None, pipeline: Pipeline, key: str) -> tuple[str | None, str | None]:
    """As it is shown, and as it is run."""
    if isinstance(written, Clause):
        return (as_sql(written, pipeline.row) or None,) * 2
    if written is None or any(written in (plan.config.when, plan.config.clear) for plan in pipeline.alarms):
        return written, written
    with located(key):
        return written, harmless(written, pipeline.row)
