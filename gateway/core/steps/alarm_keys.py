"""The keys of one alarm that are not simply fine. All are stored, and raised ones may leave memory."""

import sqlite3
from collections.abc import Hashable, Iterable
from typing import Any

import msgspec

from gateway.core.windows.state import decode_key, encode_key, key_parts, key_weight


class KeyState(msgspec.Struct, array_like=True, frozen=True):
    """The order of its fields is part of the database's format."""

    is_raised: bool = False
    # The event time since which `when` has held, or at which the alarm was raised.
    since: int | None = None
    # What `publish` needs of the last row that changed this, for when a timer raises the alarm.
    row: dict[str, Any] = {}


_decode = msgspec.msgpack.Decoder(KeyState).decode


class AlarmKeys:
    def __init__(self, db: sqlite3.Connection, name: str, most: int, limits_raised: bool) -> None:
        """Unless `limits_raised`, any number can be raised: beyond `most`, those are read back when needed."""
        self._db, self._name, self._most, self._limits_raised = db, name, most, limits_raised
        self.states: dict[Hashable, KeyState] = {}
        # Of those that count towards the limit, and of those that can leave memory.
        self._limited = self._spare = 0
        self._are_some_away = False
        self._journal: list[tuple[int, Hashable, KeyState | None]] = []

    @property
    def is_full(self) -> bool:
        return self._limited >= self._most

    @property
    def changed(self) -> set[Hashable]:
        """By this transaction."""
        return {key for _, key, _ in self._journal}

    def load(self) -> None:
        for key, state in self._db.execute("SELECT key, state FROM _alarm_keys WHERE name = ?", (self._name,)):
            self._remember(decode_key(key), _decode(state))
            self._shrink()

    def fetch(self, keys: Iterable[Hashable]) -> None:
        """Until the commit, `states` is right about these."""
        query = "SELECT state FROM _alarm_keys WHERE name = ? AND key = ?"
        for key in {key for key in keys if key not in self.states} if self._are_some_away else ():
            if found := self._db.execute(query, (self._name, encode_key(key))).fetchone():
                self._remember(key, _decode(found[0]))

    def put(self, seq: int, key: Hashable, state: KeyState | None) -> None:
        self._journal.append((seq, key, self.states.get(key)))
        self._remember(key, state)
        where = (self._name, encode_key(key))
        if state is None:
            self._db.execute("DELETE FROM _alarm_keys WHERE name = ? AND key = ?", where)
        else:
            row = (*where, msgspec.msgpack.encode(state))
            self._db.execute("INSERT OR REPLACE INTO _alarm_keys VALUES (?, ?, ?)", row)

    def undo(self, seq: int) -> None:
        while self._journal and self._journal[-1][0] >= seq:
            self._remember(*self._journal.pop()[1:])

    def committed(self) -> None:
        self._journal = []
        self._shrink()

    def _shrink(self) -> None:
        if self._spare > self._most:
            for key in [key for key, state in self.states.items() if state.is_raised]:
                self._remember(key, None)
            self._are_some_away = True

    def _remember(self, key: Hashable, state: KeyState | None) -> None:
        if (former := self.states.get(key)) is not None:
            self._weigh(key, former, -1)
        if state is None:
            self.states.pop(key, None)
        else:
            self.states[key] = state
            self._weigh(key, state, 1)

    def _weigh(self, key: Hashable, state: KeyState, sign: int) -> None:
        weight = sign * key_weight((*key_parts(key), *state.row.values()))
        if state.is_raised and not self._limits_raised:
            self._spare += weight
        else:
            self._limited += weight
