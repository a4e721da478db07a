"""The table `alarms`, replicated."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from gateway.core.log import Effects, Publication
from gateway.core.steps.alarm import ALARM_FIELDS, Alarm, alarm_message
from gateway.core.triggers import add_trigger
from gateway.core.usersql import UserSql
from gateway.mesh.members import Standing
from gateway.mesh.rows import Row, shown_values
from gateway.mesh.state import State
from gateway.mesh.tables import Table, key_bytes
from gateway.sql.merging import Merging

# `member` is the gateway that raised it. The table shows its name, as `_peer`.
_MERGING = Merging(
    ["_id"],
    {
        "name": "lww",
        "key": "lww",
        "severity": "lww",
        "raised_at": "lww",
        "member": "lww",
        "cleared_at": "min",
        "acknowledged_at": "min",
    },
)
_BY_ID = f"SELECT {', '.join(ALARM_FIELDS)}, _peer FROM alarms WHERE _id = ?"
_CLEARED, _ACKNOWLEDGED = ALARM_FIELDS.index("cleared_at"), ALARM_FIELDS.index("acknowledged_at")


class Alarms(Table):
    def __init__(self, sql: UserSql, state: State, standing: Standing, steps: Sequence[Alarm]) -> None:
        self._standing, self._steps = standing, {step.plan.name: step for step in steps}
        super().__init__(sql, state, "alarms", _MERGING)
        self._seq = 0
        # For each alarm that replication has changed in this transaction, its row before.
        self._before: dict[int, Any] = {}

    def open(self) -> None:
        super().open()
        numbering = "UPDATE alarms SET _id = random() WHERE _id IS NULL"
        self._db.execute(numbering)
        add_trigger(self._db, "alarms", "AFTER INSERT", "NEW._id IS NULL", [numbering])

    def begin(self, seq: int) -> None:
        self._seq, self._before = seq, {}

    def show(self, rows: Mapping[bytes, Row]) -> None:
        for (alarm,) in map(msgspec.msgpack.decode, rows):
            self._before.setdefault(alarm, self._db.execute(_BY_ID, (alarm,)).fetchone())
        super().show(rows)

    def follow(self, effects: Effects, is_news: bool) -> None:
        """Tell the pipelines what has been shown, and the built-in listener's clients too."""
        if not self._before:
            return
        seq, effects.first_seq, messages = effects.first_seq, effects.first_seq + 1, []
        for alarm, before in self._before.items():
            now = self._db.execute(_BY_ID, (alarm,)).fetchone()
            if (row := now or before) and row[0] in self._steps:
                self._steps[row[0]].follow(seq, row[1])
            if now and is_news:
                places = {"acknowledged": _ACKNOWLEDGED, "cleared": _CLEARED}
                states = [
                    name for name, at in places.items() if now[at] is not None and (not before or before[at] is None)
                ]
                messages += [alarm_message(state, now) for state in ["raised"] * (before is None) + states]
        effects.publications.append(Publication(None, [seq] * len(messages), messages))

    def clear_those_of(self, members: Collection[int], wall: int) -> None:
        """A gateway that is gone would never clear its own. Those on replicated streams go on."""
        for alarm, name in self._db.execute("SELECT _id, name FROM alarms WHERE cleared_at IS NULL").fetchall():
            values = shown_values(self.rows[key_bytes((alarm,))], self.rules, ["member"]) or {}
            if values.get("member") in members and not (name in self._steps and self._steps[name].plan.is_shared):
                self._db.execute("UPDATE alarms SET cleared_at = max(raised_at, ?) WHERE _id = ?", (wall, alarm))

    def _selected(self) -> Iterable[str]:
        return (str(self._standing.id) if name == "member" else name for name in self.rules)

    def _update(self, key: bytes, row: Row, values: Sequence[Any], member: int) -> Any:
        raiser = (shown_values(row, self.rules, ["member"]) or {}).get("member", member)
        own = [raiser if name == "member" else value for name, value in zip(self.rules, values, strict=True)]
        return super()._update(key, row, own, member)

    def _complete(self, values: dict[str, Any]) -> None:
        member = values.pop("member")
        values["_peer"] = None if member == self._standing.id else self._standing.name(member)
        values["_seq"] = self._seq

    def _updated(self) -> Collection[str]:
        return ["cleared_at", "acknowledged_at", "_peer"]
