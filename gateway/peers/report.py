"""How the site stands, as this gateway sees it: for `status`, the metrics and the alarm `_peer`."""

import logging
from bisect import bisect_right
from typing import TYPE_CHECKING, Any

from gateway.mesh.members import Member
from gateway.mesh.replica import Replica
from gateway.times import SECOND

if TYPE_CHECKING:
    from gateway.peers.network import Network

log = logging.getLogger(__name__)

_COUNTS = (
    "records_written",
    "records_applied",
    "records_dropped",
    "conflicts",
    "reversals",
    "borrows",
    "unconfirmed",
    "snapshots",
)
# A restart of a peer, or of its server, raises no alarm.
_GRACE = 10 * SECOND
_BETWEEN_SAMPLES, _MOST_SAMPLES = SECOND // 20, 4_096


class Report:
    def __init__(self, replica: Replica, network: "Network | None") -> None:
        self._replica, self._network = replica, network
        self.snapshot_problem: str | None = None
        # By gateway: its trouble, or None, once that is known.
        self.health: dict[str, str | None] = {}
        self._troubled_since: dict[str, int] = {}
        self._updated_at = 0
        # Some of our records' numbers, each with the age at which it was written.
        self._samples: list[tuple[int, int]] = []

    @property
    def names(self) -> list[str]:
        standing = self._replica.standing
        return [] if standing.me.is_removed else [standing.me.name, *(each.name for each in standing.others.values())]

    def note_written(self, number: int) -> None:
        age = self._replica.age()
        if not self._samples or age - self._samples[-1][1] >= _BETWEEN_SAMPLES:
            if len(self._samples) >= _MOST_SAMPLES:
                self._samples[: _MOST_SAMPLES // 2] = self._samples[: _MOST_SAMPLES // 2 : 2]
            self._samples.append((number, age))

    def update(self) -> None:
        age, standing = self._replica.age(), self._replica.standing
        if age - self._updated_at < SECOND:
            return
        self._updated_at, connected = age, self._replica.talk.connected()
        troubles = {each.name: self._state_of(each, connected)[1] for each in standing.others.values()}
        troubles = {} if standing.me.is_removed else troubles | {standing.me.name: self._problem()}
        self._troubled_since = {name: self._troubled_since.get(name, age) for name, text in troubles.items() if text}
        health = {n: text for n, text in troubles.items() if not text or age - self._troubled_since[n] >= _GRACE}
        for name, text in health.items():
            if text != self.health.get(name):
                log.warning("peer %s: %s", name, text or "replicating again")
        self.health = health

    def status(self) -> dict[str, Any]:
        replica, standing, connected = self._replica, self._replica.standing, self._replica.talk.connected()
        traffic = self._network.counts if self._network else {}
        return {
            "name": standing.me.name,
            "address": standing.me.address,
            "state": self._state(),
            "problem": self._problem(),
            "log_records": replica.log.count,
            "log_bytes": replica.log.size,
            **{name: replica.counts[name] for name in _COUNTS},
            **{name: traffic.get(name, 0) for name in ("bytes_sent", "bytes_received")},
            "unconfigured": sorted(replica.unfollowed | (replica.state.tables.keys() - replica.shown)),
            "members": {}
            if standing.me.is_removed
            else {
                self._label(each): self._member(each, connected)
                for each in sorted(standing.others.values(), key=lambda each: each.name)
            },
        }

    def _label(self, member: Member) -> str:
        """Two gateways that are apart can each invite one by the same name."""
        is_ambiguous = self.names.count(member.name) > 1
        return f"{member.name}@{member.login}" if is_ambiguous else member.name

    def _state(self) -> str:
        standing = self._replica.standing
        if standing.me.is_removed:
            return "removed"
        if not (standing.is_listed and standing.me.has_joined):
            return "joining"
        return "frozen" if standing.is_frozen else "active"

    def _problem(self) -> str | None:
        replica, state = self._replica, self._state()
        if state == "removed":
            return "it has been removed from the site, and spends no escrow"
        if not self._network:
            return "its identity is missing from the data folder: restore peers/, or invite it and join with --replace"
        if replica.upkeep.is_clone:
            return "its peers hear another gateway under its name: invite this one under a new name, and join again"
        if self._network.problem:
            return self._network.problem
        if self.snapshot_problem and replica.talk.gaps():
            return f"a peer's snapshot cannot be used: {self.snapshot_problem}"
        if state == "joining":
            return "it has yet to get the site's tables from a peer"
        if state == "frozen":
            names = ", ".join(sorted(map(replica.standing.name, replica.upkeep.unconfirmed_by()))) or "its peers"
            return f"it spends no escrow until it is confirmed by {names}"
        return None

    def _state_of(self, member: Member, connected: list[int]) -> tuple[str, str | None]:
        replica = self._replica
        peer = replica.talk.knowledge.peers.get(member.id)
        for origin, reason in replica.inbox.paused.items():
            if replica.inbox.member_of(origin) == member.id or (peer and peer.origin == origin):
                return "paused", f"its records wait, since {reason}"
        if member.id in connected:
            return "connected", None
        if peer and peer.is_heard(replica.age()):
            return "one-way", f"it does not hear this gateway at {replica.standing.me.address}"
        if not member.has_joined:
            return "invited", None
        return "unreachable", f"nothing is heard from {member.address}"

    def _member(self, member: Member, connected: list[int]) -> dict[str, Any]:
        replica, age, (state, problem) = self._replica, self._replica.age(), self._state_of(member, connected)
        ours, peer = replica.log.cursors, replica.talk.knowledge.peers.get(member.id)
        theirs = peer.cursors if peer else {}
        # Of one that has not been heard since the start, only what is still in the log is known to be missing.
        unsent = sum(max(0, number - theirs.get(o, 0)) for o, number in ours.items()) if peer else replica.log.count
        lag, has = 0, theirs.get(replica.log.origin, 0)
        if has < ours.get(replica.log.origin, 0) and self._samples and member.has_joined:
            lag = age - self._samples[max(0, bisect_right(self._samples, (has + 1, age)) - 1)][1]
        return {
            "address": member.address,
            "state": state,
            "is_frozen": bool(peer and peer.note.is_frozen),
            "problem": problem,
            "heard_seconds_ago": round((age - peer.heard_at) / SECOND, 3) if peer else None,
            "unsent": unsent,
            "unreceived": sum(max(0, number - ours.get(o, 0)) for o, number in theirs.items()),
            "lag_seconds": round(lag / SECOND, 3),
        }
