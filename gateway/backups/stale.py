"""Mending a database that has gone back in time, before a gateway runs on it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gateway.core.log import Message
from gateway.core.meta import read_meta, write_meta
from gateway.mqtt.session import SessionState
from gateway.store.database import explained, open_writer

# Others have seen more of this gateway than its database now holds.
RESTORED = "restored"


def mark_restored(database: Path) -> str:
    """It also brings the file to this release's format. Gives the gateway's id."""
    with explained(database), closing(open_writer(database)) as db, db:
        db.execute("BEGIN IMMEDIATE")
        write_meta(db, RESTORED, 1)
        # They were probably carried out since, and their deadlines may not have passed.
        db.execute("UPDATE _commands SET deadline = 0")
        _expire_messages(db)
        _forget_packet_ids(db)
        return str(read_meta(db, "gateway_id"))


def _expire_messages(db: sqlite3.Connection) -> None:
    """`expires` counts running time, which would go on from where the backup was taken."""

    def expired(blob: bytes) -> bytes:
        messages = msgspec.msgpack.decode(blob, type=list[Message])
        return msgspec.msgpack.encode([each if each.expires is None else replace(each, expires=0) for each in messages])

    db.create_function("_expired", 1, expired)
    db.create_function("_expires", 1, lambda blob: msgspec.msgpack.decode(blob, type=Message).expires)
    db.execute("UPDATE _outbox_messages SET messages = _expired(messages) WHERE messages != _expired(messages)")
    db.execute("DELETE FROM _mqtt_retained WHERE _expires(message) NOT NULL")


def _forget_packet_ids(db: sqlite3.Connection) -> None:
    """A client has since released these. Its next QoS 2 message with one would be acknowledged, and dropped."""
    for name, blob in db.execute("SELECT name, state FROM _mqtt_sessions").fetchall():
        if (state := msgspec.msgpack.decode(blob, type=SessionState)).received:
            mended = msgspec.msgpack.encode(replace(state, received=set()))
            db.execute("UPDATE _mqtt_sessions SET state = ? WHERE name = ?", (mended, name))
