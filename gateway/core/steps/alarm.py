"""A pipeline's `alarm`: raised and cleared for each key, and recorded in `alarms`."""

import sqlite3
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from gateway.config import dataflow
from gateway.core.frame import Frame
from gateway.core.log import Effects, Message, Publication
from gateway.core.meta import mark_unreplicated
from gateway.core.steps.alarm_keys import AlarmKeys, KeyState
from gateway.core.steps.publish import Destination, Publish
from gateway.core.steps.step import Step, TimedStep
from gateway.core.tables import BUILT_IN
from gateway.core.usersql import UserSql
from gateway.core.windows.machine import key_text
from gateway.sql.procedure import RowSql
from gateway.times import DAY, SECOND
from gateway.topics import as_level
from gateway.values import for_json

# For a port or a polled device that does not answer; a model that was taken back; one whose rows have drifted;
# a gateway that does not replicate; a drain that does not deliver; and a disk that is filling up.
BUILT_IN_ALARMS = ("_source", "_model", "_drift", "_peer", "_drain", "_disk")
SOURCE_ALARM, MODEL_ALARM, DRIFT_ALARM, PEER_ALARM, DRAIN_ALARM, DISK_ALARM = BUILT_IN_ALARMS
ALARM_FIELDS = [name for name in BUILT_IN["alarms"] if not name.startswith("_")]
RETURNING_ALARM = f"RETURNING {', '.join(ALARM_FIELDS)}, _peer"
RAISE_ALARM = f"INSERT INTO alarms (_seq, name, key, severity, raised_at) VALUES (?, ?, ?, ?, ?) {RETURNING_ALARM}"
_LONGEST_KEY_IN_TOPIC = 200
# A reading older than this is taken to come from a clock that was set back, and counts.
_MOST_OUT_OF_ORDER = 600 * SECOND
_CLOCK_LEAP = 365 * DAY


@dataclass(frozen=True)
class AlarmPlan:
    name: str
    config: dataflow.Alarm
    # Gives `when` and `clear`. None for an alarm on silence.
    conditions: RowSql | None
    # The source that its messages go to, or None for the built-in listener.
    to: str | None
    # How many keys it may watch for silence, or wait for through a `hold`.
    most_keys: int
    # Whether its events are replicated, so that a key means the same at every gateway, and any may clear it.
    is_shared: bool = False
    # Whether its rows are states, of which the last to come holds, whatever the clocks that timed them.
    follows_state: bool = False
    # For console rules: a new one sets off no `publish`, and `most_keys` bounds one whose key might be anything.
    sets_off_commands: bool = True
    has_key_limit: bool = False

    def sets_off(self, destination: Destination) -> bool:
        return self.sets_off_commands and bool(destination.on) and destination.alarm in (None, self.name)


def alarm_message(state: str, row: Sequence[Any]) -> Message:
    """For a row of `alarms`. A key is escaped to fit the topic, because an alarm must never fail to go out."""
    *values, peer = row
    shown = {
        name: for_json(BUILT_IN["alarms"][name], [value])[0] for name, value in zip(ALARM_FIELDS, values, strict=True)
    } | ({"peer": peer} if peer else {})
    key = "" if shown["key"] is None else str(shown["key"])[:_LONGEST_KEY_IN_TOPIC]
    level = as_level(key)
    return Message(f"alarms/{shown['name']}/{level}".encode(), msgspec.json.encode(shown | {"state": state}))


