"""The merge rules. Changes that were made apart give the same row in any order, if each follows what it had seen.

Each insert begins a *life*, named by its record. An update names one life, and a delete ends those that it saw, so
nothing need be remembered of a deleted row. Where gateways inserted the same key apart, the row shows its lives merged.

Sums are kept by origin, which lets two states be merged as well. Those of finished origins are folded into one.
Escrow shares belong to no life, so no delete can lose money that it had not seen: the row then returns as its *ghost*.

The order of the structs' fields is part of the protocol and of the database's format.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gateway.config.peers import Rule
from gateway.mesh.records import THIS_RECORD, Change, Cursors

# Flags of lives, and of the changes that give them. A life that is VOID shows only once it is UPDATED.
UPDATED, LEAVES_GHOST, VOID = 1, 2, 4
FOLDED = 0
_WRAP = 2**63

Rules = Mapping[str, Rule]
# By rule: a counter's sum for each origin; a value for max or min; for lww, a clock, an origin and a value.
Cells = dict[str, Any]


class Life(msgspec.Struct, array_like=True, gc=False):
    origin: int
    number: int
    flags: int
    cells: Cells


class Row(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    lives: list[Life] = []
    # By column, by the origin that moved it, and by the member that holds it.
    shares: dict[str, dict[int, dict[int, int]]] = {}
    ghost: Cells = {}


class Stamp(NamedTuple):
    origin: int
    number: int
    clock: int


class Loss(NamedTuple):
    """A write that made no difference, because of one that its gateway had not seen."""

    what: str
    column: str
    kept: Any
    lost: Any
    origin: int


def wrapped(total: int) -> int:
    """An origin's running total may pass 64 bits although the row's value does not. The sum still comes out right."""
    return total if -_WRAP <= total < _WRAP else (total + _WRAP) % (2 * _WRAP) - _WRAP


def living(row: Row) -> list[Life]:
    lives = row.lives
    if len(lives) == 1 and not lives[0].flags & VOID:
        return lives
    return [life for life in lives if life.flags & (VOID | UPDATED) != VOID]


def shares_of(row: Row, column: str) -> dict[int, int]:
    shares: dict[int, int] = {}
    for moved in row.shares.get(column, {}).values():
        _add_shares(shares, moved)
    return shares


def balance(row: Row, column: str) -> int:
    return wrapped(sum(map(sum, map(dict.values, row.shares.get(column, {}).values()))))


def shown_cells(row: Row, rules: Rules) -> Cells | None:
    """None if the row does not exist."""
    lives = living(row)
    if len(lives) == 1:
        return lives[0].cells
    if not lives and not any(balance(row, column) for column in row.shares):
        return None
    cells: Cells = {} if lives else dict(row.ghost)
    for life in lives or row.lives:
        _merge_registers(cells, life.cells, rules)
    for place, life in enumerate(lives):
        for name, sums in life.cells.items():
            if rules[name] == "counter":
                cells.setdefault(name, {})[place] = sum(sums.values())
    return cells


def shown_values(row: Row, rules: Rules, columns: Iterable[str]) -> dict[str, Any] | None:
    """Those that were never written are left out, unless they are sums."""
    if (cells := shown_cells(row, rules)) is None:
        return None
    values = {}
    for name in columns:
        rule = rules[name]
        if rule == "counter":
            values[name] = wrapped(sum(cells[name].values())) if name in cells else 0
        elif rule == "escrow":
            values[name] = balance(row, name)
        elif name in cells:
            values[name] = cells[name][2] if rule == "lww" else cells[name]
    return values


def apply(row: Row, change: Change, stamp: Stamp, rules: Rules, folded: Container[int]) -> list[Loss]:
    origin = stamp[0]
    losses: list[Loss] = []
    if change.ends:
        for ended in [life for life in row.lives if (life.origin, life.number) in change.ends]:
            row.lives.remove(ended)
            _bury(row, ended, rules)
    for name, gains in change.shares.items():
        by_origin = row.shares.setdefault(name, {})
        if origin in by_origin:
            _add_shares(by_origin[origin], gains)
        else:
            by_origin[origin] = dict(gains)
            _fold_shares(by_origin, folded)
    if change.life is None:
        return losses
    life: Life | None
    if len(lives := row.lives) == 1 and change.life == (lives[0].origin, lives[0].number):  # nearly always
        life = lives[0]
        life.flags |= change.flags
        before: Cells | None = life.cells
    else:
        before, life = shown_cells(row, rules), _life_for(row, change, stamp)
    cells = life.cells if life else {}
    for name, value in change.cells.items():
        rule = rules[name]
        if rule == "counter":
            sums = cells.setdefault(name, {})
            if origin in sums:
                sums[origin] = wrapped(sums[origin] + value)
            else:
                sums[origin] = value
                _fold(sums, folded)
        elif rule == "lww":
            value, replaced = value
            # Later than what it replaces, however wrong this clock is.
            new, old = [stamp[2] if stamp[2] > replaced else replaced + 1, origin, value], before and before.get(name)
            if life and old and old[0] != replaced and old[2] != value:
                winner, loser = (new, old) if _is_later(new, old) else (old, new)
                losses.append(Loss("overwritten", name, winner[2], loser[2], loser[1]))
            if name not in cells or new[0] > cells[name][0] or _is_later(new, cells[name]):
                cells[name] = new
        else:
            cells[name] = _extreme(rule, cells.get(name), value)
    if life is None:
        _bury(row, Life(*change.life, change.flags, cells), rules)
        losses += [
            Loss("deleted", name, None, value[0] if rules[name] == "lww" else value, origin)
            for name, value in change.cells.items()
            if change.flags & UPDATED
        ]
    return losses


def merged(ours: Row, theirs: Row, cursors: tuple[Cursors, Cursors], folded: Container[int], rules: Rules) -> Row:
    """What applying the records of both would have given. Both cursors must have an entry for FOLDED."""
    row = Row(ghost=dict(ours.ghost))
    _merge_registers(row.ghost, theirs.ghost, rules)
    sides = [{(life.origin, life.number): life for life in each.lives} for each in (ours, theirs)]
    for dot in sorted({*sides[0], *sides[1]}):
        one, other = sides[0].get(dot), sides[1].get(dot)
        if one and other:
            life = Life(*dot, one.flags | other.flags, {})
            _merge_registers(life.cells, one.cells, rules)
            _merge_registers(life.cells, other.cells, rules)
            for name in (name for name in {*one.cells, *other.cells} if rules[name] == "counter"):
                sums = [_fold(each.cells.get(name, {}), folded) for each in (one, other)]
                life.cells[name] = _furthest(sums, cursors)
            row.lives.append(life)
        elif alone := one or other:
            if cursors[1 if one else 0].get(dot[0], 0) >= dot[1]:
                _bury(row, alone, rules)
            else:
                row.lives.append(alone)
    for name in {*ours.shares, *theirs.shares}:
        moves = [_fold_shares(each.shares.get(name, {}), folded) for each in (ours, theirs)]
        row.shares[name] = _furthest(moves, cursors)
    return row


def _life_for(row: Row, change: Change, stamp: Stamp) -> Life | None:
    if change.life == THIS_RECORD:
        row.lives.append(new := Life(stamp.origin, stamp.number, change.flags, {}))
        row.lives.sort(key=lambda life: (life.origin, life.number))
        return new
    for life in row.lives:
        if (life.origin, life.number) == change.life:
            life.flags |= change.flags
            return life
    return None


def _bury(row: Row, life: Life, rules: Rules) -> None:
    if life.flags & LEAVES_GHOST:
        _merge_registers(row.ghost, life.cells, rules)


def _merge_registers(into: Cells, cells: Cells, rules: Rules) -> None:
    for name, cell in cells.items():
        rule = rules[name]
        if rule == "lww":
            if name not in into or _is_later(cell, into[name]):
                into[name] = cell
        elif rule != "counter":
            into[name] = _extreme(rule, into.get(name), cell)


def _is_later(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return (one[0], one[1], _order(one[2])) > (other[0], other[1], _order(other[2]))


def is_beyond(rule: Rule, one: Any, other: Any) -> bool:
    """Whether a max or min column that holds `other` takes `one`."""
    if one is None or other is None:
        return one is not None
    return _order(one) > _order(other) if rule == "max" else _order(one) < _order(other)


def _extreme(rule: Rule, one: Any, other: Any) -> Any:
    return other if is_beyond(rule, other, one) else one


_TYPE_ORDER = {type(None): 0, int: 1, float: 1, str: 2, bytes: 3}


def _order(value: Any) -> tuple[int, Any, bool]:
    """SQLite's, with 1 before 1.0."""
    return _TYPE_ORDER[type(value)], 0 if value is None else value, type(value) is float


def _fold(sums: dict[int, int], folded: Container[int]) -> dict[int, int]:
    for origin in [origin for origin in sums if origin in folded]:
        sums[FOLDED] = wrapped(sums.get(FOLDED, 0) + sums.pop(origin))
    return sums


def _fold_shares(by_origin: dict[int, dict[int, int]], folded: Container[int]) -> dict[int, dict[int, int]]:
    for origin in [origin for origin in by_origin if origin in folded]:
        _add_shares(by_origin.setdefault(FOLDED, {}), by_origin.pop(origin))
    return by_origin


def _add_shares(shares: dict[int, int], gains: Mapping[int, int]) -> None:
    for holder, amount in gains.items():
        total = shares[holder] = shares.get(holder, 0) + amount
        if not -_WRAP <= total < _WRAP:
            shares[holder] = wrapped(total)


def _furthest(sides: Sequence[dict[int, Any]], cursors: tuple[Cursors, Cursors]) -> dict[int, Any]:
    """Each origin's entry, from the side that has more of its records."""
    chosen = ((o, sides[cursors[1].get(o, 0) > cursors[0].get(o, 0)]) for o in {*sides[0], *sides[1]})
    return {origin: side[origin] for origin, side in chosen if origin in side}
