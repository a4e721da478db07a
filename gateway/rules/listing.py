"""All of a site's alarm rules, in the form in which they can be edited."""

import json

import msgspec

from gateway.core.pipeline import Pipeline
from gateway.core.steps.alarm import AlarmPlan
from gateway.operations.description import describe_conditions
from gateway.rules.book import RuleBook
from gateway.rules.compiling import owner_of
from gateway.rules.conditions import as_clause
from gateway.rules.rule import Clause, ListedRule


def list_rules(book: RuleBook) -> list[ListedRule]:
    """A rule that is set aside takes the place of the file's, although that one is in force."""
    listed = {
        plan.name: _in_force(book, pipeline, plan)
        for pipeline in book.site.pipelines.values()
        for plan in pipeline.alarms
    }
    for name, problem in book.problems.items():
        rule, filed = book.rules[name], listed.get(name)
        listed[name] = ListedRule(
            **msgspec.structs.asdict(rule),
            name=name,
            overrides_file=filed is not None,
            is_simple=rule.when is None and not isinstance(rule.clear, str),
            sends_commands=bool(filed and filed.sends_commands),
            problem=problem + "; the alarm of gateway.toml is in force" * bool(filed),
        )
    return list(listed.values())


def _in_force(book: RuleBook, pipeline: Pipeline, plan: AlarmPlan) -> ListedRule:
    config, rule, words = plan.config, book.rules.get(plan.name) if plan.name in book.plans else None, _words(plan)
    listed = ListedRule(
        pipeline.name,
        config.key,
        config.severity,
        when=config.when,
        clear=config.clear,
        hold=words.get("hold"),
        silent=words.get("silent"),
        name=plan.name,
        origin="console" if rule else "file",
        overrides_file=bool(rule and owner_of(book.filed, plan.name)),
        is_simple=config.when is None,
        sends_commands=any(plan.sets_off(each) for each in pipeline.destinations),
        toml=_toml({"name": plan.name, "key": config.key, **words, "severity": config.severity}),
    )
    if config.when is not None:
        when = Clause(rule.conditions, rule.match) if rule and rule.conditions else as_clause(config.when, pipeline.row)
        clear = rule.clear if rule and isinstance(rule.clear, Clause) else None
        clear = clear or (as_clause(config.clear, pipeline.row) if config.clear else None)
        if when and (clear or not config.clear):
            listed.conditions, listed.match, listed.clear, listed.is_simple = when.conditions, when.match, clear, True
    return listed


def _words(plan: AlarmPlan) -> dict[str, str]:
    return {key: text for key, text in describe_conditions(plan).items() if text}


def _toml(keys: dict[str, str | list[str]]) -> str:
    """TOML reads JSON's strings and lists, apart from a bare DEL."""
    pairs = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items() if value]
    return f"{{ {', '.join(pairs)} }}".replace("\x7f", "\\u007f")
