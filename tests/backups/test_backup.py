import hashlib
import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from gateway.backups import contents
from gateway.backups.making import back_up, back_up_to_stream
from gateway.bundles.shelf import Kept, Shelf, State
from gateway.errors import ConfigError, GatewayError
from gateway.store.damage import Damaged
from hil.bank import ACCOUNTS, OPENING_CENTS, Clients
from hil.harness import Gateway
from tests.backups.support import BANK, OPENING, opened_balance, restore, rows, settings_of, spoil_table, stored
from tests.lifecycle import support as models
from tests.peers import sites

TRANSFER = {"payer": 1, "payee": 2, "cents": 1}


def names_in(file):
    with zipfile.ZipFile(file) as archive:
        return set(archive.namelist())


def test_a_backup_under_load_has_all_that_was_acknowledged_and_starts_on_a_new_box(tmp_path):
    clients, copy = Clients(4, 60_000, seed=1), Gateway(tmp_path / "new box")
    (shelf := tmp_path / "backups").mkdir()
    with Gateway.from_example(tmp_path / "bank", "ledger") as bank:
        clients.connect(bank.mqtt_port)
        while clients.answered < 2_000:
            clients.exchange()
        before = bank.sql("SELECT client, transfer_id, ok FROM outcomes ORDER BY _seq")
        command = [*bank.command, "backup", shelf, "--json", "-c", bank.file]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as backup:
            number = 0
            while backup.poll() is None:
                clients.exchange()
                if clients.is_settled:
                    bank.post("transfers", {"client": "z", "transfer_id": (number := number + 1)} | TRANSFER)
            file = Path(json.loads(backup.stdout.read())["file"])
        refused = bank.cli("restore", file, "--replace")
        assert (refused.returncode, "already running" in refused.stderr) == (1, True)
    clients.hang_up()
    assert ([*shelf.iterdir()], file.stat().st_mode & 0o777) == ([file], 0o600)
    restored = copy.cli("restore", file)
    assert (restored.returncode, " ago" in restored.stdout) == (0, True), restored.stderr
    with copy:
        after = copy.sql("SELECT client, transfer_id, ok FROM outcomes ORDER BY _seq")
        assert (after[: len(before)] == before, len(after) > len(before)) == (True, True)
        balances = dict.fromkeys(range(1, ACCOUNTS + 1), OPENING_CENTS)
        for payer, payee, cents in copy.sql("SELECT payer, payee, cents FROM outcomes WHERE ok"):
            balances[payer] -= cents
            balances[payee] += cents
        assert dict(copy.sql("SELECT account, balance FROM accounts")) == balances
        assert copy.sql("SELECT count(*) FROM transfers") == [(len(after),)]


def test_a_pushed_model_and_the_keys_come_back(site, tmp_path):
    gateway, copy = models.launched(site(models.site())), site()
    assert models.push(gateway, models.bundle(models.times(2), 2), "?stage=live")["live"] == "2"
    back_up(settings_of(gateway), file := tmp_path / "backup.zip", force=False)
    restore(file, copy, with_config=True)
    assert models.scores(copy.start(), 3) == [6]
    for name in ("token", "model.key"):
        assert (copy.data_dir / name).read_bytes() == (gateway.data_dir / name).read_bytes()
        assert (copy.data_dir / name).stat().st_mode & 0o777 == 0o600


def test_a_member_comes_back_frozen_and_catches_up(tmp_path):
    with sites.site_of(tmp_path, a=sites.BANK, b=sites.BANK) as (a, b):
        card = sites.account([a, b], 100)
        back_up(settings_of(b), file := tmp_path / "backup.zip", force=False)
        assert [name for name in names_in(file) if "peers" in name] == ["data/peers/identity.json"]
        assert sites.pay(b, card, 50) == "ok"
        sites.agree([a], card, 50)
        sites.at_once(a.stop, b.stop)
        assert restore(file, b, replace=True).is_member
        assert (sites.standing(b.start())["state"], sites.pay(b, card, 50)) == ("frozen", "no local share")
        sites.in_step(a.start(), b)
        assert [sites.pay(b, card, 51) != "ok", sites.pay(b, card, 30)] == [True, "ok"]
        sites.agree([a, b], card, 20)


def test_a_model_that_is_swapped_meanwhile_is_taken_whole(stopped, tmp_path, monkeypatch):
    shelf, glob = Shelf(stopped.data_dir, "m"), Path.glob

    def keep(digest):
        shelf.put(digest, digest.encode())
        shelf.save(State(live=digest, kept={digest: Kept(digest, "", 0)}))

    def swapping(folder, pattern):
        if folder == shelf.folder:
            monkeypatch.undo()
            keep("new")
        return glob(folder, pattern)

    keep("old")
    monkeypatch.setattr(contents.Path, "glob", swapping)
    back_up(settings_of(stopped), file := tmp_path / "backup.zip", force=False)
    with zipfile.ZipFile(file) as archive:
        assert json.loads(archive.read("data/models/m/state.json"))["live"] == "new"
        assert archive.read("data/models/m/new.bundle") == b"new"


