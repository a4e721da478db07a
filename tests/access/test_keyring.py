import asyncio
import errno
import os

import pytest

from gateway.access.clock import Clock, Reading
from gateway.access.keyring import Keyring
from gateway.config.network import Http
from gateway.errors import GatewayError
from gateway.times import DAY, SECOND, parse_time

TODAY = parse_time("2026-03-01")
run = asyncio.run


class Box:
    """With clocks that the test turns."""

    def __init__(self, folder, wall=TODAY, **config):
        self.file, self.config, self.wall = folder / "access/tokens.json", Http(**config), wall
        self.boot()

    def boot(self, owner="own"):
        self.uptime = 0
        self.keys = Keyring(self.file, owner, self.config, lambda saved: Clock(saved, self.clocks))

    def clocks(self):
        return Reading(self.uptime, self.wall)

    def run_for(self, time):
        self.uptime, self.wall = self.uptime + time, self.wall + time
        run(self.keys.keep_up())

    def token(self, name, life=None):
        return run(self.keys.create_token(name, "read", life))[0]

    def link(self, token):
        return self.keys.create_link(self.keys.find(token), "read", is_reusable=False)[0]

    def session(self, token):
        return run(self.keys.sign_in(self.link(token)))[0]

    def takes(self, *tokens):
        return [self.keys.find(token) is not None for token in tokens]


@pytest.mark.parametrize(("wall", "step"), [(TODAY, 400 * DAY), (TODAY, -100 * DAY), (9 * SECOND, TODAY)])
def test_setting_the_clock_changes_no_tokens_life_even_if_the_power_then_fails(tmp_path, wall, step):
    box = Box(tmp_path, wall)
    token = box.token("a", 10 * DAY)
    box.wall += step
    box.run_for(SECOND)
    box.boot()
    box.run_for(9 * DAY)
    assert box.takes(token) == [True]
    box.run_for(DAY)
    assert box.takes(token) == [False]


def test_time_switched_off_counts_and_an_unset_clock_revives_nothing(tmp_path):
    box = Box(tmp_path)
    short, long = box.token("short", 10 * DAY), box.token("long", 30 * DAY)
    box.wall += 11 * DAY
    for wall in (box.wall, 0, box.wall):
        box.wall = wall
        box.boot()
        box.run_for(SECOND)
        assert box.takes(short, long) == [False, True]


def test_links_and_sessions_expire_and_cannot_prolong_themselves(tmp_path):
    box = Box(tmp_path)
    brief = box.session(box.token("brief", DAY))
    first, unused = box.session("own"), box.link("own")
    box.run_for(6 * DAY)
    second = box.session(first)
    assert (run(box.keys.sign_in(unused)), box.takes(brief, first, second)) == (None, [False, True, True])
    box.run_for(DAY)
    assert box.takes(first, second, "own") == [False, False, True]


def test_one_tokens_sessions_do_not_push_out_anothers(tmp_path):
    box = Box(tmp_path, max_sessions=4)
    mine, greedy = box.session("own"), box.token("greedy")
    theirs = [box.session(greedy) for _ in range(6)]
    assert box.takes(mine, *theirs) == [True, False, False, False, True, True, True]


def test_a_new_owners_token_ends_the_old_ones_sessions(tmp_path):
    box = Box(tmp_path)
    session, token = box.session("own"), box.token("a")
    box.boot(owner="new")
    assert box.takes("own", session, token, "new") == [False, False, True, True]


def test_a_damaged_file_leaves_the_owners_token(tmp_path, caplog):
    box = Box(tmp_path)
    token = box.token("a")
    box.file.write_bytes(box.file.read_bytes()[:-9])
    box.boot()
    assert (box.takes(token, "own"), "cannot be used" in caplog.text) == ([False, True], True)


def test_on_a_full_disk_one_can_sign_in_and_revoke(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    box = Box(tmp_path)
    token = box.token("a")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        session = box.session("own")
        with pytest.raises(GatewayError, match=r"no token was made.*No space"):
            box.token("b")
        with pytest.raises(GatewayError, match="refused from now on"):
            run(box.keys.revoke("a"))
        assert box.takes(session, token) == [True, False]
    box.run_for(SECOND)
    box.boot()
    assert (box.takes(session, token), box.keys.tokens()) == ([True, False], [])
