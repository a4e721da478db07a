"""A small bank, and ways to look at its folder."""

import hashlib
import json
import shutil
import sqlite3
import zipfile
from contextlib import closing

from gateway.backups import archive, restoring
from gateway.config.load import load_settings
from gateway.store.database import claim, explained, inspecting, writing
from hil.harness import Gateway

BANK = """
[streams.pay]
topic = "pay"
fields = { amount = "int", note = "text" }

[tables.accounts]
columns = "card TEXT PRIMARY KEY, balance INTEGER NOT NULL"
load = "accounts.csv"

[pipelines.decide]
sql = "SELECT amount FROM pay"
procedure = "UPDATE accounts SET balance = balance - :amount"
"""
OPENING = 10_000


def pay(gateway, times=1):
    assert gateway.post("pay", [{"amount": 1, "note": "x" * 500}] * times)[0] == 200


def copy_of(folder, to):
    shutil.copytree(folder, to)
    return Gateway(to)


def settings_of(gateway):
    return load_settings(gateway.file)


def opened_balance(gateway):
    """It opens the folder as a start does."""
    path = gateway.data_dir / "gateway.db"
    with claim(gateway.data_dir), explained(path), writing(path) as db:
        return db.execute("SELECT balance FROM accounts").fetchone()[0]


def rows(gateway, query):
    with inspecting(gateway.data_dir / "gateway.db") as db:
        return db.execute(query).fetchall()


def restore(file, gateway, replace=False, with_config=False):
    with archive.reading(file) as backup:
        return restoring.restore(backup, gateway.data_dir, replace, gateway.file if with_config else None)


def stored(folder):
    """The database and its log."""
    return {name: (folder / name).read_bytes() for name in ("gateway.db", "gateway.db-wal") if (folder / name).exists()}


def overwrite(file, at, content):
    with file.open("r+b") as out:
        out.seek(at)
        out.write(content)


def spoil_table(database, table):
    with closing(sqlite3.connect(f"{database.as_uri()}?immutable=1", uri=True)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", (table,)).fetchone()
    overwrite(database, (page - 1) * 4_096, b"\xff" * 4_096)


def repacked(file, to, files=None, is_listed=True, **manifest_changes):
    """With other files, by name or ZipInfo. None removes one."""
    with zipfile.ZipFile(file) as old:
        contents = {name: old.read(name) for name in old.namelist()} | (files or {})
    manifest = json.loads(contents.pop("manifest.json")) | manifest_changes
    with zipfile.ZipFile(to, "w") as new:
        for name, content in contents.items():
            if content is not None:
                new.writestr(name, content)
                item = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "mode": 0o600}
                manifest["files"] |= {getattr(name, "filename", name): item} if is_listed else {}
        new.writestr("manifest.json", json.dumps(manifest))
    return to
