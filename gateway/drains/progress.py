"""Storing what a drain's process has done."""

import sqlite3

from gateway.drains.aside import ROW_OVERHEAD
from gateway.drains.messages import Progress

_THIS_FEED = "drain = :drain AND source = :source AND place = :place"


def store_progress(db: sqlite3.Connection, drain: str, progress: Progress, wall: int) -> None:
    """The feed may be gone after a reload. And a process that died may have said the same as its successor."""
    values = vars(progress) | {"drain": drain}
    if progress.sending:
        db.execute(f"UPDATE _drains SET sending = :sending WHERE {_THIS_FEED} AND done < :sending", values)
        return
    set_aside = len(progress.set_aside)
    if progress.retried:
        deleted = db.executemany("DELETE FROM _set_aside WHERE id = ?", [(each,) for each in progress.retried]).rowcount
        is_news, set_aside = deleted > 0, set_aside - deleted
        change = "done = done"
    else:
        is_news = bool(db.execute(f"SELECT 1 FROM _drains WHERE {_THIS_FEED} AND done < :done", values).fetchone())
        change = "done = :done, sending = :done"
    if not is_news:
        return
    counts = f"delivered = delivered + :delivered, set_aside = set_aside + {set_aside}"
    db.execute(f"UPDATE _drains SET {change}, {counts} WHERE {_THIS_FEED}", values)
    db.executemany(
        "INSERT INTO _set_aside (_time, drain, source, row_id, reason, is_due, size, row)"
        " VALUES (?, ?, ?, ?, ?, 0, ?, ?)",
        [
            (wall, drain, progress.source, row_id, reason, len(row) + len(reason) + ROW_OVERHEAD, row)
            for row_id, reason, row in progress.set_aside
        ],
    )
