"""Bringing a site's merge state in line with this gateway's configuration."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from gateway.core.meta import UNREPLICATED, read_meta, write_meta
from gateway.core.queues import note_emptying
from gateway.core.site import Site
from gateway.core.triggers import drop_triggers, unsendable
from gateway.errors import ConfigError
from gateway.mesh.draft import Draft
from gateway.mesh.log import LAST_ORIGIN
from gateway.mesh.members import FROZEN, INHERITED, MEMBER, Member, Standing, add_member
from gateway.mesh.records import Misfit
from gateway.mesh.tables import Table
from gateway.values import quoted

# Rows that are written outside a batch reach the peers in records of this many.
_ROWS_PER_RECORD = 2_000
_STATE = ("_peers", "_mesh_origins", "_mesh_log", "_mesh_tables", "_mesh_rows", "_mesh_claims", "_mesh_spans")
_ENTERING = "entering"

Item = TypeVar("Item")


def enter(db: sqlite3.Connection, me: Member, is_founder: bool, emptied: Sequence[str]) -> None:
    """Become this member, in a transaction. The tables that are not `emptied` give their rows to the site."""
    drop_triggers(db)
    existing = {name.lower() for (name,) in db.execute("SELECT name FROM _catalog")}
    for table in [*_STATE, *(name for name in emptied if name.lower() in existing)]:
        note_emptying(db, table)
        db.execute(f"DELETE FROM {quoted(table)}")
    db.execute("DELETE FROM alarms WHERE _peer NOT NULL")
    db.execute("UPDATE alarms SET _id = NULL")
    for key, value in {MEMBER: me.id, FROZEN: int(not is_founder), INHERITED: None, _ENTERING: 1}.items():
        write_meta(db, key, value)
    write_meta(db, LAST_ORIGIN, 0)
    if is_founder:
        add_member(db, me)


class Opening:
    def __init__(self, db: sqlite3.Connection, standing: Standing, draft: Draft, seal: Callable[[], None]) -> None:
        self._db, self._standing, self._draft, self._seal = db, standing, draft, seal

    def open(self, site: Site, tables: Sequence[Table]) -> None:
        db = self._db
        shown = dict(db.execute("SELECT name, shown_as FROM _mesh_tables WHERE shown_as NOT NULL"))
        for name in (name for name in site.tables if name.lower() in shown and name not in site.merging):
            fix = "Put it back. For a table of this gateway's own, choose another name."
            raise ConfigError("the site replicates this table", fix, f"tables.{name}.replicate")
        is_behind = read_meta(db, UNREPLICATED)
        for table in tables:
            definition, was = site.tables.get(table.sql_name, "built in"), shown.pop(table.name, None)
            try:
                table.open()
                if was is None:
                    self._adopt(table)
                elif is_behind and was == definition:
                    self.draft_all(table, table.all_keys())
                elif is_behind and was:
                    # Its new columns have yet to be shown, so only rows that were loaded can be told.
                    self.draft_all(table, [key for key in table.own_keys() if not table.is_known(key)])
                if was != definition:
                    table.show_all()
                    db.execute("UPDATE _mesh_tables SET shown_as = ? WHERE name = ?", (definition, table.name))
            except Misfit as misfit:
                fix = "Declare it as the other gateways do. A new rule needs a new column, and a new key a new table."
                raise ConfigError(str(misfit), fix, f"tables.{table.sql_name}") from None
        # These are no longer configured, and will lag behind their state.
        db.executemany("UPDATE _mesh_tables SET shown_as = '' WHERE name = ?", zip(shown))
        db.execute("DELETE FROM _meta WHERE key IN (?, ?)", (UNREPLICATED, _ENTERING))

    def draft_all(self, table: Table, keys: Sequence[tuple[object, ...]], as_new: bool = False) -> None:
        for part in _in_parts(keys):
            table.draft_changes(part, self._draft, as_new)
            self._seal()
            table.rows.shrink()

    def _adopt(self, table: Table) -> None:
        for _, is_bad, reason in unsendable(self._db, table.sql_name, "_row"):
            if self._db.execute(f"SELECT 1 FROM {quoted(table.sql_name)} AS _row WHERE {is_bad}").fetchone():
                fix = "Mend or delete it with a procedure first."
                raise ConfigError(f"in one of its rows, {reason}", fix, f"tables.{table.sql_name}.replicate")
        keys, is_entering = table.own_keys(), read_meta(self._db, _ENTERING)
        if keys and "escrow" in table.rules.values() and self._standing.others and not is_entering:
            cause = "it has rows, and the balances of each gateway's copy would be added up"
            fix = "Declare a new table, and run `gateway table load` at one gateway."
            raise ConfigError(cause, fix, f"tables.{table.sql_name}.replicate")
        self.draft_all(table, keys, as_new=True)


def _in_parts(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[at : at + _ROWS_PER_RECORD] for at in range(0, len(items), _ROWS_PER_RECORD))
