import tempfile
from pathlib import Path

import pytest

from gateway.doctor import daemon, examine, probe


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """For a busy machine."""
    monkeypatch.setattr(daemon, "SECONDS_TO_ANSWER", 60)
    monkeypatch.setattr(probe, "SECONDS", 30)
    monkeypatch.setattr(examine, "SECONDS_FOR_CHECKS", 90)


@pytest.fixture
def open_folder():
    """One that other users can enter, unlike pytest's."""
    with tempfile.TemporaryDirectory(prefix="doctor-") as name:
        Path(name).chmod(0o755)
        yield Path(name)