def test_a_backup_takes_in_a_log_and_changes_neither_file(killed, stopped, tmp_path):
    before = stored(killed.data_dir)
    back_up(settings_of(killed), file := tmp_path / "backup.zip", force=False)
    assert stored(killed.data_dir) == before
    restore(file, stopped, replace=True)
    assert opened_balance(stopped) == OPENING - 301


def test_it_is_a_plain_zip_with_the_files_that_the_configuration_names(stopped, tmp_path):
    more = """
    [pipelines.more]
    sql = "SELECT amount FROM pay"
    procedure = "code/rules.py:decide"
    [mqtt.tls]
    cert = "../site.pem"
    key = "gone.pem"
    """
    stopped.file.write_text(BANK + more)
    for name in ("code/rules.py", "code/shared.py", "../site.pem", "data/notes/ü.txt", "data/.upload-1", "unnamed"):
        (stopped.folder / name).parent.mkdir(exist_ok=True)
        (stopped.folder / name).write_text(name)
    (stopped.data_dir / "link").symlink_to(stopped.file)
    made = back_up(settings_of(stopped), file := tmp_path / "backup.zip", force=False)
    assert [("is a link" in each, "gone.pem" in each) for each in made.warnings] == [(True, False), (False, True)]
    with zipfile.ZipFile(file) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        sums = {name: hashlib.sha256(archive.read(name)).hexdigest() for name in archive.namelist()[:-1]}
    assert {name: item["sha256"] for name, item in manifest["files"].items()} == sums
    assert (manifest["format"], manifest["gateway_id"]) == (1, (stopped.data_dir / "gateway.id").read_text().strip())
    assert set(sums) == {
        *("data/gateway.db", "data/token", "data/notes/ü.txt", f"elsewhere{tmp_path}/site.pem"),
        "data/access/changes.jsonl",
        *("config/gateway.toml", "config/accounts.csv", "config/code/rules.py", "config/code/shared.py"),
    }


def test_rowids_stay_and_what_a_peer_or_a_later_column_left_is_no_fault(stopped, killed, tmp_path):
    with closing(sqlite3.connect(stopped.data_dir / "gateway.db", isolation_level=None)) as db:
        db.create_function("local", 2, lambda time, _: time, deterministic=True)
        db.create_function("now", 0, lambda: 5)
        db.executescript("""
            CREATE TABLE t (n INTEGER CHECK (n > 0 AND n < now()), l ANY AS (local(n, 'UTC')) NOT NULL) STRICT;
            PRAGMA ignore_check_constraints = ON;
            INSERT INTO t (rowid, n) VALUES (7, -1), (90, 2);
            ALTER TABLE t ADD COLUMN r REAL NOT NULL DEFAULT 1
        """)
    back_up(settings_of(stopped), file := tmp_path / "backup.zip", force=False)
    restore(file, killed, replace=True)
    assert rows(killed, "SELECT rowid, n FROM t") == [(7, -1), (90, 2)]


def test_a_stream_gets_a_backup_too(killed, stopped, tmp_path):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise io.UnsupportedOperation

    back_up_to_stream(settings_of(killed), pipe := Pipe())
    (file := tmp_path / "backup.zip").write_bytes(pipe.getvalue())
    restore(file, stopped, replace=True)
    assert (opened_balance(stopped), [*killed.data_dir.glob(".*")]) == (OPENING - 301, [])


def test_a_pipe_that_is_closed_fails_the_backup_in_one_line(stopped):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "gateway", "backup", "-", "-c", settings_of(stopped).file]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=buffered, text=True, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, "error: no backup was made: standard output: Broken pipe\n")


def test_nothing_is_overwritten_unasked_and_the_gateways_files_never(stopped, tmp_path):
    settings, file = settings_of(stopped), tmp_path / "backup.zip"
    file.write_text("precious")
    with pytest.raises(GatewayError, match="--force"):
        back_up(settings, file, force=False)
    assert file.read_text() == "precious"
    for target in (settings.database, stopped.file, tmp_path / "unmounted" / "backup.zip"):
        with pytest.raises(ConfigError):
            back_up(settings, target, force=True)
    (left := tmp_path / ".gateway-backup-killed").mkdir()
    (left / "lock").touch()
    back_up(settings, file, force=True)
    assert ("manifest.json" in names_in(file), left.exists()) == (True, False)


def test_a_damaged_page_is_reported_and_the_earlier_backup_stays(stopped, backup, tmp_path):
    file = shutil.copyfile(backup, tmp_path / "backup.zip")
    spoil_table(stopped.data_dir / "gateway.db", "pay")
    with pytest.raises(Damaged, match="integrity check"):
        back_up(settings_of(stopped), file, force=True)
    assert file.read_bytes() == backup.read_bytes()


def test_the_gateways_disk_keeps_its_reserve(stopped, backup, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(total=2**30, free=2**30 // 10 + 1_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(GatewayError, match=r"no room.*102.4 MiB must stay free"):
        back_up(settings_of(stopped), tmp_path, force=False)
    with pytest.raises(GatewayError, match="no room"):
        restore(backup, stopped, replace=True)
    assert ([*tmp_path.iterdir()], [*stopped.data_dir.glob(".*")]) == ([stopped.folder], [])
