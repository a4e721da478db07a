"""The gateways of a site."""

import sqlite3
from collections.abc import Iterable

import msgspec
from msgspec.structs import astuple, replace

from gateway.core.meta import mark_unreplicated, read_meta
from gateway.sql.merging import Merging

MEMBER_COLUMNS = "id, name, host, port, certificate, seniority, has_joined, is_removed"
MEMBERS = Merging(
    ["id"],
    {
        "name": "lww",
        "host": "lww",
        "port": "lww",
        "certificate": "lww",
        "seniority": "lww",
        "has_joined": "max",
        "is_removed": "max",
    },
)
# Keys of `_meta`.
MEMBER, FROZEN, INHERITED = "member", "frozen", "inherited"


class Member(msgspec.Struct, frozen=True):
    """A gateway that is removed and invited again is another member, though it may have the same name."""

    id: int
    name: str
    host: str
    port: int
    # Self-signed, in PEM.
    certificate: str
    # One more than that of anyone its inviter knew.
    seniority: int = 0
    has_joined: bool = False
    is_removed: bool = False

    @property
    def login(self) -> str:
        """Its certificate's first DNS name."""
        return f"m{self.id:08x}"

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Standing:
    """Who the members are, and what this one may do, as of the last commit."""

    def __init__(self, db: sqlite3.Connection, member: int, acquaintances: Iterable[Member]) -> None:
        """The `acquaintances` are enough to reach the site while the database does not know them."""
        self._db, self.id = db, member
        self._acquaintances = {each.id: each for each in acquaintances}
        self.load()

    def load(self) -> None:
        stored = {
            row[0]: Member(*row[:-2], *map(bool, row[-2:]))
            for row in self._db.execute(f"SELECT {MEMBER_COLUMNS} FROM _peers")
        }
        self.is_listed = self.id in stored
        # While it is still catching up, the database may be the one to lag.
        self.members = stored | {
            each.id: replace(
                each, has_joined=each.has_joined or own.has_joined, is_removed=each.is_removed or own.is_removed
            )
            for each in self._acquaintances.values()
            if (own := stored.get(each.id, each))
        }
        self._names = {each.id: each.name for each in self.members.values()}
        self.me = self.members[self.id]
        # Whether its share may have been spent by a copy of it.
        self.is_frozen = bool(read_meta(self._db, FROZEN)) or self.me.is_removed
        # Those whose shares and claims are its own.
        self.holds = {self.id, *msgspec.json.decode(read_meta(self._db, INHERITED) or "[]")}
        self.others = {each.id: each for each in self.members.values() if not each.is_removed and each.id != self.id}
        self.removed = {each.id for each in self.members.values() if each.is_removed}
        # The others that must have seen a thing before it counts as seen by all.
        self.partners = [each.id for each in self.others.values() if each.has_joined]
        self.eldest = min([self.id, *self.partners], key=lambda id: (self.members[id].seniority, id))

    def owner(self, holder: int) -> int:
        """The eldest inherits from all who are removed."""
        return self.eldest if holder in self.removed else holder

    def name(self, member: int | None) -> str:
        return self._names.get(member or 0, "unknown")

    def learn_names(self) -> None:
        """Of those that the open transaction has added."""
        self._names.update(self._db.execute("SELECT id, name FROM _peers"))


def add_member(db: sqlite3.Connection, member: Member) -> None:
    db.execute(f"INSERT INTO _peers ({MEMBER_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", astuple(member))
    mark_unreplicated(db)


def remove_member(db: sqlite3.Connection, member: int) -> None:
    db.execute("UPDATE _peers SET is_removed = 1 WHERE id = ?", (member,))
    mark_unreplicated(db)
