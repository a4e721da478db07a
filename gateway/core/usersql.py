"""Running users' SQL on the writer's connection, under a time limit."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import TypeVar

from gateway.core.frame import Frame
from gateway.errors import EventError
from gateway.sql.functions import Faults, add_functions

Row = TypeVar("Row")

_STEPS_BETWEEN_CHECKS = 20_000
_EVENT_FAULTS = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_TOOBIG)


class Overtime(Exception):
    """A statement was interrupted, which may have ended the whole transaction."""


def is_event_fault(error: BaseException | None) -> bool:
    """Whether an event's values caused this, and not the disk. Text that is not UTF-8 comes with no code."""
    return isinstance(error, sqlite3.Error) and getattr(error, "sqlite_errorcode", 1) & 0xFF in _EVENT_FAULTS


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


class UserSql:
    """`with` it around users' statements: their failures become EventError or Overtime."""

    def __init__(self, db: sqlite3.Connection, monotonic: Callable[[], float], seconds: float) -> None:
        self.db, self.seconds = db, seconds
        self._monotonic = monotonic
        self._deadline: float | None = None
        self._aborted: str | None = None
        self.faults = Faults()
        self.wall = 0
        # For triggers: whether a peer's change is being written; and, if they need it, the event whose procedure runs.
        self.is_merging = self.tracks_events = False
        self.seq = 0
        self._time: int | None = None
        # For entries that carry on a change from outside: what made that, and whether it was a peer.
        self.causes: dict[int, tuple[int, int]] = {}
        self.install()

    def install(self) -> None:
        add_functions(self.db, self.faults)
        self.db.create_function("abort", 1, self._abort)
        self.db.create_function("now", 0, lambda: self.wall, deterministic=True)
        self.db.create_function("_is_merging", 0, lambda: self.is_merging)
        self.db.create_function("_cause", 0, lambda: self.causes.get(self.seq, (self.seq,))[0])
        self.db.create_function("_cause_time", 0, lambda: self._time)
        self.db.create_function("_is_from_peer", 0, lambda: self.is_merging or self.causes.get(self.seq, (0, 0))[1])
        self.db.create_function("_is_utf8", 1, _is_utf8, deterministic=True)
        self.db.set_progress_handler(self._is_late, _STEPS_BETWEEN_CHECKS)

    @property
    def has_aborted(self) -> bool:
        return self._aborted is not None

    @property
    def is_catching_up(self) -> bool:
        return bool(self.causes)

    def each(self, frame: Frame, rows: Iterable[Row]) -> Iterable[Row]:
        """One for each of the frame's, with `seq` following them as they are taken."""

        def tracked() -> Iterator[Row]:
            for self.seq, self._time, row in zip(frame.values("_seq"), frame.values("_time"), rows, strict=True):
                yield row

        return tracked() if self.tracks_events else rows

    def leave_event(self) -> None:
        self.seq, self._time = 0, None

    def extend(self) -> None:
        """The time limit begins again."""
        self._deadline = self._monotonic() + self.seconds

    def __enter__(self) -> sqlite3.Connection:
        self.extend()
        return self.db

    def __exit__(self, _: type | None, error: BaseException | None, __: TracebackType | None) -> None:
        self._deadline = None
        self.leave_event()
        if isinstance(error, sqlite3.Error):
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
                raise Overtime from None
            if is_event_fault(error):
                raise EventError(self.reason(error)) from None

    def reason(self, error: sqlite3.Error) -> str:
        aborted, self._aborted = self._aborted, None
        return self.faults.explain(error) if aborted is None else aborted

    def _abort(self, reason: object) -> None:
        self._aborted = "aborted" if reason is None else str(reason)
        raise EventError

    def _is_late(self) -> bool:
        return self._deadline is not None and self._monotonic() > self._deadline
