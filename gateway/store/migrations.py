"""The database's format. Step N takes it from version N to N + 1, and never changes once released."""

import sqlite3
from collections.abc import Callable, Sequence

from gateway.errors import GatewayError

APPLICATION_ID = int.from_bytes(b"EdGw")

Migration = Callable[[sqlite3.Connection], None]

_FIRST_FORMAT = """
CREATE TABLE _meta (key TEXT PRIMARY KEY, value ANY) STRICT, WITHOUT ROWID;
INSERT INTO _meta VALUES ('gateway_id', lower(hex(randomblob(6))));
CREATE TABLE _catalog (name TEXT PRIMARY KEY COLLATE NOCASE, entry TEXT NOT NULL) STRICT;
CREATE TABLE _marks (age INTEGER PRIMARY KEY, seq INTEGER NOT NULL) STRICT;
CREATE TABLE rejects (
  _seq INTEGER PRIMARY KEY, _time INTEGER NOT NULL,
  stream TEXT NOT NULL, topic TEXT, reason TEXT NOT NULL, payload BLOB NOT NULL
) STRICT;
CREATE TABLE _late (
  _seq INTEGER NOT NULL, pipeline TEXT NOT NULL, _time INTEGER, key TEXT NOT NULL, reason TEXT NOT NULL,
  PRIMARY KEY (_seq, pipeline, key)
) STRICT, WITHOUT ROWID;
CREATE TABLE _held (
  id INTEGER PRIMARY KEY, stream TEXT NOT NULL, topic TEXT, payload BLOB NOT NULL, arrived INTEGER NOT NULL
) STRICT;
CREATE INDEX _held_by_stream ON _held (stream);
CREATE TABLE _crashes (event BLOB NOT NULL) STRICT;

CREATE TABLE alarms (
  _seq INTEGER NOT NULL, name TEXT NOT NULL, key ANY, severity TEXT NOT NULL,
  raised_at INTEGER NOT NULL, cleared_at INTEGER, acknowledged_at INTEGER, _peer TEXT, _id INTEGER
) STRICT;
CREATE UNIQUE INDEX _alarms_by_id ON alarms (_id);
CREATE INDEX _open_alarms ON alarms (name, key) WHERE cleared_at IS NULL;
CREATE TABLE _alarm_names (name TEXT PRIMARY KEY, definition TEXT NOT NULL) STRICT, WITHOUT ROWID;
CREATE TABLE _alarm_keys (
  name TEXT NOT NULL, key BLOB NOT NULL, state BLOB NOT NULL, PRIMARY KEY (name, key)
) STRICT, WITHOUT ROWID;

CREATE TABLE _windows (
  id INTEGER PRIMARY KEY, pipeline TEXT NOT NULL COLLATE NOCASE, family TEXT NOT NULL, contents TEXT NOT NULL,
  lateness INTEGER, covered INTEGER NOT NULL DEFAULT 0, UNIQUE (pipeline, family, contents)
) STRICT;
CREATE TABLE _window_keys (
  window INTEGER NOT NULL, key BLOB NOT NULL, seq INTEGER NOT NULL, age INTEGER NOT NULL,
  swept INTEGER NOT NULL, pending INTEGER NOT NULL, state BLOB NOT NULL, UNIQUE (window, key)
) STRICT;
CREATE TABLE _window_rows (
  window INTEGER NOT NULL, key BLOB NOT NULL, high ANY NOT NULL, seq INTEGER NOT NULL, low ANY NOT NULL,
  age INTEGER NOT NULL, rows BLOB NOT NULL, UNIQUE (window, key, high, seq)
) STRICT;
CREATE TABLE _window_inputs (
  window INTEGER NOT NULL, seq INTEGER NOT NULL, inputs BLOB NOT NULL, UNIQUE (window, seq)
) STRICT;
CREATE TABLE _rollups (
  id INTEGER PRIMARY KEY, pipeline TEXT NOT NULL COLLATE NOCASE UNIQUE, definition TEXT NOT NULL
) STRICT;
CREATE TABLE _rollup_groups (
  rollup INTEGER NOT NULL, key TEXT NOT NULL, shown BLOB, state BLOB NOT NULL, PRIMARY KEY (rollup, key)
) STRICT, WITHOUT ROWID;
CREATE TABLE _rollup_values (
  rollup INTEGER NOT NULL, key TEXT NOT NULL, input INTEGER NOT NULL, value ANY NOT NULL, n INTEGER NOT NULL,
  PRIMARY KEY (rollup, key, input, value)
) STRICT, WITHOUT ROWID;

CREATE TABLE _outboxes (name TEXT PRIMARY KEY, done INTEGER NOT NULL, finished BLOB NOT NULL) STRICT, WITHOUT ROWID;
CREATE TABLE _outbox_messages (
  name TEXT NOT NULL, until INTEGER NOT NULL, size INTEGER NOT NULL, messages BLOB NOT NULL,
  UNIQUE (name, until)
) STRICT;
CREATE TABLE _commands (
  source TEXT NOT NULL, id INTEGER NOT NULL, name BLOB NOT NULL, payload BLOB NOT NULL,
  boot TEXT NOT NULL, deadline INTEGER NOT NULL, PRIMARY KEY (source, id)
) STRICT;
CREATE TABLE _bridge_boots (
  id INTEGER PRIMARY KEY, boot INTEGER NOT NULL UNIQUE, source TEXT NOT NULL, seq INTEGER NOT NULL,
  tick INTEGER NOT NULL, time INTEGER NOT NULL
) STRICT;
CREATE TABLE _bridge_log (
  id INTEGER PRIMARY KEY, _time INTEGER NOT NULL, source TEXT NOT NULL, device TEXT NOT NULL, firmware TEXT NOT NULL,
  boot INTEGER NOT NULL, seq INTEGER NOT NULL, what TEXT NOT NULL, count INTEGER NOT NULL
) STRICT;
CREATE TABLE _sparkplug_nodes (
  stream TEXT NOT NULL, node TEXT NOT NULL, seq INTEGER, session INTEGER, PRIMARY KEY (stream, node)
) STRICT, WITHOUT ROWID;
CREATE TABLE _sparkplug_births (
  stream TEXT NOT NULL, node TEXT NOT NULL, device TEXT NOT NULL, metrics BLOB NOT NULL, UNIQUE (stream, node, device)
) STRICT;
CREATE TABLE _mqtt_sessions (name TEXT PRIMARY KEY, state BLOB NOT NULL) STRICT;
CREATE TABLE _mqtt_retained (topic BLOB PRIMARY KEY, message BLOB NOT NULL) STRICT;

CREATE TABLE _runs (after INTEGER PRIMARY KEY, origin TEXT NOT NULL, former_kinds TEXT NOT NULL) STRICT;
CREATE TABLE _drains (
  drain TEXT NOT NULL, source TEXT NOT NULL, place TEXT NOT NULL, log TEXT NOT NULL, columns TEXT NOT NULL,
  ownership TEXT NOT NULL, filter TEXT, done INTEGER NOT NULL, sending INTEGER NOT NULL, delivered INTEGER NOT NULL,
  set_aside INTEGER NOT NULL, dropped INTEGER NOT NULL, PRIMARY KEY (drain, source)
) STRICT;
CREATE TABLE _set_aside (
  id INTEGER PRIMARY KEY AUTOINCREMENT, _time INTEGER NOT NULL, drain TEXT NOT NULL, source TEXT NOT NULL,
  row_id TEXT NOT NULL, reason TEXT NOT NULL, is_due INTEGER NOT NULL, size INTEGER NOT NULL, row BLOB NOT NULL
) STRICT;
CREATE INDEX _set_aside_by_feed ON _set_aside (drain, source, is_due, size);

CREATE TABLE _peers (
  id INTEGER PRIMARY KEY, name TEXT NOT NULL, host TEXT NOT NULL, port INTEGER NOT NULL, certificate TEXT NOT NULL,
  seniority INTEGER NOT NULL, has_joined INTEGER NOT NULL, is_removed INTEGER NOT NULL
) STRICT;
CREATE TABLE _mesh_origins (
  origin INTEGER PRIMARY KEY, member INTEGER NOT NULL, number INTEGER NOT NULL, clock INTEGER NOT NULL,
  past BLOB NOT NULL, stage INTEGER NOT NULL
) STRICT;
CREATE TABLE _mesh_log (
  origin INTEGER NOT NULL, number INTEGER NOT NULL, record BLOB NOT NULL, UNIQUE (origin, number)
) STRICT;
CREATE TABLE _mesh_tables (name TEXT PRIMARY KEY, shape BLOB NOT NULL, shown_as TEXT) STRICT, WITHOUT ROWID;
CREATE TABLE _mesh_rows (
  name TEXT NOT NULL, key BLOB NOT NULL, state BLOB NOT NULL, PRIMARY KEY (name, key)
) STRICT, WITHOUT ROWID;
CREATE TABLE _mesh_claims (
  origin INTEGER NOT NULL, number INTEGER NOT NULL, place INTEGER NOT NULL, stream TEXT NOT NULL, id TEXT NOT NULL,
  member INTEGER NOT NULL, handicap INTEGER NOT NULL, clock INTEGER NOT NULL, undo BLOB NOT NULL,
  has_gap INTEGER NOT NULL, is_lost INTEGER NOT NULL, PRIMARY KEY (origin, number, place)
) STRICT, WITHOUT ROWID;
CREATE INDEX _mesh_claims_by_id ON _mesh_claims (id);
CREATE INDEX _mesh_lost_claims ON _mesh_claims (member) WHERE is_lost;
CREATE TABLE _mesh_messages (receiver TEXT, messages BLOB NOT NULL) STRICT;
CREATE TABLE _mesh_spans (_seq INTEGER PRIMARY KEY, origin INTEGER NOT NULL, number INTEGER NOT NULL) STRICT;
CREATE TABLE _winners (_seq INTEGER PRIMARY KEY, decisions BLOB NOT NULL) STRICT;
CREATE TABLE _conflicts (
  id INTEGER PRIMARY KEY, _time INTEGER NOT NULL, what TEXT NOT NULL, name TEXT NOT NULL, key TEXT NOT NULL,
  field TEXT, kept ANY, lost ANY, gateway TEXT NOT NULL
) STRICT
"""


def _create(db: sqlite3.Connection) -> None:
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    for statement in _FIRST_FORMAT.split(";"):
        db.execute(statement)


MIGRATIONS: Sequence[Migration] = (_create,)


def format_version(db: sqlite3.Connection, migrations: Sequence[Migration] = MIGRATIONS) -> int:
    """The file's version, 0 if it is new. Refuses a file that this release must not touch."""
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    is_ours = db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID
    if not is_ours and (version or db.execute("SELECT 1 FROM sqlite_schema").fetchone()):
        raise GatewayError("it is another program's SQLite database\n  Set data_dir to another folder.")
    if version > len(migrations):
        raise GatewayError(
            f"it has format {version}, and this release reads up to {len(migrations)}\n"
            "  Install the newer release that wrote it."
        )
    return version


def migrate(db: sqlite3.Connection, migrations: Sequence[Migration] = MIGRATIONS) -> None:
    """Each step commits together with its version number, so a power cut leaves one format or the next."""
    for version in range(format_version(db, migrations), len(migrations)):
        with db:
            db.execute("BEGIN IMMEDIATE")
            migrations[version](db)
            db.execute(f"PRAGMA user_version = {version + 1}")
