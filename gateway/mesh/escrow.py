"""Escrow: a balance is split into shares, and only a share's holder ever lowers it. So none can go below zero."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice

from gateway.mesh.draft import Draft
from gateway.mesh.knowledge import Cell
from gateway.mesh.members import Standing
from gateway.mesh.records import Change
from gateway.mesh.rows import shares_of
from gateway.mesh.state import State

_ROWS_SPREAD_AT_ONCE = 250
_MOST_ROWS_NOTED = 50_000
_MOST_WANTS = 2_000


class Escrow:
    def __init__(self, state: State, standing: Standing) -> None:
        self._state, self._standing = state, standing
        # The part of our shares that came from events which may yet be reversed.
        self._locked: dict[Cell, int] = {}
        self._locking: Counter[Cell] = Counter()
        self._is_recounting = False
        # For each balance that our share was too small for: the least that would have helped, and all that was asked.
        self.shortfalls: dict[Cell, tuple[int, int]] = {}
        # The rows whose shares may be uneven: those noted, and those that a sweep over all has yet to reach.
        self._noted: dict[tuple[str, bytes], None] = {}
        self._sweep: dict[str, bytes] = {}
        self._spreading: list[tuple[str, bytes]] = []

    def locked(self, cell: Cell) -> int:
        return (0 if self._is_recounting else self._locked.get(cell, 0)) + self._locking.get(cell, 0)

    def lock(self, cell: Cell, amount: int) -> None:
        self._locking[cell] += amount
        if amount < 0:
            self.note(cell[0], cell[1:2])

    def unlock_all(self) -> None:
        self._locking, self._is_recounting = Counter(), True

    def free(self, cell: Cell, shares: Mapping[int, int]) -> int:
        if self._standing.is_frozen:
            return 0
        return sum(shares.get(holder, 0) for holder in self._standing.holds) - self.locked(cell)

    def lacks_share(self, cell: Cell, spent: int, left: int) -> bool:
        """Whether a debit that leaves so much of the balance would reach into what we may not spend."""
        shares = self.shares(cell)
        if (missing := sum(shares.values()) - self.free(cell, shares) - left) <= 0:
            return False
        least, most = self.shortfalls.get(cell, (missing, missing - spent))
        self.shortfalls[cell] = (min(least, missing), most + spent)
        return True

    def shares(self, cell: Cell) -> dict[int, int]:
        return shares_of(self._state.tables[cell[0]][cell[1]], cell[2])

    def loans(self, lenders: Collection[int]) -> dict[int, list[tuple[Cell, int]]]:
        """What to ask of whom, for the shortfalls that they could make good."""
        wants: dict[int, list[tuple[Cell, int]]] = {}
        # With all of them in reach, what is locked will soon be free.
        can_settle = set(self._standing.partners) <= set(lenders)
        for cell, (least, most) in islice(self.shortfalls.items(), _MOST_WANTS):
            held, locked = self._by_owner(self.shares(cell)), self.locked(cell) * can_settle
            offers = sorted(((held[each], each) for each in lenders if held[each] > 0), reverse=True)
            if sum(share for share, _ in offers) + locked < least:
                continue
            for lender in lenders if locked else ():
                wants.setdefault(lender, [])
            for share, lender in offers:
                if most > 0:
                    wants.setdefault(lender, []).append((cell, most))
                    most -= share
        return wants

    def grant(self, draft: Draft, member: int, cell: Cell, wanted: int) -> None:
        if cell[0] in self._state.tables and (amount := min(wanted, self.free(cell, self.shares(cell)))) > 0:
            self._give(draft, cell, {member: amount})

    def note(self, table: str, keys: Iterable[bytes]) -> None:
        if len(self._noted) < _MOST_ROWS_NOTED:
            self._noted.update(((table, key), None) for key in keys)
        else:
            self._sweep.setdefault(table, b"")

    def sweep_all(self) -> None:
        self._sweep = {name: b"" for name, rows in self._state.tables.items() if rows.escrows}

    @property
    def has_rows_to_spread(self) -> bool:
        return bool(self._noted or self._sweep)

    def spread(self, draft: Draft, takers: Collection[int]) -> None:
        """Top up those that hold under half of an even share, from what we hold beyond one."""
        members = 1 + len(self._standing.partners)
        for cell in self._next_cells():
            shares = self.shares(cell)
            held = self._by_owner(shares)
            even = sum(shares.values()) // members
            surplus, gifts = self.free(cell, shares) - even, {}
            for taker in sorted(takers, key=held.__getitem__):
                if surplus > 0 and 0 <= 2 * held[taker] < even:
                    gifts[taker] = min(surplus, even - held[taker])
                    surplus -= gifts[taker]
            if gifts:
                self._give(draft, cell, gifts)

    def committed(self) -> None:
        if self._is_recounting:
            self._locked = {}
        for cell, amount in self._locking.items():
            if total := self._locked.pop(cell, 0) + amount:
                self._locked[cell] = total
        self._spreading = []
        self.rolled_back()

    def rolled_back(self) -> None:
        self._noted.update(dict.fromkeys(self._spreading))
        self._locking.clear()
        self._is_recounting, self.shortfalls, self._spreading = False, {}, []

    def _by_owner(self, shares: Mapping[int, int]) -> Counter[int]:
        held: Counter[int] = Counter()
        for holder, amount in shares.items():
            held[self._standing.owner(holder)] += amount
        return held

    def _give(self, draft: Draft, cell: Cell, gifts: dict[int, int]) -> None:
        rows, moved = self._state.tables[cell[0]], gifts | {draft.member: -sum(gifts.values())}
        draft.add(rows, rows[cell[1]], Change(cell[1], shares={cell[2]: moved}))

    def _next_cells(self) -> Iterator[Cell]:
        if self._sweep and len(self._noted) < _ROWS_SPREAD_AT_ONCE:
            name, after = self._sweep.popitem()
            if name in self._state.tables and (page := self._state.tables[name].page(after)):
                self._sweep[name] = page[-1][0]
                self.note(name, (key for key, _ in page))
        self._spreading = list(islice(self._noted, _ROWS_SPREAD_AT_ONCE))
        for name, key in self._spreading:
            del self._noted[name, key]
            if name in self._state.tables:
                yield from ((name, key, column) for column in self._state.tables[name].escrows)