class Alarm(TimedStep):
    def __init__(self, sql: UserSql, pipeline: str, takes: str, plan: AlarmPlan, publishers: Sequence[Publish]) -> None:
        super().__init__(pipeline, f"alarm {plan.name}", [takes])
        self.adds_to = {"alarms"}
        self._sql, self.plan, self._config, self._publishers = sql, plan, plan.config, publishers
        self._needed = list(dict.fromkeys(name for each in publishers for name in each.destination.inputs))
        self._is_open = "name = ? AND key IS ? AND cleared_at IS NULL" + " AND _peer IS NULL" * (not plan.is_shared)
        self._keys = self._no_keys()
        # The age at which each key's hold or silence is up; and, from this transaction, what will replace those.
        self._due: dict[Hashable, int] = {}
        self._heard: list[tuple[int, Hashable, int]] = []

    def open(self, age: int) -> None:
        """Time spent down is no silence: every wait begins again."""
        self._keys = self._no_keys()
        self._keys.load()
        wait = self._config.hold if self._config.silent is None else self._config.silent
        self._due = {key: age + wait for key, state in self._keys.states.items() if not state.is_raised}

    def take_over_from(self, other: "Alarm") -> None:
        """Instead of `open`. Every wait goes on."""
        self._keys, self._due = other._keys, other._due

    def run(self, frame: Frame, effects: Effects) -> Frame:
        conditions = self.plan.conditions
        self._keys.fetch(keys := self._keys_of(frame))
        entries = zip(range(len(frame)), frame.values("_seq"), keys, strict=True)
        if conditions is None:
            for at, seq, key in entries:
                self._heard_from(frame, at, seq, key, effects)
            return frame
        with self._sql as db:
            truths = [db.execute(conditions.text, row).fetchone() for row in frame.rows(conditions.inputs)]
        for at, seq, key in entries:
            if key in self._keys.states or (truths[at][0] and self._has_room(effects)):
                self._judge(frame, at, seq, key, truths[at], effects)
        return frame

    def due(self, effects: Effects) -> Sequence[Hashable]:
        busy = {key for _, key, _ in self._heard} | self._keys.changed
        if effects.is_end and self._config.hold:
            # No later reading will settle these, so the end of the input does.
            waiting = ((key, self._keys.states[key].since or 0) for key in self._due if key not in busy)
            return [key for key, since in waiting if since + self._config.hold <= effects.now.wall]
        return [key for key, due in self._due.items() if due <= effects.now.age and key not in busy]

    def time_out(self, due: Frame, effects: Effects) -> None:
        for seq, key in due.rows(["_seq", "key"]):
            state = self._keys.states[key]
            time = effects.now.wall if state.since is None else state.since + self._config.hold
            self._raise(seq, key, time, state.row, effects)

    def postpone(self, by: int) -> None:
        self._due = {key: due + by for key, due in self._due.items()}

    def follow(self, seq: int, shown: Any) -> None:
        """Replication has changed the key's rows in `alarms`."""
        key, width = shown, len(self._config.key)
        if width != 1:
            try:
                key = msgspec.json.decode(shown or "[]", type=tuple[int | float | str | None, ...])
            except (ValueError, TypeError):
                return  # the peer's alarm of this name has other keys
        query = f"SELECT min(raised_at) FROM alarms WHERE {self._is_open}"
        (since,) = self._sql.db.execute(query, (self.plan.name, shown)).fetchone()
        self._keys.fetch([key])
        if (since is not None) != (key in self._keys.states and self._keys.states[key].is_raised):
            self._keys.put(seq, key, None if since is None else KeyState(is_raised=True, since=since))

    def hear_through_peer(self, frame: Frame, effects: Effects) -> None:
        """A key that has moved to another gateway is not silent."""
        for seq, key in zip(frame.values("_seq"), self._keys_of(frame), strict=True):
            if key in self._keys.states and not self._keys.states[key].is_raised:
                self._heard.append((seq, key, effects.now.age + (self._config.silent or 0)))

    def undo(self, seq: int) -> None:
        while self._heard and self._heard[-1][0] >= seq:
            self._heard.pop()
        self._keys.undo(seq)

    def committed(self) -> None:
        self._due.update((key, due) for _, key, due in self._heard)
        for key in self._keys.changed:
            if key not in self._keys.states or self._keys.states[key].is_raised:
                self._due.pop(key, None)
        self._heard = []
        self._keys.committed()

    def _no_keys(self) -> AlarmKeys:
        plan = self.plan
        return AlarmKeys(self._sql.db, plan.name, plan.most_keys, plan.has_key_limit or plan.conditions is None)

    def _keys_of(self, frame: Frame) -> Sequence[Hashable]:
        names = self._config.key
        return frame.values(names[0]) if len(names) == 1 else list(frame.rows(names))

    def _has_room(self, effects: Effects) -> bool:
        if is_full := self._keys.is_full:
            effects.counts[self.owner, "unwatched"] += 1
        return not is_full

    def _heard_from(self, frame: Frame, at: int, seq: int, key: Hashable, effects: Effects) -> None:
        if key not in self._keys.states and not self._has_room(effects):
            return
        self._heard.append((seq, key, effects.now.age + (self._config.silent or 0)))
        if (state := self._keys.states.get(key)) is None or state.is_raised:
            if state:
                self._clear(seq, key, effects.now.wall, self._row(frame, at), effects)
            self._keys.put(seq, key, KeyState(row=self._row(frame, at)))

    def _judge(self, frame: Frame, at: int, seq: int, key: Hashable, truths: Sequence[Any], effects: Effects) -> None:
        (when, clear), time, hold = truths, frame.values("_time")[at], self._config.hold
        state = self._keys.states.get(key) or KeyState(since=time, row=self._row(frame, at))
        gap = 0 if state.since is None else time - state.since
        if -_MOST_OUT_OF_ORDER <= gap < 0:
            if not self.plan.follows_state:
                return  # an older reading says nothing against a newer one
            time, gap = time - gap, 0
        if not state.is_raised and not 0 <= gap <= hold + _CLOCK_LEAP:
            self._keys.put(seq, key, None)  # the clock was set, so the time held is unknown
            state = KeyState(since=time, row=self._row(frame, at))
            if not when:
                return
        if not state.is_raised:
            held_until = (time if state.since is None else state.since) + hold
            # A reading stands until the next one, so the hold may have run out between the two.
            if time > held_until or (time == held_until and when):
                self._raise(seq, key, held_until, self._row(frame, at) if when else state.row, effects)
            elif when == 0:
                self._keys.put(seq, key, None)
            elif key not in self._keys.states:
                self._keys.put(seq, key, state)
                self._heard.append((seq, key, effects.now.age + hold))
        if clear and not when and key in self._keys.states and self._keys.states[key].is_raised:
            self._clear(seq, key, time, self._row(frame, at), effects)
            self._keys.put(seq, key, None)

    def _raise(self, seq: int, key: Hashable, time: int, row: dict[str, Any], effects: Effects) -> None:
        values = (seq, self.plan.name, self._shown(key), self._config.severity, time)
        self._announce("raise", seq, self._sql.db.execute(RAISE_ALARM, values).fetchall(), row, effects)
        self._keys.put(seq, key, KeyState(is_raised=True, since=time))
        effects.counts[self.owner, "alarms"] += 1

    def _clear(self, seq: int, key: Hashable, time: int, row: dict[str, Any], effects: Effects) -> None:
        update = f"UPDATE alarms SET cleared_at = max(raised_at, ?) WHERE {self._is_open}"
        cleared = self._sql.db.execute(f"{update} {RETURNING_ALARM}", (time, self.plan.name, self._shown(key)))
        self._announce("clear", seq, cleared.fetchall(), row, effects)

    def _announce(self, on: str, seq: int, alarms: list[Any], row: dict[str, Any], effects: Effects) -> None:
        messages = [alarm_message("raised" if on == "raise" else "cleared", alarm) for alarm in alarms]
        effects.publications.append(Publication(self.plan.to, [seq] * len(messages), messages))
        frame = Frame({name: [row.get(name)] for name in self._needed} | {"_seq": [seq]})
        for publisher in self._publishers:
            if publisher.destination.on == on:
                publisher.send_or_count(frame, effects)

    def _row(self, frame: Frame, at: int) -> dict[str, Any]:
        return {name: frame.values(name)[at] for name in self._needed}

    def _shown(self, key: Hashable) -> Any:
        return (key_text(key) if key else None) if type(key) is tuple else key


