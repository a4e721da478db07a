"""gateway(1), from the commands' own help."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from gateway import __version__
from gateway.cli.main import app

_FRAME = Path(__file__).with_name("debian") / "gateway.1.in"
# The frame explains them once.
_COMMON = ("--config", "--help")


def page(date: str) -> str:
    commands = "\n".join(_commands(typer.main.get_command(app), "gateway"))
    return _FRAME.read_text().format(date=date, version=__version__, commands=commands)


def _commands(command: Any, name: str) -> Iterator[str]:
    if inner := getattr(command, "commands", None):
        for word in sorted(inner):
            yield from _commands(inner[word], f"{name} {word}")
        return
    if command.hidden:
        return
    context = typer.Context(command, info_name=name)
    yield f'.SS "{_text(" ".join([name, *command.collect_usage_pieces(context)[1:]]))}"'
    yield "\n.PP\n".join(map(_text, inspect.cleandoc(command.help).split("\n\n")))
    for parameter in command.params:
        record = parameter.get_help_record(context)
        if record and record[1] and parameter.opts[0] not in _COMMON:
            yield f".TP\n\\fB{_text(record[0])}\\fR\n{_text(record[1])}"


def _text(words: str) -> str:
    escaped = (
        " ".join(words.split()).replace("\\", "\\e").replace("-", "\\-").replace('"', "\\(dq").replace("`", "\\(ga")
    )
    return "\\&" + "".join(each if each.isascii() else f"\\[u{ord(each):04X}]" for each in escaped)
