"""What the rig `package` cannot stage: work that takes longer than systemd would wait."""

import re
import sqlite3
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from gateway.daemon.systemd import Manager
from gateway.errors import ConfigError

PROJECT = Path(__file__).parent.parent


def work_until_told(told, word, step=lambda: None):
    told.clear()
    deadline = time.monotonic() + 30
    while not any(each.startswith(word) for each in told):
        assert time.monotonic() < deadline, told
        step()


def test_a_start_is_given_more_time_while_it_works_and_its_failure_is_the_status():
    told = []
    with pytest.raises(ConfigError), Manager(told.append).reporting():
        work_until_told(told, "EXTEND_TIMEOUT_USEC=")
        raise ConfigError("a\nREADY=1", "Mend it.")
    assert told[-1] == "STATUS=a READY=1 | Mend it."


def test_the_watchdog_is_fed_through_a_long_job_or_transaction_but_not_by_a_batch_that_spins():
    db = sqlite3.connect(":memory:", check_same_thread=False)
    db.execute("CREATE TABLE merged (key PRIMARY KEY)")
    engine = SimpleNamespace(db=db, counts=Counter(), site=SimpleNamespace(streams={}))
    runner = SimpleNamespace(turns=0, is_in_job=True, engine=engine, why_unacknowledged="the disk is full")
    told = []
    with (manager := Manager(told.append)).reporting():
        manager.ready(runner, "mqtt://127.0.0.1:1883")
        work_until_told(told, "WATCHDOG=1")
        runner.is_in_job = False
        for _ in range(2):
            work_until_told(told, "WATCHDOG=1", lambda: db.execute("REPLACE INTO merged VALUES (1)"))
        work_until_told(told, "STATUS=Acknowledging nothing: the disk is full")
    assert told.count("WATCHDOG=1") <= 1


def test_the_package_pins_the_versions_that_are_tested():
    def pins(name):
        return set(re.findall(r"^\S+==\S+", (PROJECT / name).read_text(), re.MULTILINE))

    assert pins("requirements.txt") <= pins("packaging/requirements.txt") <= pins("requirements-dev.txt")
