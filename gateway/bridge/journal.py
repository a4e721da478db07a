"""The bridge's rows: how far each boot is stored, and the log of boots and losses."""

import sqlite3

from gateway.bridge.boots import BOOTS_PER_SOURCE, Boot, Boots
from gateway.bridge.inbox import Inbox
from gateway.bridge.messages import MASK

MAX_LOG_ROWS = 100_000


def load_boots(db: sqlite3.Connection, boots: Boots, wall_offset: int) -> None:
    for boot_id, source, seq, tick, wall in db.execute(
        "SELECT boot, source, seq, tick, time FROM _bridge_boots ORDER BY id"
    ):
        boot = boots.known[boot_id] = Boot(boot_id, seq, seq, source)
        boot.clock.recall(tick, wall - wall_offset)


def write_inbox(db: sqlite3.Connection, source: str, inbox: Inbox, wall_offset: int) -> None:
    """Call it in the transaction that holds the inbox's readings."""
    for boot, seq in inbox.cursors.items():
        tick, time, _ = boot.clock.anchor
        row = (source, seq, tick & MASK, time + wall_offset, boot.id)
        updated = db.execute(
            "UPDATE _bridge_boots SET seq = ?2, tick = ?3, time = ?4 WHERE boot = ?5 AND source = ?1", row
        )
        if not updated.rowcount:
            db.execute("REPLACE INTO _bridge_boots (source, seq, tick, time, boot) VALUES (?, ?, ?, ?, ?)", row)
            db.execute(
                "DELETE FROM _bridge_boots WHERE id IN"
                " (SELECT id FROM _bridge_boots WHERE source = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
                (source, BOOTS_PER_SOURCE),
            )
    if inbox.notes:
        db.executemany(
            "INSERT INTO _bridge_log (source, _time, device, firmware, boot, seq, what, count)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [(source, *note) for note in inbox.notes],
        )
        db.execute("DELETE FROM _bridge_log WHERE id <= (SELECT max(id) FROM _bridge_log) - ?", (MAX_LOG_ROWS,))
