"""How full the disk is, and what follows from that. It only does sums."""

from dataclasses import dataclass

from gateway.config.drains import Disk
from gateway.core.shedding import Excess
from gateway.store.database import WAL_SIZE_AT_REST

MIB = 2**20
# For the batch that crosses the line, and for what must still be written beyond it: cursors, alarms, deletions.
_HEADROOM = 8 * MIB
_LEAST_ROOM = MIB
_LARGEST_DEFAULT_RESERVE = 1_024 * MIB
# Of the limit: where dropping holds the size; and how far below the alarm drained rows do.
_DROP_AT, _BELOW_THE_ALARM = 0.95, 0.05


@dataclass(frozen=True)
class Space:
    """In bytes."""

    config: Disk
    # Of the database's file: what holds rows, and what is free for new ones.
    live: int
    spare: int
    wal: int
    # Of its filesystem.
    free: int
    total: int

    @property
    def reserve(self) -> int:
        return self.config.reserve or min(self.total // 10, _LARGEST_DEFAULT_RESERVE)

    @property
    def used(self) -> int:
        return self.live + max(self.wal, WAL_SIZE_AT_REST)

    @property
    def budget(self) -> int:
        """With none configured, it is all that the filesystem can give."""
        return self.config.budget or self.used + self._room_on_disk

    def why_full(self, was_full: bool) -> str | None:
        """Once full, it takes a little more room to go on, so that it does not flutter."""
        config, least = self.config, _LEAST_ROOM * (1 + was_full)
        file_size = min(self.live + self.spare, self.budget - _HEADROOM - WAL_SIZE_AT_REST)
        is_log_over_budget = config.budget and file_size + self.wal > self.budget - _HEADROOM
        if self.wal > WAL_SIZE_AT_REST and (self.wal > config.wal_size - _HEADROOM or is_log_over_budget):
            return (
                f"the write-ahead log is full, at {shown_size(self.wal)}, because a backup or another reader holds it"
            )
        if config.budget and config.budget - _HEADROOM - self.used < least:
            return f"disk.budget, {shown_size(config.budget)}, is full"
        if self._room_on_disk < least:
            return (
                f"the disk is full: it has {shown_size(self.free)} free, and disk.reserve is {shown_size(self.reserve)}"
            )
        return None

    def why_low(self, was_low: bool) -> str | None:
        config, share = self.config, self.config.alarm_at * (0.98 if was_low else 1)
        if self.wal > max(WAL_SIZE_AT_REST, share * (config.wal_size - _HEADROOM)):
            return (
                f"the write-ahead log has grown to {shown_size(self.wal)}, because a backup or another reader holds it"
            )
        if config.budget and self.used > share * (config.budget - _HEADROOM):
            return f"{shown_size(self.used)} of disk.budget, {shown_size(config.budget)}, is used"
        room = self._room_on_disk
        if self.live > share * (self.live + room) or room < self.reserve * (1.05 if was_low else 1):
            return f"the disk has room for {shown_size(room)} more"
        return None

    def excess(self) -> Excess | None:
        """Only rows count: a log that has grown, or another program's files, cost none."""
        if self.config.when_full == "push_back" or not self.live:
            return None
        limit, used = self.budget - _HEADROOM, self.live + WAL_SIZE_AT_REST
        if self.config.when_full == "drop_oldest" and used > _DROP_AT * limit:
            return Excess((used - _DROP_AT * limit) / self.live, takes_undrained=True)
        target = max(0.5, min(self.config.alarm_at, _DROP_AT) - _BELOW_THE_ALARM) * limit
        return Excess((used - target) / self.live, takes_undrained=False) if used > target else None

    @property
    def _room_on_disk(self) -> int:
        return self.spare + max(0, self.free - self.reserve)


def shown_size(size: int) -> str:
    return f"{size / MIB:,.0f} MiB" if size < 10_240 * MIB else f"{size / 2**30:,.0f} GiB"
