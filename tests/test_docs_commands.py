"""Each `gateway …` in the docs names real commands and flags."""

import re
import shlex

import pytest
import typer

from gateway.cli.main import app
from tests.test_docs import PAGES, blocks

ROOT = typer.main.get_command(app)


def typed_lines(page):
    """The words after `gateway`, up to the end of the command."""
    for block in blocks(page, "sh|console"):
        for line in re.findall(r"^(?:\$ |sudo |[A-Z_]+=\S+ )*gateway (.*)", block, re.MULTILINE):
            words = shlex.split(line, comments=True)
            yield words[: next((at for at, word in enumerate(words) if word in ("|", ">", "&&")), None)]


def mentions(page):
    """In prose and tables. In the first cell of a row, `gateway stream pause`, `resume` names two commands."""
    for line in re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE).splitlines():
        yield from (_words(each) for each in re.findall(r"`(?:sudo )?gateway ([^`]+)`", line))
        if cell := re.match(r"\| `gateway ([^`]+)`((?:, `[^`]+`)+) \|", line):
            yield from ([cell[1].split()[0], *_words(each)] for each in re.findall("`([^`]+)`", cell[2]))


def _words(text):
    return re.sub(r'"[^"]*"|[][\\|]', " ", text).split()


def resolved(words):
    """The command, and the words that are left for it."""
    command, words = ROOT, list(words)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, f"`{command.name or 'gateway'}` has no command `{words[0]}`"
        command = command.commands[words.pop(0)]
    return command, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_flags_exist(page):
    for words in mentions(page):
        command, rest = resolved(words)
        flags = {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}
        assert {word for word in rest if re.match("--?[a-z]", word)} <= flags, words
    for words in typed_lines(page):
        command, rest = resolved(words)
        assert not hasattr(command, "commands"), words
        command.make_context(command.name, rest)  # parses, and runs nothing


def test_the_page_of_commands_has_them_all():
    (page,) = (each for each in PAGES if each.name == "commands.md")
    shown = [resolved(words)[0] for words in mentions(page)]
    for name, command in ROOT.commands.items():
        for each in getattr(command, "commands", {name: command}).values():
            assert each.hidden or each in shown, (name, each.name)
