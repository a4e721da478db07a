import shutil

import pytest

from gateway.backups.making import back_up
from hil.harness import Gateway
from tests.backups.support import BANK, OPENING, copy_of, pay, settings_of


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    """A gateway's folder when it was stopped after 300 payments; a backup of that; and when it was killed after 301."""
    folder = tmp_path_factory.mktemp("history")
    gateway = Gateway(folder / "killed", BANK)
    (gateway.folder / "accounts.csv").write_text(f"card,balance\nc,{OPENING}\n")
    with gateway:
        pay(gateway, 300)
        assert gateway.stop() == 0
    shutil.copytree(gateway.folder, folder / "stopped")
    back_up(settings_of(gateway), folder / "backup.zip", force=False)
    with gateway:
        pay(gateway)
    return folder


@pytest.fixture
def stopped(history, tmp_path):
    yield (gateway := copy_of(history / "stopped", tmp_path / "stopped"))
    gateway.kill()


@pytest.fixture
def killed(history, tmp_path):
    yield (gateway := copy_of(history / "killed", tmp_path / "killed"))
    gateway.kill()


@pytest.fixture
def backup(history):
    return history / "backup.zip"
