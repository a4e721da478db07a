"""The firmware rig's part of the command line."""

import argparse
import shlex
import shutil
from pathlib import Path

from hil.firmware.boards import Bench
from hil.firmware.rig import DEFAULT_JUNIT, EMULATED, Options
from hil.firmware.suite import SHIPPED


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the firmware rig")
    add = group.add_argument
    add("--scenarios", type=Path, default=SHIPPED, metavar="PATH", help="a scenario, or a folder (default: our own)")
    add("--junit", type=Path, default=DEFAULT_JUNIT, metavar="FILE", help=f"for results (default: {DEFAULT_JUNIT})")
    add("--board", choices=EMULATED, help="emulate only this board (default: both)")
    add("--port", help="use the physical board on this serial port")
    add("--stimulus-command", type=_command, metavar="COMMAND", help="with --port: is given a stimulus's name")
    add("--reset-command", type=_command, metavar="COMMAND", help="with --port: resets the board")
    add("--pin-command", type=_command, metavar="COMMAND", help="with --port: prints 0 or 1, and again at each change")


def read_flags(parser: argparse.ArgumentParser, given: argparse.Namespace) -> Options:
    commands = given.stimulus_command, given.reset_command, given.pin_command
    if any(commands) and not given.port:
        parser.error("the commands are for a physical board, so they need --port")
    if given.port and given.board:
        parser.error("--board chooses an emulator, so it cannot go with --port")
    bench = Bench(given.port, *commands) if given.port else None
    options = Options(given.scenarios, (given.board,) if given.board else EMULATED, bench, given.junit)
    if options != Options() and given.rigs != ["firmware"]:
        parser.error("those flags are for the rig `firmware` alone; name it")
    return options


def _command(text: str) -> list[str]:
    words = shlex.split(text)
    if not words or not shutil.which(words[0]):
        raise argparse.ArgumentTypeError(f"`{text}` does not start with a program that can be run")
    return words
