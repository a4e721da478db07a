"""From what is on disk, after whatever has happened to it, to this run's replica."""

import logging
import secrets
import sqlite3
from collections.abc import Callable

from gateway.core.meta import read_meta, write_meta
from gateway.core.site import Site
from gateway.errors import GatewayError
from gateway.mesh.members import FROZEN, MEMBER
from gateway.mesh.opening import enter
from gateway.mesh.replica import Replica
from gateway.peers.identity import Identity, identity_file, write_identity
from gateway.peers.seal import Seal

log = logging.getLogger(__name__)


def open_replica(
    site: Site, db: sqlite3.Connection, identity: Identity | None, seal: Seal, age: Callable[[], int]
) -> Replica:
    """With no identity, the database must be a member's."""
    data_dir, stored = site.settings.data_dir, read_meta(db, MEMBER)
    with db:
        db.execute("BEGIN IMMEDIATE")
        doubt = seal.breach(db)
        if identity is None:
            doubt = f"{identity_file(data_dir)} is missing"
        elif stored != identity.me.id:
            doubt = _become(site, db, identity, stored)
        if doubt:
            log.warning("this gateway spends no escrow until its peers have confirmed it, since %s", doubt)
            write_meta(db, FROZEN, 1)
        if doubt or stored != read_meta(db, MEMBER):
            seal.renew(db)
        else:
            seal.stamp(db)  # network cards may be replaced, one at a time
    if identity and identity.entry:
        identity.entry = None
        write_identity(data_dir, identity)
    known = [identity.me, *identity.others] if identity else []
    return Replica(db, read_meta(db, MEMBER), 1 + secrets.randbelow(2**48 - 1), age, known)


def _become(site: Site, db: sqlite3.Connection, identity: Identity, stored: int | None) -> str | None:
    if identity.entry is None and stored is not None:
        raise GatewayError(
            f"{site.settings.database} is another gateway's, not that of `{identity.me.name}`\n"
            "  Move it away, with its -wal file: the replicated tables will then come from the peers."
        )
    # With nobody to get the tables from, it would be joining for ever.
    is_alone = not identity.me.is_removed and all(each.is_removed for each in identity.others)
    entry = identity.entry or ("create" if is_alone else None)
    keeps_rows = entry in ("create", "merge")
    enter(db, identity.me, is_founder=entry == "create", emptied=[] if keeps_rows else list(site.merging))
    return None if entry else "its database is new, or from before it joined"
