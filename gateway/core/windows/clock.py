"""One key's event time: how far it has come, and what to make of a time that leaps."""

from msgspec import Struct

from gateway.aggregates.sums import Row
from gateway.times import DAY, SECOND

_HOUR = 3_600 * SECOND
# So many late events in a row show that it is the key's clock that is wrong, and not they.
EVENTS_TO_UNDO_A_LEAP = 3
EVENTS_TO_START_OVER = 10
_NEAR_THE_WALL_CLOCK = 5 * SECOND


class Clock(Struct, array_like=True):
    """The order of its fields is part of the database's format."""

    latest: int | None = None
    # An event so far ahead that it waits for the next one to bear it out; whether the wall clock denies it;
    # and how late that next one must be to do so.
    doubted: tuple[Row, bool, int] | None = None
    # The times on either side of the last long gap.
    leap: tuple[int, int] | None = None
    late_in_a_row: int = 0

    def doubts(self, row: Row, wall: int, lateness: int) -> bool:
        """Notes the row as doubted if it is. Neither clock is trusted alone: this box's may be wrong too."""
        time, latest = row[0], self.latest
        horizon = wall + _HOUR + lateness
        # If the key was already ahead, then it is more likely this box that is behind.
        is_ahead = time > horizon and (latest is None or latest <= horizon or time > latest + DAY + lateness)
        if is_ahead or (latest is not None and time > latest + 365 * DAY):
            before = wall if latest is None else latest
            self.doubted = (row, is_ahead and latest is not None, (before + time) // 2)
        return self.doubted is not None

    def advance(self, time: int, span: int) -> int:
        """Gives the latest time. `span` is the scale of the windows, their lateness included."""
        if self.latest is None or time > self.latest:
            if self.latest is not None and time > self.latest + 2 * span:
                self.leap = (self.latest, time)
            self.latest = time
        return self.latest

    def was_set_back(self, late_time: int, wall: int | None) -> bool:
        """Whether this box's clock sides with a late event, against the key's time."""
        assert self.latest is not None
        return wall is not None and abs(late_time - wall) < _NEAR_THE_WALL_CLOCK < self.latest - wall

    def is_wrong(self, late_time: int, span: int, wall: int | None) -> bool:
        """Called for a late event: whether the key must start over from it."""
        assert self.latest is not None
        if self.was_set_back(late_time, wall):
            self.late_in_a_row += 1
            # Only a time of arrival equals the wall clock, and that is never late.
            return late_time == wall or self.late_in_a_row >= EVENTS_TO_UNDO_A_LEAP
        resumes = self.leap is not None and self.leap[0] < late_time < sum(self.leap) // 2
        if not resumes and late_time > self.latest - DAY - 10 * span:
            self.late_in_a_row = 0
            return False
        self.late_in_a_row += 1
        is_blatant = resumes and late_time < self.latest - DAY
        return self.late_in_a_row >= (EVENTS_TO_UNDO_A_LEAP if is_blatant else EVENTS_TO_START_OVER)
