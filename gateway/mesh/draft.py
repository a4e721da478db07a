"""The record that this gateway is writing. Its changes take effect at once, just as they will at the peers."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from gateway.mesh.log import Log
from gateway.mesh.records import FORMAT, Change, ClaimId, Events, Record, Shape, encode
from gateway.mesh.rows import Row, Stamp, apply
from gateway.mesh.state import Rows

_cells_of, _shares_of = attrgetter("cells"), attrgetter("shares")


class Draft:
    def __init__(self, log: Log, member: int, wall: int) -> None:
        self._log, self.member, self._wall = log, member, wall
        self._begin()

    def _begin(self) -> None:
        self._stamp: Stamp | None = None
        self._changes: dict[Rows, list[Change]] = defaultdict(list)
        self._named: dict[Rows, set[str]] = defaultdict(set)
        self.events: list[Events] = []
        self.lost: list[ClaimId] = []
        self.reversed: list[ClaimId] = []

    @property
    def stamp(self) -> Stamp:
        if self._stamp is None:
            log = self._log
            self._stamp = Stamp(log.origin, log.number(log.origin) + 1, log.next_clock(self._wall))
        return self._stamp

    def add(self, rows: Rows, row: Row, change: Change) -> None:
        apply(row, change, self._stamp or self.stamp, rows.shape.rules, self._log.folded)
        rows.changed[change.key] = row
        self._changes[rows].append(change)

    def describe(self, rows: Rows, columns: Iterable[str]) -> None:
        """Peers must know the rules of all that a claim names, even if the batch's events cancel out."""
        self._named[rows].update(columns)
        self._changes.setdefault(rows, [])

    def seal(self, is_frozen: bool) -> int:
        """Append it to the log, unless it is empty, and begin another. Gives its weight."""
        if not (self._changes or self.events or self.lost or self.reversed):
            return 0
        tables = []
        for rows, changes in self._changes.items():
            used = self._named[rows].union(*map(_cells_of, changes), *map(_shares_of, changes))
            rules = {name: rule for name, rule in rows.shape.rules.items() if name in used}
            tables.append((rows.name, Shape(rows.shape.keys, rules), changes))
        clock, after = self.stamp.clock, self._log.dependencies()
        record = Record(FORMAT, self.member, clock, after, tables, self.events, is_frozen, self.lost, self.reversed)
        record.ends = self._log.predecessor()
        self._log.append(self._log.origin, record, encode(record), self._wall)
        self._begin()
        return record.weight