class Hearing(Step):
    """What peers' events do to an alarm on silence."""

    def __init__(self, alarm: Alarm, takes: str) -> None:
        super().__init__(alarm.owner, alarm.stage, [takes])
        self._alarm = alarm

    def run(self, frame: Frame, effects: Effects) -> Frame:
        self._alarm.hear_through_peer(frame, effects)
        return frame


def retire_other_alarms(db: sqlite3.Connection, plans: Sequence[AlarmPlan]) -> None:
    """An alarm that is no longer configured, or now has other keys, could never clear."""
    wanted = {plan.name: repr((plan.config.key, plan.conditions is None)) for plan in plans}
    for name, definition in db.execute("SELECT name, definition FROM _alarm_names").fetchall():
        if wanted.get(name) != definition:
            now = "max(raised_at, unixepoch() * 1000000)"
            own = "name = ? AND cleared_at IS NULL AND _peer IS NULL"
            if db.execute(f"UPDATE alarms SET cleared_at = {now} WHERE {own}", (name,)).rowcount:
                mark_unreplicated(db)
            db.execute("DELETE FROM _alarm_keys WHERE name = ?", (name,))
            db.execute("DELETE FROM _alarm_names WHERE name = ?", (name,))
    db.executemany("INSERT OR IGNORE INTO _alarm_names VALUES (?, ?)", wanted.items())
