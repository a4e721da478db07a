import itertools
import os
import random
import sqlite3
import stat
import tempfile
import zipfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gateway.backups import archive, restoring
from gateway.backups.making import back_up
from gateway.cli.main import app
from gateway.errors import ConfigError, GatewayError
from gateway.sources.serial.commands import Commands, _boot, boot_time
from gateway.store.damage import Damaged
from hil.harness import Gateway
from tests.backups.support import (
    BANK,
    OPENING,
    copy_of,
    opened_balance,
    overwrite,
    repacked,
    restore,
    rows,
    settings_of,
    spoil_table,
    stored,
)
from tests.mqtt import raw
from tests.mqtt.helpers import LASTING


def everything_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock"}


def test_a_healthy_database_needs_replace_and_is_kept_with_its_log(backup, killed):
    before = stored(killed.data_dir)
    (killed.data_dir / "mine.txt").write_text("stays")
    with pytest.raises(GatewayError, match="--replace"):
        restore(backup, killed)
    assert stored(restore(backup, killed, replace=True).moved_to) == before
    assert sorted(file.name for file in killed.data_dir.iterdir()) == [
        *("access", "gateway.db", "gateway.id", "gateway.lock", "mine.txt", "replaced", "token")
    ]
    assert opened_balance(killed) == OPENING - 300
    assert rows(killed, "SELECT value FROM _meta WHERE key = 'restored'") == [(1,)]


def test_a_damaged_page_that_no_run_has_met_needs_no_replace(backup, stopped):
    spoil_table(stopped.data_dir / "gateway.db", "pay")
    restore(backup, stopped)
    assert rows(stopped, "SELECT count(*) FROM pay") == [(300,)]


def test_the_configuration_is_replaced_only_when_asked_and_the_former_is_kept(backup, stopped):
    stopped.file.write_text(edited := f"{BANK}# edited\n")
    restore(backup, stopped, replace=True)
    assert stopped.file.read_text() == edited
    (kept,) = restore(backup, stopped, replace=True, with_config=True).kept_configuration
    assert (stopped.file.read_text(), kept.read_text()) == (BANK, edited)


def test_a_backup_from_before_it_joined_leaves_a_member_its_identity_and_no_seal(backup, stopped):
    (peers := stopped.data_dir / "peers").mkdir()
    for name in ("identity.json", "seal", "progress"):
        (peers / name).write_text(name)
    assert restore(backup, stopped, replace=True).is_member
    assert [*peers.iterdir()] == [peers / "identity.json"]


def test_a_restore_that_is_cut_off_at_any_step_leaves_the_old_the_new_or_a_refusal(backup, history, tmp_path):
    old, seen = stored(history / "killed" / "data"), set()
    for last_step in itertools.count():
        gateway = copy_of(history / "killed", tmp_path / str(last_step))
        if not dies_in_restore(backup, gateway, last_step):
            break
        try:
            seen.add(opened_balance(copy_of(gateway.folder, tmp_path / f"{last_step}-started")))
        except Damaged as refusal:
            seen.add(refusal.cause)
            assert stored(restore(backup, gateway).moved_to) == old
            assert (opened_balance(gateway), [*gateway.data_dir.glob(".gateway-backup-*")]) == (OPENING - 300, [])
    assert seen == {OPENING - 301, "a restore was interrupted", OPENING - 300}


