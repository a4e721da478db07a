"""`gateway watch`."""

import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlencode

import typer

from gateway.cli.operations import Name, in_path
from gateway.cli.options import AsJson, ConfigFile

if TYPE_CHECKING:
    from gateway.config.settings import Settings

_STATUS = "_status"
_SECONDS_BETWEEN_TRIES = 0.5
_CLEAR_SCREEN, _NO_WRAPPING, _WRAPPING = "\x1b[H\x1b[J", "\x1b[?7l", "\x1b[?7h"

Message = dict[str, Any]


def watch(
    name: Name,
    key: Annotated[list[str] | None, typer.Argument(metavar="[KEY]...", help="A value for each key column.")] = None,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="Only rows for which this holds.")] = None,
    by: Annotated[str | None, typer.Option(metavar="A,B", help="The key, for a stream's or pipeline's rows.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B", help="Default: all.")] = None,
    every: Annotated[str | None, typer.Option(metavar="1s", help="The least time between updates.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Stop after the snapshot.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Follow a table, the alarms, or the latest row of each key of a stream or pipeline, until Ctrl-C."""
    from gateway.cli.output import print_json
    from gateway.config.load import load_settings

    as_json = as_json or name == _STATUS
    is_screen = sys.stdout.isatty() and not (as_json or once)
    query = {
        "key": key,
        "where": where,
        "by": by,
        "columns": columns,
        "every": every or ("200ms" if is_screen else None),
    }
    show = print_json if as_json else _Screen(name).show if is_screen else _Lines().show
    with suppress(KeyboardInterrupt):
        for message in _follow(load_settings(config), name, {k: v for k, v in query.items() if v is not None}):
            show(message)
            sys.stdout.flush()
            if once and message["type"] in ("ready", "status"):
                return


def _follow(settings: "Settings", name: str, query: dict[str, Any]) -> Iterator[Message]:
    """Through restarts, once it has begun."""
    from gateway.cli.client import Unreachable, call

    has_begun = is_lost = False
    while True:
        try:
            asked = urlencode(query | {"format": "lines"}, doseq=True, errors="replace")
            for message in call(settings, f"/v1/live/{in_path(name)}?{asked}"):
                has_begun, is_lost = True, False
                if message["type"] == "snapshot" or "cursor" in message:
                    query["after"] = message.get("cursor", "")
                if message["type"] != "heartbeat":
                    yield message
        except Unreachable:
            if not has_begun:
                raise
        if not is_lost:
            print("The connection is lost. Trying again.", file=sys.stderr)
        is_lost = True
        time.sleep(_SECONDS_BETWEEN_TRIES)


class _Lines:
    """A line for each change. A new snapshot names no deleted keys, so it remembers those that it has printed."""

    def __init__(self) -> None:
        self._key: list[str] = []
        self._printed: set[str] = set()
        # Those that the snapshot has not brought again so far.
        self._missing: set[str] = set()

    def show(self, message: Message) -> None:
        if message["type"] == "snapshot":
            self._key, self._missing = message["key"], set(self._printed)
        gone = [_in_words(row, self._key) for row in message.get("deleted", ())]
        for key in sorted(self._missing) if message["type"] == "ready" else gone:
            if key in self._printed:
                print("-", key)
            self._printed.discard(key)
            self._missing.discard(key)
        for row in message.get("rows", ()):
            print("=", _in_words(row, row))
            self._printed.add(key := _in_words(row, self._key))
            self._missing.discard(key)


def _in_words(row: Message, names: Iterable[str]) -> str:
    from gateway.cli.output import as_cell

    return " ".join(f"{name}={as_cell(row[name])}" for name in names)


class _Screen:
    """The rows as they are, as many as fit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._key: list[str] = []
        self._columns: list[str] = []
        self._rows: dict[str, list[Any]] = {}
        self._is_ready = False

    def show(self, message: Message) -> None:
        from gateway.cli.output import Table

        if message["type"] == "snapshot":
            self._key, self._columns, self._rows, self._is_ready = message["key"], [*message["columns"]], {}, False
        self._is_ready |= message["type"] == "ready"
        for row in message.get("deleted", ()):
            self._rows.pop(self._identity(row), None)
        self._rows |= {self._identity(row): list(row.values()) for row in message.get("rows", ())}
        if "cursor" not in message:
            return
        fitting = max(1, shutil.get_terminal_size().lines - 5)
        state = f"{len(self._rows):,} rows" + " so far" * (not self._is_ready)
        state += f", of which {fitting} fit; narrow it with --where" * (len(self._rows) > fitting)
        print(f"{_CLEAR_SCREEN}{_NO_WRAPPING}{self._name}: {state}. Ctrl-C stops.\n")
        try:
            Table(self._columns).print(list(islice(self._rows.values(), fitting)))
        finally:
            print(end=_WRAPPING)

    def _identity(self, row: dict[str, Any]) -> str:
        return repr([row[name] for name in self._key])
