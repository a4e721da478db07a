"""How scenarios ended, and the same as JUnit XML."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class Outcome:
    target: str
    name: str
    verdict: Literal["passed", "failure", "error", "skipped"]
    message: str = ""
    seconds: float = 0
    log: str = ""


def write_junit(outcomes: list[Outcome], file: Path) -> None:
    """A suite for each target."""
    root = ElementTree.Element("testsuites", _totals("firmware", outcomes))
    for target in dict.fromkeys(outcome.target for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome.target == target]
        suite = ElementTree.SubElement(root, "testsuite", _totals(target, own))
        for outcome in own:
            names = {"classname": f"firmware.{target}", "name": outcome.name, "time": f"{outcome.seconds:.3f}"}
            case, message = ElementTree.SubElement(suite, "testcase", names), _NOT_IN_XML.sub("?", outcome.message)
            if outcome.verdict != "passed":
                ElementTree.SubElement(case, outcome.verdict, message=message).text = message
            elif message:
                ElementTree.SubElement(case, "system-out").text = message
            if outcome.log:
                ElementTree.SubElement(case, "system-err").text = _NOT_IN_XML.sub("?", outcome.log)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def _totals(name: str, outcomes: list[Outcome]) -> dict[str, str]:
    verdicts = [outcome.verdict for outcome in outcomes]
    return {
        "name": name,
        "tests": str(len(verdicts)),
        "failures": str(verdicts.count("failure")),
        "errors": str(verdicts.count("error")),
        "skipped": str(verdicts.count("skipped")),
        "time": f"{sum(outcome.seconds for outcome in outcomes):.3f}",
    }
