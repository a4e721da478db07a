"""The shapes of the tables that the gateway makes."""

from gateway.decode.stream import Stream
from gateway.sql.changes import OLD_PREFIX, OPERATION
from gateway.values import SQL_TYPES, Columns, quoted

PIPELINE_COLUMNS: Columns = {"_seq": "int", "_time": "time"}
# The name of the gateway that decided a row, if the row came from a peer.
PEER_COLUMN = "_peer"
ALARMS = "alarms"
CHANGES_PREFIX = "_changes_"
_STATE: Columns = {"state": "text"}
_OPERATION: Columns = {OPERATION: "text"}
BUILT_IN: dict[str, Columns] = {
    "rejects": PIPELINE_COLUMNS | {"stream": "text", "topic": "text", "reason": "text", "payload": "any"},
    "alarms": {
        "_seq": "int",
        "name": "text",
        "key": "any",
        "severity": "text",
        "raised_at": "time",
        "cleared_at": "time",
        "acknowledged_at": "time",
        "_peer": "text",
        "_id": "int",
    },
    "_conflicts": {
        "id": "int",
        "_time": "time",
        "what": "text",
        "name": "text",
        "key": "text",
        "field": "text",
        "kept": "any",
        "lost": "any",
        "gateway": "text",
    },
    "_late": PIPELINE_COLUMNS | {"pipeline": "text", "key": "text", "reason": "text"},
    "_set_aside": {"id": "int", "_time": "time", "drain": "text", "source": "text", "row_id": "text", "reason": "text"},
    "_held": {"id": "int", "stream": "text", "topic": "text", "payload": "any", "arrived": "time"},
    "_bridge_log": {
        "id": "int",
        "_time": "time",
        "source": "text",
        "device": "text",
        "firmware": "text",
        "boot": "int",
        "seq": "int",
        "what": "text",
        "count": "int",
    },
}


def stream_columns(stream: Stream) -> Columns:
    own: Columns = {"_seq": "int", "_time": "time", "_arrived": "time"}
    flag: Columns = {"_clock_unset": "bool"} if stream.has_clock else {}
    peer: Columns = {PEER_COLUMN: "text"} if stream.config.replicate else {}
    return own | stream.columns | flag | peer


def changes_table(table: str) -> str:
    return CHANGES_PREFIX + table


def change_columns(table: str, columns: Columns) -> Columns:
    """Those of the log of a table's changes."""
    if table == ALARMS:
        return PIPELINE_COLUMNS | _STATE | {name: kind for name, kind in columns.items() if name not in ("_seq", "_id")}
    return PIPELINE_COLUMNS | _OPERATION | columns | {OLD_PREFIX + name: kind for name, kind in columns.items()}


def log_definition(columns: Columns, typed: bool) -> str:
    """A pipeline's own columns are of type ANY, so that editing an expression never needs a new table.

    `_n` numbers an event's rows, where it can have several. `_key` makes the table one of current rows.
    """
    parts = [
        f"{quoted(name)} {SQL_TYPES[kind] if typed or name in (*PIPELINE_COLUMNS, '_n', '_key') else 'ANY'}"
        for name, kind in columns.items()
    ]
    key = "_key" if "_key" in columns else "_seq, _n" if "_n" in columns else "_seq"
    return f"({', '.join(parts)}, PRIMARY KEY ({key})) STRICT" + (", WITHOUT ROWID" if key != "_seq" else "")
