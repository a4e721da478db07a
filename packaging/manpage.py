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
    arguments = [each for each in command.params if each.param_type_name == "argument" and not each.hidden]
    yield f'.SS "{_text(" ".join([name, *(_name(each) for each in arguments)]))}"'
    yield "\n.PP\n".join(map(_text, inspect.cleandoc(command.help).split("\n\n")))
    for each in command.params:
        if each.help and not each.hidden and each.opts[0] not in _COMMON:
            term, meaning = (_name(each), each.help) if each in arguments else each.get_help_record(context)
            yield f".TP\n\\fB{_text(term)}\\fR\n{_text(meaning)}"


def _name(argument: Any) -> str:
    return str(argument.metavar or argument.name.upper())


def _text(words: str) -> str:
    escaped = (
        " ".join(words.split()).replace("\\", "\\e").replace("-", "\\-").replace('"', "\\(dq").replace("`", "\\(ga")
    )
    return "\\&" + "".join(each if each.isascii() else f"\\[u{ord(each):04X}]" for each in escaped)
