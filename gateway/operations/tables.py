"""Loading a file into a table."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gateway.core.meta import read_meta
from gateway.core.site import Site
from gateway.errors import GatewayError
from gateway.files.tables import insert_missing, table_rows
from gateway.mesh.members import FROZEN

LARGEST_UPLOAD = 2**30
UPLOAD_PREFIX = ".upload-"


def remove_uploads(data_dir: Path) -> None:
    """Those that a crash left behind."""
    for file in data_dir.glob(f"{UPLOAD_PREFIX}*"):
        file.unlink()


def load_table(site: Site, db: sqlite3.Connection, name: str, file: Path) -> dict[str, Any]:
    """In one transaction, so that a bad row anywhere leaves the table as it was."""
    if name in site.merging and read_meta(db, FROZEN):
        raise GatewayError(
            f"this gateway has yet to catch up with its site, so it cannot tell which keys `{name}` lacks\n"
            "  Wait until `gateway peer list` shows it as active, or run this on another."
        )
    columns, rows = table_rows(site, name, file)
    total = 0

    def counted() -> Iterator[tuple[Any, ...]]:
        nonlocal total
        for row in rows:
            total += 1
            yield row

    with db:
        db.execute("BEGIN IMMEDIATE")
        inserted = insert_missing(db, name, columns, counted())
    return {"table": name, "inserted": inserted, "skipped": total - inserted}
