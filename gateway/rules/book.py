"""A gateway's console rules: the file that keeps them, and the site that results."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import msgspec

from gateway.core.pipeline import Stages
from gateway.core.site import Site
from gateway.core.steps.alarm import AlarmPlan
from gateway.errors import ConfigError, GatewayError, suggest
from gateway.rules.compiling import compile_rule, owner_of
from gateway.rules.rule import Rule
from gateway.store.files import write_durably

RULES_FILE = "alarm-rules.json"


class _Stored(msgspec.Struct):
    rules: dict[str, Rule]


@dataclass(frozen=True)
class RuleBook:
    # As gateway.toml has it; and with the rules laid over it. They share their models and their compiled SQL.
    filed: Site
    site: Site
    rules: dict[str, Rule] = field(default_factory=dict)
    # Each rule has a plan, or else is set aside for a reason.
    plans: dict[str, AlarmPlan] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, filed: Site) -> Self:
        book = cls(filed, filed)
        rules, plans, problems = _read(book.file), dict[str, AlarmPlan](), {}
        for name, rule in rules.items():
            try:
                book._check_room(len(plans))
                plans[name] = book._plan(name, rule)
            except ConfigError as error:
                problems[name] = ": ".join(filter(None, [error.key, error.cause]))
        return book._with(rules, plans, problems)

    @property
    def file(self) -> Path:
        return self.filed.settings.data_dir / RULES_FILE

    def plus(self, name: str, rule: Rule) -> Self:
        plan = self._plan(name, rule)
        # Its open alarms would wait for rows that never come.
        if (owner := owner_of(self.site, name)) not in (None, rule.pipeline):
            raise ConfigError(f"pipeline `{owner}` has a rule `{name}`", "Remove that first, or choose another name.")
        self._check_room(len((self.plans if name in self.rules else self.rules).keys() - {name}))
        return self._with(self.rules | {name: rule}, self.plans | {name: plan}, self.problems)

    def minus(self, name: str) -> Self:
        if name not in self.rules:
            if owner_of(self.filed, name):
                raise ConfigError(f"`{name}` comes from gateway.toml, and can only be removed there")
            raise ConfigError(f"there is no console rule `{name[:100]}`", suggest(name[:100], self.rules))
        return self._with({each: rule for each, rule in self.rules.items() if each != name}, self.plans, self.problems)

    def save(self) -> None:
        try:
            write_durably(self.file, msgspec.json.format(msgspec.json.encode(_Stored(self.rules))) + b"\n")
        except OSError as error:
            raise GatewayError(f"cannot write {self.file}: {error.strerror}") from None

    def _check_room(self, taken: int) -> None:
        if taken >= (most := self.filed.settings.limits.console_rules):
            raise ConfigError(f"there are limits.console_rules, {most}, rules already", "Remove one, or raise that.")

    def _plan(self, name: str, rule: Rule) -> AlarmPlan:
        plan = compile_rule(self.filed, name, rule)
        site = copy.copy(self.filed)
        site.pipelines = {rule.pipeline: replace(site.pipelines[rule.pipeline], alarms=[plan])}
        for stream in site.streams.values():
            site.check_readable(stream)
        return plan

    def _with(self, rules: dict[str, Rule], plans: dict[str, AlarmPlan], problems: dict[str, str]) -> Self:
        plans = {name: plans[name] for name in rules if name in plans}
        site = copy.copy(self.filed)
        site.pipelines = dict(site.pipelines)
        for owner in {rules[name].pipeline for name in plans}:
            pipeline = site.pipelines[owner] = copy.copy(site.pipelines[owner])
            alarms = {plan.name: plan for plan in pipeline.alarms}
            alarms |= {name: plan for name, plan in plans.items() if rules[name].pipeline == owner}
            Stages(pipeline, site.settings, site.sandbox).set_alarms(list(alarms.values()))
        problems = {name: problems[name] for name in rules if name not in plans}
        return replace(self, site=site, rules=rules, plans=plans, problems=problems)


def _read(file: Path) -> dict[str, Rule]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_Stored).rules
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise GatewayError(f"cannot read {file}: {error.strerror}\n  Run this as its owner.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(str(error), "Mend it, or delete it to drop the console's rules.", file=str(file)) from None
