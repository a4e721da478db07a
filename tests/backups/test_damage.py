"""Starts after something has happened to the database."""

import os
import sqlite3
from contextlib import closing

import pytest

from gateway.backups.making import back_up
from gateway.backups.restoring import accept_as_is, start_empty
from gateway.errors import GatewayError
from gateway.store.damage import Damaged
from gateway.store.database import claim, inspecting
from tests.backups.support import OPENING, opened_balance, overwrite, restore, rows, settings_of, spoil_table, stored


def cut_by(database, size):
    os.truncate(database, database.stat().st_size - size)


def replace_with_another(database):
    for file in database.parent.glob("gateway.db*"):
        file.unlink()
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA journal_mode = WAL")


MISHAPS = {
    "header": (lambda database: overwrite(database, 0, b"x" * 100), "header has been overwritten"),
    "zeros": (lambda database: overwrite(database, 0, bytes(8_192)), "header has been overwritten"),
    "emptied": (lambda database: os.truncate(database, 0), "it is empty"),
    "deleted": (lambda database: database.unlink(), "it is missing"),
    "stub": (lambda database: os.truncate(database, 20), "cut short|malformed|not a database"),
    "halved": (lambda database: cut_by(database, database.stat().st_size // 2), "cut short"),
    "new": (replace_with_another, "does not hold the data"),
}


@pytest.mark.parametrize("state", ["stopped", "killed"])
@pytest.mark.parametrize("name", MISHAPS)
def test_damage_is_refused_and_left_as_it_is_until_a_restore(request, backup, tmp_path, state, name):
    gateway, (mishap, words) = request.getfixturevalue(state), MISHAPS[name]
    mishap(gateway.data_dir / "gateway.db")
    before = stored(gateway.data_dir)
    for _ in range(2):
        with pytest.raises(Damaged, match=words):
            opened_balance(gateway)
    with pytest.raises(GatewayError, match=r"damaged|holds nothing"):
        back_up(settings_of(gateway), tmp_path / "new.zip", force=False)
    assert stored(gateway.data_dir).items() >= before.items()
    assert not [*tmp_path.glob("*.zip"), *tmp_path.glob(".gateway*")]
    outcome = restore(backup, gateway)
    assert stored(outcome.moved_to).items() >= before.items()
    assert opened_balance(gateway) == OPENING - 300


def test_a_file_that_lacks_its_last_bytes_is_refused(stopped):
    cut_by(stopped.data_dir / "gateway.db", 10)
    with pytest.raises(Damaged, match="cut short"):
        opened_balance(stopped)


def test_a_checkpoint_that_was_interrupted_is_not_damage(stopped, tmp_path):
    database, crashed = stopped.data_dir / "gateway.db", stopped.data_dir / "gateway.db-wal"
    size = database.stat().st_size
    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        db.execute("INSERT INTO pay (_seq, _time, _arrived, note) VALUES (1000, 0, 0, hex(zeroblob(100000)))")
        log = crashed.read_bytes()
    os.truncate(database, size + 5_000)
    crashed.write_bytes(log)
    assert opened_balance(stopped) == OPENING - 300
    assert rows(stopped, "SELECT length(note) FROM pay WHERE _seq = 1000") == [(200_000,)]


@pytest.mark.parametrize(("mishap", "words"), [(os.unlink, "missing"), (lambda log: os.truncate(log, 5_000), "short")])
def test_a_lost_log_is_refused_until_the_loss_is_accepted(killed, mishap, words):
    mishap(killed.data_dir / "gateway.db-wal")
    assert "latest commits" in killed.cli("check").stderr
    for _ in range(2):
        with pytest.raises(Damaged, match=f"latest commits, is .*{words}"):
            opened_balance(killed)
    assert accept_as_is(killed.data_dir) is None
    assert opened_balance(killed) == OPENING - 300
    assert rows(killed, "SELECT value FROM _meta WHERE key = 'restored'") == [(1,)]


def test_reading_the_file_wipes_no_trace_of_damage(killed):
    database, log = killed.data_dir / "gateway.db", killed.data_dir / "gateway.db-wal"
    away = log.rename(killed.folder / "away")
    with pytest.raises(Damaged, match="latest commits"):
        rows(killed, "SELECT 1")
    away.rename(log)
    content = database.read_bytes()
    database.write_bytes(b"")
    with inspecting(database) as db:
        assert db is None
    database.write_bytes(content)
    assert opened_balance(killed) == OPENING - 301


def test_files_put_there_before_the_first_start_are_not_damage(tmp_path):
    for name in ("token", "model.key", "gateway.db"):
        (tmp_path / name).touch()
    with claim(tmp_path):
        assert not (tmp_path / "gateway.damaged").exists()


def test_a_deleted_database_starts_empty_only_when_asked(stopped):
    token = (stopped.data_dir / "token").read_text()
    with pytest.raises(GatewayError, match="--replace"):
        start_empty(stopped.data_dir, replace=False)
    for file in stopped.data_dir.glob("gateway.db*"):
        file.unlink()
    refused = stopped.cli("run")
    assert (refused.returncode, "gateway restore --empty" in refused.stderr) == (3, True)
    with pytest.raises(Damaged, match="cannot be used as it is"):
        accept_as_is(stopped.data_dir)
    assert stopped.cli("restore", "--empty").returncode == 0
    assert stopped.start().sql("SELECT balance FROM accounts") == [(OPENING,)]
    assert (stopped.data_dir / "token").read_text() == token


def test_a_page_found_damaged_while_running_stops_every_start_until_it_is_accepted(stopped):
    spoil_table(stopped.data_dir / "gateway.db", "accounts")
    before = stored(stopped.data_dir)
    with pytest.raises((OSError, AssertionError)):
        assert stopped.start().post("pay", {"amount": 1})[0] == 200
    assert (stopped.process.wait(30), "gateway restore FILE" in stopped.log) == (3, True)
    after = stored(stopped.data_dir)
    assert (after["gateway.db"] == before["gateway.db"], "gateway.db-wal" in after) == (True, True)
    with pytest.raises(Damaged, match="malformed, as found at 2"), claim(stopped.data_dir):
        pass
    assert stored(stopped.data_dir) == after
    accepted = stopped.cli("restore", "--as-is")
    assert (accepted.returncode, "still damaged" in accepted.stdout) == (0, True)
    with claim(stopped.data_dir):
        assert rows(stopped, "SELECT count(*) FROM pay") == [(300,)]