def dies_in_restore(backup, gateway, last_step):
    """Each change of a name is followed by a sync, so those are the steps."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 9)
        return bool(status)
    try:
        steps = itertools.count()
        os.fsync = lambda _: next(steps) == last_step and os._exit(9)
        restore(backup, gateway, replace=True)
        os._exit(0)
    finally:
        os._exit(1)


def link(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


def database_after(change):
    def made(backup, to):
        with zipfile.ZipFile(backup) as zipped:
            database = Path(zipped.extract("data/gateway.db", to.parent))
        change(database)
        return repacked(backup, to, {"data/gateway.db": database.read_bytes()})

    return made


def having(files=None, **options):
    return lambda backup, to: repacked(backup, to, files, **options)


UNSOUND = {
    "not a ZIP": lambda backup, to: to.write_bytes(backup.read_bytes()[:-200]),
    "leads out": having({"data/../../escaped": b""}),
    "leads out of its folder": having({"/absolute": b""}),
    "is a link": having({link("data/models"): b"../elsewhere"}),
    "inside a file": having({"data/token/more": b""}),
    "not a file that a backup holds": having({"data/gateway.db-wal": b"stale"}),
    "not in its manifest": having({"data/more": b""}, is_listed=False),
    "has no 'data/token'": having({"data/token": None}),
    "the size that its manifest": having({"data/token": bytes(10**6)}, is_listed=False),
    "checksum": having({"config/gateway.toml": BANK.upper().encode()}, is_listed=False),
    "format 2.*\n.*newer release": having(format=2),
    "another program": having(kind="photos"),
    "cannot be read": having(time="yesterday"),
    "database of format 99": database_after(lambda file: overwrite(file, 60, (99).to_bytes(4))),
    "not a gateway's database": database_after(lambda file: overwrite(file, 68, bytes(4))),
    "its database is damaged": database_after(lambda file: spoil_table(file, "pay")),
}


@pytest.mark.parametrize("words", UNSOUND)
def test_an_unsound_backup_is_refused_before_anything_is_touched(backup, killed, tmp_path, monkeypatch, words):
    UNSOUND[words](backup, file := tmp_path / "unsound.zip")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = everything_in(tmp_path)
    with pytest.raises(GatewayError, match=words):
        restore(file, killed, replace=True, with_config=True)
    with pytest.raises(GatewayError, match=words), archive.reading(file) as reader:
        restoring.check(reader)
    assert everything_in(tmp_path) == before


def test_a_changed_byte_is_refused_or_harmless(backup, tmp_path):
    def contents(file):
        with archive.reading(file) as reader:
            return reader.manifest, [b"".join(reader.steps(name)) for name in reader.manifest.files]

    sound, whole, dice, refusals = contents(backup), backup.read_bytes(), random.Random(7), 0
    for at in [*range(len(whole) - 300, len(whole)), *dice.sample(range(len(whole)), 100)]:
        (file := tmp_path / "changed.zip").write_bytes(whole)
        overwrite(file, at, bytes([whole[at] ^ 1 << dice.randrange(8)]))
        try:
            assert contents(file) == sound
        except GatewayError:
            refusals += 1
    assert refusals > 200


def test_check_says_how_old_a_backup_is_and_needs_no_site(backup, tmp_path):
    file = repacked(backup, tmp_path / "old.zip", time="2020-01-01T00:00:00Z")
    result = Gateway(tmp_path / "nowhere").cli("restore", file, "--check")
    assert (result.returncode, "as of 2020-01-01T00:00:00Z, " in result.stdout) == (0, True)
    assert (result.stdout.endswith(" days ago\n"), [*(tmp_path / "nowhere").iterdir()]) == (True, [])


@pytest.mark.parametrize("words", ["", "f --empty", "--empty --as-is", "--empty --check", "f --check --replace"])
def test_options_that_contradict_each_other_are_refused(words):
    assert isinstance(CliRunner().invoke(app, ["restore", *words.split()]).exception, ConfigError)


def test_a_waiting_command_to_a_device_is_not_sent(stopped, killed, tmp_path):
    with closing(sqlite3.connect(stopped.data_dir / "gateway.db")) as db, db:
        db.execute("INSERT INTO _commands VALUES ('valve', 1, x'', x'', ?, ?)", (_boot(), boot_time() + 10**9))
    back_up(settings_of(stopped), file := tmp_path / "backup.zip", force=False)
    restore(file, killed, replace=True)
    for gateway, is_sent in ((stopped, True), (killed, False)):
        with closing(sqlite3.connect(gateway.data_dir / "gateway.db")) as db:
            assert bool(Commands("valve", db, 10, Counter()).next()) == is_sent


def test_messages_that_expire_and_packet_ids_do_not_come_back(stopped, tmp_path):
    def joined(name):
        return closing(raw.RawClient(stopped.mqtt_port).connect(name, **LASTING))

    stopped.start()
    with joined("away") as away:
        away.subscribe("orders")
    with joined("till") as till:
        till.publish("orders", "open", message_expiry=600, retain=True)
        till.publish("orders", "lasting")
        till.send(raw.publish(raw.V5, "pay", '{"amount": 1}', 2, 77))
        till.expect(raw.PUBREC)
        back_up(settings_of(stopped), file := tmp_path / "backup.zip", force=False)
        till.send(raw.ack(raw.PUBREL, 77))
        till.expect(raw.PUBCOMP)
    stopped.kill()
    restore(file, stopped, replace=True)
    stopped.start()
    with joined("till") as till, joined("away") as away:
        till.send(raw.publish(raw.V5, "pay", '{"amount": 10}', 2, 77))
        till.expect(raw.PUBREC)
        away.subscribe("orders")
        assert [each.payload for each in away.pending()] == [b"lasting"]
    assert stopped.sql("SELECT balance FROM accounts") == [(OPENING - 311,)]


def test_all_that_root_makes_belongs_to_the_folders_owner(history, tmp_path):
    """Without root, the folder is simply our own."""
    owner = (4242, 4243) if os.getuid() == 0 else (os.getuid(), os.getgid())
    with tempfile.TemporaryDirectory() as name:
        (top := Path(name)).chmod(0o755)
        old, new = copy_of(history / "stopped", top / "old"), Gateway(top / "new")
        (old.folder / "accounts.csv").chmod(0o600)
        new.data_dir.mkdir()
        for path in (old.data_dir, *old.data_dir.rglob("*"), new.data_dir):
            os.chown(path, *owner)
        back_up(settings_of(old), file := tmp_path / "backup.zip", force=False)
        restore(file, old, replace=True)
        assert new.cli("restore", file).returncode == 0
        made = [*old.data_dir.rglob("*"), *new.data_dir.rglob("*"), new.folder / "accounts.csv"]
        assert {(each.stat().st_uid, each.stat().st_gid) for each in made} == {owner}
        assert (new.file.stat().st_uid, os.geteuid()) == (os.getuid(), os.getuid())

        # What the gateway can read through its group stays root's.
        (old.folder / "accounts.csv").chmod(0o640)
        back_up(settings_of(old), file, force=True)
        (secret := new.folder / "accounts.csv").unlink()
        assert new.cli("restore", file, "--replace", "--with-config").returncode == 0
        assert (secret.stat().st_uid, secret.stat().st_gid) == (os.getuid(), owner[1])
