"""One subscriber's place in one view, and the messages that bring its copy up to date. It is free of network I/O."""

import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from gateway.core.tables import ALARMS
from gateway.live.rows import as_objects
from gateway.live.shapes import Key
from gateway.live.view import View
from gateway.live.wanted import STATUS, Selection, Wanted

Message = dict[str, Any]

_ROWS_AT_FIRST, _MOST_ROWS, _BYTES_PER_MESSAGE = 8, 200, 32 * 2**10
_LEAST_SECONDS_BETWEEN_STATUSES = 0.25


class Host(Protocol):
    # How many more keys all filters together may remember.
    spare_keys: int

    def view_for(self, wanted: Wanted) -> tuple[View, Selection]:
        """Raises GatewayError."""

    def status(self) -> dict[str, Any]: ...


class Subscription:
    """Call `step` while it `has_work`, but not before `due_at`."""

    def __init__(self, host: Host, wanted: Wanted, on_work: Callable[[], None]) -> None:
        self._host, self._wanted, self._on_work = host, wanted, on_work
        self.seconds_apart, self.due_at, self._began_at = wanted.seconds_apart, 0.0, 0.0
        self._view: View | None = None
        self._round: Iterator[Message | None] | None = None
        self._is_stale = True
        # The copy has all up to this version.
        self._version: int | None = None
        self._is_ready = False
        # With a filter, the keys that the copy has, unless they are too many. With one key, the row.
        self._held: set[Key] | None = None
        self._row: Any = None
        # Until the view has looked so often, a resumed copy may have any key that changes.
        self._unsure_until: int | None = None
        self._rows_per_message = _ROWS_AT_FIRST
        self.is_urgent = wanted.source == ALARMS
        self.is_light = wanted.source == STATUS
        if wanted.source == STATUS:
            self.seconds_apart = max(self.seconds_apart or 1, _LEAST_SECONDS_BETWEEN_STATUSES)
        else:
            self._attach()

    @property
    def has_work(self) -> bool:
        return self._round is not None or (self._is_stale and (self._view is None or self._view.is_open))

    def wake(self) -> None:
        self._is_stale = True
        self._on_work()

    def detach(self) -> None:
        """It finds its view again at its next step."""
        self.close()
        self._round, self._version = None, None
        self.wake()

    def close(self) -> None:
        if self._view:
            self._view.remove(self._selection.key, self)
        self._view = None
        self._forget_held()

    def step(self) -> Message | None:
        """A little work, which may give a message. After a GatewayError, it is of no more use."""
        if self._wanted.source == STATUS:
            self.due_at = time.monotonic() + self.seconds_apart
            return {"type": "status", "status": self._host.status()}
        view = self._view or self._attach()
        if self._round is None:
            if not view.is_open:
                return None
            self._round, self._is_stale, self._began_at = self._catch_up(view), False, time.monotonic()
        message = next(self._round, None)
        if message and "cursor" in message:
            self._round, self.due_at = None, self._began_at + self.seconds_apart
        return message if message and message.keys() & {"rows", "deleted", "complete", "key"} else None

    def sent(self, message: Message, size: int) -> None:
        if rows := len(message.get("rows", ())):
            self._rows_per_message = max(1, min(rows * _BYTES_PER_MESSAGE // size, 4 * self._count(), _MOST_ROWS))

    def _attach(self) -> View:
        view, self._selection = self._host.view_for(self._wanted)
        view.add(self._selection.key, self)
        self._view, self.is_light = view, self._selection.key is not None
        epoch, _, version = (self._wanted.after or "").partition("-")
        is_ours = epoch == view.epoch and version.isascii() and version.isdigit() and len(version) < 19
        if is_ours and int(version) <= view.version:
            self._version, self._row = int(version), NotImplemented
        return view

    def _catch_up(self, view: View) -> Iterator[Message | None]:
        """Its last message has a cursor. Rows are read after the version is, so what they miss comes next time."""
        selection, version, is_built, looks = self._selection, view.version, view.is_built, view.looks
        pending: Message = {"type": "rows"}
        if self._version is None or (self._version < view.floor and selection.key is None):
            self._is_ready, self._version, self._unsure_until = False, None, None
            self._forget_held()
            self._held, self._row = set() if selection.filter else None, None
            yield {"type": "snapshot", "key": selection.shape.keys, "columns": selection.columns}
            pages = view.all_keys(self._count) if selection.key is None else iter([[selection.key]])
            for keys, rows in self._read_pages(view, pages):
                yield self._message(keys, rows, may_have_them=False)
        else:
            if selection.key is not None:
                changed = [selection.key] * view.has_changed(selection.key, self._version)
            else:
                changed = view.changed_since(self._version)
                if selection.filter and self._row is NotImplemented:
                    yield from self._learn_what_is_held(view)
                if self._unsure_until is not None:
                    self._hold(changed)
                    self._unsure_until = self._unsure_until if looks < self._unsure_until else None
            at = 0
            while at < len(changed):
                if at:
                    yield pending
                keys, rows = view.read(selection, changed[at : at + self._count()])
                pending, at = self._message(keys, rows, may_have_them=True), at + len(keys)
        self._version = version
        if is_built and not self._is_ready:
            yield pending
            self._is_ready, pending = True, {"type": "ready", "complete": view.is_complete}
        yield pending | {"cursor": f"{view.epoch}-{version}"}

    def _learn_what_is_held(self, view: View) -> Iterator[None]:
        """A copy that is resumed has at most the keys that pass the filter now, and those that have changed."""
        self._held, self._row = set(), None
        for _, rows in self._read_pages(view, view.all_keys(self._count)):
            self._hold(list(rows))
            yield None
        self._unsure_until = view.looks + 2

    def _read_pages(self, view: View, pages: Iterator[list[Key]]) -> Iterator[tuple[list[Key], dict[Key, Any]]]:
        for page in pages:
            at = 0
            while at < len(page):
                keys, rows = view.read(self._selection, page[at:])
                at += len(keys)
                yield keys, rows

    def _message(self, keys: list[Key], rows: dict[Key, Any], may_have_them: bool) -> Message:
        selection, held = self._selection, self._held
        gone = [key for key in keys if key not in rows and (held is None or key in held)] * may_have_them
        if selection.key is not None:
            before, self._row = self._row, rows.get(selection.key)
            if before == self._row:
                return {"type": "rows"}
        if held is not None:
            self._host.spare_keys += len(gone)
            held.difference_update(gone)
            self._hold(list(rows))
        message: Message = {"type": "rows"}
        if rows or gone:
            key_columns = {name: selection.columns[name] for name in selection.shape.keys}
            message["rows"] = as_objects(selection.columns, list(rows.values()))
            message["deleted"] = as_objects(key_columns, gone)
        return message

    def _hold(self, keys: list[Key]) -> None:
        if self._held is not None:
            before = len(self._held)
            self._held.update(keys)
            self._host.spare_keys -= len(self._held) - before
            if self._host.spare_keys < 0:
                self._forget_held()  # from now on it is told of rows that it never had

    def _forget_held(self) -> None:
        self._host.spare_keys += len(self._held or ())
        self._held = None

    def _count(self) -> int:
        return self._rows_per_message
