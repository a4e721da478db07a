"""`gateway alarms rules`."""

from typing import Any

import msgspec

from gateway.cli.client import NotRunning, call
from gateway.cli.output import as_cell, print_json
from gateway.config.settings import Settings


def run_rules(settings: Settings, as_json: bool) -> None:
    try:
        (rules,) = call(settings, "/v1/rules")
    except NotRunning:
        rules = _from_the_files(settings)
    for rule in rules:
        if as_json:
            print_json(rule)
        else:
            print(as_cell(f"{rule['name']}, in [pipelines.{rule['pipeline']}]: {in_a_line(rule)}"))
            if rule["toml"]:
                print(f"  {as_cell(rule['toml'])}")
    if not as_json and any(rule["origin"] == "console" and rule["toml"] for rule in rules):
        print("\nTo move a rule into gateway.toml, add its line to the pipeline's `alarm` list, reload, and remove it.")


def in_a_line(rule: dict[str, Any]) -> str:
    if rule["problem"]:
        return f"from the console; SET ASIDE: {rule['problem']}"
    origin = "from the console" if rule["origin"] == "console" else "from gateway.toml"
    origin += ", in place of the file's" * bool(rule["overrides_file"])
    return origin + "; sends commands" * bool(rule["sends_commands"])


def _from_the_files(settings: Settings) -> Any:
    from gateway.core.site import Site
    from gateway.rules.book import RuleBook
    from gateway.rules.listing import list_rules

    return msgspec.to_builtins(list_rules(RuleBook.load(Site(settings))))
