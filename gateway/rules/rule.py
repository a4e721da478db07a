"""A rule, as a form sends it and as it is stored."""

from typing import Annotated, Literal

import msgspec

MOST_CONDITIONS = 16
LONGEST_VALUE = 500

Operator = Literal[">", ">=", "<", "<=", "=", "!=", "contains", "missing", "present"]
Match = Literal["all", "any"]
Value = bool | int | float | Annotated[str, msgspec.Meta(max_length=LONGEST_VALUE)] | None
_Name = Annotated[str, msgspec.Meta(max_length=200)]
_Duration = Annotated[str, msgspec.Meta(max_length=40)]


class Condition(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    column: _Name
    op: Operator
    value: Value = None


Conditions = Annotated[list[Condition], msgspec.Meta(max_length=MOST_CONDITIONS)]


class Clause(msgspec.Struct, forbid_unknown_fields=True):
    conditions: Conditions
    match: Match = "all"


class Rule(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """It has `conditions`, or `when` as SQL, or `silent`."""

    pipeline: _Name
    key: Annotated[list[_Name], msgspec.Meta(max_length=MOST_CONDITIONS)] = []
    severity: Literal["info", "warning", "critical"] = "warning"
    conditions: Conditions = []
    match: Match = "all"
    when: str | None = None
    clear: Clause | str | None = None
    hold: _Duration | None = None
    silent: _Duration | None = None


class ListedRule(Rule, omit_defaults=False):
    """What is listed can be edited and sent back. Only the fields of a `Rule` count then."""

    name: str = ""
    origin: Literal["file", "console"] = "console"
    overrides_file: bool = False
    is_simple: bool = False
    # Whether a `publish` with `on` goes out when it is raised or cleared.
    sends_commands: bool = False
    # Why it is set aside.
    problem: str | None = None
    # The same alarm as gateway.toml would have it.
    toml: str | None = None

    def plain(self) -> Rule:
        rule = Rule(**{name: getattr(self, name) for name in Rule.__struct_fields__})
        # A listed rule has both, and a form changes only the conditions.
        rule.when = None if rule.conditions else rule.when or None
        rule.clear = None if isinstance(rule.clear, Clause) and not rule.clear.conditions else rule.clear or None
        rule.hold, rule.silent = rule.hold or None, rule.silent or None
        return rule
