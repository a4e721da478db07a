"""Starts after something has happened to the data folder."""

import shutil

import pytest
from msgspec.structs import replace

from gateway.backups.restoring import start_empty
from gateway.cli.table import run_load
from gateway.config.load import load_settings
from gateway.errors import GatewayError
from gateway.peers import seal
from gateway.peers.certificates import make_member
from gateway.peers.identity import Identity, write_identity
from gateway.store.damage import Damaged
from gateway.store.database import claim, inspecting
from hil.harness import wait_until
from tests.operations.support import operate
from tests.peers.sites import (
    BANK,
    account,
    address,
    agree,
    at_once,
    balance,
    fresh,
    in_step,
    invite,
    load,
    pay,
    refusal,
    site_of,
    standing,
)


class Disk:
    """Of a member. A `table load` on the file stands for a run: it opens the site as a start does, and logs."""

    def __init__(self, folder):
        folder.mkdir()
        (folder / "gateway.toml").write_text(BANK)
        self.folder, self.settings = folder, load_settings(folder / "gateway.toml")
        self.data, self.backup = self.settings.data_dir, folder / "backup"
        (me, key), (other, _) = (make_member(name, "127.0.0.1", 1, 0) for name in "ab")
        write_identity(self.data, Identity(replace(me, has_joined=True), key, [other], "create"))
        self.run()
        shutil.copytree(self.data, self.backup)
        self.run()

    def run(self):
        (file := self.folder / "rows.csv").write_text(f"card,balance\n{fresh()},1\n")
        run_load(self.settings, "accounts", file, as_json=True)

    def freezes(self):
        try:
            self.run()
        except GatewayError as error:
            assert "yet to catch up" in str(error)
            return True
        return False


def copy_all(disk):
    shutil.rmtree(disk.data)
    shutil.copytree(disk.backup, disk.data)


def overwrite_all(disk):
    shutil.copytree(disk.backup, disk.data, dirs_exist_ok=True, copy_function=shutil.copyfile)


def copy_database(disk):
    shutil.copy(disk.backup / "gateway.db", disk.data)


def overwrite_what_differs(disk):
    """As `rsync --archive --inplace` does."""
    for name in ("gateway.db", "peers/progress"):
        shutil.copy2(disk.backup / name, disk.data / name)


def replace_what_differs(disk):
    """As `rsync --checksum` does."""
    for name in ("gateway.db", "peers/progress"):
        shutil.copyfile(disk.backup / name, disk.data / "new").replace(disk.data / name)


def copy_database_twice(disk):
    copy_database(disk)
    assert disk.freezes()
    copy_database(disk)


def delete_database(disk):
    disk.settings.database.unlink()


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "a")


@pytest.mark.parametrize(
    "mishap",
    [
        copy_all,
        overwrite_all,
        copy_database,
        overwrite_what_differs,
        replace_what_differs,
        copy_database_twice,
        delete_database,
    ],
)
def test_a_disk_that_went_back_in_time_is_frozen_from_the_start_and_stays_so(disk, mishap):
    mishap(disk)
    assert [disk.freezes(), disk.freezes()] == [True, True]


def test_a_backup_or_a_move_freezes_nothing(disk):
    moved = disk.folder.rename(disk.folder.with_name("moved"))
    disk.folder, disk.settings = moved, load_settings(moved / "gateway.toml")
    assert not disk.freezes()


def test_a_disk_in_another_machine_is_frozen(disk, monkeypatch):
    (other := disk.folder / "machine-id").write_text("another")
    monkeypatch.setattr(seal, "_MACHINE_FILES", [other])
    assert disk.freezes()


def test_another_members_database_is_refused_and_left_alone(disk, tmp_path):
    other = Disk(tmp_path / "b")
    shutil.copy(other.settings.database, disk.data)
    with pytest.raises(GatewayError, match="is another gateway's, not that of `a`"):
        disk.run()
    with inspecting(disk.settings.database) as db:
        assert db.execute("SELECT count(*) FROM accounts").fetchone() == (2,)


def test_a_member_recovers_from_a_restore_a_lost_database_and_a_lost_identity(tmp_path):
    with site_of(tmp_path, a=BANK, b=BANK) as (a, b):
        card, at = account([a, b], 100), standing(b)["address"]
        b.stop()
        shutil.copytree(b.data_dir, tmp_path / "backup")
        assert pay(b.start(), card, 50) == "ok"
        agree([a], card, 50)
        at_once(a.stop, b.stop)
        shutil.rmtree(b.data_dir)
        (tmp_path / "backup").rename(b.data_dir)
        assert (standing(b.start())["state"], pay(b, card, 50)) == ("frozen", "no local share")
        assert standing(b)["problem"].endswith("confirmed by a")
        in_step(a.start(), b)
        assert [pay(b, card, 51) != "ok", pay(b, card, 30)] == [True, "ok"]
        agree([a, b], card, 20)

        b.kill()
        (b.data_dir / "gateway.db").unlink()
        in_step(a, b.start())
        assert (balance(b, card), standing(b)["snapshots"] > 0, pay(b, card, 15)) == (20, True, "ok")
        agree([a, b], card, 5)

        b.kill()
        shutil.rmtree(b.data_dir / "peers")
        assert "identity is missing" in standing(b.start())["problem"]
        assert pay(b, card, 1) == "no local share"
        assert "nobody could reach it" in refusal(b, "peers/invite", name="z", address=address())
        assert "Remove the others first" in refusal(b, "peers/create", name="z", address=address())
        operate(a, "peers/remove", name="b")
        operate(b, "peers/join", invitation=invite(a, "b", at), rows="replace")
        in_step(a, b)
        wait_until(lambda: pay(b, card, 5) == "ok", "the share of the former b")
        agree([a, b], card, 0)


def test_a_gateway_that_is_alone_in_its_site_needs_nobody_to_recover(start):
    operate(gateway := start(BANK), "peers/create", name="a", address=address())
    gateway.stop()
    (gateway.data_dir / "gateway.db").unlink()
    with pytest.raises(Damaged, match="missing"), claim(gateway.data_dir):
        pass
    start_empty(gateway.data_dir, replace=False)
    assert standing(gateway.start())["state"] == "active"
    assert load(gateway, "c", 5)[0] == 200
    gateway.kill()
    shutil.rmtree(gateway.data_dir / "peers")
    assert operate(gateway.start(), "peers/create", name="a", address=address())["problem"] is None
    assert pay(gateway, "c", 5) == "ok"
